import pytest

from tests.graphs import directed_graph, with_edge_data
from tests.live.conftest import log, state  # noqa: F401


@pytest.fixture
def data():
    return with_edge_data(directed_graph(120, 300), "edge_weight")


@pytest.fixture
def first(tmp_path):
    return tmp_path / "first.bundle"


@pytest.fixture
def second(tmp_path):
    return tmp_path / "second.bundle"
