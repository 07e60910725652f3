"""This module derives the OpenAPI document from the proto, so that the two cannot drift apart."""

import re
from http import HTTPStatus
from typing import Any

from google.protobuf.descriptor import FieldDescriptor as Field

import gnnserve
from gnnserve.frontend.http.errors import STATUSES
from gnnserve.frontend.http.json_fields import SINGLE_IDS, enum_words, fields_of, map_value
from gnnserve.frontend.http.json_values import NOT_FINITE
from gnnserve_client.wire import pb
from gnnserve_client.wire.reasons import Reason

Schema = dict[str, Any]

# These calls need no argument, so GET makes them too.
GETTABLE = ("Describe", "Offsets")

_SUMMARIES = {
    "Predict": "Get the model's output for some nodes.",
    "ScoreLinks": "Get the score of each pair of a source and a target.",
    "TopLinks": "Get each source's best-scoring destinations.",
    "PredictMany": "Ask several questions about one version of the graph.",
    "PredictAll": "Get one page of the outputs of all nodes.",
    "PredictEdges": "Get the model's output for some edges.",
    "Compare": "Evaluate two models on every node, and report how their answers differ.",
    "GetNodes": "Get the attributes that the graph holds for some nodes.",
    "GetEdges": "Get one page of a node's edges.",
    "Explain": "Find what matters most to an answer, with the exact answer without it.",
    "Describe": "Get the model's plan, the graph's schema and the server's limits.",
    "Update": "Change the graph, wholly or not at all.",
    "UpdateMany": "Make several updates, each of which stands by itself.",
    "Offsets": "Get the newest stored offset of each source of events.",
    "Changes": "Get the next changes from the log, or wait for one.",
    "Watch": "Get the nodes whose output has crossed a threshold, or wait for some.",
    "Erase": "Remove nodes, and every stored copy of their ids and features.",
    "Snapshot": "Write the graph and one model as a bundle in the state folder.",
    "Reload": "Read one model's bundle again, and serve it.",
}

_NEW_EDGE = {"steps": [{"add_edges": {"sources": [7], "targets": [3], "undirected": True}}]}
_EXAMPLES = {
    "Predict": {"ids": [7, 3], "assuming": _NEW_EDGE},
    "ScoreLinks": {"sources": [7], "targets": [3]},
    "TopLinks": {"sources": [7], "k": 10},
    "PredictMany": {"queries": [{"nodes": {"ids": [7]}}, {"nodes": {"ids": [3]}}]},
    "PredictEdges": {"keys": ["payment-17"]},
    "Compare": {"model": "default", "other_model": "v2"},
    "GetNodes": {"ids": [7, 3]},
    "GetEdges": {"id": 7, "direction": "both"},
    "Explain": {"id": 7, "top": 5},
    "Update": {"change": _NEW_EDGE, "request_id": "order-17"},
    "Watch": {"above": 0.9, "wait_seconds": 0},
}

_DESCRIPTION = """\
Each field means the same as the field of that name in gnnserve/v1/inference.proto, and may be left
out. An integer beyond 2^53, a NaN or an infinity is written as text.

The header X-Request-Id names a call in the server's log. The header X-Timeout-Seconds gives it a
deadline, and the header traceparent continues a trace."""


def path_of(method: str) -> str:
    """Return the path of an RPC. For example, "ScoreLinks" gives "/v1/score_links"."""
    return "/v1/" + re.sub(r"(?<!^)(?=[A-Z])", "_", method).lower()


def openapi_document() -> Schema:
    schemas = dict(_OWN_SCHEMAS)
    paths = {}
    for method in pb.DESCRIPTOR.services_by_name["InferenceService"].methods:
        responses = {
            "200": _content("The call has succeeded.", _refer(method.output_type, schemas))
        }
        for status in sorted({*STATUSES.values(), int(HTTPStatus.UNSUPPORTED_MEDIA_TYPE)}):
            responses[str(status)] = _content("The call has failed.", _ref("Error"))
        shared = {"summary": _SUMMARIES[method.name], "responses": responses}
        body = _content("", _refer(method.input_type, schemas))
        body["required"] = True
        if example := _EXAMPLES.get(method.name):
            body["content"]["application/json"]["example"] = example
        operations = {"post": shared | {"operationId": method.name, "requestBody": body}}
        if method.name in GETTABLE:
            operations["get"] = shared | {"operationId": f"Get{method.name}"}
        paths[path_of(method.name)] = operations
    return {
        "openapi": "3.1.0",
        "info": {"title": "gnnserve", "version": gnnserve.__version__, "description": _DESCRIPTION},
        "paths": paths,
        "security": [{}, {"token": []}],
        "components": {
            "schemas": schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _list_of(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _map_of(values: Schema) -> Schema:
    return {"type": "object", "additionalProperties": values}


def _object(**properties: Schema) -> Schema:
    return {"type": "object", "properties": properties}


def _content(description: str, schema: Schema) -> Schema:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _refer(message: Any, schemas: dict[str, Schema]) -> Schema:
    """Return a reference to a message's schema, and add that schema if it is not there yet."""
    if message.name not in schemas:
        fields = {name: _field(field, schemas) for name, field in fields_of(message).items()}
        fields |= _OTHER_FIELDS.get(message.name, {})
        schema = _object(**{name: field for name, field in fields.items() if field})
        if message is pb.Step.DESCRIPTOR:
            schema |= {"minProperties": 1, "maxProperties": 1}
        if not message.name.endswith(("Response", "Spec")):
            schema["additionalProperties"] = False
        schemas[message.name] = schema
    return _ref(message.name)


def _field(field: Any, schemas: dict[str, Schema]) -> Schema:
    if value_field := map_value(field):
        return _map_of(_field(value_field, schemas))
    if field.message_type:
        is_single_id = field.name in SINGLE_IDS
        schema = _ref("Id") if is_single_id else _refer(field.message_type, schemas)
    elif field.enum_type:
        schema = {"type": "string", "enum": list(enum_words(field.enum_type))}
    else:
        schema = _SCALARS[field.type]
    return _list_of(schema) if field.is_repeated else schema


_TEXT = {"type": "string"}
_LARGE_INTEGER = {"type": "string", "pattern": "^-?[1-9][0-9]*$"}
_SCALARS: dict[int, Schema] = {
    Field.TYPE_STRING: _TEXT,
    Field.TYPE_BOOL: {"type": "boolean"},
    Field.TYPE_DOUBLE: _ref("Number"),
    Field.TYPE_INT32: {"type": "integer"},
    Field.TYPE_SINT32: {"type": "integer"},
    Field.TYPE_UINT32: {"type": "integer", "minimum": 0, "maximum": 2**32 - 1},
    Field.TYPE_INT64: {"anyOf": [{"type": "integer"}, _LARGE_INTEGER]},
    Field.TYPE_UINT64: {"type": "integer", "minimum": 0},
}
_EDGE_FIELDS = {
    "source": _ref("Id"),
    "target": _ref("Id"),
    "edge_type": _ref("EdgeTypeName"),
    "key": {"anyOf": [_ref("Id"), {"type": "null"}]},
    "attributes": _map_of(_ref("Tensor")),
}

# These are the schemas of the messages that have a form of their own in JSON, and of their parts.
_OWN_SCHEMAS: dict[str, Schema] = {
    "Id": {"type": ["integer", "string"]},
    "NodeIds": _list_of(_ref("Id")),
    "Number": {"anyOf": [{"type": "number"}, {"type": "string", "enum": list(NOT_FINITE)}]},
    "Tensor": {"anyOf": [_ref("Number"), _LARGE_INTEGER, _list_of(_ref("Tensor"))]},
    "EdgeTypeName": {"anyOf": [_TEXT, _list_of(_TEXT) | {"minItems": 3, "maxItems": 3}]},
    "Edges": _object(**_EDGE_FIELDS),
    "EdgeEffect": _object(**_EDGE_FIELDS, without=_ref("Number")),
    "Error": _object(
        error=_TEXT,
        reason={"type": "string", "examples": list(Reason)},
        request_id=_TEXT,
        details=_map_of(_TEXT),
    ),
}

_LABELS = _list_of({"anyOf": [_ref("Id"), _ref("NodeIds"), {"type": "null"}]})

# `json_responses.py` adds or replaces these fields. An empty schema stands for one that it drops.
_OTHER_FIELDS: dict[str, dict[str, Schema]] = {
    "PredictResponse": {"ids": _ref("NodeIds"), "labels": _LABELS},
    "PredictEdgesResponse": {"keys": _ref("NodeIds"), "labels": _LABELS},
    "TopLinksResponse": {"ids": _list_of(_ref("NodeIds")), "counts": {}},
}
