import contextlib
import json
import socket
import subprocess
import urllib.parse

import pytest

from gnnserve_client import GnnServeError
from tests.servers import Served, fetch, run, wait_until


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


def test_prometheus_scrapes_the_latency(program, sage_server, tmp_path):
    sage_server.predict([1])
    text = fetch(f"http://{sage_server.metrics_address}/metrics")
    assert run(program("promtool"), "check", "metrics", input=text).returncode == 0

    job = {"job_name": "gnnserve", "static_configs": [{"targets": [sage_server.metrics_address]}]}
    (tmp_path / "prometheus.yml").write_text(
        json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]})
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    buckets = 'gnnserve_request_duration_seconds_bucket{method="Predict",code="OK"}'
    query = f"histogram_quantile(0.99, {buckets})"

    def result():
        with contextlib.suppress(OSError):
            reply = fetch(f"http://{address}/api/v1/query?query={urllib.parse.quote(query)}")
            return json.loads(reply)["data"]["result"]

    flags = [
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={address}",
    ]
    with subprocess.Popen([program("prometheus"), *flags], cwd=tmp_path) as prometheus:
        try:
            [series] = wait_until(result)
        finally:
            prometheus.kill()
    assert 0 < float(series["value"][1]) <= 30
