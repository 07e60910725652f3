"""This module checks the names of the columns of `x`, which explanations and the console show."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch_geometric.data import HeteroData

from gnnserve.errors import DataError
from gnnserve.graph.convert import FEATURE_NAMES, AnyData
from gnnserve.graph.store import Graph


def find_feature_names(graph: Graph, data: AnyData, given: Any) -> dict[str, tuple[str, ...]]:
    """Return each node type's names, from `pack`'s `feature_names` or else from `data`.

    Raises:
        DataError: The given names are not one for each column.
    """
    widths = {
        name: nodes.attributes["x"][0].size
        for name, nodes in graph.nodes.items()
        if "x" in nodes.attributes
    }
    found = {}
    for node_type, width in widths.items():
        store = data[node_type] if isinstance(data, HeteroData) else data
        names = _as_names(getattr(store, FEATURE_NAMES, None))
        # The script may have added or dropped columns since it read the names. They are then wrong.
        if len(names) == width:
            found[node_type] = names
    if given is None:
        return found
    if not isinstance(given, Mapping) and len(widths) != 1:
        raise DataError(f"feature_names must be a dict by the node types that have x: {[*widths]}")
    by_type = given if isinstance(given, Mapping) else dict.fromkeys(widths, given)
    for node_type, listed in by_type.items():
        if node_type not in widths:
            raise DataError(f"feature_names has {node_type!r}, but only {[*widths]} have an x")
        found[node_type] = _as_names(listed)
        if len(found[node_type]) != widths[node_type]:
            raise DataError(
                f"feature_names must list a name for each of {widths[node_type]} columns"
            )
    return found


def _as_names(listed: Any) -> tuple[str, ...]:
    is_list = isinstance(listed, Iterable) and not isinstance(listed, str | Mapping | set)
    return tuple(map(str, listed)) if is_list else ()
