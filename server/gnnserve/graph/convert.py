"""This module turns a PyG `Data` or `HeteroData` into a `Graph`, and checks the data as it does.

An attribute's *owner* is the node type or the edge type that it has a row for, or None if the
attribute belongs to the whole graph.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.typing import SparseTensor

from gnnserve.errors import DataError
from gnnserve.graph.ids import Ids, make_ids
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.store import EDGE, MAX_NODES, NODE, Edges, EdgeType, Graph, Nodes
from gnnserve.resources import free_host_bytes
from gnnserve.sizes import format_size
from gnnserve_client.wire.ids import preview

EDGE_INDEX = "edge_index"
# PyG gives its sparse adjacency matrix this name. gnnserve stores the values of that matrix as an
# edge attribute with the same name.
ADJ_T = "adj_t"
# gnnserve adds this node attribute, which holds each node's row in the model's embedding tables.
TABLE_ROW = "_row"
# A `Data` that gnnserve made has an attribute with this name. It records whether each of the other
# attributes belongs to a "node", an "edge" or the "graph". The record is needed because an
# attribute's length is ambiguous, for example in a graph with as many edges as nodes.
OWNERS = "_gnnserve_owners"
# A `Data` that gnnserve made holds its edges' keys, if any, in a NumPy array of this name.
EDGE_KEYS = "edge_keys"
# `load_graph` leaves the graph's defaults in an attribute of this name, for `pack` to find.
DEFAULTS = "_gnnserve_defaults"

FEATURE_NAMES = "feature_names"
CUSTOM_METHOD_ADVICE = (
    "Where no method of the model fits, write `def embed(model, data): return ...`, which gives a"
    " row for each node, and pass method=embed"
)

AnyData: TypeAlias = Data | HeteroData
Owner: TypeAlias = str | EdgeType | None

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)
_OWNER_OF: dict[str, Owner] = {"node": NODE, "edge": EDGE, "graph": None}
_EDGE_FIELDS = (EDGE_INDEX, ADJ_T, "edge_weight", "edge_attr", "edge_type")


def node_counts(data: Any) -> dict[str, int]:
    """Return the number of nodes of each type, with the types in the order used in training.

    Raises:
        DataError: `data` is not a PyG graph, has no node types, or has a type with no nodes or with
            too many.
    """
    if not isinstance(data, Data | HeteroData):
        raise DataError(f"data must be a PyG Data or HeteroData, not a {type(data).__name__}")
    stores = dict(data.node_items()) if isinstance(data, HeteroData) else {NODE: data}
    names = list(stores)
    for source, _, target in edge_stores(data):
        names += [source, target]
    if not names:
        raise DataError("data has no node types")
    counts = {}
    for name in names:
        count = int(getattr(stores.get(name), "num_nodes", None) or 0)
        if not 0 < count <= MAX_NODES:
            message = f"{_label(data, name)} must have from 1 to {MAX_NODES:,} nodes, not {count}"
            if not count:
                message += ". If it has no features, set its num_nodes"
            raise DataError(message)
        counts[name] = count
    return counts


def edge_stores(data: AnyData) -> dict[EdgeType, Any]:
    """Return PyG's store for each edge type, with the types in the order used in training.

    An edge type that has neither `edge_index` nor `adj_t`, for example one that holds only labels,
    is left out. PyG's `edge_index_dict` leaves such a type out too.
    """
    if isinstance(data, Data):
        return {EDGE: data}
    return {
        EdgeType(*triple): store
        for triple, store in data.edge_items()
        if EDGE_INDEX in store or ADJ_T in store
    }


def fields_of(data: AnyData) -> Iterator[tuple[Owner, str, Any]]:
    """Yield the owner, the name and the value of every attribute, including `edge_index`."""
    if isinstance(data, HeteroData):
        stores = [(None, data._global_store), *data.node_items(), *edge_stores(data).items()]
        for owner, store in stores:
            for name, value in store.items():
                yield owner, name, value
        return
    recorded = getattr(data, OWNERS, {})
    for name, value in data:
        if name in recorded:
            yield _OWNER_OF[recorded[name]], name, value
        else:
            yield _guess_owner(data, name, value), name, value


def _guess_owner(data: Data, name: str, value: Any) -> Owner:
    """Guess whether a homogeneous graph's attribute belongs to nodes, edges or the whole graph.

    The guess is made from the attribute's length and its name.
    """
    is_array = isinstance(value, Tensor | np.ndarray) and value.ndim
    length = len(value) if is_array else None
    # If there are as many edges as nodes, the length fits both. The attribute is then taken to
    # belong to the edges if its name contains "edge".
    per_edge = length == data.num_edges and (length != data.num_nodes or "edge" in name)
    if per_edge or name in _EDGE_FIELDS:
        return EDGE
    if length == data.num_nodes or name == "x":
        return NODE
    return None


def has_rows(value: Any, count: int) -> bool:
    """Return whether a value is a tensor or an array with exactly `count` rows."""
    return isinstance(value, Tensor | np.ndarray) and tuple(value.shape[:1]) == (count,)


def to_graph(data: AnyData, ids: Any, names: Collection[str]) -> Graph:
    """Make a `Graph` from the structure of `data` and its named attributes, keeping their dtypes.

    The graph may share memory with `data`.

    Raises:
        DataError: The data or the ids cannot be served.
    """
    counts = node_counts(data)
    stores = edge_stores(data)
    num_rows = dict[Owner, int](counts.items())
    attributes: dict[Owner, dict[str, Any]] = {owner: {} for owner in (None, *counts, *stores)}

    edge_indexes = {}
    for edge_type, store in stores.items():
        where = _label(data, edge_type)
        shape = counts[edge_type.source], counts[edge_type.target]
        if ADJ_T in store and (ADJ_T in names or EDGE_INDEX not in store):
            edge_index, values = _from_matrix(where, store[ADJ_T], shape)
            attributes[edge_type][ADJ_T] = _array(f"{where}.{ADJ_T}", values)
        else:
            edge_index = checked_index(where, store.get(EDGE_INDEX), shape)
        edge_indexes[edge_type] = edge_index
        num_rows[edge_type] = edge_index.shape[1]

    for owner, name, value in fields_of(data):
        if name not in names or name in (EDGE_INDEX, ADJ_T):
            continue
        where = f"{_label(data, owner)}.{name}"
        if owner is not None and not has_rows(value, num_rows[owner]):
            unit = "nodes" if owner in counts else "edges"
            raise _wrong_length(where, name, value, f"{num_rows[owner]:,} {unit}")
        attributes[owner][name] = _value(where, value)

    node_ids = index_ids(ids, counts)
    nodes = {name: Nodes(count, node_ids[name], attributes[name]) for name, count in counts.items()}
    edges = {}
    for edge_type, edge_index in edge_indexes.items():
        shape = counts[edge_type.source], counts[edge_type.target]
        edges[edge_type] = Edges.build(edge_index, shape, attributes[edge_type])
    graph = Graph(nodes, edges, attributes[None])
    return with_table_rows(graph, counts if TABLE_ROW in names else ())


def _wrong_length(where: str, name: str, value: Any, expected: str) -> DataError:
    """Return the error for an attribute that does not have a row for each node or edge."""
    if name == "edge_label_index":
        return DataError(
            f"the model reads {where}, so it scores pairs. Give method= that returns"
            f" the nodes' embeddings, and its decoder as links=. {CUSTOM_METHOD_ADVICE}"
        )
    found = getattr(value, "shape", type(value).__name__)
    return DataError(f"{where} needs a row for each of {expected}: {found}")


def with_table_rows(graph: Graph, node_types: Collection[str]) -> Graph:
    """Return the graph with a `TABLE_ROW` attribute, counting from 0, on the given node types."""
    nodes = dict(graph.nodes)
    for name in node_types:
        rows = {TABLE_ROW: np.arange(nodes[name].count)}
        nodes[name] = replace(nodes[name], attributes=nodes[name].attributes | rows)
    return replace(graph, nodes=nodes)


def _label(data: AnyData, owner: Owner) -> str:
    """Name an owner's store as the user would write it, for example `data['paper']`."""
    if isinstance(data, Data) or owner is None:
        return "data"
    if isinstance(owner, str):
        return f"data[{owner!r}]"
    return f"data[{', '.join(map(repr, owner))}]"


def index_ids(ids: Any, counts: dict[str, int]) -> dict[str, Ids]:
    """Build each node type's look-up from ids to rows. Raise DataError if the ids do not fit."""
    if not isinstance(ids, Mapping):
        if ids is not None and len(counts) > 1:
            raise DataError(f"ids must be a dict by node type: {preview(list(counts))}")
        return {name: make_ids(ids, count) for name, count in counts.items()}
    if unknown := [name for name in ids if name not in counts]:
        raise DataError(
            f"ids has {preview(unknown)}, but the node types are {list(counts)}. A mapping is taken"
            " to be by node type. If its keys are the ids, give list(ids)"
        )
    indexed = {}
    for name, count in counts.items():
        try:
            indexed[name] = make_ids(ids.get(name), count)
        except DataError as error:
            raise DataError(f"for {name!r}, {error}") from None
    return indexed


def checked_index(where: str, index: Any, shape: tuple[int, int]) -> Indices:
    """Return an `edge_index` as an int64 array. None stands for no edges.

    `shape` holds the number of source nodes and the number of target nodes. `where` names the edge
    type in error messages, for example as `data['user', 'rates', 'film']`.

    Raises:
        DataError: The index is not integers of shape [2, edges], or names a row out of range.
    """
    if index is None:
        return np.empty((2, 0), np.int64)
    index = torch.as_tensor(index)
    if index.dim() != 2 or len(index) != 2 or (index.is_floating_point() and index.numel()):
        raise DataError(
            f"{where}.edge_index must be integers of shape [2, edges], not {index.dtype}"
            f" of shape {list(index.shape)}"
        )
    array: Indices = index.cpu().numpy().astype(np.int64, copy=False)
    if array.size and (array.min() < 0 or (array.max(axis=1) >= shape).any()):
        out_of_range = (array.T < 0) | (shape <= array.T)  # [edges, 2]
        edge = int(out_of_range.any(axis=1).argmax())
        last_rows = " and ".join(dict.fromkeys(str(count - 1) for count in shape))
        raise DataError(
            f"edge {edge} of {where}.edge_index joins rows {array[0, edge]} and {array[1, edge]},"
            f" but rows run from 0 to {last_rows}"
        )
    return array


def _from_matrix(where: str, adj_t: Any, shape: tuple[int, int]) -> tuple[Indices, Tensor]:
    """Return the `edge_index` and the values of a transposed sparse adjacency matrix.

    Raises:
        DataError: The matrix is not a CSR or COO tensor or a `SparseTensor`, with a row for each
            target and a column for each source.
    """
    num_sources, num_targets = shape
    transposed = num_targets, num_sources
    if isinstance(adj_t, SparseTensor) and adj_t.sparse_sizes() == transposed:
        targets, sources, values = adj_t.coo()
        if values is None:
            values = torch.ones(len(sources))
        return checked_index(where, torch.stack([sources, targets]), shape), values
    layouts = (torch.sparse_csr, torch.sparse_coo)
    if getattr(adj_t, "layout", None) not in layouts or adj_t.shape[:2] != transposed:
        raise DataError(
            f"{where}.adj_t must be a torch CSR or COO tensor, or a torch_sparse.SparseTensor, of"
            f" shape {list(transposed)}, such as ToSparseTensor makes"
        )
    adj_t = adj_t.detach().cpu()
    if adj_t.layout == torch.sparse_coo:
        targets, sources = adj_t._indices()
        values = adj_t._values()
    else:
        # A CSR matrix is read as it is, because converting it to COO would sum repeated edges.
        targets = torch.repeat_interleave(adj_t.crow_indices().diff())
        sources = adj_t.col_indices()
        values = adj_t.values()
    return checked_index(where, torch.stack([sources, targets]), shape), values


def _value(where: str, value: Any) -> Any:
    """Return an attribute as an array or as a JSON value. Raise DataError if it is neither."""
    try:
        if not isinstance(value, Tensor | np.ndarray):
            return json.loads(json.dumps(value))
        tensor = torch.as_tensor(value)
    except TypeError:
        raise DataError(
            f"the model reads {where}, which is neither a tensor nor a JSON value"
        ) from None
    return _array(where, tensor)


def _array(where: str, tensor: Tensor) -> Array:
    """Return a tensor as a dense array. Raise DataError if it is sparse and too big to densify."""
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS:
        # NumPy lacks some of torch's float types, such as bfloat16. Those are converted to float32,
        # which holds their values exactly.
        tensor = tensor.float()
    if tensor.layout != torch.strided:
        needed = tensor.numel() * tensor.element_size()
        free = free_host_bytes()
        if needed > free // 2:
            raise DataError(
                f"{where} is sparse, and is served dense: its shape {list(tensor.shape)} needs"
                f" {format_size(needed)}, which is over half of the {format_size(free)} free"
            )
        tensor = tensor.to_dense()
    return tensor.contiguous().numpy()
