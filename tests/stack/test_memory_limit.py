"""A container with far less memory than its graph."""

import numpy as np

from gnnserve_client import Change, Client
from tests.graphs import assert_exact
from tests.stack import large
from tests.stack.compose import ADDRESSES


def test_arrays_of_three_times_the_limit_start_and_give_exact_answers(stack):
    assert large.ARRAY_BYTES >= 3 * large.LIMIT_BYTES
    bundle = stack.folder / "large.bundle"
    expected = large.pack_large_graph(bundle, scattered_edges=large.EDGES // 20)
    large.drop_from_page_cache(bundle)
    stack.configure(BUNDLE=bundle, GNNSERVE_WRITE_TOKEN="w")
    stack.limit_memory(large.LIMIT_BYTES)
    stack.up("gnnserve")
    assert stack.inspect("gnnserve")["HostConfig"]["Memory"] == large.LIMIT_BYTES

    with Client(ADDRESSES["gnnserve"], token="w", timeout=300) as client:
        assert_exact(client.predict(np.arange(large.NODES)).outputs, expected)

        # An edge that comes and goes leaves its surroundings to be computed again, from the disk.
        sources = np.arange(0, large.NODES // 2, 1000)
        targets = sources + large.NODES // 2
        client.update(Change().add_edges(sources, targets))
        assert not np.allclose(client.predict(targets).outputs, expected[targets], atol=1e-3)
        client.update(Change().remove_edges(sources, targets))
        assert_exact(client.predict(targets).outputs, expected[targets])
