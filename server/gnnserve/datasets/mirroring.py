"""This module adds reverse edges to a PyG graph and merges its repeated edges, in place."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gnnserve.datasets.account import Account, counted
from gnnserve.datasets.graph_options import EdgeOptions
from gnnserve.datasets.tables.cells import quoted
from gnnserve.errors import DataError
from gnnserve.graph.convert import EDGE_INDEX, EDGE_KEYS, AnyData, edge_stores, fields_of, has_rows
from gnnserve.graph.kernels import Array
from gnnserve.graph.store import EdgeType

# The PyG attribute of this name holds each edge's relation. Two edges with different relations
# never count as repeats of each other, or as reverses of each other.
_RELATION = "edge_type"


def mirror_and_merge(
    data: AnyData, edge_type: EdgeType, options: EdgeOptions, account: Account
) -> int:
    """Apply the options `undirected` and `merge_edges` to one edge type, and count its edges.

    With both options set, the result is the same as that of PyG's `ToUndirected`. If the sources
    and the targets are of different node types, the reverse edges form a new edge type, such as
    ("item", "rev_buys", "user"). The returned count does not include that type's edges.

    Raises:
        DataError: One of the options is set, but the edge type has no `edge_index`.
    """
    store = edge_stores(data)[edge_type]
    if not options.undirected and not options.merge_edges:
        return int(store.num_edges)
    if EDGE_INDEX not in store:
        raise DataError("only a graph with an edge_index can be mirrored or merged")
    index = store[EDGE_INDEX].long()
    keys = store.get(EDGE_KEYS)
    has_keys = isinstance(keys, np.ndarray)
    if has_keys and options.merge_edges:
        raise DataError(f"edges that have keys cannot go with {options.say('merge_edges')}")
    # A tensor cannot hold text, so each key's position stands for the key until the end.
    values = {
        name: torch.as_tensor(np.arange(len(keys)) if has_keys and name == EDGE_KEYS else value)
        for owner, name, value in fields_of(data)
        if owner == edge_type and name != EDGE_INDEX and has_rows(value, index.size(1))
    }
    is_bipartite = edge_type.source != edge_type.target

    if options.undirected and not is_bipartite:
        # With `merge_edges`, every edge gets a reverse and the repeats are summed below, as in
        # PyG's `ToUndirected`. Without it, only the edges that lack a reverse get one.
        mirrored = slice(None) if options.merge_edges else _unmatched(index, values.get(_RELATION))
        added = index[:, mirrored].flip(0)
        index = torch.cat([index, added], dim=1)
        values = {name: torch.cat([value, value[mirrored]]) for name, value in values.items()}
        account.add("mirrored", f"{counted(added.size(1), 'reverse edge')} added")
    if options.merge_edges:
        count_before = index.size(1)
        index, values = _merged(index, values)
        account.add("merged", f"{counted(count_before - index.size(1), 'repeated edge')}, summed")
    if has_keys:
        values[EDGE_KEYS] = keys[values[EDGE_KEYS].numpy()]
    store.update({EDGE_INDEX: index, **values})

    if options.undirected and is_bipartite:
        reverse = _missing_reverse(data, edge_type)
        if reverse:
            data[tuple(reverse)].update({EDGE_INDEX: index.flip(0), **values})
            account.add("mirrored", f"as {', '.join(map(quoted, reverse))}, with as many edges")
    return int(index.size(1))


def _missing_reverse(data: AnyData, edge_type: EdgeType) -> EdgeType | None:
    """Return the reverse edge type to add, or None if the graph already has one."""
    source, relation, target = edge_type
    reverse_relation = f"rev_{relation}"
    possible_names = [reverse_relation]
    if relation.startswith("rev_"):
        possible_names.append(relation.removeprefix("rev_"))
    if any((target, name, source) in edge_stores(data) for name in possible_names):
        return None
    return EdgeType(target, reverse_relation, source)


def _grouped(first: Array, second: Array, relations: Tensor | None) -> tuple[Array, Array]:
    """Group the edges that have the same pair of nodes `(first, second)` and the same relation.

    Return two arrays. The first holds the edges' positions in sorted order, so that each group's
    edges are together and keep their original order. The second says, for each edge in that sorted
    order, whether it is the first of its group.
    """
    keys = [(first << 32) | second]
    if relations is not None:
        keys.append(relations.numpy())
    order = np.lexsort(keys[::-1])
    starts_group = np.arange(len(order)) == 0
    for key in keys:
        starts_group[1:] |= np.diff(key[order]) != 0
    return order, starts_group


def _unmatched(index: Tensor, relations: Tensor | None) -> Any:
    """Return the positions of the edges that have no reverse edge to pair with.

    For example, if three edges run from a to b and one runs from b to a, the last two of the three
    are unmatched. A self-loop is its own reverse.
    """
    source, target = index.numpy()
    order, starts_group = _grouped(
        np.minimum(source, target), np.maximum(source, target), relations
    )
    group_starts = np.flatnonzero(starts_group)
    group_sizes = np.diff(group_starts, append=len(order))
    group_ends = group_starts + group_sizes - 1

    # A group holds the edges between one pair of nodes. An edge's direction is 1 if it runs from
    # the lower-numbered node, -1 if it runs the other way, and 0 for a self-loop. A group's
    # *surplus* is the sum of its directions. For example, three edges from node 0 to node 1 and one
    # edge back give a surplus of 2.
    directions = np.sign(target - source)[order]
    group_surplus = np.add.reduceat(directions, group_starts) if len(order) else directions
    surplus = np.repeat(group_surplus, group_sizes)
    in_majority = (directions != 0) & (directions == np.sign(surplus))

    # Within a group, edges in opposite directions pair off. That leaves `abs(surplus)` edges in the
    # more common direction. The last edges in that direction are taken as the unmatched ones.
    majority_so_far = np.cumsum(in_majority)
    majority_after = np.repeat(majority_so_far[group_ends], group_sizes) - majority_so_far
    is_unmatched = in_majority & (majority_after < np.abs(surplus))
    return torch.from_numpy(np.sort(order[is_unmatched]))


def _merged(index: Tensor, values: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    """Merge each set of repeated edges into one edge, whose attributes are the set's sums.

    The attribute `edge_type` is kept instead of summed, because it identifies the edges' relation.
    """
    source, target = index.numpy()
    order, starts_group = _grouped(source, target, values.get(_RELATION))
    first_edges = torch.from_numpy(order[starts_group])
    groups = torch.from_numpy(starts_group.cumsum() - 1)
    merged = {}
    for name, value in values.items():
        if name == _RELATION:
            merged[name] = value[first_edges]
        else:
            merged[name] = torch.zeros_like(value[first_edges]).index_add_(0, groups, value[order])
    return index[:, first_edges], merged
