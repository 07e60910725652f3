"""Triton's HTTP client gets right answers, and schemathesis finds no fault."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from torch_geometric.nn import GraphSAGE

import gnnserve
from tests.graphs import FEATURES, assert_exact
from tests.http.calling import send
from tests.servers import TRITON_PYTHON, Served, ServedBundle
from tests.waiting import run


@pytest.mark.slow
@pytest.mark.parametrize("spell", [lambda row: 2**60 + row, "naïve-{}".format], ids=["int", "text"])
def test_tritonclient(sage, spell):
    if not TRITON_PYTHON.exists():
        pytest.skip("needs tritonclient: use `make test-all`")
    caller, rows = Path(__file__).with_name("triton_caller.py"), [7, 3, 7]
    with Served(*sage[:2], ids=list(map(spell, range(400))), http_port=0) as served:
        ids = json.dumps(list(map(spell, rows)))
        finished = run(TRITON_PYTHON, caller, served.http_address, ids)
    assert finished.returncode == 0, finished.stderr
    report = json.loads(finished.stdout)
    for outputs in report["outputs"]:
        assert_exact(np.array(outputs), sage[2][rows])
    assert (report["probes"], report["server"]) == ([True, True, True, False], "gnnserve")
    assert "node_type is 'user'" in report["refusal"]


@pytest.mark.parametrize(
    "inputs",
    [
        None,
        [7],
        [{"name": "ids"}],
        [{"name": "ids", "datatype": "INT64", "shape": [2], "data": [1]}],
    ],
    ids=str,
)
def test_a_malformed_infer_request_is_refused(web, inputs):
    status, failure, _ = send(web, "/v2/models/default/infer", {"inputs": inputs})
    assert status == 400 and "shape" in failure["error"]


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(sage, tmp_path, monkeypatch):
    monkeypatch.setattr("gnnserve.frontend.context._MAX_WAIT_SECONDS", 0.01)
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    options = "--checks", f"{checks},response_schema_conformance"
    options += "--max-examples", 60, "--seed", 0, "--suppress-health-check", "all", "--no-color"
    schemathesis = Path(sys.executable).with_name("schemathesis")
    args = {"in_channels": FEATURES, "hidden_channels": 4, "num_layers": 2}
    packed = {"model": GraphSAGE(**args), "data": sage[1], "build": GraphSAGE, "args": args}
    bundle = gnnserve.pack(tmp_path / "bundle", links="dot", **packed)
    with ServedBundle(bundle, state_dir=tmp_path / "state", http_port=0) as served:
        url = f"http://{served.http_address}/openapi.json"
        finished = run(schemathesis, "run", url, *options, cwd=tmp_path, timeout=380)
        calls = served.metric("gnnserve_request_duration_seconds_count")
    assert finished.returncode == 0, finished.stdout[-8000:] + finished.stderr
    assert calls > 500
