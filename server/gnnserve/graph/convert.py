"""Turns a PyG `Data` or `HeteroData` into a `Graph`. The user's data is checked here, once."""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from gnnserve.errors import DataError
from gnnserve.graph.ids import Ids, make_ids
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.store import EDGE, MAX_NODES, NODE, Edges, EdgeType, Graph, Nodes
from gnnserve.resources import free_host_bytes
from gnnserve.sizes import format_size
from gnnserve_client.wire.ids import preview

EDGE_INDEX = "edge_index"
ADJ_T = "adj_t"  # also the edge attribute that holds the matrix's values
TABLE_ROW = "_row"  # a node attribute of ours: each node's row in the model's own tables
# On a `Data` that we made: whether each attribute is a "node", an "edge" or a "graph" one, which
# its length cannot tell once two counts happen to be equal.
OWNERS = "_gnnserve_owners"
OWN_METHOD = (
    "Where no method of the model fits, write `def embed(model, data): return ...`, which gives a"
    " row for each node, and pass method=embed"
)

AnyData: TypeAlias = Data | HeteroData
Owner: TypeAlias = str | EdgeType | None  # of an attribute: a node type, an edge type, or the graph

_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)
_OWNER_OF: dict[str, Owner] = {"node": NODE, "edge": EDGE, "graph": None}


def node_counts(data: Any) -> dict[str, int]:
    """By node type, in training order. Raises DataError unless `data` can be served."""
    if not isinstance(data, Data | HeteroData):
        raise DataError(f"data must be a PyG Data or HeteroData, not a {type(data).__name__}")
    stores = dict(data.node_items()) if isinstance(data, HeteroData) else {NODE: data}
    ends = [name for each in edge_stores(data) for name in (each.source, each.target)]
    if not (names := [*stores, *ends]):
        raise DataError("data has no node types")
    counts = {}
    for name in names:
        counts[name] = count = int(getattr(stores.get(name), "num_nodes", None) or 0)
        if not 0 < count <= MAX_NODES:
            advice = ". If it has no features, set its num_nodes" * (not count)
            where = _label(data, name)
            raise DataError(f"{where} must have from 1 to {MAX_NODES:,} nodes, not {count}{advice}")
    return counts


def edge_stores(data: AnyData) -> dict[EdgeType, Any]:
    """In training order. As in `edge_index_dict`, a type that holds only labels is left out."""
    if isinstance(data, Data):
        return {EDGE: data}
    stores = data.edge_items()
    return {EdgeType(*key): each for key, each in stores if EDGE_INDEX in each or ADJ_T in each}


def fields_of(data: AnyData) -> Iterator[tuple[Owner, str, Any]]:
    """Every attribute with its owner and its name, the structure too."""
    if isinstance(data, HeteroData):
        stores = [(None, data._global_store), *data.node_items(), *edge_stores(data).items()]
        yield from ((owner, k, value) for owner, each in stores for k, value in each.items())
        return
    known = getattr(data, OWNERS, {})
    for name, value in data:
        rows = len(value) if isinstance(value, Tensor | np.ndarray) and value.ndim else None
        per_edge = rows == data.num_edges and (rows != data.num_nodes or "edge" in name)
        if name in known:
            yield _OWNER_OF[known[name]], name, value
        elif per_edge or name in (EDGE_INDEX, ADJ_T, "edge_weight", "edge_attr", "edge_type"):
            yield EDGE, name, value
        else:
            yield NODE if rows == data.num_nodes or name == "x" else None, name, value


def has_rows(value: Any, count: int) -> bool:
    return isinstance(value, Tensor | np.ndarray) and tuple(value.shape[:1]) == (count,)


def to_graph(data: AnyData, ids: Any, names: Collection[str]) -> Graph:
    """Take the structure and the named attributes, each in its own type.

    The graph may share memory with `data`. Raises DataError.
    """
    counts = node_counts(data)
    indexes, sizes = {}, dict[Owner, int](counts.items())
    kept: dict[Owner, dict[str, Any]] = {owner: {} for owner in (None, *counts, *edge_stores(data))}
    for edge_type, store in edge_stores(data).items():
        where, shape = _label(data, edge_type), (counts[edge_type.source], counts[edge_type.target])
        if ADJ_T in store and (ADJ_T in names or EDGE_INDEX not in store):
            indexes[edge_type], values = _from_matrix(where, store[ADJ_T], shape)
            kept[edge_type][ADJ_T] = _array(f"{where}.{ADJ_T}", values)
        else:
            indexes[edge_type] = checked_index(where, store.get(EDGE_INDEX), shape)
        sizes[edge_type] = indexes[edge_type].shape[1]

    for owner, name, value in fields_of(data):
        if name in names and name not in (EDGE_INDEX, ADJ_T):
            where = f"{_label(data, owner)}.{name}"
            if owner is not None and not has_rows(value, sizes[owner]):
                if name == "edge_label_index":
                    raise DataError(
                        f"the model reads {where}, so it scores pairs. Give method= that returns"
                        f" the nodes' embeddings, and its decoder as links=. {OWN_METHOD}"
                    )
                unit = "nodes" if owner in counts else "edges"
                found = getattr(value, "shape", type(value).__name__)
                raise DataError(f"{where} needs a row for each of {sizes[owner]:,} {unit}: {found}")
            kept[owner][name] = _value(where, value)
    indexed = index_ids(ids, counts)
    graph = Graph(
        {name: Nodes(count, indexed[name], kept[name]) for name, count in counts.items()},
        {
            each: Edges.build(index, (counts[each.source], counts[each.target]), kept[each])
            for each, index in indexes.items()
        },
        kept[None],
    )
    return with_table_rows(graph, counts if TABLE_ROW in names else ())


def with_table_rows(graph: Graph, node_types: Collection[str]) -> Graph:
    nodes = dict(graph.nodes)
    for name in node_types:
        rows = {TABLE_ROW: np.arange(nodes[name].count)}
        nodes[name] = replace(nodes[name], attributes=nodes[name].attributes | rows)
    return replace(graph, nodes=nodes)


def _label(data: AnyData, owner: Owner) -> str:
    """As the user would write it."""
    if isinstance(data, Data) or owner is None:
        return "data"
    return f"data[{owner!r}]" if isinstance(owner, str) else f"data[{', '.join(map(repr, owner))}]"


def index_ids(ids: Any, counts: dict[str, int]) -> dict[str, Ids]:
    if not isinstance(ids, Mapping):
        if ids is not None and len(counts) > 1:
            raise DataError(f"ids must be a dict by node type: {preview(list(counts))}")
        return {name: make_ids(ids, count) for name, count in counts.items()}
    if unknown := [name for name in ids if name not in counts]:
        raise DataError(f"ids has {preview(unknown)}, but the node types are {list(counts)}")
    indexed = {}
    for name, count in counts.items():
        try:
            indexed[name] = make_ids(ids.get(name), count)
        except DataError as error:
            raise DataError(f"for {name!r}, {error}") from None
    return indexed


def checked_index(where: str, index: Any, shape: tuple[int, int]) -> Indices:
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
        edge = int(((array.T < 0) | (shape <= array.T)).any(axis=1).argmax())
        lasts = " and ".join(dict.fromkeys(str(count - 1) for count in shape))
        raise DataError(
            f"edge {edge} of {where}.edge_index joins rows {array[0, edge]} and {array[1, edge]},"
            f" but rows run from 0 to {lasts}"
        )
    return array


def _from_matrix(where: str, adj_t: Any, shape: tuple[int, int]) -> tuple[Indices, Tensor]:
    layouts = (torch.sparse_csr, torch.sparse_coo)
    if getattr(adj_t, "layout", None) not in layouts or adj_t.shape[:2] != shape[::-1]:
        raise DataError(
            f"{where}.adj_t must be a torch CSR or COO tensor of shape {list(shape[::-1])}, such as"
            " ToSparseTensor(layout=torch.sparse_csr) makes"
        )
    adj_t = adj_t.detach().cpu()
    if adj_t.layout == torch.sparse_coo:
        (targets, sources), values = adj_t._indices(), adj_t._values()
    else:  # converting to COO would sum repeated edges
        targets = torch.repeat_interleave(adj_t.crow_indices().diff())
        sources, values = adj_t.col_indices(), adj_t.values()
    return checked_index(where, torch.stack([sources, targets]), shape), values


def _value(where: str, value: Any) -> Any:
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
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS:
        tensor = tensor.float()  # NumPy has no bfloat16, and float32 holds each of its values.
    if tensor.layout != torch.strided:
        needed, free = tensor.numel() * tensor.element_size(), free_host_bytes()
        if needed > free // 2:
            raise DataError(
                f"{where} is sparse, and is served dense: its shape {list(tensor.shape)} needs"
                f" {format_size(needed)}, which is over half of the {format_size(free)} free"
            )
        tensor = tensor.to_dense()
    return tensor.contiguous().numpy()
