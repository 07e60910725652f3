"""This module checks callers' arguments. A bad one raises InvalidRequestError before any RPC."""

import re
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

from gnnserve_client._errors import InvalidRequestError
from gnnserve_client.wire import pb
from gnnserve_client.wire.ids import NodeIds, as_node_ids

EdgeTypeName: TypeAlias = Sequence[str] | str | None


class EventOffsets(NamedTuple):
    """These arguments of `Client.update` say which events of a queue a change holds."""

    source: str | None
    offset: int | None
    first_offset: int | None

    def check(self) -> None:
        source, offset, first_offset = self
        if source is None and offset is None and first_offset is None:
            return
        if not (source and isinstance(source, str) and not re.search("[\ud800-\udfff]", source)):
            raise InvalidRequestError(f"an offset needs a source that is text, not {source!r}")
        for value in [offset] if first_offset is None else [offset, first_offset]:
            if isinstance(value, bool) or not (isinstance(value, Integral) and 0 <= value < 2**63):
                raise InvalidRequestError(f"a source needs an offset of 0 or more, not {value!r}")


def checked_ids(ids: Any) -> NodeIds:
    try:
        return as_node_ids(ids)
    except ValueError as error:
        raise InvalidRequestError(str(error)) from None


def checked_node_type(node_type: str | None) -> str:
    if not isinstance(node_type, str | None):
        raise InvalidRequestError(f"node_type must be text, not {node_type!r}")
    return node_type or ""


def checked_edge_type(edge_type: EdgeTypeName) -> tuple[str, str, str]:
    """Return an edge type as (source, relation, target), with "" for each part left out."""
    match edge_type:
        case None:
            return "", "", ""
        case str():
            return "", edge_type, ""
        case (str(source), str(target)):
            return source, "", target
        case (str(source), str(relation), str(target)):
            return source, relation, target
    raise InvalidRequestError(f"edge_type must be (source, relation, target), not {edge_type!r}")


def edge_type_message(edge_type: EdgeTypeName) -> pb.EdgeTypeName:
    source, relation, target = checked_edge_type(edge_type)
    return pb.EdgeTypeName(source=source, relation=relation, target=target)
