import pytest
import torch

import gnnserve
from tests.live.conftest import bundle, log, state  # noqa: F401
from tests.replicas.conftest import deaf, replica  # noqa: F401
from tests.streams.timed import Decaying, timed_graph


@pytest.fixture(scope="session")
def decaying():
    torch.manual_seed(0)
    return Decaying().eval()


@pytest.fixture(scope="session")
def timed_bundle(decaying, tmp_path_factory):
    path = tmp_path_factory.mktemp("timed") / "timed.bundle"
    return gnnserve.pack(path, model=decaying, data=timed_graph(), build=Decaying)
