"""This module translates KServe's REST protocol to and from the messages of its gRPC protocol.

It includes Triton's extension for binary tensors, which `tritonclient.http` uses by default.
"""

from typing import Any

import numpy as np
from aiohttp import web

from gnnserve.config import Config
from gnnserve.frontend.http.json_values import dump_json, parse_json, read_integer, write_array
from gnnserve.frontend.kserve import open_inference_pb2 as oip
from gnnserve.graph.naming import invalid

# This header says how many bytes of a body are JSON. Binary tensors follow those.
_JSON_LENGTH = "Inference-Header-Content-Length"


def read_infer(request: web.Request, body: bytes, config: Config) -> tuple[Any, bool]:
    """Return a ModelInferRequest, and whether the outputs are wanted as binary.

    Raises:
        RequestError: The body is not such a request.
    """
    length = request.headers.get(_JSON_LENGTH, str(len(body)))
    if not (
        length.isascii() and length.isdecimal() and len(length) < 20 and int(length) <= len(body)
    ):
        raise invalid(f"{_JSON_LENGTH} must be a number of bytes within the body")
    document = parse_json(body[: int(length)], config)
    route = request.match_info
    try:
        message = oip.ModelInferRequest(
            model_name=route["name"], model_version=route.get("version"), id=document.get("id")
        )
        return message, _read_parts(document, body[int(length) :], message)
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        raise invalid(
            'the body must be like {"inputs": [{"name": "ids", "datatype": "INT64", "shape": [2],'
            ' "data": [7, 3]}]}, where the datatype is BYTES for text ids'
        ) from None


def write_infer(response: Any, as_binary: bool) -> web.Response:
    tensors = []
    binary = b""
    for position, output in enumerate(response.outputs):
        dtype = "<f8" if output.datatype == "FP64" else "<f4"
        if response.raw_output_contents:
            values = np.frombuffer(response.raw_output_contents[position], dtype)
        else:
            values = np.array(output.contents.fp64_contents or output.contents.fp32_contents, dtype)
        if as_binary:
            tensors.append(_described(output) | {"parameters": {"binary_data_size": values.nbytes}})
            binary += values.tobytes()
        else:
            tensors.append(_described(output) | {"data": write_array(values)})
    document = {
        "model_name": response.model_name,
        "model_version": response.model_version,
        "id": response.id,
        "parameters": {"graph_version": response.parameters["graph_version"].int64_param},
        "outputs": tensors,
    }
    text = dump_json(document)
    if not as_binary:
        return web.Response(body=text, content_type="application/json")
    return web.Response(body=text + binary, headers={_JSON_LENGTH: str(len(text))})


def server_metadata(response: Any) -> dict[str, Any]:
    return {
        "name": response.name,
        "version": response.version,
        "extensions": ["binary_tensor_data"],
    }


def model_metadata(response: Any) -> dict[str, Any]:
    return {
        "name": response.name,
        "versions": list(response.versions),
        "platform": response.platform,
        "inputs": list(map(_described, response.inputs)),
        "outputs": list(map(_described, response.outputs)),
    }


def _described(tensor: Any) -> dict[str, Any]:
    return {"name": tensor.name, "datatype": tensor.datatype, "shape": list(tensor.shape)}


def _read_parts(document: dict[str, Any], binary: bytes, into: Any) -> bool:
    parameters = document.get("parameters") or {}
    as_binary = parameters.pop("binary_data_output", False)
    _read_parameters(parameters, into)
    for entry in document["inputs"]:
        tensor = into.inputs.add(
            name=entry["name"], datatype=entry["datatype"], shape=entry["shape"]
        )
        parameters = entry.get("parameters") or {}
        if parameters.pop("binary_data_size", None) is not None:
            into.raw_input_contents.append(binary)
        else:
            _read_data(entry["data"], tensor)
        _read_parameters(parameters, tensor)
    for entry in document.get("outputs") or ():
        parameters = entry.get("parameters") or {}
        as_binary = parameters.pop("binary_data", as_binary)
        _read_parameters(parameters, into.outputs.add(name=entry["name"]))
    return bool(as_binary)


def _read_data(data: list[Any], into: Any) -> None:
    if not isinstance(data, list):
        raise TypeError
    flat = [value for item in data for value in (item if isinstance(item, list) else [item])]
    if into.datatype == "BYTES":
        into.contents.bytes_contents.extend(text.encode() for text in flat)
    elif into.datatype == "INT64":
        into.contents.int64_contents.extend(map(read_integer, flat))


def _read_parameters(parameters: dict[str, Any], into: Any) -> None:
    for name, value in parameters.items():
        if isinstance(value, bool):
            into.parameters[name].bool_param = value
        elif isinstance(value, str):
            into.parameters[name].string_param = value
        else:
            into.parameters[name].SetInParent()  # No parameter that the server reads is a number.
