"""Ids and graphs as users have them."""

import numpy as np
import pytest
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GraphSAGE

import gnnserve
from gnnserve_client import InvalidRequestError, UnknownNodeError
from tests.graphs import FEATURES, assert_exact, directed_graph, oracle
from tests.servers import Served


@pytest.mark.parametrize(
    ("awkward", "rest", "near_misses"),
    [
        (
            ["007", "7", "NA", "0E8", "0E0", "", " 7", "é", "e\u0301", "a\0", "[b]"],
            "n{}".format,
            ["a", "7.0"],
        ),
        ([2**53, 2**53 + 1, -1, 2**63 - 1, -(2**63), 0], lambda row: 1000 - row, [2**53 + 2, 1]),
    ],
)
def test_ids_that_look_alike_stay_distinct(sage, awkward, rest, near_misses):
    model, data, reference = sage
    ids = awkward + [rest(row) for row in range(len(awkward), data.num_nodes)]
    with Served(model, data, ids=ids) as served:
        prediction = served.client.predict(ids[::-1])
        assert prediction.ids == ids[::-1]
        assert_exact(prediction.outputs, reference[::-1])
        with pytest.raises(UnknownNodeError) as caught:
            served.predict([ids[0], *near_misses])
        assert caught.value.ids == near_misses
        with pytest.raises(InvalidRequestError, match=r"this graph has \w+ ids, such as"):
            served.predict([7] if isinstance(ids[0], str) else ["7"])


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "change",
    [
        lambda data: {"x": data.x.double()},
        lambda data: {"edge_index": data.edge_index.int()},
        lambda data: {"x": data.x.to_sparse()},
        lambda data: {"x": data.x.to_sparse_csr()},
        lambda data: {"x": data.x.T.contiguous().T.requires_grad_()},
        lambda data: {"x": data.x.numpy()},
    ],
    ids=["float64", "int32", "coo", "csr", "strided", "numpy"],
)
def test_other_types_are_cast_at_the_boundary(sage, change):
    model, data, reference = sage
    with Served(model, data.clone().update(change(data))) as served:
        assert served.predict([1]).dtype == np.float32
        assert_exact(served.predict(range(400)), reference)


def test_a_graph_with_no_edges_is_answered(sage, device):
    model, data = sage[0], Data(x=sage[1].x, edge_index=torch.empty(2, 0, dtype=torch.long))
    with Served(model, data, device=device) as served:
        assert_exact(served.predict(range(400)), oracle(model, data.x, data.edge_index))


def huge_sparse():
    x = torch.sparse_coo_tensor([[0], [0]], [1.0], (400, 10**10))
    return directed_graph().update({"x": x})


@pytest.mark.parametrize(
    ("data", "ids", "message"),
    [
        (directed_graph(), list(range(399)), "399 ids for 400 nodes"),
        (directed_graph(), [*range(399), 7], "1 repeat: 7"),
        (directed_graph(), ["a"] * 400, "1 repeat: 'a'"),
        (directed_graph(), np.arange(400.0), "is a float"),
        (directed_graph(), [*range(399), "a"], "mix integers and text"),
        (
            Data(x=torch.ones(3, FEATURES), edge_index=torch.tensor([[0, 1], [1, 3]])),
            None,
            "edge 1 .* rows 1 and 3",
        ),
        (
            Data(x=torch.ones(3, FEATURES), edge_index=torch.ones(5, 2).long()),
            None,
            r"shape \[2, edges\]",
        ),
        (
            directed_graph().update({"edge_weight": torch.ones(5)}),
            None,
            "edge_weight needs a row for each",
        ),
        (huge_sparse(), None, "data.x is sparse.* needs 14.6 TiB"),
        (HeteroData(), None, "no node types"),
    ],
)
def test_bad_data_is_refused_by_name(data, ids, message):
    with pytest.raises(gnnserve.DataError, match=message):
        Served(GraphSAGE(FEATURES, 4, 1), data, ids=ids)
