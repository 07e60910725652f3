"""This module checks callers' arguments. A bad one raises InvalidRequestError before any RPC."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from gnnserve_client._errors import InvalidRequestError
from gnnserve_client.wire.ids import NodeIds, as_node_ids

EdgeTypeName: TypeAlias = Sequence[str] | str | None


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
