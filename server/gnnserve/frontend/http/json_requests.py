"""This module turns a JSON object into the request message that has the same field names.

The private readers raise ValueError, with a message that completes the phrase "it must be".
"""

import difflib
from collections.abc import Collection
from reprlib import repr as brief
from typing import Any

from google.protobuf.descriptor import FieldDescriptor as Field

from gnnserve.frontend.http.json_fields import SINGLE_IDS, enum_words, fields_of, map_value
from gnnserve.frontend.http.json_values import is_decimal, read_array, read_float, read_integer
from gnnserve.frontend.service import Service
from gnnserve.graph.naming import choices, invalid, matching_edge_types
from gnnserve.graph.store import EdgeType
from gnnserve_client.wire import DEFAULT_MODEL, pb
from gnnserve_client.wire.ids import as_node_ids, count_ids, encode_ids
from gnnserve_client.wire.tensors import decode_tensor, encode_tensor

# These requests are about the pairs that the model scores, which need not be edges of the graph.
_ABOUT_LINKS = (pb.ScoreLinksRequest, pb.TopLinksRequest, pb.ExplainRequest)
# In these requests, the node type may be left out if only one type has outputs.
_ABOUT_OUTPUTS = (pb.PredictRequest, pb.WatchRequest, pb.ExplainRequest)


def read_request(document: Any, into: Any, service: Service, path: str = "") -> None:
    """Fill in a message. Raise RequestError, with the path of the field, at any fault."""
    fields = fields_of(into.DESCRIPTOR)
    if not isinstance(document, dict):
        raise invalid(f"{path.rstrip('.')} is {brief(document)}, but must be an object")
    into.SetInParent()
    if hasattr(into, "raw_outputs"):
        into.raw_outputs = True
    given = {name: value for name, value in document.items() if value is not None}
    for name in given:
        _require_known(name, fields, path)
    # The ids come last, because how they are read depends on the type that the other fields name.
    for name in sorted(given, key=lambda name: _holds(fields[name], pb.NodeIds)):
        field = fields[name]
        oneof = field.containing_oneof
        if oneof and (other := into.WhichOneof(oneof.name)):
            raise invalid(f"{path}{name} cannot go with {other}: give one of them")
        try:
            if _holds(field, pb.NodeIds):
                _read_ids(given, into, name, service)
            else:
                _read_field(given[name], into, field, service, f"{path}{name}")
        except ValueError as wanted:
            raise invalid(f"{path}{name} is {brief(given[name])}, but must be {wanted}") from None
    _repeat_single_numbers(into)


def _require_known(name: str, known: Collection[str], path: str) -> None:
    if name not in known:
        close = difflib.get_close_matches(name[:100], known, n=1)
        advice = f"is it {close[0]}?" if close else f"use {choices(list(known)) or 'none'}"
        raise invalid(f"there is no field {brief(path + name)}: {advice}")


def _holds(field: Any, kind: Any) -> bool:
    return field.message_type is kind.DESCRIPTOR


def _read_field(value: Any, into: Any, field: Any, service: Service, path: str) -> None:
    target = getattr(into, field.name)
    if map_value(field):  # Every map in a request holds attributes.
        if not isinstance(value, dict):
            raise ValueError('an object, such as {"x": [[0.5, 1]]}')
        for name, numbers in value.items():
            encode_tensor(read_array(numbers), target[_read_text(name)], raw=True)
    elif field.is_repeated:  # Every list in a request, apart from ids, holds messages.
        if not isinstance(value, list):
            raise ValueError("a list")
        for place, item in enumerate(value):
            read_request(item, target.add(), service, f"{path}[{place}].")
    elif _holds(field, pb.EdgeTypeName):
        target.source, target.relation, target.target = _read_edge_type(value)
    elif _holds(field, pb.Tensor):
        encode_tensor(read_array(value), target, raw=True)
    elif field.message_type:
        read_request(value, target, service, f"{path}.")
    else:
        scalar = _read_scalar(value, field)
        try:
            setattr(into, field.name, scalar)
        except ValueError:
            is_unsigned = field.type in (Field.TYPE_UINT32, Field.TYPE_UINT64)
            raise ValueError("0 or more" if is_unsigned and scalar < 0 else "smaller") from None


def _read_scalar(value: Any, field: Any) -> Any:
    if field.enum_type:
        words = enum_words(field.enum_type)
        if not isinstance(value, str) or value not in words:
            raise ValueError(choices(list(words)[1:]))
        return words[value]
    if field.type == Field.TYPE_BOOL:
        if not isinstance(value, bool):
            raise ValueError("true or false")
        return value
    if field.type == Field.TYPE_STRING:
        return _read_text(value)
    return read_float(value) if field.type == Field.TYPE_DOUBLE else read_integer(value)


def _read_text(value: Any) -> str:
    if not isinstance(value, str) or value.encode(errors="replace").decode() != value:
        raise ValueError("valid Unicode text")
    return value


def _read_edge_type(value: Any) -> list[str]:
    names = ["", value, ""] if isinstance(value, str) else value
    if not isinstance(names, list) or len(names) != 3:
        raise ValueError("a relation, or a list of a source type, a relation and a target type")
    return list(map(_read_text, names))


def _read_ids(document: dict[str, Any], into: Any, name: str, service: Service) -> None:
    """Read a field of ids. Text that spells an integer is one, if the type has integer ids."""
    ids = [document[name]] if name in SINGLE_IDS else document[name]
    kinds = set(map(type, ids)) if isinstance(ids, list) else {list}
    if not kinds <= {int, float, str}:
        raise ValueError(
            "an integer or text" if name in SINGLE_IDS else "a list of integers or texts"
        )
    if kinds - {int}:
        has_numbers = kinds != {str}
        is_integer_type = _id_kinds(into, name, "target" in document, service) == {"integer"}
        if has_numbers or (is_integer_type and any(map(is_decimal, ids))):
            try:
                ids = list(map(read_integer, ids))
            except ValueError:
                wanted = "all whole numbers" + ("" if is_integer_type else ", or all text")
                raise ValueError(f"{wanted}. Write a number beyond 2^53 as text") from None
    try:
        checked = as_node_ids(ids)
    except ValueError as error:
        raise invalid(f"{name}: {error}") from None
    getattr(into, name).SetInParent()
    encode_ids(checked, getattr(into, name))


def _id_kinds(message: Any, name: str, has_target: bool, service: Service) -> set[str | None]:
    """Return the kinds of id, "integer" or "text", of the types that a field may be about."""
    graph = service.structure
    # An unknown model is reported later, so that it fails only its own query of a PredictMany.
    model = service.models.get(getattr(message, "model", ""), service.models[DEFAULT_MODEL]).model
    if name == "digests":
        return {"integer"}
    if name in ("ids", "known_above") or (name == "id" and not has_target):
        usable = model.node_types if isinstance(message, _ABOUT_OUTPUTS) else graph.nodes
        return {graph.nodes[each].ids.kind for each in usable if message.node_type in ("", each)}

    asked = message.edge_type.source, message.edge_type.relation, message.edge_type.target
    edge_types: list[EdgeType] = list(graph.edges)
    if isinstance(message, _ABOUT_LINKS):
        edge_types = [link.edge_type for link in model.score_shapes]
    elif isinstance(message, pb.PredictEdgesRequest):
        edge_types = [each for each in edge_types if each in model.heads]
    matches = matching_edge_types(asked, edge_types)
    if name == "keys":
        return {graph.edges[each].key_kind for each in matches} - {None}
    end = 0 if name in ("sources", "id") else 2
    return {graph.nodes[each[end]].ids.kind for each in matches}


def _repeat_single_numbers(step: Any) -> None:
    """Give an attribute that is a single number to each node or edge of a step, as the SDK does."""
    if not getattr(step, "attributes", None):
        return
    for name in ("ids", "sources", "keys", "id"):
        if hasattr(step, name):
            for tensor in step.attributes.values():
                if not tensor.shape:
                    rows = decode_tensor(tensor).repeat(count_ids(getattr(step, name)))
                    encode_tensor(rows, tensor, raw=True)
            return
