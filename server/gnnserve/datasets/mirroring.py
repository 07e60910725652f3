"""Mirrors and merges the edges of a PyG graph, in place."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gnnserve.datasets.account import Account, counted
from gnnserve.datasets.graph_options import EdgeOptions
from gnnserve.datasets.tables.cells import quoted
from gnnserve.errors import DataError
from gnnserve.graph.convert import EDGE_INDEX, AnyData, edge_stores, fields_of, has_rows
from gnnserve.graph.kernels import Array
from gnnserve.graph.store import EdgeType

_RELATION = "edge_type"  # edges of different relations are never twins


def mirror_and_merge(
    data: AnyData, edge_type: EdgeType, options: EdgeOptions, account: Account
) -> int:
    """As the options ask. With both, it is PyG's `ToUndirected`. Returns the count of edges."""
    store = edge_stores(data)[edge_type]
    if not options.undirected and not options.merge_edges:
        return int(store.num_edges)
    if EDGE_INDEX not in store:
        raise DataError("only a graph with an edge_index can be mirrored or merged")
    index = store[EDGE_INDEX].long()
    values = {
        name: torch.as_tensor(value)
        for owner, name, value in fields_of(data)
        if owner == edge_type and name != EDGE_INDEX and has_rows(value, index.size(1))
    }
    two_types = edge_type.source != edge_type.target
    if options.undirected and not two_types:
        lacking = slice(None) if options.merge_edges else _unmatched(index, values.get(_RELATION))
        added = index[:, lacking].flip(0)
        index = torch.cat([index, added], dim=1)
        values = {name: torch.cat([value, value[lacking]]) for name, value in values.items()}
        account.add("mirrored", f"{counted(added.size(1), 'reverse edge')} added")
    if options.merge_edges:
        before, (index, values) = index.size(1), _merged(index, values)
        account.add("merged", f"{counted(before - index.size(1), 'repeated edge')}, summed")
    store.update({EDGE_INDEX: index, **values})
    if options.undirected and two_types and (reverse := _missing_reverse(data, edge_type)):
        data[tuple(reverse)].update({EDGE_INDEX: index.flip(0), **values})
        account.add("mirrored", f"as {', '.join(map(quoted, reverse))}")
        return 2 * int(index.size(1))
    return int(index.size(1))


def _missing_reverse(data: AnyData, edge_type: EdgeType) -> EdgeType | None:
    source, relation, target = edge_type
    names = f"rev_{relation}", *[relation.removeprefix("rev_")] * relation.startswith("rev_")
    if any((target, name, source) in edge_stores(data) for name in names):
        return None
    return EdgeType(target, names[0], source)


def _grouped(first: Array, second: Array, relations: Any) -> tuple[Array, Array]:
    """The stable order that sorts the pairs, and whether each one in it starts a group."""
    keys = [(first << 32) | second, *([] if relations is None else [relations.numpy()])]
    order = np.lexsort(keys[::-1])
    starts = np.arange(len(order)) == 0
    for key in keys:
        starts[1:] |= np.diff(key[order]) != 0
    return order, starts


def _unmatched(index: Tensor, relations: Tensor | None) -> Any:
    """Of three edges one way and one the other, the last two. A self-loop is its own reverse."""
    source, target = index.numpy()
    order, starts = _grouped(np.minimum(source, target), np.maximum(source, target), relations)
    ways = np.sign(target - source)[order]
    firsts = np.flatnonzero(starts)
    sizes = np.diff(firsts, append=len(order))
    surplus = np.repeat(np.add.reduceat(ways, firsts) if len(order) else ways, sizes)
    in_surplus = (ways != 0) & (ways == np.sign(surplus))
    counts = np.cumsum(in_surplus)
    later = np.repeat(counts[firsts + sizes - 1], sizes) - counts
    return torch.from_numpy(np.sort(order[in_surplus & (later < np.abs(surplus))]))


def _merged(index: Tensor, values: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    order, starts = _grouped(*index.numpy(), values.get(_RELATION))  # type: ignore[call-arg]
    firsts, groups = torch.from_numpy(order[starts]), torch.from_numpy(starts.cumsum() - 1)
    merged = {
        name: value[firsts]
        if name == _RELATION
        else torch.zeros_like(value[firsts]).index_add_(0, groups, value[order])
        for name, value in values.items()
    }
    return index[:, firsts], merged
