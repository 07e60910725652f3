import numpy as np
import pytest

from tests.graphs import assert_exact
from tests.servers import Served

COMPUTE_ALL = {"plan": "subgraph", "answer_cache": False}


def test_a_neighbourhood_is_reused_in_a_batch_of_other_nodes(sage):
    model, data, reference = sage
    with Served(model, data, **COMPUTE_ALL) as served:
        for ids in ([1, 2, 3], [3, 4, 2], [9, 2, 8, 3]):
            assert_exact(served.predict(ids), reference[ids])
        assert (served.lookups("subgraph", "hit"), served.lookups("subgraph", "miss")) == (2, 8)


def test_one_off_traffic_is_not_kept(sage):
    with Served(*sage[:2], **COMPUTE_ALL) as served:
        served.predict(range(400))
        assert served.metric("gnnserve_cache_bytes", cache="subgraph") == 0


@pytest.mark.slow
def test_the_cache_stays_within_its_size_and_keeps_what_is_recent(sage):
    model, data, reference = sage
    with Served(model, data, cache_size="16KiB", **COMPUTE_ALL) as served:
        for ids in np.arange(10, 210).reshape(-1, 4).repeat(3, axis=0):
            assert_exact(served.predict(ids), reference[ids])
            assert served.metric("gnnserve_cache_bytes", cache="subgraph") <= 16 * 1024
        assert served.lookups("subgraph", "hit") > 150


@pytest.mark.parametrize("off", [{"cached_loader": False}, {"cache_size": 0}])
def test_the_cache_can_be_turned_off(sage, off):
    with Served(*sage[:2], **COMPUTE_ALL, **off) as served:
        for _ in range(3):
            served.predict([1, 2])
        assert (
            served.lookups("subgraph", "hit")
            == served.metric("gnnserve_cache_bytes", cache="subgraph")
            == 0
        )
