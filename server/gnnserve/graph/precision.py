"""This module lists the float dtypes of a graph's attributes, and casts a graph to other ones."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from gnnserve.graph.convert import Owner
from gnnserve.graph.store import Graph

# A `FloatTypes` maps a float attribute's owner and name to its dtype.
FloatTypes: TypeAlias = Mapping[tuple[Owner, str], np.dtype[Any]]


def float_types(graph: Graph) -> FloatTypes:
    """Return the dtype of every float attribute, including the graph-level ones."""
    groups: dict[Owner, dict[str, Any]] = {None: graph.constants}
    for store_key, store in graph.stores.items():
        groups[store_key] = store.attributes
    return {
        (owner, name): value.dtype
        for owner, values in groups.items()
        for name, value in values.items()
        if isinstance(value, np.ndarray) and value.dtype.kind == "f"
    }


def with_float_types(graph: Graph, wanted: FloatTypes) -> Graph:
    """Convert the float attributes that `wanted` lists. The result shares all other arrays."""
    present = float_types(graph)

    def converted(owner: Owner, attributes: dict[str, Any]) -> dict[str, Any]:
        result = dict(attributes)
        for name, array in attributes.items():
            if (owner, name) in present and (owner, name) in wanted:
                result[name] = array.astype(wanted[owner, name], copy=False)
        return result

    stores = graph.stores
    result = graph.with_attributes(lambda key: converted(key, stores[key].attributes))
    return replace(result, constants=converted(None, graph.constants))


def as_precise_as(graph: Graph, packed: Graph) -> Graph:
    """Widen each float attribute that `packed` has more bits for. If none has, return `graph`."""
    own = float_types(graph)
    wanted = float_types(packed)
    wider = {key: it for key, it in wanted.items() if it.itemsize > own.get(key, it).itemsize}
    return with_float_types(graph, {**own, **wider}) if wider else graph


def cast_floats(graph: Graph, dtype: Any, names: Collection[str] | None = None) -> Graph:
    """Convert the named float attributes to one dtype. With no names, convert all of them."""
    chosen = [(owner, name) for owner, name in float_types(graph) if names is None or name in names]
    return with_float_types(graph, dict.fromkeys(chosen, dtype))
