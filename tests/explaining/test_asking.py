"""What an explanation says, what it refuses, and how it shares the server."""

import json
import threading

import numpy as np
import pytest
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GCN, GraphSAGE, SAGEConv, to_hetero

import gnnserve
from gnnserve.errors import DataError
from gnnserve.explaining.trials import Trials
from gnnserve_client import Change, DeadlineExceededError, InvalidRequestError, UnknownNodeError
from tests.explaining.edited import assert_explained, of_node
from tests.graphs import FEATURES, assert_exact, oracle
from tests.live.mirror import KINDS, Mirror
from tests.live.slowed import Brake
from tests.servers import Served, ServedBundle, cli
from tests.streams.summing import Summing, payments
from tests.waiting import PATIENCE_SECONDS, wait_until


def test_it_gives_facts_about_payments(connect):
    options = {"ids": list("abcde"), "edge_keys": list("wxyz"), "feature_names": ["risk", "age"]}
    data = payments()
    data.x[1, 0] = 5
    with Served(Summing(), data, **options) as served:
        explanation = connect(served.address).explain("b")
        own = served.client.explain("b", column=0, top=1)
    assert (explanation.column, explanation.output) == (1, 7)
    assert [(it.key, it.without) for it in explanation.edges] == [("y", 3), ("x", 5), ("w", 6)]
    first = explanation.edges[0]
    assert (first.source, first.target, first.edge_type) == ("a", "b", ("node", "to", "node"))
    assert first.attributes == {"amount": 4}
    assert [vars(it) for it in own.features] == [
        {"id": "b", "node_type": "node", "attribute": "x", "column": 0, "name": "risk"}
        | {"value": 5, "mean": 1, "without": 1}
    ]


def test_a_node_with_no_edges_has_only_its_own_features(sage_server):
    explanation = sage_server.client.explain(399)
    assert not explanation.edges and explanation.tried_every_edge
    assert {it.id for it in explanation.features} == {399} and explanation.tried_every_feature
    assert [it.name for it in explanation.features] == [None] * FEATURES


class Two(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = SAGEConv(-1, 4), SAGEConv(-1, 2)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).tanh(), edge_index)


@pytest.mark.parametrize("has_keys", [True, False])
def test_an_edge_can_go_together_with_its_way_back(has_keys):
    torch.manual_seed(0)
    data, index = HeteroData(), torch.tensor([[0, 0, 0, 1, 2], [0, 0, 1, 0, 1]])
    data["user"].x, data["item"].x = torch.randn(3, 2), torch.randn(2, 2)
    buys, bought = ("user", "buys", "item"), ("item", "rev_buys", "user")
    data[buys].edge_index, data[bought].edge_index = index, index.flip(0)
    model = to_hetero(Two(), data.metadata())
    model(data.x_dict, data.edge_index_dict)
    with Served(model, data, edge_keys={buys: range(5)} if has_keys else None) as served:
        explanation = served.client.explain(0, "user", column=0, undirected=True)
    rest = [index[:, torch.arange(5) != edge] for edge in range(5)]
    outputs = [model(data.x_dict, {buys: it, bought: it.flip(0)})["user"][0, 0] for it in rest]
    withouts = sorted(it.without for it in explanation.edges)
    assert_exact(np.array(withouts), np.sort(torch.stack(outputs).detach()))


def test_parallel_edges_pair_off_by_their_attributes_and_then_in_order():
    torch.manual_seed(0)
    model, x = GCN(2, 4, 2, 2, normalize=False), torch.randn(2, 2).abs()
    index = torch.tensor([[1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1]])
    weights = torch.tensor([1.0, 5, 2, 3, 5, 1])
    data = Data(x=x, edge_index=index, edge_weight=weights)
    with Served(model, data, inputs={"edge_weight": "edge_weight"}) as served:
        explanation = served.client.explain(0, column=0, undirected=True)
    assert len(explanation.edges) == 3
    for effect in explanation.edges:
        weight = float(effect.attributes["edge_weight"])
        kept = ~torch.isin(weights, torch.tensor([2, 3] if weight in (2, 3) else [weight]))
        expected = model(x, index[:, kept], weights[kept])[0, 0].item()
        assert effect.without == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("degree", [3000, 30_000])
def test_at_a_hub_it_finds_the_one_neighbour_that_matters_in_few_trials(degree, monkeypatch):
    torch.manual_seed(0)
    model, x = GraphSAGE(4, 8, 2, 2), torch.randn(degree + 1, 4)
    x[1234] *= 3000
    spokes = torch.stack([torch.arange(1, degree + 1), torch.zeros(degree, dtype=torch.int64)])
    data = Data(x=x, edge_index=torch.cat([spokes, spokes.flip(0)], dim=1))
    tried, run = [], Trials.run
    monkeypatch.setattr(Trials, "run", lambda *given: tried.extend(given[1]) or run(*given))
    with Served(model, data) as served:
        explanation = served.client.explain(0, top=8)
    assert (explanation.edges[0].source, explanation.edges[0].target) == (1234, 0)
    assert 1234 in [it.id for it in explanation.features]
    assert len(tried) == 64 and not explanation.tried_every_edge
    rest = data.edge_index[:, data.edge_index[0] != 1234]
    reference = oracle(model, x, rest)[0, explanation.column]
    assert_exact(np.float64(explanation.edges[0].without), reference)


@pytest.fixture
def brake(monkeypatch):
    """Make each trial a slow what-if, until the brake is released."""
    brake, as_what_if = Brake(), Trials._as_what_if
    brake.applied = True
    brake.count = 0

    def slowed(*arguments):
        brake()
        brake.count += 1
        return as_what_if(*arguments)

    monkeypatch.setattr("gnnserve.explaining.trials._MIN_COPIES", 10**9)
    monkeypatch.setattr(Trials, "_as_what_if", slowed)
    yield brake
    brake.released.set()


@pytest.mark.parametrize("assumes", [False, True])
def test_writes_and_reads_pass_it_and_it_stays_at_its_version(sage, brake, assumes, pool, tmp_path):
    def outputs_on(mirror):
        data = mirror.data()
        return {"node": oracle(sage[0], data.x, data.edge_index)}

    mirror, rng = Mirror(sage[1]), np.random.default_rng(0)
    before = mirror.copy()
    change = before.random_change(rng, ["add_edges", "set_features"]) if assumes else None
    with Served(*sage[:2], state_dir=tmp_path, client={"timeout": PATIENCE_SECONDS}) as served:
        explaining = pool.submit(served.client.explain, 0, top=200, assuming=change)
        assert brake.felt.wait(PATIENCE_SECONDS)
        for _ in range(3):
            served.client.update(mirror.random_change(rng, KINDS))
            mirror.assert_served(served.client, outputs_on(mirror))
        assert not explaining.done()
        brake.released.set()
        explanation = explaining.result()
    assert explanation.graph_version == 0
    del explanation.edges[12:], explanation.features[12:]
    assert_explained(explanation, before, of_node(outputs_on, 0))


def test_it_stops_at_its_deadline(sage, brake):
    with Served(*sage[:2], client={"retries": 0}) as served:
        with pytest.raises(DeadlineExceededError):
            served.client.explain(0, top=200, timeout=1)
        wait_until(lambda: not served.metric("gnnserve_queue_nodes"))
        served.predict([1], assuming=Change().add_edges([2], [1]))
        count = brake.count
        threading.Event().wait(0.2)
    assert brake.count == count < 100


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"column": 3}, "columns are 0 to 2"),
        ({"column": -1}, "column must be a whole number from 0"),
        ({"top": 0}, "top must be a whole number from 1"),
        ({"top": 1001}, "at most 1,000"),
        ({"id": [1, 2]}, "is a list, not an integer or text"),
        ({"id": "a"}, "has integer ids"),
        ({"node_type": "user"}, "node_type is 'user'"),
    ],
)
def test_a_faulty_question_is_refused(sage_server, arguments, message):
    with pytest.raises(InvalidRequestError, match=message):
        sage_server.client.explain(**{"id": 1} | arguments)


def test_an_unknown_id_is_named(sage):
    with Served(*sage[:2], links="dot") as served:
        for ask, unknown in (
            (lambda: served.client.explain(900), 900),
            (lambda: served.client.explain_link(1, 901), 901),
            (lambda: served.client.explain(1, assuming=Change().add_edges([1], [902])), 902),
        ):
            with pytest.raises(UnknownNodeError, match=str(unknown)) as raised:
                ask()
            assert raised.value.ids == [unknown]


def test_names_come_from_a_table_and_last_through_a_snapshot(tmp_path):
    (tmp_path / "nodes.csv").write_text('id,Risk,v\na,9,"[1,2]"\nb,1,"[3,4]"\nc,2,"[5,6]"\n')
    (tmp_path / "edges.csv").write_text("from,to,amount\na,b,1\nb,c,2\n")
    files = {"nodes": tmp_path / "nodes.csv", "edges": tmp_path / "edges.csv"}
    data, ids = gnnserve.read_graph(**files, edge_attributes="amount", dtype="float32")
    bundle = gnnserve.pack(tmp_path / "bundle", model=Summing(), data=data, ids=ids, build=Summing)
    with ServedBundle(bundle, state_dir=tmp_path / "state") as served:
        assert served.client.explain("a").features[0].name == "Risk"
        assert served.client.get_nodes(["a"]).feature_names == ["Risk", "v[0]", "v[1]"]
        later, _ = gnnserve.load_graph(served.client.snapshot())
    assert later.feature_names == ["Risk", "v[0]", "v[1]"]


def test_names_that_do_not_fit_are_refused_if_given_and_dropped_if_found():
    with pytest.raises(DataError, match="a name for each of 2 columns"):
        Served(Summing(), payments(), feature_names=["risk"])
    with Served(Summing(), payments().update({"feature_names": ["risk"]})) as served:
        assert served.client.get_nodes([0]).feature_names == []


def test_the_command_prints_it():
    options = {"ids": ["[bold]a", *"bcde"], "edge_keys": list("wxyz"), "classes": ["own", "paid"]}
    with Served(Summing(), payments(), links="dot", **options) as served:
        address = "--address", served.address
        printed = cli("explain", "b", *address)
        as_json = json.loads(cli("explain", "b", "--top", 1, "--json", *address).stdout)
        link = json.loads(cli("explain", "b", "--target", "c", "--json", *address).stdout)
        unknown = cli("explain", "z", *address)
        half_a_link = cli("explain", "b", "--edge-type", "to", *address)
    assert half_a_link.returncode == 2 and "needs --target" in half_a_link.stderr
    lines = [" ".join(line.split()) for line in printed.stdout.splitlines()]
    assert "b: the output for paid is 7, at graph version 0" in lines
    assert "[bold]a b y 3 -4" in lines
    assert [(edge["key"], edge["without"]) for edge in as_json["edges"]] == [("y", 3)]
    assert (link["output"], link["edges"][0]["without"]) == (56, 0)
    assert unknown.returncode == 1 and "not in the graph: 'z'" in unknown.stderr
