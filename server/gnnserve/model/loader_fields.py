"""This module computes the inputs that describe a batch, and that no graph stores.

PyG's `NeighborLoader` adds fields such as `batch_size` to each batch, and a model that was trained
on such batches may read them, as in `out[:batch.batch_size]`. gnnserve describes a batch as if
every node in it were a seed node. The model then cuts nothing off, and gives a row for each node.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gnnserve.graph.convert import AnyData, fields_of

BATCH_SIZE = "batch_size"

# A signature names a computed input as it names a stored attribute, by one of the next six names.
NUM_NODES = "num_nodes"
# This is the number of nodes of all types together.
TOTAL_NODES = "_total_nodes"
_NODES_PER_HOP = "_nodes_per_hop"
_EDGES_PER_HOP = "_edges_per_hop"
_NODE_POSITIONS = "_node_positions"
_EDGE_POSITIONS = "_edge_positions"

# This dict maps the name by which a model asks for a loader's field to the input that it gets.
LOADER_FIELDS = {
    BATCH_SIZE: NUM_NODES,
    "input_id": _NODE_POSITIONS,
    "e_id": _EDGE_POSITIONS,
    "num_sampled_nodes": _NODES_PER_HOP,
    "num_sampled_edges": _EDGES_PER_HOP,
    "num_sampled_nodes_per_hop": _NODES_PER_HOP,
    "num_sampled_edges_per_hop": _EDGES_PER_HOP,
}

DESCRIPTIONS = {
    NUM_NODES: "the number of nodes",
    TOTAL_NODES: "the number of nodes of all types",
    _NODES_PER_HOP: "the number of nodes, and 0 for each hop",
    _EDGES_PER_HOP: "the number of edges, and 0 for each later hop",
    _NODE_POSITIONS: "each node's position",
    _EDGE_POSITIONS: "each edge's position",
}
COMPUTED = frozenset(DESCRIPTIONS)

# `trim_to_layer` reads one count from the end of the list for each layer, so a model may have up
# to this many layers.
_EMPTY_HOPS = 128

_Formula: TypeAlias = Callable[[int, torch.device], Any]


def _per_hop(count: int, device: torch.device) -> list[int]:
    return [count] + [0] * _EMPTY_HOPS


def _positions(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device)


_OF_NODES: dict[str, _Formula] = {_NODES_PER_HOP: _per_hop, _NODE_POSITIONS: _positions}
_OF_EDGES: dict[str, _Formula] = {_EDGES_PER_HOP: _per_hop, _EDGE_POSITIONS: _positions}


def node_inputs(wanted: Iterable[str], count: int, device: torch.device) -> dict[str, Any]:
    """Return `num_nodes`, and the other wanted inputs, for a node type with `count` nodes."""
    inputs = {name: _OF_NODES[name](count, device) for name in wanted if name in _OF_NODES}
    return inputs | {NUM_NODES: count}


def edge_inputs(wanted: Iterable[str], edge_index: Tensor) -> dict[str, Any]:
    """Return the wanted inputs for one edge type."""
    return {
        name: _OF_EDGES[name](edge_index.size(1), edge_index.device)
        for name in wanted
        if name in _OF_EDGES
    }


def outdated_fields(data: AnyData) -> set[str]:
    """Return the loader's fields whose values in `data` would be wrong for any other batch.

    `data` has such fields if it came from a loader, or if the user has set its `batch_size` to
    describe it as one batch. Any other `batch_size` is an ordinary graph-level value.
    """
    for owner, name, value in fields_of(data):
        if name != BATCH_SIZE or not isinstance(value, int):
            continue
        if owner is not None or value == data.num_nodes or "input_id" in data:
            return set(LOADER_FIELDS) - {"e_id"}
    return set()
