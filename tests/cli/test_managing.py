"""`gnnserve describe`, `reload` and `snapshot`."""

import json
import os

import torch
from torch_geometric.nn import GCN

import gnnserve
from gnnserve_client import Change
from tests.graphs import FEATURES, assert_exact, oracle
from tests.servers import ServedBundle, cli


def test_describe_prints_a_summary_or_every_field(sage, sage_server):
    description = sage_server.client.describe()
    lines = [
        each.split(None, 1) for each in cli("describe", sage_server.address).stdout.splitlines()
    ]
    assert ["model", description.model_version] in lines
    assert ["graph", "version 0, which is read-only"] in lines
    assert ["nodes", "node: 400 with integer ids; x float32[6]; outputs [3]"] in lines

    fields = json.loads(cli("describe", "--json", "--address", sage_server.address).stdout)
    assert (fields["plan"], fields["hops"]) == ("layered", 2)
    assert fields["node_types"]["node"]["output"]["classes"] == ["a", "b", "c"]
    [edges] = fields["edge_types"]
    assert (tuple(edges["type"]), edges["num_edges"]) == (
        *description.edge_types,
        sage[1].num_edges,
    )


def test_a_snapshot_is_retrained_and_reloaded_with_the_servers_own_variables(sage, tmp_path):
    options = {
        "build": GCN,
        "args": {"in_channels": FEATURES, "hidden_channels": 4, "num_layers": 1},
    }
    bundle = gnnserve.pack(tmp_path / "b", model=GCN(**options["args"]), data=sage[1], **options)
    env = os.environ | {"GNNSERVE_READ_TOKEN": "r", "GNNSERVE_WRITE_TOKEN": "w"}
    flags = {"read_token": "r", "write_token": "w", "client": {"token": "w"}}
    with ServedBundle(bundle, state_dir=tmp_path / "state", **flags) as served:
        served.client.update(Change().set_features([0], torch.ones(1, FEATURES)))
        data, ids = gnnserve.load_graph(cli("snapshot", served.address, env=env).stdout.strip())
        assert data.x[0].tolist() == [1] * FEATURES
        gnnserve.pack(bundle, model=(model := GCN(**options["args"])), data=data, **options)

        refused = cli("reload", served.address, env=os.environ | {"GNNSERVE_READ_TOKEN": "r"})
        assert refused.returncode == 1
        assert "needs the write token" in refused.stderr
        reloaded = cli("reload", served.address, env=env)
        assert reloaded.stdout == f"Model {served.client.describe().model_version} is serving\n"
        assert_exact(served.predict(ids), oracle(model, data.x, data.edge_index))
