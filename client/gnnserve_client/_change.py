"""A change to the graph, as a caller builds it."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gnnserve_client._arguments import (
    EdgeTypeName,
    checked_edge_type,
    checked_ids,
    checked_node_type,
)
from gnnserve_client._errors import InvalidRequestError
from gnnserve_client.wire import pb
from gnnserve_client.wire.changes import Kind, Step, encode_steps
from gnnserve_client.wire.ids import pick_across
from gnnserve_client.wire.tensors import sendable


class Change:
    """Steps for `Client.update`, or for `assuming=`. They are made in order, and all or none.

    Each method copies its arguments, adds one step and returns this same change. An attribute is
    a list, an array or a tensor with a row for each id. Where a row is one number, one will do
    for all. A type may be left out if there is only one, and is named as for `score_links`.
    A `node_type` or an `edge_type` of numbers is the attribute of that name, as R-GCN reads one.

    The methods raise InvalidRequestError for what is malformed. The server checks the rest.
    """

    def __init__(self) -> None:
        self._steps: list[Step] = []

    def __len__(self) -> int:
        return len(self._steps)

    def __repr__(self) -> str:
        return f"<Change: {', '.join(f'{s.kind} x{len(s.ids[0]):,}' for s in self._steps)}>"

    def add_nodes(
        self,
        ids: Iterable[Any],
        x: Any = None,
        exist_ok: bool = False,
        *,
        node_type: Any = None,
        **attrs: Any,
    ) -> Self:
        """Add nodes, with every attribute that the model reads.

        With `exist_ok`, an id that is in the graph is passed over, and keeps its features.
        """
        store_key = checked_node_type(_name(attrs, node_type=node_type))
        return self._add(Kind.ADD_NODES, store_key, [ids], {"x": x, **attrs}, lenient=exist_ok)

    def set_features(
        self, ids: Iterable[Any], x: Any = None, *, node_type: Any = None, **attrs: Any
    ) -> Self:
        """Replace `x`, or other attributes, of nodes that exist."""
        store_key = checked_node_type(_name(attrs, node_type=node_type))
        return self._add(Kind.SET_FEATURES, store_key, [ids], {"x": x, **attrs})

    def remove_nodes(self, ids: Iterable[Any], *, node_type: str | None = None) -> Self:
        """Remove nodes, and every edge that touches them."""
        return self._add(Kind.REMOVE_NODES, checked_node_type(node_type), [ids], {})

    def add_edges(
        self,
        src: Iterable[Any],
        dst: Iterable[Any],
        undirected: bool | None = None,
        *,
        edge_type: Any = None,
        **attrs: Any,
    ) -> Self:
        """Add an edge from each of `src` to its `dst`, with every attribute that the model reads.

        An `undirected` edge also goes the other way: in its type's reverse, or else in its own
        type. For a type that has a reverse, it must be given as True or as False.
        """
        store_key = checked_edge_type(_name(attrs, edge_type=edge_type))
        return self._add(Kind.ADD_EDGES, store_key, [src, dst], attrs, undirected)

    def remove_edges(
        self,
        src: Iterable[Any],
        dst: Iterable[Any],
        undirected: bool | None = None,
        missing_ok: bool = False,
        *,
        edge_type: EdgeTypeName = None,
    ) -> Self:
        """Remove every edge from each of `src` to its `dst`. `undirected` is as in `add_edges`.

        With `missing_ok`, a pair that has no edge, or an unknown id, is passed over.
        """
        store_key = checked_edge_type(edge_type)
        return self._add(Kind.REMOVE_EDGES, store_key, [src, dst], {}, undirected, missing_ok)

    def _add(
        self,
        kind: Kind,
        store_key: Any,
        lists: list[Iterable[Any]],
        attrs: dict[str, Any],
        undirected: bool | None = None,
        lenient: bool = False,
    ) -> Self:
        for flag in (undirected, lenient):
            if not isinstance(flag, bool | np.bool_ | None):
                raise InvalidRequestError(
                    f"{kind} takes True or False after its ids, not a {type(flag).__name__}."
                    " Give attributes and types by name"
                )
        ids = tuple(map(checked_ids, lists))
        rows = {
            k: _rows(k, values, len(ids[0])) for k, values in attrs.items() if values is not None
        }
        both_ways = None if undirected is None else bool(undirected)
        self._steps.append(Step(kind, store_key, ids, rows, both_ways, bool(lenient)))
        return self


def encode_change(change: Change, into: pb.Change) -> None:
    if not isinstance(change, Change):
        raise InvalidRequestError(f"expected a Change, not a {type(change).__name__}")
    encode_steps(change._steps, into)


def ids_at(change: Change, step: int, positions: Sequence[int]) -> list[Any]:
    """Positions count through a step's ids, or its sources and then its targets."""
    return pick_across(change._steps[step].ids, positions)


def _name(attrs: dict[str, Any], **given: Any) -> Any:
    """A type's name. If it is numbers instead, it goes into `attrs`."""
    [value] = given.values()
    parts = value if isinstance(value, list | tuple) else [value]
    if value is None or any(isinstance(part, str) for part in parts[:3]):
        return value
    attrs.update(given)
    return None


def _rows(name: str, values: Any, count: int) -> NDArray[Any]:
    try:
        array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidRequestError(f"{name} must be a dense array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise InvalidRequestError(f"{name} must hold numbers, not {array.dtype}")
    array = sendable(array)
    return array if array.ndim else array.repeat(count)
