"""Turns a PyG `Data` into a `Graph`. Everything about the user's data is checked here, once."""

import json
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from gnnserve.errors import DataError
from gnnserve.graph.ids import make_ids
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.store import EDGE, MAX_NODES, NODE, Edges, Graph, Nodes
from gnnserve.resources import free_host_bytes
from gnnserve.sizes import format_size

EDGE_INDEX = "edge_index"
ADJ_T = "adj_t"  # also the edge attribute that holds the matrix's values
TABLE_ROW = "_row"  # a node attribute of ours: each node's row in the model's own tables


def require_homogeneous(data: Any) -> None:
    if not isinstance(data, Data):
        raise DataError(f"data must be a homogeneous PyG Data, not a {type(data).__name__}")
    if not data.num_nodes or data.num_nodes > MAX_NODES:
        raise DataError(f"data must have from 1 to {MAX_NODES:,} nodes, not {data.num_nodes}")


def level_of(data: Data, name: str) -> str:
    """Whether an attribute has a row for each "node" or each "edge", or belongs to the "graph"."""
    value = data[name]
    if name in (EDGE_INDEX, ADJ_T):
        return "structure"
    if not isinstance(value, Tensor | np.ndarray) or value.ndim == 0:
        return "graph"
    if len(value) == data.num_edges and (len(value) != data.num_nodes or "edge" in name):
        return "edge"
    return "node" if len(value) == data.num_nodes else "graph"


def to_graph(data: Data, ids: Any, names: Collection[str], dtype: torch.dtype) -> Graph:
    """Take the structure and the named attributes, with floats cast to `dtype`.

    The graph may share memory with `data`. Raises DataError.
    """
    count = int(data.num_nodes)
    levels: dict[str, dict[str, Any]] = {"node": {}, "edge": {}, "graph": {}}
    if ADJ_T in names or (EDGE_INDEX not in data and ADJ_T in data):
        index, values = _from_matrix(data[ADJ_T], count)
        levels["edge"][ADJ_T] = _array(ADJ_T, values, dtype)
    else:
        index = _from_index(data.edge_index, count)

    for name in names:
        if name == TABLE_ROW:
            levels["node"][name] = np.arange(count)
        elif (level := level_of(data, name)) != "structure":
            if level == "graph" and name in ("x", "edge_weight", "edge_attr", "edge_type"):
                rows, unit = (count, "nodes") if name == "x" else (index.shape[1], "edges")
                found = getattr(data[name], "shape", type(data[name]).__name__)
                raise DataError(f"data.{name} needs a row for each of {rows:,} {unit}: {found}")
            levels[level][name] = _value(name, data[name], dtype)
    return Graph(
        {NODE: Nodes(count, make_ids(ids, count), levels["node"])},
        {EDGE: Edges.build(index, (count, count), levels["edge"])},
        levels["graph"],
    )


def _from_index(index: Any, num_nodes: int) -> Indices:
    if index is None:
        return np.empty((2, 0), np.int64)
    index = torch.as_tensor(index)
    if index.dim() != 2 or len(index) != 2 or (index.is_floating_point() and index.numel()):
        raise DataError(
            f"data.edge_index must be integers of shape [2, edges], not {index.dtype}"
            f" of shape {list(index.shape)}"
        )
    array: Indices = index.cpu().numpy().astype(np.int64, copy=False)
    if array.size and not 0 <= array.min() <= array.max() < num_nodes:
        edge = int(((array < 0) | (array >= num_nodes)).any(axis=0).argmax())
        raise DataError(
            f"edge {edge} of data.edge_index joins rows {array[0, edge]} and {array[1, edge]},"
            f" but rows run from 0 to {num_nodes - 1}"
        )
    return array


def _from_matrix(adj_t: Any, num_nodes: int) -> tuple[Indices, Tensor]:
    layouts = (torch.sparse_csr, torch.sparse_coo)
    if getattr(adj_t, "layout", None) not in layouts or adj_t.shape[:2] != (num_nodes, num_nodes):
        raise DataError(
            "data.adj_t must be a square torch CSR or COO tensor, such as"
            " ToSparseTensor(layout=torch.sparse_csr) makes"
        )
    adj_t = adj_t.detach().cpu()
    if adj_t.layout == torch.sparse_coo:
        (targets, sources), values = adj_t._indices(), adj_t._values()
    else:  # converting to COO would sum repeated edges
        targets = torch.repeat_interleave(adj_t.crow_indices().diff())
        sources, values = adj_t.col_indices(), adj_t.values()
    return _from_index(torch.stack([sources, targets]), num_nodes), values


def _value(name: str, value: Any, dtype: torch.dtype) -> Any:
    try:
        if not isinstance(value, Tensor | np.ndarray):
            return json.loads(json.dumps(value))
        tensor = torch.as_tensor(value)
    except TypeError:
        raise DataError(
            f"the model reads data.{name}, which is neither a tensor nor a JSON value"
        ) from None
    return _array(name, tensor, dtype)


def _array(name: str, tensor: Tensor, dtype: torch.dtype) -> Array:
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point():
        tensor = tensor.to(dtype)
    if tensor.layout != torch.strided:
        needed, free = tensor.numel() * tensor.element_size(), free_host_bytes()
        if needed > free // 2:
            raise DataError(
                f"data.{name} is sparse, and is served dense: its shape {list(tensor.shape)} needs"
                f" {format_size(needed)}, which is over half of the {format_size(free)} free"
            )
        tensor = tensor.to_dense()
    return tensor.contiguous().numpy()
