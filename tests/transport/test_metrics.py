import contextlib

import pytest
from prometheus_client import CollectorRegistry

from gnnserve_client import Client, GnnServeError
from tests.servers import Served


def test_metrics_count_what_callers_asked(sage):
    with Served(*sage[:2], plan="subgraph") as served:
        version = served.client.predict([1, 2, 2]).model_version
        served.predict([2, 3])
        with pytest.raises(GnnServeError):
            served.predict([-1])

        calls = "gnnserve_request_duration_seconds_count"
        assert served.metric(calls, method="Predict", code="OK") == 2
        assert served.metric(calls, method="Predict", code="NOT_FOUND") == 1
        assert served.metric("gnnserve_nodes_total") == 5
        assert served.metric("gnnserve_batch_nodes_sum") == 3
        assert served.metric("gnnserve_cache_lookups_total", cache="answer", result="hit") == 1
        assert served.metric("gnnserve_cache_lookups_total", cache="answer", result="miss") == 4
        assert served.metric("gnnserve_cache_bytes", cache="answer") == 3 * 3 * 4
        assert served.metric("gnnserve_model_info", version=version, plan="subgraph") == 1
        for stage in ("decode", "lookup", "queue", "sample", "gather", "forward", "encode"):
            assert served.metric("gnnserve_stage_duration_seconds_count", stage=stage) == 2
        samples = served.samples()
    gauges = {"gnnserve_queue_nodes", "gnnserve_device_memory_bytes", "gnnserve_graph_version"}
    assert gauges <= {sample.name for sample in samples}
    assert min(float(sample.labels.get("le", 1)) for sample in samples) == 0.0001


def test_a_callers_text_never_makes_a_series(sage_server):
    def series_after(text):
        for ids, node_type in (([1], text), ([text], None)):
            with contextlib.suppress(GnnServeError):
                sage_server.client.predict(ids, node_type)
        return len(sage_server.samples())

    assert series_after("one") == series_after("another")


def test_two_servers_in_one_process_keep_their_own_counts(sage):
    with Served(*sage[:2]) as first, Served(*sage[:2]) as second:
        first.predict([1, 2])
        assert [each.metric("gnnserve_nodes_total") for each in (first, second)] == [2, 0]


def test_the_sdk_feeds_its_round_trips_into_the_callers_registry(sage_server):
    registry = CollectorRegistry()
    with (
        Client(sage_server.address, registry=registry) as one,
        Client(sage_server.address, registry=registry) as other,
    ):
        seconds = sum(client.predict([1]).timing.round_trip_seconds for client in (one, other))
        with pytest.raises(GnnServeError):
            one.predict([-1])

    def sample(kind, code):
        name = f"gnnserve_client_request_duration_seconds_{kind}"
        return registry.get_sample_value(name, {"method": "predict", "code": code})

    assert (sample("count", "OK"), sample("count", "NOT_FOUND")) == (2, 1)
    assert sample("sum", "OK") >= seconds > 0
