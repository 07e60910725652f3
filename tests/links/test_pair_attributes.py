"""A decoder may take a pair's own values, and may be a function or a module of its own."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.nn import GAE, MLP, GraphSAGE, RGCNConv

import gnnserve
from gnnserve_client import InvalidRequestError, Links
from tests import typed
from tests.graphs import (
    EDGE_FEATURES,
    FEATURES,
    RELATIONS,
    assert_exact,
    directed_graph,
    with_edge_data,
)
from tests.http.calling import call
from tests.live.mirror import KINDS, Mirror
from tests.servers import Served, ServedBundle, cli

PAIRS = torch.tensor([[7, 3], [0, 1], [7, 3], [119, 119], [1, 0]])
SAGE = {"in_channels": FEATURES, "hidden_channels": 4, "num_layers": 2}


class Relational(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = RGCNConv(FEATURES, 4, RELATIONS)

    def forward(self, x, edge_index, edge_type):
        return self.conv(x, edge_index, edge_type)


class DistMult(nn.Module):
    def __init__(self):
        super().__init__()
        self.relations = nn.Parameter(torch.randn(RELATIONS, 4))

    def forward(self, z, edge_index, edge_type):
        return (z[edge_index[0]] * self.relations[edge_type] * z[edge_index[1]]).sum(dim=1)


def knowledge_model():
    return GAE(Relational(), DistMult())


@pytest.fixture(scope="module")
def knowledge(tmp_path_factory):
    torch.manual_seed(0)
    model = knowledge_model().eval().requires_grad_(False)
    data = with_edge_data(directed_graph(120, 300), "edge_type")
    path = tmp_path_factory.mktemp("knowledge") / "bundle"
    options = {"build": knowledge_model, "method": "encode", "links": "decoder"}
    return model, data, gnnserve.pack(path, model=model, data=data, **options)


def test_distmult_is_exact_under_changes(knowledge, device, tmp_path):
    model, data, path = knowledge
    mirror, rng = Mirror(data), np.random.default_rng(0)
    with ServedBundle(path, state_dir=tmp_path, device=device, max_ids_per_call=6) as served:
        for _ in range(3):
            change = mirror.random_change(rng, KINDS)
            now, ids = mirror.data(), np.array(list(mirror.nodes["node"]))
            z = model.encode(now.x, now.edge_index, now.edge_type)
            index = torch.tensor(rng.integers(len(ids), size=(2, 10)))
            relations = torch.tensor(rng.integers(RELATIONS, size=10))
            for options in ({"assuming": change}, {}):
                if not options:
                    served.client.update(change)
                options["attributes"] = {"edge_type": relations}
                found = served.client.score_links(ids[index.T], **options)
                assert_exact(found.scores, model.decode(z, index, relations).numpy())
                # The same source is asked about under each relation.
                options["attributes"] = {"edge_type": [0, 1, 2]}
                top = served.client.top_links([ids[0]] * 3, 2, exclude_existing=False, **options)
                every = (z[0] * model.decoder.relations) @ z.T
                assert_exact(top.scores, every.topk(2).values.numpy())


def test_every_way_of_asking_takes_the_attributes(knowledge):
    model, data, path = knowledge
    z = model.encode(data.x, data.edge_index, data.edge_type)
    score = pytest.approx(float(model.decode(z, PAIRS[:1].T, torch.tensor([2]))), abs=1e-4)
    two = {"edge_type": 2}
    with ServedBundle(path, http_port=0) as served:
        client = served.client
        found = client.score_links(
            [(999, 3), (7, 3)], attributes={"edge_type": [0, 2]}, missing="nan"
        )
        assert found.scores[1] == score
        assert client.predict_many([Links([(7, 3)], attributes=two)] * 2)[1].scores[0] == score
        assert client.explain_link(7, 3, attributes=two).output == score
        assert call(served, "score_links", sources=[7], targets=[3], attributes=two)["scores"] == [
            score
        ]
        options = "--attributes", json.dumps(two), "--json", "--address", served.address
        assert json.loads(cli("links", 7, 3, *options).stdout)["scores"] == [score]
        [link_type] = client.describe().link_types.values()
        assert link_type.attributes["edge_type"].dtype == "int64"


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        (None, r"needs edge_type: .* int64\[\]"),
        ({"edge_type": 3}, "rows 0 to 2"),
        ({"edge_type": -1}, "rows 0 to 2"),
        ({"edge_type": 0.5}, "no int64"),
        ({"edge_type": [[0, 1]]}, "has shape"),
        ({"edge_type": [0, 1]}, "2 rows, for 1 pairs"),
        ({"edge_type": 0, "amount": 1}, "takes only 'edge_type'"),
        ([0], "must be a dict"),
    ],
)
def test_bad_attributes_are_refused(knowledge, attributes, message):
    with ServedBundle(knowledge[2]) as served, pytest.raises(InvalidRequestError, match=message):
        served.client.score_links([(7, 3)], attributes=attributes)


class LinkPredictor(nn.Module):
    def __init__(self, widths, dropout):
        super().__init__()
        self.lins = nn.ModuleList(map(nn.Linear, widths, widths[1:]))
        self.norm, self.dropout, self.act = nn.BatchNorm1d(widths[0]), dropout, F.gelu

    def forward(self, x_i, x_j):
        x = self.norm(x_i * x_j)
        for lin in self.lins[:-1]:
            x = F.dropout(self.act(lin(x)), self.dropout, self.training)
        return torch.sigmoid(self.lins[-1](x))


class Payment(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mlp = MLP([8 + width, 8, 2])

    def forward(self, payer, payee, details):
        return self.mlp(torch.cat([payer, details, payee], dim=1))


def distance(z_src, z_dst):
    return (z_src - z_dst).norm(dim=1)


def weighted(model, z, index, edge_attr=None):
    scores = (z[index[0]] * z[index[1]]).sum(dim=1) * model.num_layers
    return scores if edge_attr is None else scores + edge_attr.sum(dim=1)


def predictor():
    module = LinkPredictor([4, 8, 1], 0.5)
    module(torch.randn(9, 4), torch.randn(9, 4))  # so that the norm has statistics of its own
    return module


ROWS = torch.rand(len(PAIRS), EDGE_FEATURES)
DECODERS = {
    "module": (predictor, {}, lambda it, model, a, b: it.eval()(a, b)[:, 0]),
    "function": (lambda: distance, {}, lambda it, model, a, b: it(a, b)),
    "optional": (lambda: weighted, {}, lambda it, model, a, b: 2 * (a * b).sum(dim=1)),
    "of-the-data": (
        lambda: weighted,
        {"edge_attr": ROWS},
        lambda it, model, a, b: 2 * (a * b).sum(dim=1) + ROWS.sum(dim=1),
    ),
    "guessed": (
        lambda: Payment(EDGE_FEATURES),
        {"details": ROWS},
        lambda it, model, a, b: it.eval()(a, b, ROWS),
    ),
}


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", DECODERS)
def test_a_separate_decoder_is_packed_and_survives_a_snapshot(name, device, tmp_path):
    make, attributes, reference = DECODERS[name]
    model, decoder = GraphSAGE(**SAGE).eval(), make()
    data = with_edge_data(directed_graph(120, 300), "edge_attr")
    options = {"build": GraphSAGE, "args": SAGE, "links": decoder}
    path = gnnserve.pack(tmp_path / "b", model=model, data=data, **options)
    with Served(model, data, state_dir=tmp_path / "s", device=device, **options) as served:
        found = [served.client.score_links(PAIRS, attributes=attributes).scores]
        snapshot = served.client.snapshot()
    for bundle in (path, snapshot):
        with ServedBundle(bundle, device=device) as served:
            found.append(served.client.score_links(PAIRS, attributes=attributes).scores)
    assert not isinstance(decoder, nn.Module) or decoder.training  # The user's own is untouched.
    with torch.no_grad():
        z = model(data.x, data.edge_index)
        for scores in found:
            assert_exact(scores, reference(decoder, model, *z[PAIRS.T]).numpy())


def two_values(z_src, amount, z_dst, channel):
    return (z_src * z_dst).sum(dim=1) * amount + channel[:, 1]


def test_examples_say_what_pack_cannot_tell(sage):
    model, data, z = sage
    with pytest.raises(gnnserve.ModelError, match="link_attributes="):
        Served(model, data, links=two_values)
    with pytest.raises(gnnserve.ModelError, match=r"has \['fee'\], but the decoder takes"):
        Served(model, data, links=two_values, link_attributes={"fee": [1.0]})
    values = {"amount": [2.0], "channel": [[0, 1]]}
    with Served(model, data, links=two_values, link_attributes=values) as served:
        found = served.client.score_links([(7, 3)], attributes=values)
    assert_exact(found.scores, np.array([2 * z[7] @ z[3] + 1]))


def test_a_part_of_the_model_may_be_given_as_itself(knowledge):
    model, data, _ = knowledge
    with Served(model, data, method="encode", links=model.decoder) as served:
        assert [it.decoder for it in served.client.describe().link_types.values()] == ["decoder"]


class ByRelation(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterDict({it: torch.randn(3) for it in ("buys", "knows")})

    def forward(self, z_src, z_dst, relation):
        return (z_src * self.weights[relation] * z_dst).sum(dim=1)


def test_a_typed_decoder_is_told_its_relation():
    data, decoder = typed.shop_graph(), ByRelation().requires_grad_(False)
    model = typed.sage(data.metadata()).eval()
    z = {name: it.detach() for name, it in model(data.x_dict, data.edge_index_dict).items()}
    with Served(model, data, links=decoder) as served:
        assert set(served.client.describe().link_types) == {typed.BUYS, typed.KNOWS}
        for _, relation, target in (typed.BUYS, typed.KNOWS):
            expected = decoder(z["user"][7:8], z[target][3:4], relation).numpy()
            assert_exact(served.client.score_links([(7, 3)], relation).scores, expected)


def test_a_decoder_that_a_bundle_cannot_hold_is_refused(sage, tmp_path):
    decoder = predictor()
    decoder.lins[0].rng = np.random.default_rng()
    options = {"model": GraphSAGE(**SAGE), "build": GraphSAGE, "args": SAGE, "links": decoder}
    with pytest.raises(gnnserve.ModelError, match=r"links\.lins\.0\.rng is a Generator"):
        gnnserve.pack(tmp_path / "b", data=sage[1], **options)
