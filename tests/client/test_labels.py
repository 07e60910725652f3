import pytest
import torch
from torch_geometric.data import Data

from gnnserve_client import InvalidRequestError
from tests.servers import Served


class Echo(torch.nn.Module):
    def forward(self, x):
        return x


def predict(rows, **options):
    with Served(Echo(), Data(x=torch.tensor(rows), num_nodes=len(rows)), **options) as served:
        return served.client.predict(range(len(rows)))


def test_without_names_a_label_is_a_column():
    assert predict([[0.0, 2.0], [9e9, -9e9]]).labels == [1, 0]


def test_sigmoid_gives_each_node_a_list_of_labels():
    prediction = predict(
        [[2.0, -1.0, 0.5], [-3.0, -1.0, -2.0]], classes=list("abc"), activation="sigmoid"
    )
    assert prediction.labels == [["a", "c"], []]
    assert prediction.top_k(1) == [
        [("a", pytest.approx(0.8808, abs=1e-4))],
        [("b", pytest.approx(0.2689, abs=1e-4))],
    ]


@pytest.mark.parametrize("rows", [[2.0, -1.0], [[2.0], [-1.0]]])
def test_one_sigmoid_score_decides_between_two_classes(rows):
    prediction = predict(rows, classes=["fine", "fraud"], activation="sigmoid")
    assert prediction.outputs.tolist() == rows
    assert prediction.labels == ["fraud", "fine"]
    assert prediction.top_k(1)[0] == [("fraud", pytest.approx(0.8808, abs=1e-4))]


def test_a_regression_has_no_labels():
    with pytest.raises(InvalidRequestError, match="not class scores"):
        predict([2.0, -1.0]).top_k(1)
