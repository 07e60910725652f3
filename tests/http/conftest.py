import pytest

from tests.servers import Served


@pytest.fixture(scope="session")
def web(sage):
    """A read-only server with an HTTP port."""
    with Served(*sage[:2], classes=["a", "b", "c"], links="dot", http_port=0) as served:
        yield served
