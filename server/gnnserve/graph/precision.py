"""The float types of a graph's attributes, and the same graph in other float types."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from gnnserve.graph.convert import Owner
from gnnserve.graph.store import Graph

FloatTypes: TypeAlias = Mapping[tuple[Owner, str], np.dtype[Any]]  # by owner and attribute name


def float_types(graph: Graph) -> FloatTypes:
    groups: dict[Owner, dict[str, Any]] = {None: graph.constants}
    groups.update((store_key, store.attributes) for store_key, store in graph.stores.items())
    return {
        (owner, name): value.dtype
        for owner, values in groups.items()
        for name, value in values.items()
        if isinstance(value, np.ndarray) and value.dtype.kind == "f"
    }


def with_float_types(graph: Graph, wanted: FloatTypes) -> Graph:
    """Convert the float attributes that `wanted` lists. The result shares all other arrays."""
    present = float_types(graph)

    def converted(owner: Owner, values: dict[str, Any]) -> dict[str, Any]:
        names = [name for name in values if (owner, name) in present and (owner, name) in wanted]
        return values | {k: values[k].astype(wanted[owner, k], copy=False) for k in names}

    return replace(
        graph,
        nodes={
            k: replace(v, attributes=converted(k, v.attributes)) for k, v in graph.nodes.items()
        },
        edges={
            k: replace(v, attributes=converted(k, v.attributes)) for k, v in graph.edges.items()
        },
        constants=converted(None, graph.constants),
    )


def cast_floats(graph: Graph, dtype: Any, names: Collection[str] | None = None) -> Graph:
    """Convert the float attributes of those names, or else all of them, to one type."""
    chosen = [key for key in float_types(graph) if names is None or key[1] in names]
    return with_float_types(graph, dict.fromkeys(chosen, dtype))
