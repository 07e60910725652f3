import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from gnnserve.config import Config
from gnnserve.progress import phase
from gnnserve.settings import flag, settings_of
from gnnserve_client import Change
from tests.graphs import assert_exact
from tests.servers import GNNSERVE, Command, cli, fetch
from tests.waiting import run, wait_until


def test_predict_prints_a_table_or_json(sage, sage_server):
    labels = ["abc"[best] for best in sage[2][[7, 3]].argmax(axis=1)]
    table = cli("predict", 7, 3, "--address", sage_server.address).stdout
    assert [line.split()[:2] for line in table.splitlines()] == [
        ["id", "label"],
        ["7", labels[0]],
        ["3", labels[1]],
    ]

    env = os.environ | {"GNNSERVE_ADDRESS": sage_server.address}
    answer = json.loads(cli("predict", 7, 3, "--json", env=env).stdout)
    assert (answer["ids"], answer["labels"]) == ([7, 3], labels)
    assert_exact(np.array(answer["outputs"]), sage[2][[7, 3]])


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "arguments", ["--help", "serve --help", "demo --help", "predict 1 --address {}"]
)
def test_help_and_client_commands_need_no_torch(sage_server, arguments):
    finished = run(
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "gnnserve",
        *arguments.format(sage_server.address).split(),
    )
    assert finished.returncode == 0
    assert "gnnserve.cli" in finished.stderr
    assert not re.search(r"\| +(torch|numba)$", finished.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        ("predict 400 --address {}", {}, "1 id is not in the graph: 400"),
        ("predict 1.5 --address {}", {}, "integer ids, and '1.5' is not one"),
        ("predict --all", {}, "--all needs --output"),
        ("serve b --fanout 15;10", {}, "--fanout is '15;10', but must be a count"),
        ("serve b --cache-size lots", {}, "--cache-size is 'lots', but must be a size"),
        ("serve b", {"GNNSERVE_PORT": "70000"}, "GNNSERVE_PORT is '70000', but must be"),
        ("serve b", {"GNNSERVE_FANOUTS": "5"}, "is it GNNSERVE_FANOUT?"),
        ("inspect nowhere", {}, "nowhere is not a bundle"),
    ],
)
def test_a_mistake_prints_one_line(sage_server, arguments, env, message):
    finished = cli(*arguments.format(sage_server.address).split(), env=os.environ | env)
    assert finished.returncode == 1
    # The server runs in this process too, and logs the request that it refuses.
    [line] = (each for each in finished.stderr.splitlines() if "Failed request" not in each)
    assert message in line


def test_inspect_shows_schema_inputs_reach_plan_and_memory(sage_bundle):
    shown = cli(
        "inspect", sage_bundle, "--memory", "6KiB", env=os.environ | {"COLUMNS": "200"}
    ).stdout
    for expected in (
        "400 with integer ids; x float32[6]",
        "edge_index = graph.edge_index",
        "2 hops along in-edges",
        "layered on ",
        "compiled   yes",
        "4.7 KiB  output cache, in host memory",
        "9.4 KiB  layer state, in mapped files",
    ):
        assert expected in shown


def test_inspect_shows_why_a_model_is_not_compiled_and_its_shortcuts(sage_bundle):
    shown = cli("inspect", sage_bundle, "--no-compile", env=os.environ | {"COLUMNS": "200"}).stdout
    assert "no, because --no-compile was given" in shown
    assert "SAGEConv: bipartite blocks, sparse products" in shown


@pytest.mark.slow
def test_the_demo_trains_serves_calls_and_keeps_serving(tmp_path):
    with Command("demo", "--state-dir", tmp_path) as demo:
        demo.wait_for("Serving until")
        assert float(demo.wait_for(r"accuracy over gRPC: ([\d.]+)%")[1]) > 85
        assert demo.wait_for(r"p50 [\d.]+ ms")
        assert demo.client.predict([0]).labels == ["biology"]
        assert "<title>gnnserve" in fetch(demo.wait_for(r"Console: (\S+)")[1])
        demo.client.update(Change().remove_nodes(range(100)))
        demo.process.send_signal(signal.SIGINT)
        assert demo.exit_code() == 0
    with Command("demo", "--state-dir", tmp_path, "--once") as again:  # as compose restarts it
        assert again.exit_code() == 0, again.output


@pytest.mark.slow
def test_the_demo_runs_once_on_a_real_graph(real_graphs):
    with Command(
        "demo", "--once", "--dataset", "cora", "--data-root", real_graphs / "planetoid"
    ) as demo:
        assert demo.exit_code() == 0
        assert float(demo.wait_for(r"accuracy over gRPC: ([\d.]+)% on 1,000 nodes")[1]) > 79


@pytest.mark.slow
def test_the_example_trains_packs_serves_and_calls(tmp_path):
    finished = run(
        sys.executable, Path(__file__).parents[2] / "examples" / "karate.py", cwd=tmp_path
    )
    assert finished.returncode == 0, finished.stderr
    assert "34 of 34 labels match" in finished.stdout


@pytest.mark.slow
def test_the_recommendation_example_offers_what_users_like(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "recommend.py"
    finished = run(sys.executable, example, cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert int(re.search(r"(\d+)% of users", finished.stdout)[1]) > 90
    inspected = " ".join(cli("inspect", tmp_path / "shop.bundle").stdout.split())
    for fact in ("book: 200 with text ids", "user, buys, book: decode(z_dict, index)", "layered"):
        assert fact in inspected


@pytest.mark.slow
def test_the_fraud_example_replays_bitcoin_otc_exactly(real_graphs):
    example = Path(__file__).parents[2] / "examples" / "fraud.py"
    ratings = real_graphs / "bitcoin-otc" / "soc-sign-bitcoinotc.csv"
    finished = run(sys.executable, example, ratings, timeout=350)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("of PyG") == 5
    assert "5,881 members, 45 ratings in the window" in finished.stdout
    assert int(re.search(r"raised ([\d,]+) alerts", finished.stdout)[1].replace(",", "")) > 100
    assert float(finished.stdout.split()[-1]) > 0.7  # the AUC


@pytest.mark.slow
def test_long_steps_show_a_bar_on_a_terminal():
    ours, terminal = os.openpty()
    flags = ["--once", "--port", "0", "--metrics-port", "0"]
    env = os.environ | {"TERM": "xterm", "FORCE_COLOR": "1"}
    with subprocess.Popen([*GNNSERVE, "demo", *flags], stderr=terminal, env=env) as demo:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # how Linux ends a terminal's output
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert demo.returncode == 0
    assert re.search("Computing every layer .*━", shown.decode())


def test_long_steps_log_their_share_elsewhere(caplog, monkeypatch):
    monkeypatch.setattr("gnnserve.progress._LOG_EVERY_SECONDS", 0.01)
    caplog.set_level("INFO", "gnnserve")
    with phase("Counting", 4) as advance:
        advance(1)
        wait_until(lambda: "Counting: 25% after" in caplog.text)
    assert "Counting: done in" in caplog.text


def test_help_spells_out_every_flag_in_80_columns():
    shown = cli("serve", "--help", env=os.environ | {"COLUMNS": "80"}).stdout
    settings = {name: it.metadata for name, it in settings_of(Config).items()}
    flags = [it["repeats_as"] or flag(name) for name, it in settings.items() if "help" in it]
    assert set(flags) <= set(shown.split())
    assert "--no-allow-anonymous-writes" in shown
    assert max(map(len, shown.splitlines())) <= 80
