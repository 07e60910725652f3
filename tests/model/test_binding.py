"""How a model's inputs and outputs are found."""

import pytest
import torch
from torch import nn
from torch_geometric.nn import GAE, GCN, GCNConv, GraphSAGE, SAGEConv

import gnnserve
from tests.graphs import FEATURES, assert_exact, directed_graph, oracle, with_edge_data
from tests.servers import Served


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
