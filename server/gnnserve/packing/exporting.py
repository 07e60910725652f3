"""Turns a `Graph` back into the `Data` or `HeteroData` that its model takes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from gnnserve.graph.convert import ADJ_T, EDGE_INDEX, OWNERS, TABLE_ROW, AnyData
from gnnserve.graph.store import EDGE, NODE, Graph
from gnnserve.model import sparse
from gnnserve.model.signature import Signature
from gnnserve_client.wire.ids import as_list


def to_data(graph: Graph, signature: Signature, golden_graph: Graph) -> tuple[AnyData, Any]:
    """The data, which shares no memory with the graph, and the ids."""

    def copied(values: dict[str, Any]) -> dict[str, Any]:
        return {
            name: torch.from_numpy(np.array(value)) if isinstance(value, np.ndarray) else value
            for name, value in values.items()
            if name != TABLE_ROW
        }

    stores: dict[Any, dict[str, Any]] = {}
    for name, nodes in graph.nodes.items():
        size = {} if "x" in nodes.attributes else {"num_nodes": nodes.count}
        stores[name] = copied(nodes.attributes) | size
    for store_key, edges in graph.edges.items():
        store = stores[tuple(store_key)] = copied(edges.attributes)
        index = torch.from_numpy(edges.edge_index())
        shape = graph.nodes[store_key.target].count, graph.nodes[store_key.source].count
        if (
            ADJ_T in store or golden_graph.edges[store_key].is_sorted_by_target
        ):  # as the model was given them
            order = (index[1] * shape[1] + index[0] * (ADJ_T in store)).argsort(stable=True)
            store.update({name: values[order] for name, values in store.items()})
            index = index[:, order]
        if ADJ_T in store:
            store[ADJ_T] = _matrix(index, store[ADJ_T], shape, signature.sparse_layout)
        if ADJ_T not in store or EDGE_INDEX in signature.inputs.values():
            store[EDGE_INDEX] = index

    ids = {name: as_list(each.ids.of(np.arange(each.count))) for name, each in graph.nodes.items()}
    data = (HeteroData if signature.typed else Data)()
    for store_key, store in stores.items():
        (data[store_key] if signature.typed else data).update(store)
    for name, value in copied(graph.constants).items():
        setattr(data, name, value)
    if signature.typed:
        return data, ids
    groups = {"node": stores[NODE], "edge": stores[EDGE], "graph": graph.constants}
    setattr(
        data,
        OWNERS,
        {k: store_key for store_key, some in groups.items() for k in some if k != "num_nodes"},
    )
    return data, ids[NODE]


def _matrix(index: Tensor, values: Tensor, shape: tuple[int, int], layout: str) -> Tensor:
    if layout == "coo":  # and not coalesced, which would merge edges
        return torch.sparse_coo_tensor(index.flip(0), values, (*shape, *values.shape[1:]))
    return sparse.adj_t(index, values, shape, layout)
