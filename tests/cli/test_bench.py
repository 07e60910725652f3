"""`gnnserve bench` and `gnnserve health`. Counts are checked, and never a speed."""

import asyncio
import json
import os
import time

import numpy as np
import pytest

from gnnserve.cli.load import Load, Result, draw, drive
from tests.gate import GatedServer
from tests.servers import Served, cli
from tests.waiting import free_ports


@pytest.mark.slow
def test_it_reports_what_the_server_counted_and_plots_it(sage, tmp_path):
    loads = ["--callers=1,3", "--rate=40", "--seconds=0.5", "--ids-per-call=5", "--skewed"]
    with Served(*sage[:2], ids=[f"n{row}" for row in range(400)]) as served:
        finished = cli("bench", served.address, *loads, "--json", "--plot", tmp_path / "p.png")
        runs = json.loads(finished.stdout)["runs"]
        assert served.metric("gnnserve_nodes_total") == 5 * sum(each["answered"] for each in runs)
        table = cli("bench", served.address, *loads).stdout
    assert [(each["callers"], each["rate"]) for each in runs] == [(1, 0), (3, 0), (0, 40)]
    assert runs[2]["answered"] == 20
    assert all(0 < each["latency_ms"]["p50"] <= each["latency_ms"]["max"] for each in runs)
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    names = [line.split("|")[1].strip() for line in table.splitlines()[2:]]
    assert names == ["1 caller", "3 callers", "40 calls/s"]


@pytest.mark.slow
def test_refusals_are_counted_and_health_and_scrapes_go_on(pool):
    with GatedServer(max_queue_nodes=8) as served:
        served.hold(pool)
        load = ["--rate=100", "--seconds=0.5", "--ids-per-call=4", "--timeout=3", "--no-merge"]
        finished = cli("bench", served.address, *load, "--json")
        assert cli("health", served.address).returncode == 0
        refused = served.metric(
            "gnnserve_request_duration_seconds_count", code="RESOURCE_EXHAUSTED"
        )
    [result] = json.loads(finished.stdout)["runs"]
    assert result["failed"] == {"overloaded": refused, "timed_out": 50 - refused}
    assert refused > 0
    assert (finished.returncode, result["latency_ms"]["p50"]) == (1, None)


def test_at_a_fixed_rate_a_stall_counts_against_every_call_that_it_delays():
    stalls = [0.5]

    async def predict(ids):
        time.sleep(stalls.pop() if stalls else 0)

    result = Result(load := Load(1, rate=100))
    asyncio.run(drive(predict, draw(np.arange(9), load, 0), 0.5, result))
    assert len(result.latencies) == 50
    assert result.milliseconds(50) >= 240


@pytest.mark.parametrize(("skewed", "low", "high"), [(False, 0.001, 0.002), (True, 0.15, 0.2)])
def test_ids_are_uniform_or_skewed(skewed, low, high):
    drawn = next(draw(np.arange(1000), Load(30_000, skewed=skewed), 0))
    assert low < np.bincount(drawn).max() / len(drawn) < high


@pytest.mark.parametrize("flag", ["--callers=0", "--rate=fast", "--seconds=0", "--plot=p.gif"])
def test_a_bad_flag_is_refused_before_any_load(flag):
    finished = cli("bench", f"127.0.0.1:{free_ports(1)[0]}", flag)
    assert finished.stderr.startswith(f"error: {flag.partition('=')[0]} ")


def test_health_finds_the_server_by_its_own_variables_or_says_that_none_is_there(sage_server):
    def health(port):
        env = os.environ | {"GNNSERVE_HOST": "0.0.0.0", "GNNSERVE_PORT": str(port)}
        finished = cli("health", env=env)
        return finished.returncode, (finished.stdout + finished.stderr)[:16]

    assert health(sage_server.address.split(":")[1]) == (0, "SERVING\n")
    assert health(free_ports(1)[0]) == (1, "error: no answer")
