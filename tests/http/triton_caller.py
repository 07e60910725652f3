"""Calls a server with tritonclient.http. Arguments: the address, and the ids as JSON."""

import json
import sys

import numpy as np
from tritonclient import http as triton

client, ids = triton.InferenceServerClient(sys.argv[1]), np.array(json.loads(sys.argv[2]))
metadata = client.get_model_metadata("default")
datatype = metadata["inputs"][0]["datatype"]


def infer(ids, sends_binary=True, gets_binary=None, **options):
    tensor = triton.InferInput("ids", list(ids.shape), datatype)
    tensor.set_data_from_numpy(ids.astype(object) if datatype == "BYTES" else ids, sends_binary)
    if gets_binary is not None:
        options["outputs"] = [triton.InferRequestedOutput("outputs", gets_binary)]
    try:
        return client.infer("default", [tensor], **options).as_numpy("outputs").tolist()
    except triton.InferenceServerException as error:
        return error.message()


report = {
    "probes": [client.is_server_live(), client.is_server_ready()]
    + [client.is_model_ready(name) for name in ("default", "another")],
    "server": client.get_server_metadata()["name"],
    "outputs": [
        infer(ids),
        infer(ids, False, False, model_version=metadata["versions"][0]),
        infer(ids[:, None], False, True, request_id="r1"),
        infer(ids, True, False, request_compression_algorithm="gzip"),
    ],
    "refusal": infer(ids, parameters={"node_type": "user"}),
}
print(json.dumps(report))
