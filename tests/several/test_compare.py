"""`compare` reports what plain PyG would show on the whole graph."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric.data import Data

from gnnserve_client import Change, InvalidRequestError
from tests.http.calling import call
from tests.servers import ServedBundle, cli
from tests.several.models import outputs_of, pack, pack_candidate, pack_sage


class Columns(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.columns = columns

    def forward(self, x):
        return x[:, self.columns]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("plan", ["layered", "subgraph", "whole"])
def test_it_counts_labels_and_finds_the_largest_moves(data, first, second, state, plan, connect):
    ids = [f"n{row}" for row in range(120)]
    old, new = pack_sage(first, data, ids=ids), pack_candidate(second, data, ids)
    flags = {"state_dir": state, "plan": plan, "max_ids_per_call": 50}  # so that it takes spans
    with ServedBundle(first, models={"v2": second}, **flags) as served:
        data.x[0] = 3
        served.client.update(Change().set_features(["n0"], data.x[:1]))
        found = connect(served.address).compare("default", "v2", top=5)
    one, other = outputs_of(old, data), outputs_of(new, data)
    differences = np.abs(one - other).max(axis=1)
    worst = differences.argsort()[:-6:-1]
    assert (found.num_nodes, found.graph_version) == (120, 1)
    assert found.labels_changed == (one.argmax(axis=1) != other.argmax(axis=1)).sum()
    assert found.max_difference == pytest.approx(differences.max(), 1e-4)
    assert found.ids == [ids[row] for row in worst]
    assert [it.difference for it in found.moved] == pytest.approx(differences[worst], 1e-4)
    assert [it.other_label for it in found.moved] == list(map(str, other[worst].argmax(axis=1)))


def compared(first, second, one, other, x=((1.0, 2.0, 3.0), (3.0, 2.0, -1.0)), **options):
    data = Data(x=torch.tensor(x))
    for path, (columns, classes) in ((first, one), (second, other)):
        labels = {"classes": classes, "probabilities": False}
        pack(path, Columns, {"columns": columns}, data, **labels, **options)
    with ServedBundle(first, models={"v2": second}) as served:
        found = served.client.compare("default", "v2")
    return found.labels_changed, found.max_difference, found.ids


def test_classes_are_matched_by_name(first, second):
    abc = [0, 1, 2], list("abc")
    assert compared(first, second, abc, ([2, 0, 1], list("cab"))) == (0, 0, [])
    assert compared(first, second, ([0, 1], list("ab")), abc) == (1, 0, [0])
    assert compared(first, second, ([0, 1], list("de")), abc) == (2, None, [0, 1])
    several = compared(first, second, abc, ([0, 1, 1], list("abc")), activation="sigmoid")
    assert several == (1, 3, [1, 0])


def test_plain_numbers_have_no_labels_and_a_nan_is_far_from_a_number(first, second):
    assert compared(first, second, (0, None), (2, None)) == (None, 4, [1, 0])
    x = [[1.0, np.nan], [np.nan, np.nan]]
    assert compared(first, second, (0, None), (1, None), x) == (None, np.inf, [0])


def test_outputs_that_have_nothing_in_common_are_refused(first, second):
    with pytest.raises(InvalidRequestError, match=r"shapes \[2\] and \[3\]"):
        compared(first, second, ([0, 1], None), ([0, 1, 2], None))


def test_the_command_and_http_show_it(data, first, second):
    pack_sage(first, data, classes=["a", "b", "c"])
    pack_sage(second, data, seed=1, classes=["a", "b", "c"])
    with ServedBundle(first, models={"v2": second}, http_port=0) as served:
        found = served.client.compare("default", "v2")
        command = "compare", "default", "v2", "--address", served.address
        printed, document = cli(*command).stdout, json.loads(cli(*command, "--json").stdout)
        over_http = call(served, "compare", other_model="v2")
        with pytest.raises(InvalidRequestError, match="both have the output 'genre'"):
            served.client.compare("default", "v2", output="genre")
    assert f"Labels that change: {found.labels_changed} (" in printed
    move = found.moved[0]
    cells = [str(move.id), f"{move.difference:.4g}", move.label, move.other_label]
    assert cells in [line.split() for line in printed.splitlines()]
    for each in (document, over_http):
        assert (each["labels_changed"], each["moved"][0]) == (found.labels_changed, vars(move))
