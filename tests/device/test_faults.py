"""A server stops when its device has stopped working, and for no error's wording."""

import pytest
import torch
from torch_geometric.data import Data

import gnnserve
from gnnserve_client import Change, GnnServeError, InvalidRequestError
from tests.servers import Command, Served

DATA = Data(x=torch.arange(9.0)[:, None])


class Fragile(torch.nn.Module):
    """On a GPU, it ruins the context while the file `ruin` exists, and is refused with `refuse`."""

    def forward(self, x):
        from pathlib import Path

        if not x.is_cpu and Path("refuse").exists():
            raise RuntimeError("CUDA error: invalid configuration argument")
        if not x.is_cpu and Path("ruin").exists():
            return x[torch.full([len(x)], 1 << 20, device=x.device)]
        return x


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    path = tmp_path_factory.mktemp("fragile") / "bundle"
    gnnserve.pack(path, model=Fragile(), data=DATA, build=Fragile)
    return "serve", path, "--plan", "subgraph", "--no-compile", "--device", "cuda"


@pytest.mark.parametrize("text", ["CUDA error: device-side assert triggered", "out of memory"])
def test_an_id_that_reads_like_a_fault_is_only_refused(sage_server, text):
    with pytest.raises(InvalidRequestError, match="integer ids"):
        sage_server.predict([1], assuming=Change().remove_nodes([text]))
    assert len(sage_server.predict([1], assuming=Change().remove_nodes([2]))) == 1


@pytest.mark.gpu
def test_a_launch_that_is_refused_fails_only_its_own_call(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Served(Fragile(), DATA, plan="subgraph", compile=False, device="cuda") as served:
        (tmp_path / "refuse").touch()
        with pytest.raises(GnnServeError) as caught:
            served.predict([1])
        assert caught.value.reason == "INTERNAL"
        (tmp_path / "refuse").unlink()
        assert served.predict([1]).tolist() == [[1]]


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("during", ["a call", "a reload"])
def test_a_ruined_device_turns_health_and_ends_the_process(fragile, during, tmp_path):
    with Command(*fragile, cwd=tmp_path) as server:
        statuses = server.watch_health()
        assert next(statuses) == "SERVING"
        (tmp_path / "ruin").touch()
        with pytest.raises(GnnServeError):
            server.predict([1]) if during == "a call" else server.client.reload()
        assert next(statuses) == "NOT_SERVING"
        assert server.exit_code() == 1
        assert server.wait_for(r"error: the server cannot go on: \S+ has stopped working: .*CUDA")
