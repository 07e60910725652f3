"""This module turns a response message into a JSON object that has the same field names."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field

from gnnserve.frontend.http.json_fields import SINGLE_IDS, enum_words, fields_of, map_value
from gnnserve.frontend.http.json_values import write_array, write_ids, write_number
from gnnserve_client.wire import pb
from gnnserve_client.wire.ids import decode_ids
from gnnserve_client.wire.labels import ClassReader
from gnnserve_client.wire.tensors import decode_tensor

_Writer = Callable[[Any], Any]


def write_response(request: Any, response: Any) -> Any:
    document = _write_message(response)
    if isinstance(request, pb.PredictRequest):
        return {"ids": write_ids(decode_ids(request.ids))} | document
    if isinstance(request, pb.PredictEdgesRequest):
        return {"keys": write_ids(decode_ids(request.keys))} | document
    return document


def _write_message(message: Any) -> Any:
    return _SPECIAL_FORMS.get(type(message), _write_fields)(message)


def _write_fields(message: Any) -> dict[str, Any]:
    return {
        name: write(getattr(message, name))
        for name, may_be_unset, write in _writers_of(message.DESCRIPTOR)
        if not may_be_unset or message.HasField(name)
    }


@cache
def _writers_of(descriptor: Any) -> list[tuple[str, bool, _Writer]]:
    fields = fields_of(descriptor).items()
    return [(name, field.has_presence, _field_writer(field)) for name, field in fields]


def _field_writer(field: Any) -> _Writer:
    if value_field := map_value(field):
        write_value = _value_writer(value_field)
        return lambda entries: {key: write_value(entries[key]) for key in sorted(entries)}
    write = _value_writer(field)
    if field.is_repeated:
        return lambda items: list(map(write, items))
    if field.name in SINGLE_IDS and field.message_type:
        return lambda ids: write(ids)[0]
    return write


def _value_writer(field: Any) -> _Writer:
    if field.message_type:
        return _write_message
    if field.enum_type:
        return {number: word for word, number in enum_words(field.enum_type).items()}.get
    if field.type in (Field.TYPE_STRING, Field.TYPE_BOOL):
        return lambda value: value
    return write_number


def _write_prediction(response: pb.PredictResponse | pb.PredictEdgesResponse) -> dict[str, Any]:
    document = _write_fields(response)
    reader = ClassReader.of(response.output_spec)
    if reader.has_classes:
        document["labels"] = reader.labels(decode_tensor(response.outputs))
    return document


def _write_top_links(response: pb.TopLinksResponse) -> dict[str, Any]:
    """Give each source a list of its destinations, and a list of their scores."""
    document = _write_fields(response)
    counts = document.pop("counts")
    ids = decode_ids(response.ids)
    ends = np.cumsum(counts, dtype=np.int64)
    rows = zip(decode_tensor(response.scores), counts, strict=True)
    document["ids"] = [write_ids(ids[end - n : end]) for end, n in zip(ends, counts, strict=True)]
    document["scores"] = [write_array(row[:count]) for row, count in rows]
    return document


def _write_edges(message: pb.Edges) -> list[dict[str, Any]]:
    """Give each edge an object of its own."""
    columns = _write_fields(message)
    keys = dict(zip(columns["keyed_positions"], columns.get("keys", ()), strict=True))
    return [
        {
            "source": source,
            "target": columns["targets"][position],
            "edge_type": columns["edge_type"],
            "key": keys.get(position),
            "attributes": {name: rows[position] for name, rows in columns["attributes"].items()},
        }
        for position, source in enumerate(columns["sources"])
    ]


def _write_page_of_edges(response: pb.GetEdgesResponse) -> dict[str, Any]:
    document = _write_fields(response)
    return document | {"edges": [edge for group in document["edges"] for edge in group]}


def _write_edge_effect(effect: pb.EdgeEffect) -> dict[str, Any]:
    [edge] = _write_edges(effect.edge)
    return edge | {"without": write_number(effect.without)}


_SPECIAL_FORMS: dict[type, _Writer] = {
    pb.NodeIds: lambda message: write_ids(decode_ids(message)),
    pb.Tensor: lambda message: write_array(decode_tensor(message)),
    pb.EdgeTypeName: lambda name: [name.source, name.relation, name.target],
    pb.PredictResponse: _write_prediction,
    pb.PredictEdgesResponse: _write_prediction,
    pb.TopLinksResponse: _write_top_links,
    pb.Edges: _write_edges,
    pb.GetEdgesResponse: _write_page_of_edges,
    pb.EdgeEffect: _write_edge_effect,
}
