"""This module checks callers' arguments. A bad one raises InvalidRequestError before any RPC."""

import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gnnserve_client._errors import InvalidRequestError
from gnnserve_client.wire import pb
from gnnserve_client.wire.ids import NodeIds, as_node_ids
from gnnserve_client.wire.tensors import sendable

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


class Asked(NamedTuple):
    """`Asked` says whose outputs a call over all nodes is about. A name may be empty."""

    node_type: str
    output: str
    model: str

    @classmethod
    def of(cls, node_type: str | None, output: str | None, model: str | None) -> "Asked":
        return cls(*map(checked_name, cls._fields, (node_type, output, model)))


def checked_ids(ids: Any) -> NodeIds:
    try:
        return as_node_ids(ids)
    except ValueError as error:
        raise InvalidRequestError(str(error)) from None


def checked_keys(keys: Any) -> NodeIds:
    try:
        return as_node_ids(keys, "key")
    except ValueError as error:
        raise InvalidRequestError(str(error)) from None


def checked_name(argument: str, name: str | None) -> str:
    if not isinstance(name, str | None):
        raise InvalidRequestError(f"{argument} must be text, not {name!r}")
    return name or ""


def checked_node_type(node_type: str | None) -> str:
    return checked_name("node_type", node_type)


def checked_count(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InvalidRequestError(f"{name} must be a whole number from {least} up, not {value!r}")
    return min(int(value), 2**32 - 1)


def checked_array(name: str, values: Any) -> NDArray[Any]:
    """Copy an attribute into an array that can be sent."""
    try:
        array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidRequestError(f"{name} must be a dense array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise InvalidRequestError(f"{name} must hold numbers, not {array.dtype}")
    return sendable(array)


def checked_rows(attributes: Any, count: int, noun: str) -> dict[str, NDArray[Any]]:
    """Return a decoder's attributes with a row for each of `count` pairs or sources."""
    if attributes is None:
        return {}
    if not isinstance(attributes, Mapping) or not all(isinstance(it, str) for it in attributes):
        raise InvalidRequestError("attributes must be a dict from a parameter's name to its rows")
    checked = {}
    for name, values in attributes.items():
        array = checked_array(name, values)
        checked[name] = array if array.ndim else array.repeat(count)
        if len(checked[name]) != count:
            raise InvalidRequestError(f"{name} has {len(array):,} rows, for {count:,} {noun}")
    return checked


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
