"""This module resolves what a caller names: models, the graph's types, and its nodes.

Every fault in what a caller names is reported as a RequestError.
"""

from collections.abc import Collection, Mapping, Sequence
from reprlib import repr as brief
from typing import TypeVar

from gnnserve.errors import RequestError
from gnnserve.graph.ids import kind_of
from gnnserve.graph.kernels import NOTHING, Indices
from gnnserve.graph.overlay import AnyGraph
from gnnserve.graph.store import NODE, EdgeType
from gnnserve_client.wire import DEFAULT_MODEL
from gnnserve_client.wire.ids import NodeIds, describe_unknown, pick, preview
from gnnserve_client.wire.reasons import (
    MAX_UNKNOWN_POSITIONS,
    UNKNOWN_COUNT_TRAILER,
    UNKNOWN_POSITIONS_TRAILER,
    Reason,
)

T = TypeVar("T")

# An error message's list of choices is cut to this many bytes. gRPC sends the message in the call's
# trailing metadata. Once that metadata is over 8 KB, gRPC may reject it, and the caller would then
# not see the message.
_CHOICES_BYTES = 2000


def invalid(message: str) -> RequestError:
    """Return the error for a request that is not valid."""
    return RequestError(message, Reason.INVALID_REQUEST)


def find_model(models: Mapping[str, T], name: str) -> T:
    """Return the model that a caller named, or raise RequestError. No name means the default."""
    try:
        return models[name or DEFAULT_MODEL]
    except KeyError:
        message = f"there is no model {brief(name)}, only {choices(list(models))}"
        raise RequestError(message, Reason.UNKNOWN_MODEL) from None


def find_node_type(name: str, usable: Collection[str], graph: AnyGraph) -> str:
    """Return the usable node type that a caller named. An empty name means the only usable type.

    Raises:
        RequestError: The name picks no usable type. If the graph has that type, the message says
            that the model gives no output for it.
    """
    if name in usable:
        return name
    if not name and len(usable) == 1:
        return next(iter(usable))
    if not name:
        fault = "node_type is needed"
    elif name in graph.nodes:
        fault = f"the model gives no output for node_type {brief(name)}"
    else:
        fault = f"node_type is {brief(name)}, which the graph does not have"
    raise invalid(f"{fault}: use {choices(list(usable))}")


def find_edge_type(asked: Sequence[str], usable: Collection[EdgeType], that: str) -> EdgeType:
    """Return the one usable edge type that has the asked source, relation and target.

    An empty name in `asked` matches anything. The argument `that` completes the error message for a
    type that is not usable. For example, "is scored" gives "edge_type 'cites' is not one that is
    scored".

    Raises:
        RequestError: No usable edge type matches, or several do.
    """
    matches = matching_edge_types(asked, usable)
    if len(matches) == 1:
        return matches[0]

    given = tuple(filter(None, asked))
    shown = brief(given[0] if len(given) == 1 else given)
    if usable and not given:
        message = "edge_type is needed"
    elif matches:
        message = f"edge_type {shown} is ambiguous"
    else:
        message = f"edge_type {shown} is not one that {that}"
    if usable:
        candidates = [tuple(edge_type) for edge_type in matches or usable]
        message += f": use {choices(candidates)}"
    raise invalid(message)


def matching_edge_types(asked: Sequence[str], usable: Collection[EdgeType]) -> list[EdgeType]:
    return [
        edge_type
        for edge_type in usable
        if all(name in ("", actual) for name, actual in zip(asked, edge_type, strict=True))
    ]


def find_rows(graph: AnyGraph, node_type: str, ids: NodeIds) -> Indices:
    """Return the row of each id, or -1 if the id is unknown.

    Raises:
        RequestError: The ids are text where the graph's are integers, or the other way round.
    """
    known = graph.nodes[node_type].ids
    if not len(ids):
        return NOTHING
    if kind_of(ids) != known.kind:
        owner = "this graph" if list(graph.nodes) == [NODE] else repr(node_type)
        raise invalid(
            f"{owner} has {known.kind} ids, such as {preview([known.id_of(0)])},"
            f" but the request has {kind_of(ids)} ids, such as {preview(pick(ids, [0]))}"
        )
    return known.rows(ids)


def unknown_ids(
    lists: Sequence[NodeIds], missing: Indices, *, noun: str = "id", advice: str = ""
) -> RequestError:
    """Return the error for a request that names unknown ids.

    `missing` holds the positions of those ids, counted as if `lists` were joined into one list.
    """
    listed = missing[:MAX_UNKNOWN_POSITIONS].tolist()
    ids = []
    start = 0
    for id_list in lists:
        end = start + len(id_list)
        ids += pick(id_list, (position - start for position in listed if start <= position < end))
        start = end
    return RequestError(
        describe_unknown(ids, len(missing), noun) + advice,
        Reason.UNKNOWN_NODE,
        {
            UNKNOWN_COUNT_TRAILER: str(len(missing)),
            UNKNOWN_POSITIONS_TRAILER: ",".join(map(str, listed)),
        },
    )


def choices(names: Sequence[object]) -> str:
    """Join names with "or" for an error message, and cut the text short if it is long."""
    encoded = " or ".join(map(repr, names)).encode()
    text = encoded[:_CHOICES_BYTES].decode(errors="ignore")
    if len(encoded) > _CHOICES_BYTES:
        text += " ... (Describe lists them all)"
    return text
