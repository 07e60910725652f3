"""Every `.without` equals plain PyG on the edited graph."""

import copy
from functools import partial

import numpy as np
import pytest
import torch

from gnnserve.explaining.trials import Trials
from gnnserve_client import Change
from tests.explaining.edited import assert_explained, of_node
from tests.graphs import assert_exact, oracle
from tests.live.mirror import KINDS, STREAM_KINDS, Mirror, accepted_by
from tests.live.slowed import Brake, Slowed
from tests.plans.test_architectures import outputs_after_changes
from tests.servers import Served
from tests.streams.timed import Decaying, outputs_of, timed_graph
from tests.typed import TYPED
from tests.zoo import ZOO

QUICK = {"gcn", "graph-norm", "to-hetero"}


def marked(names):
    return [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in names]


def assert_explains(served, data, outputs_on, monkeypatch, node_type="node", kinds=KINDS):
    """Explain a hub and a plain node, on copies and as what-ifs, and then under a change."""
    mirror, client = Mirror(data), served.client

    def check(id, **options):
        explanation = client.explain(id, node_type, top=3, **options)
        assert_explained(explanation, mirror, of_node(outputs_on, id, node_type))
        return explanation

    described = client.describe()
    may_lose_edges = any("remove_edges" in it.accepts for it in described.edge_types.values())
    assert bool(check(0).edges) == (may_lose_edges and described.hops != 0)
    check(7)
    change = mirror.random_change(np.random.default_rng(0), kinds, accepted_by(client))
    id = list(mirror.nodes[node_type])[5]
    check(id, assuming=change)
    monkeypatch.setattr("gnnserve.explaining.trials._MIN_COPIES", 10**9)
    monkeypatch.setattr("gnnserve.explaining.candidates.SMALL", 16)
    check(id, assuming=change)
    client.update(change)
    check(id)


@pytest.mark.parametrize("name", marked(ZOO))
def test_every_architecture(name, tmp_path, monkeypatch):
    case = ZOO[name]
    model, data = case.make()
    with Served(model, data, method=case.method, state_dir=tmp_path) as served:
        assert_explains(served, data, partial(outputs_after_changes, case, model), monkeypatch)


@pytest.mark.parametrize("name", marked(name for name in TYPED if name != "tables-of-equal-types"))
def test_graphs_with_types(name, tmp_path, monkeypatch):
    case = TYPED[name]
    model, data, reference = case.make()

    def outputs_on(mirror):
        other = copy.deepcopy(model).eval()
        if name == "tables":
            other.people.weight.data = other.people.weight.data[mirror.packed_rows("user")]
        return case.outputs(other, mirror.data())

    with Served(model, data, state_dir=tmp_path) as served:
        assert_explains(served, data, outputs_on, monkeypatch, next(iter(reference)))


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "options",
    [{}, {"compile": False}, {"plan": "subgraph"}, {"plan": "whole"}, {"answer_cache": False}],
    ids=str,
)
def test_every_plan_with_keys_and_a_clock(options, device, tmp_path, monkeypatch):
    torch.manual_seed(0)
    model, data = Decaying().eval(), timed_graph()
    with Served(model, data, state_dir=tmp_path, device=device, **options) as served:

        def outputs_on(mirror):
            return outputs_of(model, mirror.data())

        assert_explains(served, data, outputs_on, monkeypatch, kinds=KINDS + STREAM_KINDS)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("links", ["decode", "dot", "cosine"])
@pytest.mark.parametrize("on_copies", [True, False])
def test_link_scores(links, on_copies, sage, device, monkeypatch):
    if not on_copies:
        monkeypatch.setattr("gnnserve.explaining.trials._MIN_COPIES", 10**9)
    model, mirror = Slowed(Brake()), Mirror(sage[1])
    decode = {
        "decode": model.decode,
        "dot": lambda a, b: (a * b).sum(1),
        "cosine": torch.cosine_similarity,
    }[links]

    def score_on(pair, mirror):
        data = mirror.data()
        z = torch.from_numpy(oracle(model, data.x, data.edge_index))
        return decode(z[[pair[0]]], z[[pair[1]]]).detach()

    with Served(model, sage[1], links=links, device=device) as served:
        for pair in ((9, 7), (7, 7), (0, 3)):
            explanation = served.client.explain_link(*pair, top=4)
            assert len(explanation.edges) == len(explanation.features) == 4
            assert_explained(explanation, mirror, partial(score_on, pair))


def test_a_small_neighbourhood_gives_the_very_strongest_edges_in_few_passes(sage, monkeypatch):
    model, data = Slowed(Brake()), sage[1]  # In a GCN, even edges beyond the last hop matter.
    every = torch.arange(data.num_edges)
    outputs = [oracle(model, data.x, data.edge_index[:, every != edge])[7] for edge in every]
    monkeypatch.delattr(Trials, "_as_what_if")
    with Served(model, data) as served:
        explanation = served.client.explain(7, column=1, top=8)
    effects = np.sort(np.abs(np.array(outputs)[:, 1] - explanation.output))[::-1]
    assert explanation.tried_every_edge and effects[7] > 0
    assert_exact(np.abs([it.without - explanation.output for it in explanation.edges]), effects[:8])


def test_the_mean_follows_the_graph(sage, tmp_path):
    x = sage[1].x.clone()
    with Served(*sage[:2], state_dir=tmp_path, compact_after=2, allow_nan=True) as served:
        for row, value in enumerate((1000.0, -500.0, float("nan"), 7.0), 390):
            for effect in served.client.explain(7).features:
                assert_exact(np.float64(effect.mean), x[:, effect.column].nanmean().numpy())
            x[row] = value
            served.client.update(Change().set_features([row], x[[row]]))
