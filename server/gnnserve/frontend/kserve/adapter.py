"""This module holds KServe's handlers. Like the service's own, they take and return messages."""

import math
import reprlib

import gnnserve
from gnnserve.errors import RequestError
from gnnserve.frontend.context import RequestContext
from gnnserve.frontend.kserve import open_inference_pb2 as oip
from gnnserve.frontend.service import Service
from gnnserve.graph.naming import invalid
from gnnserve_client.wire import pb
from gnnserve_client.wire.reasons import Reason

_MODEL = "default"
_INPUT = "ids"
_OUTPUT = "outputs"
_ID_TYPES = {pb.ID_KIND_INTEGER: "INT64", pb.ID_KIND_TEXT: "BYTES"}
_PARAMETERS = {"node_type": "string_param", "allow_missing": "bool_param"}


def server_live(service: Service | None, request: oip.ServerLiveRequest) -> oip.ServerLiveResponse:
    return oip.ServerLiveResponse(live=True)


def server_ready(
    service: Service | None, request: oip.ServerReadyRequest
) -> oip.ServerReadyResponse:
    return oip.ServerReadyResponse(ready=service is not None)


def model_ready(service: Service | None, request: oip.ModelReadyRequest) -> oip.ModelReadyResponse:
    if service is None:
        return oip.ModelReadyResponse(ready=False)
    is_served = _is_served(request.name, request.version, service.metadata.model_version)
    return oip.ModelReadyResponse(ready=is_served)


async def server_metadata(
    service: Service, request: oip.ServerMetadataRequest, context: RequestContext
) -> oip.ServerMetadataResponse:
    return oip.ServerMetadataResponse(name="gnnserve", version=gnnserve.__version__)


async def model_metadata(
    service: Service, request: oip.ModelMetadataRequest, context: RequestContext
) -> oip.ModelMetadataResponse:
    description = await service.describe(pb.DescribeRequest(), context)
    _require_served(request.name, request.version, description.model_version)
    # KServe's metadata can describe only one node type, so the response describes the first node
    # type that has outputs.
    nodes = next(spec for spec in description.node_types if spec.HasField("output"))
    output_type = "FP64" if nodes.output.dtype == pb.DATA_TYPE_FLOAT64 else "FP32"
    return oip.ModelMetadataResponse(
        name=_MODEL,
        versions=[description.model_version],
        platform="pytorch_geometric",
        inputs=[{"name": _INPUT, "datatype": _ID_TYPES[nodes.id_kind], "shape": [-1]}],
        outputs=[{"name": _OUTPUT, "datatype": output_type, "shape": [-1, *nodes.output.shape]}],
    )


async def model_infer(
    service: Service, request: oip.ModelInferRequest, context: RequestContext
) -> oip.ModelInferResponse:
    context.given_id = request.id
    _require_served(request.model_name, request.model_version, service.metadata.model_version)
    question = _question(request, service)
    answer = await service.predict(question, context)
    # A reload may have replaced the model while the call waited.
    _require_served(request.model_name, request.model_version, answer.model_version)

    response = oip.ModelInferResponse(
        model_name=_MODEL, model_version=answer.model_version, id=request.id
    )
    response.parameters["graph_version"].int64_param = answer.graph_version
    is_double = answer.outputs.dtype == pb.DATA_TYPE_FLOAT64
    output = response.outputs.add(
        name=_OUTPUT, datatype="FP64" if is_double else "FP32", shape=answer.outputs.shape
    )
    if question.raw_outputs:
        response.raw_output_contents.append(answer.outputs.raw)
    elif is_double:
        output.contents.fp64_contents.extend(answer.outputs.values)
    else:
        output.contents.fp32_contents.extend(answer.outputs.values)
    return response


def _is_served(name: str, version: str, served_version: str) -> bool:
    return name == _MODEL and version in ("", served_version)


def _require_served(name: str, version: str, served_version: str) -> None:
    if _is_served(name, version, served_version):
        return
    asked = reprlib.repr(name)
    if version:
        asked += f" at version {reprlib.repr(version)}"
    served = f"{_MODEL!r} at version {served_version}"
    raise RequestError(f"there is no model {asked}, only {served}", Reason.UNKNOWN_MODEL)


def _question(request: oip.ModelInferRequest, service: Service) -> pb.PredictRequest:
    """Translate a request into one for `Predict`. Raise RequestError if it has another form."""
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
        raw_outputs=bool(raw), known_model_version=service.metadata.model_version
    )
    for name, kind in _PARAMETERS.items():
        if name in request.parameters:
            if request.parameters[name].WhichOneof("parameter_choice") != kind:
                raise invalid(f"the parameter {name} must be a {kind}")
            setattr(question, name, getattr(request.parameters[name], kind))
    service.metadata.require_within_limit(tensor.shape[0], raw=question.raw_outputs)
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
        fits = len(texts) == count
        try:
            if fits:
                into.texts.extend(text.decode() for text in texts)
        except UnicodeDecodeError:
            raise invalid("an id is not UTF-8") from None
    else:
        raise invalid(f"ids must be INT64 or BYTES, not {reprlib.repr(tensor.datatype)}")
    if not fits:
        raise invalid(f"the shape says {count:,} ids, and the contents hold another number")


def _split_texts(raw: bytes, count: int) -> list[bytes]:
    """Split `raw` into texts, each of which follows its length in four bytes.

    `count` texts are expected. This stops after `count` + 1, because one extra text is enough to
    show that there are too many.
    """
    texts: list[bytes] = []
    end = 0
    while end < len(raw) and len(texts) <= count:
        start = end + 4
        end = start + int.from_bytes(raw[end:start], "little")
        if end > len(raw):
            raise invalid("raw_input_contents ends within an id")
        texts.append(raw[start:end])
    return texts
