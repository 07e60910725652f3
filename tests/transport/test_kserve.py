"""The Open Inference Protocol, as its own clients see it."""

import json
from pathlib import Path

import grpc
import numpy as np
import pytest

from gnnserve.frontend.kserve import open_inference_pb2 as oip
from tests.graphs import assert_exact
from tests.servers import TRITON_PYTHON, Served
from tests.typed import TYPED
from tests.waiting import run

SERVICE = "inference.GRPCInferenceService"


def infer(served, tensor=None, **fields):
    ids = {"name": "ids", "datatype": "INT64", "shape": [1], "contents": {"int64_contents": [1]}}
    request = oip.ModelInferRequest(
        **{"model_name": "default", "inputs": [ids | (tensor or {})], **fields}
    )
    with grpc.insecure_channel(served.address) as channel:
        call = channel.unary_unary(f"/{SERVICE}/ModelInfer")
        return oip.ModelInferResponse.FromString(call(request.SerializeToString(), timeout=10))


@pytest.mark.slow
@pytest.mark.parametrize("names", [list(range(400)), [f"né-{row}" for row in range(400)]])
def test_tritonclient_gets_right_answers_behind_the_same_token_and_metrics(sage, names):
    if not TRITON_PYTHON.exists():
        pytest.skip("needs tritonclient: use `make test-all`")
    caller, rows = Path(__file__).with_name("triton_caller.py"), [7, 3, 7]
    with Served(*sage[:2], ids=names, read_token="t0ken") as served:
        ids = json.dumps([names[row] for row in rows])
        finished = run(TRITON_PYTHON, caller, served.address, ids, "t0ken")
        assert finished.returncode == 0, finished.stderr
        calls = "gnnserve_request_duration_seconds_count"
        assert served.metric(calls, method="ModelInfer", code="OK") == 3
        assert served.metric("gnnserve_nodes_total") == 6
    report = json.loads(finished.stdout)
    assert_exact(np.array(report.pop("outputs")), sage[2][rows])
    assert_exact(np.array(report.pop("as_a_column")), sage[2][rows])
    assert report == {
        "probes": [True, True, True, False],
        "server": "gnnserve",
        "output": ["FP32", -1, 3],
        "of_none": [],
        "without_token": "StatusCode.UNAUTHENTICATED",
    }


def test_grpcurl_finds_it_by_reflection_and_gets_readable_numbers(program, sage, sage_server):
    ids = {"name": "ids", "datatype": "INT64", "shape": [2], "contents": {"int64_contents": [7, 3]}}
    grpcurl = [program("grpcurl"), "-plaintext", "-d"]
    request = json.dumps({"model_name": "default", "inputs": [ids]})
    answer = run(*grpcurl, request, sage_server.address, f"{SERVICE}/ModelInfer")
    [output] = json.loads(answer.stdout)["outputs"]
    [values] = output["contents"].values()
    assert_exact(np.reshape(values, list(map(int, output["shape"]))), sage[2][[7, 3]])


def test_a_parameter_allows_unknown_ids(sage_server):
    unknown = {"contents": {"int64_contents": [-1]}}
    answer = infer(sage_server, unknown, parameters={"allow_missing": {"bool_param": True}})
    assert np.isnan(answer.outputs[0].contents.fp32_contents).tolist() == [True] * 3


def raw(datatype, count, payload):
    tensor = {"datatype": datatype, "shape": [count], "contents": None}
    return {"tensor": tensor, "raw_input_contents": [payload]}


@pytest.mark.parametrize(
    ("request_", "code", "words"),
    [
        ({"model_name": "x" * 99_999}, "NOT_FOUND", "only 'default'"),
        ({"model_version": "1"}, "NOT_FOUND", "at version '1'"),
        ({"inputs": []}, "INVALID_ARGUMENT", "one input, named 'ids'"),
        ({"outputs": [{"name": "logits"}]}, "INVALID_ARGUMENT", "only output is 'outputs'"),
        ({"parameters": {"node_type": {"int64_param": 1}}}, "INVALID_ARGUMENT", "string_param"),
        ({"tensor": {"datatype": "FP32"}}, "INVALID_ARGUMENT", "INT64 or BYTES"),
        ({"tensor": {"shape": [1, 2]}}, "INVALID_ARGUMENT", "[n] or [n, 1]"),
        ({"tensor": {"shape": [-1]}}, "INVALID_ARGUMENT", "shape says -1"),
        ({"tensor": {"shape": [10**12]}}, "INVALID_ARGUMENT", "--max-ids-per-call"),
        ({"tensor": {"parameters": {"shared": {}}}}, "INVALID_ARGUMENT", "no parameters"),
        ({"tensor": {"contents": {"int64_contents": [400]}}}, "NOT_FOUND", "not in the graph"),
        ({"raw_input_contents": [bytes(8)]}, "INVALID_ARGUMENT", "not in both"),
        (raw("INT64", 1, bytes(7)), "INVALID_ARGUMENT", "shape says 1"),
        (raw("BYTES", 1, bytes(4_000_000)), "INVALID_ARGUMENT", "shape says 1"),
        (raw("BYTES", 1, b"\x09\0\0\0a"), "INVALID_ARGUMENT", "ends within an id"),
        (raw("BYTES", 1, b"\x01\0\0\0\xff"), "INVALID_ARGUMENT", "not UTF-8"),
        (raw("BYTES", 1, b"\x01\0\0\x007"), "INVALID_ARGUMENT", "has integer ids"),
    ],
)
def test_a_bad_request_is_told_its_cause(sage_server, request_, code, words):
    with pytest.raises(grpc.RpcError) as caught:
        infer(sage_server, **request_)
    assert caught.value.code().name == code
    assert words in caught.value.details()
    assert len(caught.value.details()) < 300


@pytest.mark.slow
def test_a_parameter_names_the_node_type():
    model, data, reference = TYPED["to-hetero"].make()
    with Served(model, data) as served:
        answer = infer(served, parameters={"node_type": {"string_param": "shop"}})
    assert_exact(np.array(answer.outputs[0].contents.fp32_contents), reference["shop"][1])
