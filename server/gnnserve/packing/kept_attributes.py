"""This module adds attributes that the user wants stored although the model does not read them.

For example, edges can expire by their `time` only if the server holds it.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gnnserve.errors import DataError
from gnnserve.graph.convert import ADJ_T, EDGE_INDEX, EDGE_KEYS, AnyData, fields_of, to_graph
from gnnserve.graph.kernels import Array
from gnnserve.graph.store import Graph, StoreKey
from gnnserve.model.bound import BoundModel


def with_kept_attributes(bound: BoundModel, data: AnyData, keep: Sequence[str] | str) -> BoundModel:
    """Add the attributes that `pack`'s `keep` names. Raise DataError if `data` lacks one."""
    names = [keep] if isinstance(keep, str) else list(keep)
    if not names:
        return bound
    present = {name for _, name, _ in fields_of(data)} - {EDGE_INDEX, EDGE_KEYS}
    if unknown := [name for name in names if name not in present]:
        raise DataError(f"keep names {unknown[0]!r}, but data has {sorted(present)}")
    # The edges must be in the same order as in the model's graph, which may come from `adj_t`.
    extra = to_graph(data, None, [*names, *({ADJ_T} & set(bound.model.signature.attributes))])
    for edge_type, edges in extra.edges.items() if ADJ_T in names else ():
        if not np.array_equal(edges.edge_index(), bound.graph.edges[edge_type].edge_index()):
            raise DataError(
                "keep names adj_t, which must list the same edges as edge_index, in order"
            )
    graph = _joined(bound.graph, extra, with_values=True)
    return bound.with_graphs(graph, _joined(bound.golden_graph, extra, with_values=False))


def _joined(graph: Graph, extra: Graph, *, with_values: bool) -> Graph:
    """Give a graph the attributes of `extra` that it lacks, with their values or with zeros."""

    def attributes(store_key: StoreKey) -> dict[str, Array]:
        store = graph.stores[store_key]
        joined = dict(store.attributes)
        for name, array in extra.stores[store_key].attributes.items():
            if name not in joined:
                shape = (store.count, *array.shape[1:])
                joined[name] = array if with_values else np.zeros(shape, array.dtype)
        return joined

    return replace(graph.with_attributes(attributes), constants=extra.constants | graph.constants)
