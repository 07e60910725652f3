"""The server as a process: its start, its signals and its failures."""

import signal
import sys

import pytest
import torch
from torch_geometric.data import Data

import gnnserve
from gnnserve_client import UnavailableError
from tests.graphs import assert_exact
from tests.servers import GNNSERVE, Command, cli
from tests.waiting import run, wait_until


class Steered(torch.nn.Module):
    """Waits while the file `hold` exists."""

    def forward(self, x):
        import time
        from pathlib import Path

        for _ in range(12_000):
            if not Path("hold").exists():
                break
            Path("held").touch()
            time.sleep(0.01)
        return x


@pytest.fixture(scope="module")
def steered(tmp_path_factory):
    path, data = tmp_path_factory.mktemp("steered") / "bundle", Data(x=torch.arange(9.0)[:, None])
    return (
        "serve",
        gnnserve.pack(path, model=Steered(), data=data, build=Steered),
        "--plan",
        "subgraph",
    )


def test_health_follows_warm_up_and_sigterm_lets_a_call_finish(steered, tmp_path, pool):
    hold, held = tmp_path / "hold", tmp_path / "held"
    hold.touch()
    with Command(*steered, ready=False, cwd=tmp_path) as server:
        wait_until(held.exists)
        assert next(server.watch_health()) == "NOT_SERVING"
        probe = cli("health", server.address)
        assert (probe.returncode, probe.stdout) == (1, "NOT_SERVING\n")
        with pytest.raises(UnavailableError, match="warming up"):
            server.predict([1])
        hold.unlink()
        server.client.wait_ready()
        statuses = server.watch_health()
        assert next(statuses) == "SERVING"

        held.unlink()
        hold.touch()
        call = pool.submit(server.predict, [4])
        wait_until(held.exists)
        server.process.send_signal(signal.SIGTERM)
        assert list(statuses) == ["NOT_SERVING"]  # it ends, and so does not hold up the exit
        hold.unlink()
        assert call.result().tolist() == [[4]]
        assert server.exit_code() == 0


@pytest.mark.slow
def test_sigterm_during_warm_up_exits_cleanly(steered, tmp_path):
    (tmp_path / "hold").touch()
    with Command(*steered, ready=False, cwd=tmp_path) as server:
        wait_until((tmp_path / "held").exists)
        server.process.send_signal(signal.SIGTERM)
        assert server.exit_code() == 0
        assert "Traceback" not in server.output


@pytest.mark.parametrize(
    ("flag", "taken"), [("port", "address"), ("metrics_port", "metrics_address")]
)
def test_a_port_in_use_is_refused_by_number(sage, sage_server, flag, taken):
    port = getattr(sage_server, taken).split(":")[1]
    with pytest.raises(gnnserve.ConfigError, match=f"{port}: Address already in use"):
        gnnserve.serve(*sage[:2], **{"port": 0, "metrics_port": 0, flag: port})


@pytest.mark.slow
def test_a_second_server_on_a_port_exits_non_zero(sage_bundle, sage_server):
    finished = run(*GNNSERVE, "serve", sage_bundle, "--port", sage_server.address.split(":")[1])
    assert finished.returncode == 1
    assert finished.stderr.startswith(f"error: cannot listen on {sage_server.address}")


@pytest.mark.slow
def test_it_starts_with_nowhere_to_cache_kernels_and_flags_beat_the_environment(sage, sage_bundle):
    env = {
        "HOME": "/dev/null",
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserWideCacheLocator",  # as if the install were read-only
        "XDG_CACHE_HOME": "/dev/null",
        "GNNSERVE_MAX_IDS_PER_CALL": "5",
        "GNNSERVE_PLAN": "whole",
    }
    with Command("serve", sage_bundle, "--plan", "subgraph", env=env) as server:
        description = server.client.describe()
        assert (description.plan, description.limits.max_ids_per_call) == ("subgraph", 5)
        assert_exact(server.predict(range(20)), sage[2][:20])


def test_an_sdk_of_another_version_is_refused():
    script = "import gnnserve_client; gnnserve_client.__version__ = '9.9'; import gnnserve"
    assert "found gnnserve_client 9.9 beside it" in run(sys.executable, "-c", script).stderr
