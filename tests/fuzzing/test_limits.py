"""Input far past each limit is refused by a process that may take only a little more memory."""

import gzip
import resource
import sys
import zipfile

import grpc
import numpy as np
import psutil
import pytest

from gnnserve_client.wire import SERVICE, pb
from tests.graphs import assert_exact
from tests.servers import Command
from tests.waiting import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on data")

CAP_BYTES = 768 << 20
LARGE = 60 << 20


def within(*numbers, content):
    """The content, as a field of a field of a message."""
    for number in reversed(numbers):
        length = pb.DescribeRequest(min_version=len(content)).SerializeToString()[1:]
        content = bytes([number << 3 | 2]) + length + content
    return content


def with_x(**tensor):
    step = {"set_features": {"ids": {"integers": [0]}, "attributes": {"x": tensor}}}
    return pb.UpdateRequest(change={"steps": [step]}).SerializeToString()


REQUESTS = [
    ("Predict", lambda: bytes(100 << 20), "104,857,600 bytes"),
    ("Predict", lambda: within(1, 3, content=bytes(LARGE)), "--max-ids-per-call"),
    ("Predict", lambda: within(1, 1, content=bytes(LARGE)), "separate values"),
    ("Predict", lambda: within(1, content=b"\x12\0" * (LARGE // 2)), "separate values"),
    ("Predict", lambda: within(1, content=b"\x12\0" * 4_000_000), "--max-ids-per-call"),
    ("ScoreLinks", lambda: within(2, 3, content=bytes(LARGE)), "--max-ids-per-call"),
    ("TopLinks", lambda: within(1, 3, content=bytes(LARGE)), "--max-ids-per-call"),
    ("PredictMany", lambda: b"\x0a\0" * (LARGE // 2), "separate values"),
    ("PredictMany", lambda: b"\x0a\0" * 2_000_000, "at most 1,024"),
    ("Update", lambda: within(1, content=b"\x0a\0" * (LARGE // 2)), "separate values"),
    ("Update", lambda: within(1, content=b"\x0a\0" * 2_000_000), "at most 10,000"),
    ("UpdateMany", lambda: b"\x0a\0" * 2_000_000, "at most 1,024"),
    ("Update", lambda: within(2, content=b"a" * LARGE), "at most 256"),
    ("Update", lambda: with_x(shape=[1 << 40, 6], values=[0] * 6), "does not fit"),
    ("Update", lambda: with_x(shape=[1 << 40, 0]), r"needs \[1, 6\]"),
    ("PredictAll", lambda: within(2, content=b"1" * LARGE), "page_token is not valid"),
]


@pytest.mark.slow
def test_requests(sage, sage_bundle, tmp_path):
    with Command("serve", sage_bundle, "--state-dir", tmp_path) as served:
        cap = psutil.Process(served.process.pid).memory_info().data + CAP_BYTES
        resource.prlimit(served.process.pid, resource.RLIMIT_DATA, (cap, cap))
        with grpc.insecure_channel(served.address) as channel:
            for method, payload, message in REQUESTS:
                with pytest.raises(grpc.RpcError, match=f"(?s)INVALID_ARGUMENT.*{message}"):
                    channel.unary_unary(f"/{SERVICE}/{method}")(payload(), timeout=60)
        assert_exact(served.predict(range(400)), sage[2])


READ_UNDER_A_CAP = f"""
import resource, sys, psutil, gnnserve
gnnserve.read_graph(edges="edges.csv", quiet=True)  # which starts the threads
cap = psutil.Process().memory_info().data + {CAP_BYTES}
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
for options in eval(sys.argv[1]):
    try:
        gnnserve.read_graph(**options, quiet=True)
    except gnnserve.DataError as error:
        print(" ".join(str(error).split()))
"""


@pytest.mark.slow
def test_files(tmp_path):
    def write_gzip(name, start, repeated):  # of 2 GB, as members may follow each other
        (tmp_path / name).write_bytes(gzip.compress(start) + gzip.compress(repeated * 2**23) * 250)

    (tmp_path / "edges.csv").write_text("source,target\n0,1\n")
    (tmp_path / "entries.csv").write_text(f"id,feature,value\n0,{2 * 10**9},1\n")
    write_gzip("line.gz", b"source,target\n0,", b"1")
    write_gzip("late-line.gz", b"source,target\n" + b"0,1\n" * 10**6 + b"0,", b"1")
    write_gzip("quote.gz", b"source,target\n" + b"0,1\n" * 10**6 + b'0,"', b"\n")
    with (tmp_path / "x.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (2, 10**12)}
        np.lib.format.write_array_header_1_0(file, header)
    with zipfile.ZipFile(tmp_path / "graph.npz", "w") as archive:
        archive.write(tmp_path / "x.npy", "x.npy")
    cases = {
        "line.gz": {"edges": "line.gz"},
        "late-line.gz": {"edges": "late-line.gz"},
        "quote.gz": {"edges": "quote.gz"},
        "entries.csv": {"edges": "edges.csv", "feature_entries": "entries.csv"},
        "x.npy": {"edges": "edges.csv", "feature_matrix": "x.npy"},
        "graph.npz": {"graph": "graph.npz"},
    }
    finished = run(sys.executable, "-c", READ_UNDER_A_CAP, list(cases.values()), cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    for name, refusal in zip(cases, finished.stdout.splitlines(), strict=True):
        assert name in refusal
