"""Models that take parameters, and also read the script's global graph."""

from pathlib import Path
from textwrap import dedent

import pytest
import torch

import gnnserve
from gnnserve_client import Change
from tests.graphs import assert_exact, oracle
from tests.scripts import outputs_of, running, write_script
from tests.servers import Served, ServedBundle

GRAPH = """
from tests.graphs import directed_graph, with_edge_data
dataset = [with_edge_data(directed_graph(60, 150), "edge_weight")]
data = dataset[0]
data.y = torch.arange(60) % 3
"""
SCATTERED = """
def weights():
    return data.edge_weight

class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = GraphConv(4, int(data.y.max()) + 1)

    @torch.no_grad()
    def forward(self, x, scale=2):
        return scale * self.conv(x, data.edge_index, weights())

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = SAGEConv(data.num_features, 4), Head()

    def forward(self, features, edge_index):
        return self.head(self.conv(features, edge_index)) + data.x[:, :1]

    def loss(self, out):
        return F.cross_entropy(out, data.y)
"""
INPUTS = {"features": "x"}


def test_every_function_gets_the_live_graph_in_place_of_the_global(tmp_path):
    with running(write_script(tmp_path, GRAPH + SCATTERED)) as script:
        model, data = script.Net(), script.data
        options = {"build": script.Net, "inputs": INPUTS, "state_dir": tmp_path / "state"}
        with Served(model, data, **options) as served:
            assert served.client.describe().plan == "layered"
            served.client.update(
                Change().add_nodes([60], [[1] * 6]).add_edges([60], [5], edge_weight=[3])
            )
            outputs = served.predict(range(61))
            snapshot = Path(served.client.snapshot())
        assert script.data is data
        script.data = data = data.clone()
        data.x = torch.cat([data.x, torch.ones(1, 6)])
        data.edge_index = torch.cat([data.edge_index, torch.tensor([[60], [5]])], dim=1)
        data.edge_weight = torch.cat([data.edge_weight, torch.tensor([3.0])])
        reference = oracle(model, data.x, data.edge_index)
    assert_exact(outputs, reference)
    with ServedBundle(snapshot, plan="subgraph") as served:
        assert_exact(served.predict([5, 60]), reference[[5, 60]])
        assert set(served.client.describe().node_types["node"].attributes) == {"x"}


def test_a_checkpoint_is_packed_with_a_script_that_is_running_or_not(tmp_path):
    text = SCATTERED.replace("data.num_features", "6").replace("int(data.y.max()) + 1", "3")
    path, weights = write_script(tmp_path, GRAPH + text), tmp_path / "weights.pt"
    with running(path) as script:
        model, data = script.Net(), script.data
        reference = oracle(model, data.x, data.edge_index)
        torch.save(model.state_dict(), weights)
        options = {"model": weights, "data": data.clone(), "build": f"{path}:Net", "inputs": INPUTS}
        assert_exact(outputs_of(gnnserve.pack(tmp_path / "a", **options)), reference)
    assert_exact(outputs_of(gnnserve.pack(tmp_path / "b", **options)), reference)


def test_a_small_typed_graph_is_not_taken_for_a_constant(tmp_path):
    text = """
        from tests.typed import BOUGHT, shop_graph
        data = shop_graph()

        class Net(SAGEConv):
            def users(self, x_dict):
                return self((x_dict["item"], x_dict["user"]), data.edge_index_dict[BOUGHT])
    """
    with running(write_script(tmp_path, text)) as script:
        model, data, edge_type = script.Net((7, 5), 2), script.data, script.BOUGHT
        with Served(model, data, method="users") as served:
            change = Change().add_edges([1], [0], edge_type=edge_type, undirected=False)
            outputs = served.predict([0], assuming=change)
    edges = torch.cat([data[edge_type].edge_index, torch.tensor([[1], [0]])], dim=1)
    assert_exact(outputs, oracle(model, (data["item"].x, data["user"].x), edges)[:1])


def test_a_graph_in_an_enclosing_function_is_replaced_too(sage, tmp_path):
    graph = sage[1]

    class Enclosed(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x + graph.x)

    model, args = Enclosed(6, 2), {"in_features": 6, "out_features": 2}
    bundle = gnnserve.pack(tmp_path / "b", model=model, data=graph, build=Enclosed, args=args)
    assert_exact(outputs_of(bundle), oracle(model, graph.x))


def test_a_global_that_holds_another_graph_is_not_replaced(tmp_path):
    with running(write_script(tmp_path, GRAPH + SCATTERED)) as script:
        other = script.data.clone()
        other.edge_index = other.edge_index.flip(0)
        with pytest.raises(gnnserve.ModelError, match=r"^Head reads .*`data.edge_index`"):
            gnnserve.pack(tmp_path / "b", model=script.Net(), data=other, build=script.Net)


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ("data.edge_index", r"(?s)^build reads .*`data.edge_index`.*build=build"),
        ("edges()", r"^edges reads the graph from the global `data`"),
    ],
)
def test_the_error_names_the_function_that_needs_the_graph_to_build(edges, message, tmp_path):
    text = f"""
        def edges(): return data.edge_index
        def build(): return SAGEConv(6, len({edges}))
    """
    with (
        running(write_script(tmp_path, GRAPH + dedent(text))) as script,
        pytest.raises(gnnserve.ModelError, match=message),
    ):
        gnnserve.pack(tmp_path / "b", model=script.build(), data=script.data, build=script.build)
