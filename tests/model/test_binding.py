"""How a model's inputs and outputs are found."""

import warnings

import pytest
import torch
from torch import nn
from torch_geometric.nn import GAE, GCN, GCNConv, GraphSAGE, SAGEConv, to_hetero

import gnnserve
from tests.graphs import FEATURES, assert_exact, directed_graph, oracle, with_edge_data
from tests.scripts import outputs_of
from tests.servers import Served
from tests.typed import shop_graph


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = GCNConv(FEATURES, 4)

    def forward(self, features, links, batch):
        hidden = self.conv(features, links)
        return {"logits": hidden[:, :2], "pooled": hidden.sum(dim=0)}

    def pair(self, x, edge_index):
        return x, self.conv(x, edge_index)


NAMED = {"features": "x", "links": "edge_index", "batch": None}


def embed(model, data):
    return model.conv(data.x, data.edge_index) * data.scale


def answers(model, data, **options):
    with Served(model, data, **options) as served:
        return served.predict(range(data.num_nodes))


@pytest.mark.slow
def test_inputs_method_and_output_pick_what_is_served():
    model, data = Net(), directed_graph().update({"scale": 2, "notes": object()})
    autoencoder = GAE(model.conv)
    hidden = oracle(model.conv, data.x, data.edge_index)
    assert_exact(answers(model, data, inputs=NAMED, output="logits"), hidden[:, :2])
    assert_exact(answers(model, data, method="pair", output=1), hidden)
    assert_exact(answers(model, data, method="conv"), hidden)
    assert_exact(answers(model, data, method=embed), 2 * hidden)
    assert_exact(answers(autoencoder, data, method="encode"), hidden)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"needs features, links, batch, but data has only edge_index, x\. Pass inputs="),
        ({"inputs": NAMED}, r"returned a dict.*\['logits', 'pooled'\]"),
        ({"inputs": NAMED, "output": "pooled"}, r"shape \[4\] for 400 nodes"),
        ({"inputs": NAMED | {"links": "edges"}}, "binds links to 'edges'"),
        ({"inputs": NAMED | {"mask": None}}, "names 'mask'"),
        ({"inputs": NAMED | {"features": ["x", "x"]}}, "one attribute's name.*method=embed"),
        ({"method": "conv.reset_parameters"}, "takes no input"),
        ({"inputs": NAMED | {"links": "x"}}, "failed on its own graph"),
        ({"method": "encode"}, "no attribute 'encode'"),
        ({"method": "conv", "classes": ["a", "b"]}, r"2 classes.*shape \[4\]"),
        ({"method": "conv", "activation": "relu"}, "'softmax' or 'sigmoid'"),
    ],
)
def test_a_wrong_binding_is_explained(options, message):
    with pytest.raises(gnnserve.ModelError, match=message):
        Served(Net(), directed_graph(), **options)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ["edge_attr", "distance"])
def test_an_unused_edge_attribute_is_asked_about_and_not_guessed(name):
    data = directed_graph()
    data[name] = weights = torch.rand(data.num_edges)
    model = GCN(FEATURES, 4, 2)
    with pytest.raises(gnnserve.ModelError, match=f'inputs={{"edge_weight": "{name}"}}'):
        Served(model, data)
    for bound, given in ((name, weights), (None, None)):
        reference = oracle(model, data.x, data.edge_index, given)
        assert_exact(answers(model, data, inputs={"edge_weight": bound}), reference)


def test_an_edge_attribute_that_could_change_nothing_raises_no_question():
    model, data = GraphSAGE(FEATURES, 4, 2), with_edge_data(directed_graph(), "edge_attr")
    assert_exact(answers(model, data), oracle(model, data.x, data.edge_index))


def test_only_the_fields_that_a_model_reads_are_kept():
    data = directed_graph().update({"y": torch.zeros(400), "scale": torch.ones(400, 1)})
    with Served(Net(), data, method=embed) as served:
        assert set(served.client.describe().node_types["node"].attributes) == {"x", "scale"}


def table_itself(model, data):
    return model.weight


def test_an_embedding_table_can_be_served_as_it_is():
    model = nn.Embedding(400, 3)
    assert_exact(
        answers(model, directed_graph(), method=table_itself), model.weight.detach().numpy()
    )


def test_a_lazy_layer_that_never_ran_is_refused():
    with pytest.raises(gnnserve.ModelError, match="has never run"):
        Served(SAGEConv(-1, 4), directed_graph())


def test_a_float64_model_answers_in_float64():
    model, data = GraphSAGE(FEATURES, 4, 2).double(), directed_graph()
    reference = oracle(model, data.x.double(), data.edge_index)
    assert abs(answers(model, data) - reference).max() < 1e-12


class Table(nn.Embedding):
    def forward(self, batch=None):
        return self.weight if batch is None else self.weight[batch]

    def annotated(self, batch: torch.Tensor | None = None):
        return self(batch)


@pytest.mark.parametrize(
    ("options", "is_reversed"),
    [
        ({"inputs": {"batch": "n_id"}}, False),
        ({"inputs": {"batch": "rank"}}, True),
        ({"inputs": {"batch": None}}, False),
        ({"method": "annotated"}, False),
    ],
)
def test_a_lone_parameter_called_batch_need_not_be_the_data(options, is_reversed, tmp_path):
    model, data = Table(400, 2), directed_graph().update({"rank": torch.arange(400).flip(0)})
    args = {"num_embeddings": 400, "embedding_dim": 2}
    bundle = gnnserve.pack(
        tmp_path / "b", model=model, data=data, build=Table, args=args, **options
    )
    assert_exact(outputs_of(bundle), oracle(model, data.rank if is_reversed else None))


def test_an_optional_parameter_that_is_bound_by_its_name_alone_gets_a_warning(tmp_path):
    model, data = GCNConv(FEATURES, 2), with_edge_data(directed_graph(), "edge_weight")
    weighted = oracle(model, data.x, data.edge_index, data.edge_weight)

    def pack(**options):
        args = {"in_channels": FEATURES, "out_channels": 2}
        gnnserve.pack(tmp_path / "b", model=model, data=data, build=GCNConv, args=args, **options)
        return outputs_of(tmp_path / "b")

    with pytest.warns(UserWarning, match='inputs={"edge_weight": None}') as caught:
        assert_exact(pack(), weighted)
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*edge_weight")
        assert_exact(pack(expect=weighted), weighted)
        assert_exact(pack(inputs={"edge_weight": "edge_weight"}), weighted)
        assert_exact(pack(inputs={"edge_weight": None}), oracle(model, data.x, data.edge_index))
        data.edge_weight.fill_(1)
        pack()


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = SAGEConv((-1, -1), 2)

    def forward(self, x, edge_index):
        return nn.functional.dropout(self.conv(x, edge_index), training=self.training)


def typed_dropping(metadata):
    return to_hetero(Dropping(), metadata)


@pytest.mark.filterwarnings("ignore:Found function 'dropout'")
@pytest.mark.parametrize("was_training", [True, False])
def test_a_dropout_that_to_hetero_froze_is_explained(was_training, tmp_path):
    data = shop_graph()
    model = to_hetero(Dropping().train(was_training), data.metadata())
    model(data.x_dict, data.edge_index_dict)
    with pytest.raises(gnnserve.ModelError, match=r"to_hetero.*torch\.nn\.Dropout"):
        gnnserve.pack(tmp_path / "b", model=model, data=data, build=typed_dropping)
