"""This module turns a `Graph` back into the `Data` or `HeteroData` that its model takes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from gnnserve.graph.convert import (
    ADJ_T,
    DEFAULTS,
    EDGE_INDEX,
    EDGE_KEYS,
    OWNERS,
    TABLE_ROW,
    AnyData,
)
from gnnserve.graph.edge_keys import EdgeKeys
from gnnserve.graph.kernels import Array
from gnnserve.graph.store import EDGE, NODE, EdgeType, Graph
from gnnserve.model import sparse
from gnnserve.model.signature import Signature
from gnnserve_client.wire.ids import as_list

# A store holds the attributes of one node type or one edge type, by name, as it does in PyG.
_Store = dict[str, Any]


def to_data(graph: Graph, signature: Signature, golden_graph: Graph) -> tuple[AnyData, Any]:
    """Return a graph as PyG data, and its nodes' ids. The data shares no memory with the graph.

    The ids are a list, in the same order as the nodes in the data. For a `HeteroData`, they are a
    dict of such lists by node type.

    `golden_graph` is the sample graph that was saved when the model was packed. It is used only to
    tell which edge types were sorted by target at that time.
    """
    stores: dict[Any, _Store] = {}
    ids = {}
    for node_type, nodes in graph.nodes.items():
        stores[node_type] = _copied(nodes.attributes)
        if "x" not in nodes.attributes:
            stores[node_type]["num_nodes"] = nodes.count
        ids[node_type] = as_list(nodes.ids.of(np.arange(nodes.count)))
    for edge_type in graph.edges:
        stores[tuple(edge_type)] = _edge_store(graph, edge_type, signature, golden_graph)
    constants = _copied(graph.constants)
    if signature.typed:
        data = _heterogeneous_data(stores, constants)
    else:
        data = _homogeneous_data(stores[NODE], stores[EDGE], constants)
    if graph.defaults:
        setattr(data, DEFAULTS, {key: np.array(row) for key, row in graph.defaults.items()})
    return data, ids if signature.typed else ids[NODE]


def _copied(attributes: dict[str, Any]) -> _Store:
    """Copy the user's attributes, with each array as a new tensor."""
    return {
        name: torch.from_numpy(np.array(value)) if isinstance(value, np.ndarray) else value
        for name, value in attributes.items()
        if name != TABLE_ROW
    }


def _edge_store(
    graph: Graph, edge_type: EdgeType, signature: Signature, golden_graph: Graph
) -> _Store:
    """Return the attributes and the structure of one edge type, in the form that the model takes.

    If the edges were sorted by target when the model was packed, the model may rely on that order.
    The edges are then sorted by target here too.
    """
    edges = graph.edges[edge_type]
    num_sources = graph.nodes[edge_type.source].count
    num_targets = graph.nodes[edge_type.target].count
    store = _copied(edges.attributes)
    if edges.keys and len(edges.keys.edge_ids):
        store[EDGE_KEYS] = _key_array(edges.keys, edges.count)
    index = torch.from_numpy(edges.edge_index())
    has_adj_t = ADJ_T in store
    if has_adj_t or golden_graph.edges[edge_type].is_sorted_by_target:
        sources, targets = index
        sort_keys = targets * num_sources
        if has_adj_t:  # A sparse matrix also orders each target's edges by source.
            sort_keys += sources
        order = sort_keys.argsort(stable=True)
        store = {name: values[order.numpy()] for name, values in store.items()}
        index = index[:, order]
    if has_adj_t:
        shape = num_targets, num_sources
        store[ADJ_T] = _adj_t(index, store[ADJ_T], shape, signature.sparse_layout)
    if not has_adj_t or EDGE_INDEX in signature.attributes:
        store[EDGE_INDEX] = index
    return store


def _key_array(keys: EdgeKeys, num_edges: int) -> Array:
    """Return an array with each edge's key, or with None for an edge that has none."""
    listed = keys.as_ids()
    if len(listed) == num_edges and not isinstance(listed, list):
        return np.array(listed)
    array = np.full(num_edges, None, object)
    array[keys.edge_ids] = np.array(as_list(listed), object)
    return array


def _adj_t(index: Tensor, values: Tensor, shape: tuple[int, int], layout: str) -> Any:
    if layout == "coo":
        # The matrix is not coalesced, because that would merge repeated edges.
        return torch.sparse_coo_tensor(index.flip(0), values, (*shape, *values.shape[1:]))
    return sparse.adj_t(index, values, shape, layout)


def _heterogeneous_data(stores: dict[Any, _Store], constants: _Store) -> HeteroData:
    data = HeteroData()
    for store_key, store in stores.items():
        data[store_key].update(store)
    for name, value in constants.items():
        setattr(data, name, value)
    return data


def _homogeneous_data(node_store: _Store, edge_store: _Store, constants: _Store) -> Data:
    """Make a `Data` that records whether each attribute belongs to nodes, edges or the graph."""
    data = Data()
    data.update(node_store)
    data.update(edge_store)
    for name, value in constants.items():
        setattr(data, name, value)
    owners = {}
    for owner, store in (("node", node_store), ("edge", edge_store), ("graph", constants)):
        owners.update({name: owner for name in store if name != "num_nodes"})
    setattr(data, OWNERS, owners)
    return data
