"""This module holds KServe's handlers. Like the service's own, they take and return messages."""

import copy
import math
import reprlib

import gnnserve
from gnnserve.errors import RequestError
from gnnserve.frontend.context import RequestContext
from gnnserve.frontend.kserve import open_inference_pb2 as oip
from gnnserve.frontend.metadata import ModelMetadata
from gnnserve.frontend.service import Service
from gnnserve.graph.naming import choices, find_model, invalid
from gnnserve_client.wire import pb
from gnnserve_client.wire.ids import count_ids
from gnnserve_client.wire.reasons import Reason

_INPUT = "ids"
# This is the name of an output that was packed without one.
_OUTPUT = "outputs"
_ID_TYPES = {"integer": "INT64", "text": "BYTES"}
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
    served = service.models.get(request.name)
    is_ready = served is not None and request.version in ("", served.model_version)
    return oip.ModelReadyResponse(ready=is_ready)


async def server_metadata(
    service: Service, request: oip.ServerMetadataRequest, context: RequestContext
) -> oip.ServerMetadataResponse:
    return oip.ServerMetadataResponse(name="gnnserve", version=gnnserve.__version__)


async def model_metadata(
    service: Service, request: oip.ModelMetadataRequest, context: RequestContext
) -> oip.ModelMetadataResponse:
    metadata = _find_served(service, request.name, request.version)
    model = metadata.model
    inputs = []
    outputs = []
    # KServe's metadata can describe only one node type, so the response describes the first node
    # type that has outputs.
    for node_type in model.node_types[:1]:
        id_type = _ID_TYPES[service.structure.nodes[node_type].ids.kind]
        inputs.append({"name": _INPUT, "datatype": id_type, "shape": [-1]})
        for head in model.heads[node_type]:
            datatype = _float_type(metadata.output_specs[head].dtype)
            outputs.append(
                {"name": head.name or _OUTPUT, "datatype": datatype, "shape": [-1, *head.shape]}
            )
    return oip.ModelMetadataResponse(
        name=model.name,
        versions=[metadata.model_version],
        platform="pytorch_geometric",
        inputs=inputs,
        outputs=outputs,
    )


async def model_infer(
    service: Service, request: oip.ModelInferRequest, context: RequestContext
) -> oip.ModelInferResponse:
    context.given_id = request.id
    metadata = _find_served(service, request.model_name, request.model_version)
    questions = _for_each_output(_question(request, metadata), request, metadata)
    answers = await service.predict_each(questions, context)
    model_version = answers[0].model_version
    # A reload may have replaced the model while the call waited.
    _require_version(request.model_name, request.model_version, model_version)

    response = oip.ModelInferResponse(
        model_name=request.model_name, model_version=model_version, id=request.id
    )
    response.parameters["graph_version"].int64_param = answers[0].graph_version
    for question, answer in zip(questions, answers, strict=True):
        tensor = answer.outputs
        datatype = _float_type(tensor.dtype)
        output = response.outputs.add(
            name=question.output or _OUTPUT, datatype=datatype, shape=tensor.shape
        )
        if question.raw_outputs:
            response.raw_output_contents.append(tensor.raw)
        elif datatype == "FP64":
            output.contents.fp64_contents.extend(tensor.values)
        else:
            output.contents.fp32_contents.extend(tensor.values)
    return response


def _float_type(dtype: int) -> str:
    return "FP64" if dtype == pb.DATA_TYPE_FLOAT64 else "FP32"


def _find_served(service: Service, name: str, version: str) -> ModelMetadata:
    if not name:
        raise RequestError(f"name a model: {choices(list(service.models))}", Reason.UNKNOWN_MODEL)
    metadata = find_model(service.models, name)
    _require_version(name, version, metadata.model_version)
    return metadata


def _require_version(name: str, version: str, served_version: str) -> None:
    if version not in ("", served_version):
        asked = f"{name!r} at version {reprlib.repr(version)}"
        message = f"there is no model {asked}, only {name!r} at version {served_version}"
        raise RequestError(message, Reason.UNKNOWN_MODEL)


def _for_each_output(
    question: pb.PredictRequest, request: oip.ModelInferRequest, metadata: ModelMetadata
) -> list[pb.PredictRequest]:
    """Repeat a question for each output that is asked for. By default, all of its type's are."""
    model = metadata.model
    heads = model.heads.get(question.node_type or next(iter(model.node_types), ""), [])
    offered = {head.name or _OUTPUT: head.name for head in heads} or {_OUTPUT: ""}
    asked = list(dict.fromkeys(output.name for output in request.outputs)) or list(offered)
    if not offered.keys() >= set(asked):
        raise invalid(f"the only output is {choices(list(offered))}")
    questions = [question, *(copy.copy(question) for _ in asked[1:])]
    for each, name in zip(questions, asked, strict=True):
        each.output = offered[name]
    metadata.require_within_limit(len(asked) * count_ids(question.ids), raw=question.raw_outputs)
    return questions


def _question(request: oip.ModelInferRequest, metadata: ModelMetadata) -> pb.PredictRequest:
    """Translate a request into one for `Predict`. Raise RequestError if it has another form."""
    raw = request.raw_input_contents
    if len(request.inputs) != 1 or request.inputs[0].name != _INPUT or len(raw) > 1:
        raise invalid(f"there must be one input, named {_INPUT!r}")
    [tensor] = request.inputs
    if tensor.parameters or any(output.parameters for output in request.outputs):
        raise invalid("a tensor takes no parameters: there is no shared memory or classification")
    if len(tensor.shape) not in (1, 2) or math.prod(tensor.shape[1:]) != 1:
        raise invalid(f"ids must have shape [n] or [n, 1], not {reprlib.repr(tensor.shape[:])}")
    if raw and tensor.contents.ByteSize():
        raise invalid("ids must be in contents or in raw_input_contents, and not in both")

    question = pb.PredictRequest(
        model=request.model_name, raw_outputs=bool(raw), known_model_version=metadata.model_version
    )
    for name, kind in _PARAMETERS.items():
        if name in request.parameters:
            if request.parameters[name].WhichOneof("parameter_choice") != kind:
                raise invalid(f"the parameter {name} must be a {kind}")
            setattr(question, name, getattr(request.parameters[name], kind))
    metadata.require_within_limit(tensor.shape[0], raw=question.raw_outputs)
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
