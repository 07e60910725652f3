"""This module holds `Change`, with which a caller describes a change to the graph."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from gnnserve_client._arguments import (
    EdgeTypeName,
    checked_array,
    checked_edge_type,
    checked_ids,
    checked_keys,
    checked_node_type,
)
from gnnserve_client._errors import GnnServeError, InvalidRequestError
from gnnserve_client.wire import pb
from gnnserve_client.wire.changes import ID_FIELDS, Kind, Step, decode_steps, encode_steps
from gnnserve_client.wire.ids import pick_across


class Change:
    """A `Change` is a list of steps that alter the graph, for `Client.update` or `assuming=`.

    The server applies the steps in order, and applies either all of them or none. Each method
    copies its arguments, adds one step and returns this same change, so calls can be chained.

    An attribute, such as `x`, is a list, an array or a tensor with a row for each node or edge.
    Where a row is one number, a single number may be given for all the rows.

    `node_type` may be left out if the graph has only one node type, and `edge_type` if it has only
    one edge type. Name an edge type in the same way as for `Client.score_links`.

    A model may also read an attribute that is called `node_type` or `edge_type`. For example, R-GCN
    reads an `edge_type` tensor. So if either argument holds numbers instead of a name, the numbers
    are taken as the values of that attribute.

    The methods raise InvalidRequestError for a malformed argument. The server checks the rest.
    """

    def __init__(self) -> None:
        self._steps: list[Step] = []

    def __len__(self) -> int:
        return len(self._steps)

    def __repr__(self) -> str:
        steps = [f"{step.kind} x{step.size:,}" if step.ids else step.kind for step in self._steps]
        return f"<Change: {', '.join(steps)}>"

    def add_nodes(
        self,
        ids: Iterable[Any],
        x: Any = None,
        exist_ok: bool = False,
        *,
        node_type: Any = None,
        **attrs: Any,
    ) -> Self:
        """Add nodes. Give a value for every node attribute that the model reads, such as `x`.

        With `exist_ok`, an id that is already in the graph is skipped, and keeps its features.
        """
        node_type = checked_node_type(_name_or_attribute("node_type", node_type, attrs))
        return self._add(Kind.ADD_NODES, node_type, [ids], {"x": x, **attrs}, lenient=exist_ok)

    def set_features(
        self, ids: Iterable[Any], x: Any = None, *, node_type: Any = None, **attrs: Any
    ) -> Self:
        """Replace `x`, or other attributes, of nodes that exist."""
        node_type = checked_node_type(_name_or_attribute("node_type", node_type, attrs))
        return self._add(Kind.SET_FEATURES, node_type, [ids], {"x": x, **attrs})

    def add_to_features(
        self, ids: Iterable[Any], x: Any = None, node_type: Any = None, **attrs: Any
    ) -> Self:
        """Add numbers to `x`, or to other attributes, of nodes that exist, such as to counters.

        An id that repeats gets the sum of its rows.
        """
        node_type = checked_node_type(_name_or_attribute("node_type", node_type, attrs))
        return self._add(Kind.ADD_TO_FEATURES, node_type, [ids], {"x": x, **attrs})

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
        keys: Iterable[Any] | None = None,
        **attrs: Any,
    ) -> Self:
        """Add an edge from each `src[i]` to `dst[i]`.

        Give a value for every edge attribute that the model reads, such as `edge_weight`.

        With `undirected`, each edge is also added in the opposite direction. The opposite edge
        goes into the reverse edge type if there is one, such as "rev_buys" for "buys", and
        otherwise into the same type. For a type that has a reverse, `undirected` must be given
        as True or False.

        `keys` gives each edge an integer or a text, by which later steps can name it. The opposite
        edge shares the key. No other edge of the type may have it.
        """
        edge_type = checked_edge_type(_name_or_attribute("edge_type", edge_type, attrs))
        return self._add(Kind.ADD_EDGES, edge_type, [src, dst], attrs, undirected, keys=keys)

    def remove_edges(
        self,
        src: Iterable[Any],
        dst: Iterable[Any],
        undirected: bool | None = None,
        missing_ok: bool = False,
        *,
        edge_type: EdgeTypeName = None,
    ) -> Self:
        """Remove every edge from each `src[i]` to `dst[i]`. `undirected` works as in `add_edges`.

        With `missing_ok`, a pair that has no edge, or that has an unknown id, is skipped.
        """
        edge_type = checked_edge_type(edge_type)
        return self._add(Kind.REMOVE_EDGES, edge_type, [src, dst], {}, undirected, missing_ok)

    def remove_edges_by_key(
        self,
        keys: Iterable[Any],
        edge_type: EdgeTypeName = None,
        missing_ok: bool = False,
        *,
        undirected: bool | None = None,
    ) -> Self:
        """Remove the edges that have these keys. With `missing_ok`, an unknown key is skipped.

        `edge_type` may be left out if only one type, with its reverse, has keys. The step applies
        to the reverse type too, unless `undirected` is False.
        """
        edge_type = checked_edge_type(edge_type)
        return self._add(Kind.REMOVE_EDGES_BY_KEY, edge_type, [keys], {}, undirected, missing_ok)

    def set_edge_features(
        self,
        keys: Iterable[Any],
        edge_type: Any = None,
        *,
        missing_ok: bool = False,
        undirected: bool | None = None,
        **attrs: Any,
    ) -> Self:
        """Replace attributes of the edges that have these keys, as `remove_edges_by_key` finds."""
        edge_type = checked_edge_type(_name_or_attribute("edge_type", edge_type, attrs))
        return self._add(Kind.SET_EDGE_FEATURES, edge_type, [keys], attrs, undirected, missing_ok)

    def remove_edges_before(
        self,
        attribute: str,
        threshold: Any,
        edge_type: EdgeTypeName = None,
        *,
        undirected: bool | None = None,
    ) -> Self:
        """Remove the edges whose `attribute`, such as "time", is below the number `threshold`.

        By default, the step applies to every edge type that has the attribute. For a named type, it
        applies to the reverse type too, unless `undirected` is False.
        """
        if not isinstance(attribute, str) or threshold is None:
            raise InvalidRequestError("remove_edges_before takes an attribute's name and a number")
        edge_type = checked_edge_type(edge_type)
        attrs = {attribute: threshold}
        return self._add(Kind.REMOVE_EDGES_BEFORE, edge_type, [], attrs, undirected)

    def set_graph(self, **values: Any) -> Self:
        """Replace values that belong to the whole graph, such as `now`. `describe` lists them."""
        if unset := [name for name, value in values.items() if value is None]:
            raise InvalidRequestError(f"{unset[0]} must be a number or an array, not None")
        return self._add(Kind.SET_GRAPH, None, [], values)

    def _add(
        self,
        kind: Kind,
        store_key: Any,
        id_lists: list[Iterable[Any]],
        attrs: dict[str, Any],
        undirected: bool | None = None,
        lenient: bool = False,
        keys: Iterable[Any] | None = None,
    ) -> Self:
        """Check and copy the arguments of one step, and append the step to this change.

        The docstring of `wire.changes.Step` says what the arguments mean.
        """
        for flag in (undirected, lenient):
            if not isinstance(flag, bool | np.bool_ | None):
                raise InvalidRequestError(
                    f"{kind} takes True or False after its ids, not a {type(flag).__name__}."
                    " Give attributes and types by name"
                )
        is_by_key = ID_FIELDS[kind] == ("keys",)
        ids = tuple(map(checked_keys if is_by_key else checked_ids, id_lists))
        attributes = {}
        for name, values in attrs.items():
            if values is not None:
                array = checked_array(name, values)
                is_for_all_rows = ids and not array.ndim
                attributes[name] = array.repeat(len(ids[0])) if is_for_all_rows else array
        both_ways = None if undirected is None else bool(undirected)
        new_keys = None if keys is None else checked_keys(keys)
        if new_keys is not None and len(new_keys) != len(ids[0]):
            raise InvalidRequestError(f"there are {len(new_keys):,} keys for {len(ids[0]):,} edges")
        step = Step(kind, store_key, ids, attributes, both_ways, bool(lenient), new_keys)
        self._steps.append(step)
        return self


def decode_change(message: pb.Change) -> Change:
    """Return a change that a server has sent. Raise GnnServeError if it cannot be read."""
    change = Change()
    try:
        change._steps = decode_steps(message)
    except ValueError as error:
        raise GnnServeError(f"this SDK cannot read a change, and may be too old: {error}") from None
    return change


def encode_change(change: Change, into: pb.Change) -> None:
    if not isinstance(change, Change):
        raise InvalidRequestError(f"expected a Change, not a {type(change).__name__}")
    encode_steps(change._steps, into)


def ids_at(change: Change, step: int, positions: Sequence[int]) -> list[Any]:
    """Return the ids at some positions in one step of a change.

    In a step on nodes, a position is an index into the step's ids. In a step on edges, it is an
    index into the sources followed by the targets. For example, in a step with 3 edges, position 3
    is the first target.
    """
    return pick_across(change._steps[step].ids, positions)


def _name_or_attribute(argument: str, value: Any, attrs: dict[str, Any]) -> Any:
    """Return the value of a `node_type` or `edge_type` argument, if it is a type's name or None.

    A value that holds numbers is not a name, but an attribute such as R-GCN's `edge_type` tensor.
    In that case, add the value to `attrs` under the name `argument`, and return None.
    """
    parts = value if isinstance(value, list | tuple) else [value]
    if value is None or any(isinstance(part, str) for part in parts[:3]):
        return value
    attrs[argument] = value
    return None
