import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from numba.core.dispatcher import Dispatcher
from torch_geometric.nn import GraphSAGE

import gnnserve
from gnnserve.graph.kernels import compile_kernels, mix
from gnnserve_client import Client
from tests.devices import HAS_REAL_GPU
from tests.graphs import FEATURES, directed_graph, oracle
from tests.postgres import Postgres, find_programs
from tests.servers import Blocking, Served

if "PYTEST_XDIST_WORKER" in os.environ:  # or each worker's threads would spin on the others' cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

REAL_GRAPHS = Path(os.environ.get("REAL_GRAPHS", Path(__file__).parents[2] / "shared" / "data"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the later cases of each `slow_after_first` test as slow, before `-m` chooses."""
    seen = set()
    for item in items:
        if item.get_closest_marker("slow_after_first"):
            if item.function in seen:
                item.add_marker(pytest.mark.slow)
            seen.add(item.function)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """No test may skip in CI, unless a real GPU has taken the place of the stand-in."""
    report = yield
    if report.skipped and os.environ.get("CI") and not HAS_REAL_GPU:
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def kernels():
    """Every kernel that a server runs, once they have been compiled as they are at its start."""
    compile_kernels()
    serving = re.compile(r"gnnserve\.(engine|frontend|graph|live|plans|sampling)\.")
    modules = [module for name, module in sys.modules.items() if serving.match(name)]
    found = {it for each in modules for it in vars(each).values() if isinstance(it, Dispatcher)}
    return found - {mix}  # Only kernels call this one, and those that read tables do so too.


@pytest.fixture(autouse=True)
def no_kernel_is_compiled_late(kernels):
    """Whatever a test asks of a server, no caller must have to wait for numba."""
    before = {kernel: len(kernel.signatures) for kernel in kernels}
    yield
    late = {it.__name__: it.signatures[n:] for it, n in before.items() if len(it.signatures) > n}
    assert not late, "declare these with @compiled_for"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.slow])])
def device(request):
    return request.param


@pytest.fixture(params=[True, False], ids=["compiled", "not-compiled"])
def compiled(request):
    return request.param


@pytest.fixture
def never_idle(monkeypatch):
    """Background refresh never gets a turn."""
    monkeypatch.setattr("gnnserve.live.upkeep._IDLE_SECONDS", 3600)


@pytest.fixture(scope="session")
def real_graphs():
    if not REAL_GRAPHS.is_dir():
        pytest.skip("needs real graphs: set REAL_GRAPHS (docs/development.md)")
    return REAL_GRAPHS


@pytest.fixture(scope="session")
def program():
    def find(name):
        path = os.environ["PATH"] + ":/usr/sbin"
        return shutil.which(name, path=path) or pytest.skip(f"needs {name} on the PATH")

    return find


@pytest.fixture(scope="session")
def postgres():
    with closing(Postgres(find_programs() or pytest.skip("needs PostgreSQL's initdb"))) as server:
        yield server


@pytest.fixture
def database(postgres):
    return postgres.create()


@pytest.fixture(scope="session")
def sage():
    """A model, its graph, and its outputs there. Tests must leave them as they are."""
    torch.manual_seed(0)
    model, data = GraphSAGE(FEATURES, 8, 2, 3), directed_graph()
    return model, data, oracle(model, data.x, data.edge_index)


@pytest.fixture(scope="session")
def sage_bundle(sage, tmp_path_factory):
    args = {"in_channels": FEATURES, "hidden_channels": 8, "num_layers": 2, "out_channels": 3}
    path = tmp_path_factory.mktemp("bundle") / "sage.bundle"
    return gnnserve.pack(
        path, model=sage[0], data=sage[1], build=GraphSAGE, args=args, classes=["a", "b", "c"]
    )


@pytest.fixture(scope="session")
def sage_server(sage):
    with Served(sage[0], sage[1], classes=["a", "b", "c"]) as served:
        yield served


@pytest.fixture(params=[Client, Blocking], ids=["sync", "async"])
def connect(request):
    clients = []
    yield lambda *args, **options: clients.append(request.param(*args, **options)) or clients[-1]
    for client in clients:
        client.close()


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as threads:
        yield threads
