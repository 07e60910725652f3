import csv
import json

import pytest
import torch
from pyarrow.parquet import read_table
from torch_geometric.data import Data

import gnnserve
from gnnserve_client import InvalidRequestError
from tests.servers import Served, ServedBundle, cli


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


class Head(torch.nn.Module):
    """A linear layer, and then one of the ways in which people end a classifier."""

    def __init__(self, width, end):
        super().__init__()
        self.linear, self.end = torch.nn.Linear(2, width), end

    def forward(self, x):
        z = self.linear(x)
        return {
            "sigmoid": lambda: z.sigmoid().squeeze(1),
            "by hand": lambda: 1 / (1 + torch.exp(-z)),
            "softmax": lambda: z.softmax(dim=1),
            "exp": lambda: z.log_softmax(dim=1).exp(),
            "column": lambda: torch.cat([torch.zeros_like(z), z], dim=1).softmax(dim=1)[:, 1],
            "log_softmax": lambda: z.log_softmax(dim=1),
            "logits": lambda: z,
        }[self.end]()


POINTS = Data(x=torch.randn(50, 2, generator=torch.Generator().manual_seed(0)))


def head(width, end):
    torch.manual_seed(0)
    return Head(width, end)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("end", "width", "activation"),
    [
        ("sigmoid", 1, "sigmoid"),
        ("by hand", 1, "sigmoid"),
        ("column", 1, "sigmoid"),
        ("sigmoid", 3, "sigmoid"),
        ("softmax", 3, "softmax"),
        ("exp", 3, "softmax"),
        ("log_softmax", 3, "softmax"),
    ],
)
def test_a_model_that_applies_its_activation_has_the_labels_of_its_logits(
    end, width, activation, tmp_path, caplog
):
    options = {"classes": list("abc")[: max(width, 2)], "activation": activation}
    with Served(head(width, "logits"), POINTS, **options) as served:
        wanted = served.client.predict(range(50))
    assert not caplog.text
    args = {"width": width, "end": end}
    gnnserve.pack(tmp_path, model=head(**args), data=POINTS, build=Head, args=args, **options)
    assert caplog.text.count("already probabilities") == (end != "log_softmax")
    with ServedBundle(tmp_path) as served:
        prediction = served.client.predict(range(50))
    assert len(set(map(str, wanted.labels))) > 1
    assert prediction.labels == wanted.labels
    assert prediction.top_k(2) == [
        [(label, pytest.approx(chance, abs=1e-5)) for label, chance in row]
        for row in wanted.top_k(2)
    ]


def test_logits_that_happen_to_lie_between_0_and_1_are_still_logits(caplog):
    model = head(1, "logits")
    model.linear.load_state_dict({"weight": torch.full((1, 2), 0.01), "bias": torch.tensor([0.2])})
    with Served(model, POINTS, classes=["no", "yes"], activation="sigmoid") as served:
        assert set(served.client.predict(range(50)).labels) == {"yes"}
    assert "read as logits" in caplog.text


@pytest.mark.parametrize(("probabilities", "labels"), [(True, [0, 1]), (False, [1, 1])])
def test_the_option_overrides_what_pack_would_find(probabilities, labels, caplog):
    assert predict([0.2, 0.9], activation="sigmoid", probabilities=probabilities).labels == labels
    assert not caplog.text


def test_a_bundle_that_does_not_say_is_examined_when_it_is_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr("gnnserve.model.labelling._are_probabilities", lambda *_: None)
    data = Data(x=torch.tensor([[0.25, 0.75]]))
    gnnserve.pack(tmp_path, model=Echo(), data=data, build=Echo)
    monkeypatch.undo()
    with ServedBundle(tmp_path) as served:
        assert served.client.describe().node_types["node"].output.probabilities
        assert served.client.predict([0]).top_k(1) == [[(1, 0.75)]]


@pytest.mark.parametrize(("activation", "label"), [("softmax", "b"), ("sigmoid", ["b"])])
def test_a_row_that_is_not_finite_has_no_label_anywhere(activation, label, tmp_path):
    rows = torch.tensor([[torch.nan, 1], [0, torch.inf], [-torch.inf, 1], [-1, 2]])
    with Served(Echo(), Data(x=rows), classes=["a", "b"], activation=activation) as served:
        prediction = served.client.predict([0, 1, 2, 3, 99], missing="nan")
        assert prediction.labels == [None, None, None, label, None]
        assert [len(best) for best in prediction.top_k(1)] == [0, 0, 0, 1, 0]
        assert prediction.found.tolist() == [True, True, True, True, False]
        assert served.metric("gnnserve_non_finite_rows_total") == 3

        def command(*flags):
            return cli("predict", 0, 1, 2, 3, "--address", served.address, *flags).stdout

        assert [line.split()[1] for line in command().splitlines()[1:]] == [
            "nan",
            "0.000",
            "-inf",
            "b",
        ]
        assert json.loads(command("--json"))["labels"] == [None, None, None, label]
        command("--output", tmp_path / "out.parquet")
        command("--output", tmp_path / "out.csv")
    assert read_table(tmp_path / "out.parquet")["label"].to_pylist() == [None, None, None, label]
    with (tmp_path / "out.csv").open() as file:
        assert [row["label"] for row in csv.DictReader(file)] == ["", "", "", "b"]
