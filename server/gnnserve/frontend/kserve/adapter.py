"""The protocol's RPCs. Like `Service`'s, they take and return serialised messages."""

import math
import reprlib

from google.protobuf.message import DecodeError

import gnnserve
from gnnserve.errors import RequestError
from gnnserve.frontend.context import RequestContext
from gnnserve.frontend.kserve import open_inference_pb2 as oip
from gnnserve.frontend.queries import NodesQuery
from gnnserve.frontend.service import Service
from gnnserve.graph.naming import invalid
from gnnserve_client.wire import pb
from gnnserve_client.wire.reasons import Reason

_MODEL, _INPUT, _OUTPUT = "default", "ids", "outputs"
_ID_TYPES = {pb.ID_KIND_INTEGER: "INT64", pb.ID_KIND_TEXT: "BYTES"}
_PARAMETERS = {"node_type": "string_param", "allow_missing": "bool_param"}


def server_live(service: Service | None, payload: bytes) -> bytes:
    return oip.ServerLiveResponse(live=True).SerializeToString()


def server_ready(service: Service | None, payload: bytes) -> bytes:
    return oip.ServerReadyResponse(ready=service is not None).SerializeToString()


def model_ready(service: Service | None, payload: bytes) -> bytes:
    try:
        request = oip.ModelReadyRequest.FromString(payload)
        ready = service is not None and _serves(service, request.name, request.version)
    except DecodeError:
        ready = False
    return oip.ModelReadyResponse(ready=ready).SerializeToString()


async def server_metadata(service: Service, payload: bytes, exchange: RequestContext) -> bytes:
    response = oip.ServerMetadataResponse(name="gnnserve", version=gnnserve.__version__)
    return response.SerializeToString()


async def model_metadata(service: Service, payload: bytes, exchange: RequestContext) -> bytes:
    request = service.parse(oip.ModelMetadataRequest, payload)
    _require_model(service, request.name, request.version)
    # The protocol has room for one node type.
    nodes = next(each for each in service.served.describe().node_types if each.HasField("output"))
    output_type = "FP64" if nodes.output.dtype == pb.DATA_TYPE_FLOAT64 else "FP32"
    return oip.ModelMetadataResponse(
        name=_MODEL,
        versions=[service.served.model_version],
        platform="pytorch_geometric",
        inputs=[{"name": _INPUT, "datatype": _ID_TYPES[nodes.id_kind], "shape": [-1]}],
        outputs=[{"name": _OUTPUT, "datatype": output_type, "shape": [-1, *nodes.output.shape]}],
    ).SerializeToString()


async def model_infer(service: Service, payload: bytes, exchange: RequestContext) -> bytes:
    request = service.parse(oip.ModelInferRequest, payload)
    exchange.given_id = request.id
    _require_model(service, request.model_name, request.model_version)
    question = _question(request, service)
    await NodesQuery(service.served, question, exchange).finish(answer := pb.PredictResponse())

    response = oip.ModelInferResponse(
        model_name=_MODEL, model_version=answer.model_version, id=request.id
    )
    response.parameters["graph_version"].int64_param = answer.graph_version
    double = answer.outputs.dtype == pb.DATA_TYPE_FLOAT64
    output = response.outputs.add(
        name=_OUTPUT, datatype="FP64" if double else "FP32", shape=answer.outputs.shape
    )
    if question.raw_outputs:
        response.raw_output_contents.append(answer.outputs.raw)
    else:
        contents = output.contents.fp64_contents if double else output.contents.fp32_contents
        contents.extend(answer.outputs.values)
    return response.SerializeToString()


def _serves(service: Service, name: str, version: str) -> bool:
    return name == _MODEL and version in ("", service.served.model_version)


def _require_model(service: Service, name: str, version: str) -> None:
    if not _serves(service, name, version):
        asked = reprlib.repr(name) + (version and f" at version {reprlib.repr(version)}")
        served = f"{_MODEL!r} at version {service.served.model_version}"
        raise RequestError(f"there is no model {asked}, only {served}", Reason.UNKNOWN_MODEL)


def _question(request: oip.ModelInferRequest, service: Service) -> pb.PredictRequest:
    raw = request.raw_input_contents
    if len(request.inputs) != 1 or request.inputs[0].name != _INPUT or len(raw) > 1:
        raise invalid(f"there must be one input, named {_INPUT!r}")
    if any(output.name != _OUTPUT for output in request.outputs):
        raise invalid(f"the only output is {_OUTPUT!r}")
    [tensor] = request.inputs
    if tensor.parameters or any(output.parameters for output in request.outputs):
        raise invalid("a tensor takes no parameters: there is no shared memory or classification")
    if len(tensor.shape) not in (1, 2) or math.prod(tensor.shape[1:]) != 1:
        raise invalid(f"ids must have shape [n] or [n, 1], not {reprlib.repr(tensor.shape[:])}")
    if raw and tensor.contents.ByteSize():
        raise invalid("ids must be in contents or in raw_input_contents, and not in both")

    question = pb.PredictRequest(
        raw_outputs=bool(raw), known_model_version=service.served.model_version
    )
    for name, kind in _PARAMETERS.items():
        if name in request.parameters:
            if request.parameters[name].WhichOneof("parameter_choice") != kind:
                raise invalid(f"the parameter {name} must be a {kind}")
            setattr(question, name, getattr(request.parameters[name], kind))
    service.served.require_within_limit(tensor.shape[0], raw=question.raw_outputs)
    _copy_ids(tensor, raw[0] if raw else None, question.ids)
    return question


def _copy_ids(tensor: oip.Tensor, raw: bytes | None, into: pb.NodeIds) -> None:
    count = tensor.shape[0]
    if tensor.datatype == "INT64" and raw is not None:
        into.raw_integers = raw
        fits = len(raw) == 8 * count
    elif tensor.datatype == "INT64":
        into.integers.extend(tensor.contents.int64_contents)
        fits = len(into.integers) == count
    elif tensor.datatype == "BYTES":
        texts = tensor.contents.bytes_contents if raw is None else _split_texts(raw, count)
        try:
            if fits := len(texts) == count:
                into.texts.extend(text.decode() for text in texts)
        except UnicodeDecodeError:
            raise invalid("an id is not UTF-8") from None
    else:
        raise invalid(f"ids must be INT64 or BYTES, not {reprlib.repr(tensor.datatype)}")
    if not fits:
        raise invalid(f"the shape says {count:,} ids, and the contents hold another number")


def _split_texts(raw: bytes, count: int) -> list[bytes]:
    """Stops at one more than `count`, which is enough to show a mismatch."""
    texts: list[bytes] = []
    end = 0
    while end < len(raw) and len(texts) <= count:
        start = end + 4
        if (end := start + int.from_bytes(raw[end:start], "little")) > len(raw):
            raise invalid("raw_input_contents ends within an id")
        texts.append(raw[start:end])
    return texts
