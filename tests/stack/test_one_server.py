"""The default stack: the demo, and a user's bundle through kills, reloads and crashes."""

import json
import os
import re
from urllib.parse import quote

import numpy as np
import pytest
import torch
from torch_geometric.nn import GCN

import gnnserve
from gnnserve.cli.demo import Dataset
from gnnserve.cli.demo_model import load
from gnnserve_client import Change, Client, UnavailableError
from tests.graphs import FEATURES, assert_exact, directed_graph, oracle
from tests.live.ledger import Ledger
from tests.servers import fetch
from tests.stack.compose import ADDRESSES
from tests.waiting import wait_until

ADDRESS = ADDRESSES["gnnserve"]
FATAL_FEATURE = 12345.0


class Crashing(torch.nn.Module):
    """A GCN that ends its process when it meets one value, as a fault in native code would."""

    def __init__(self):
        super().__init__()
        self.gcn = GCN(FEATURES, 8, 2)

    def forward(self, x, edge_index):
        if (x == FATAL_FEATURE).any():
            os._exit(3)
        return self.gcn(x, edge_index)


def from_prometheus(query):
    answer = json.loads(fetch(f"http://127.0.0.1:9090/api/v1/query?query={quote(query)}"))
    return [float(series["value"][1]) for series in answer["data"]["result"]]


def test_the_demo_is_healthy_and_exact_and_prometheus_scrapes_it(stack):
    stack.up("gnnserve", "prometheus")
    wait_until(lambda: "Serving until" in stack.compose("logs", "gnnserve"))

    # Only the demo has the model that it trained, so it makes the comparison with plain PyG.
    log = stack.compose("logs", "gnnserve")
    assert float(re.search(r"from PyG on the whole graph: (\S+)", log)[1]) <= 1e-4
    data, _ = load(Dataset.GENERATED, None)
    test_ids = data.test_mask.nonzero().flatten()
    with Client(ADDRESS) as client:
        classes = client.predict(test_ids).outputs.argmax(axis=1)
    assert f"over gRPC: {np.mean(classes == data.y[test_ids].numpy()):.1%}" in log

    assert "<title>gnnserve" in fetch("http://127.0.0.1:8080/")
    [nodes] = json.loads(fetch("http://127.0.0.1:8080/v1/describe"))["node_types"]
    assert nodes["num_nodes"] == data.num_nodes

    wait_until(lambda: from_prometheus('up{job="gnnserve"}') == [1])
    wait_until(lambda: from_prometheus("sum(gnnserve_request_duration_seconds_count) > 200"))

    assert stack.inside("id", "-u") == "10001\n"
    assert stack.inspect("gnnserve")["HostConfig"]["ReadonlyRootfs"]
    # A kernel that was compiled at this start would have been added to the copy.
    stack.inside("diff", "--recursive", "/opt/gnnserve/kernels", "/tmp/kernels")


def test_a_change_outlasts_a_kill_and_the_containers_removal(stack):
    ledger = Ledger(stack.folder / "users.bundle", 500)
    stack.configure(BUNDLE="./users.bundle", GNNSERVE_WRITE_TOKEN="w")
    stack.up("gnnserve")
    for number, stop in enumerate(["kill", "down"]):
        with Client(ADDRESS, token="w") as client:
            client.update(ledger.change(number))
        stack.compose(stop)
        stack.up("gnnserve")
        with Client(ADDRESS) as client:
            assert ledger.changes_in(client) == list(range(number + 1))

    assert "version 2, which takes changes" in stack.inside("gnnserve", "describe")
    snapshot = stack.inside("gnnserve", "snapshot").strip()
    stack.compose("cp", f"gnnserve:{snapshot}", "fetched.bundle")
    _, ids = gnnserve.load_graph(stack.folder / "fetched.bundle")
    assert list(ids[-4:]) == ledger.pair(0) + ledger.pair(1)


def test_both_ways_to_reload_leave_the_restart_policy_on(stack):
    data = directed_graph()

    def repack():
        model = Crashing()
        gnnserve.pack(stack.folder / "users.bundle", model=model, data=data, build=Crashing)
        return oracle(model, data.x, data.edge_index)

    repack()
    stack.configure(BUNDLE="./users.bundle", GNNSERVE_WRITE_TOKEN="w")
    stack.up("gnnserve")
    with Client(ADDRESS, retries=0) as client:
        expected = repack()
        printed = stack.inside("gnnserve", "reload")
        reloaded = client.predict(range(data.num_nodes))
        assert printed == f"Model {reloaded.model_version} is serving\n"
        assert_exact(reloaded.outputs, expected)

        expected = repack()
        stack.inside("sh", "-c", "kill -HUP 1")
        wait_until(lambda: client.describe().model_version != reloaded.model_version)
        assert_exact(client.predict(range(data.num_nodes)).outputs, expected)

        fatal = Change().set_features([0], np.full((1, FEATURES), FATAL_FEATURE))
        with pytest.raises(UnavailableError):
            client.predict([0], assuming=fatal)

    stack.wait_healthy("gnnserve", restarts=1)
    with Client(ADDRESS) as client:
        assert_exact(client.predict(range(data.num_nodes)).outputs, expected)
