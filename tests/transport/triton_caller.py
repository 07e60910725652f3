"""Calls a server with tritonclient, in a process that also holds gnnserve's descriptors.

Arguments: the address, the ids as JSON, and the token. It prints what it got, as JSON.
"""

import json
import sys

import numpy as np
from tritonclient import grpc as triton

import gnnserve.frontend.server  # noqa: F401

address, ids, token = sys.argv[1], np.array(json.loads(sys.argv[2])), sys.argv[3]
client, headers = triton.InferenceServerClient(address), {"authorization": f"Bearer {token}"}
metadata = client.get_model_metadata("default", headers=headers)


def infer(ids, **options):
    datatype = metadata.inputs[0].datatype
    tensor = triton.InferInput("ids", list(ids.shape), datatype)
    tensor.set_data_from_numpy(ids.astype(object) if datatype == "BYTES" else ids)
    try:
        result = client.infer("default", [tensor], **{"headers": headers, **options})
    except triton.InferenceServerException as error:
        return error.status()
    assert result.get_response().id == options.get("request_id", "")
    return result.as_numpy("outputs").tolist()


report = {
    "probes": [
        client.is_server_live(),
        client.is_server_ready(),
        client.is_model_ready("default"),
        client.is_model_ready("another"),
    ],
    "server": client.get_server_metadata(headers=headers).name,
    "output": [metadata.outputs[0].datatype, *metadata.outputs[0].shape],
    "outputs": infer(ids, request_id="r1", model_version=metadata.versions[0]),
    "as_a_column": infer(ids[:, None], outputs=[triton.InferRequestedOutput("outputs")]),
    "of_none": infer(ids[:0]),
    "without_token": infer(ids, headers={}),
}
print(json.dumps(report))
