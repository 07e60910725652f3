"""This benchmark ranks every node by its dot product with a source, in gnnserve and in FAISS.

gnnserve's `TopLinks` handler is called in the server's own process, so no transport is timed.
FAISS's exact index runs in another process, so that the two do not share a pool of threads.
"""

import pickle
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch_geometric.nn import GraphSAGE

import gnnserve
from benchmarks import workload
from benchmarks.contest import Contest
from gnnserve.frontend.context import RequestContext
from gnnserve.frontend.server import Server
from gnnserve.resources import usable_cores
from gnnserve_client import Client
from gnnserve_client.wire import pb
from gnnserve_client.wire.ids import encode_ids
from gnnserve_client.wire.tensors import decode_tensor

K, WIDTH = 10, 128
SOURCES = 1, 32, 1024
_ROUNDS = 8

# A `Play` ranks some sources over and over for some seconds. It returns how many sources it has
# ranked a second, and their best scores.
Play = Callable[[np.ndarray, float], tuple[float, np.ndarray]]


def compare(contest: Contest) -> dict[int, float]:
    """Print a table, and return gnnserve's rate over FAISS's for each number of sources."""
    torch.manual_seed(0)
    data, model = workload.make_graph(), GraphSAGE(workload.FEATURES, 256, 2, WIDTH).eval()
    options = {"links": "dot", "device": contest.device, "port": 0, "metrics_port": 0}
    ratios = {}
    with gnnserve.serve(model, data, **options) as server, Client(server.address) as client:
        z = client.predict(np.arange(workload.NODES)).outputs
        print(f"\n| sources a second, top {K} of {len(z):,} | gnnserve | FAISS |")
        print("| --- | --: | --: |")
        with _faiss(z) as play_faiss:
            for count in SOURCES:
                ours, theirs = _median_rates(
                    [_player(server), play_faiss], z, count, contest.seconds / _ROUNDS
                )
                print(f"| {count:,} a call | {ours:,.0f} | {theirs:,.0f} |", flush=True)
                ratios[count] = ours / theirs
    return ratios


def _median_rates(plays: list[Play], z: np.ndarray, count: int, seconds: float) -> list[float]:
    rates = [[] for _ in plays]
    for number in range(_ROUNDS):
        sources = np.random.default_rng(number).choice(len(z), count, replace=False)
        best = (torch.from_numpy(z[sources]) @ torch.from_numpy(z).T).topk(K).values.numpy()
        for play, own in zip(plays, rates, strict=True):
            time.sleep(0.3)  # Idle threads spin for a moment, and would slow the other process.
            rate, scores = play(sources, seconds)
            workload.check(scores, best)
            own.append(rate)
    return [statistics.median(own) for own in rates]


def _player(server: Server) -> Play:
    ports = server._ports

    async def play(sources: np.ndarray, seconds: float) -> tuple[float, np.ndarray]:
        request = pb.TopLinksRequest(k=K, include_existing=True, raw_outputs=True)
        encode_ids(sources, request.sources)
        started, calls = time.perf_counter(), 0
        while time.perf_counter() - started < seconds:
            context = RequestContext("TopLinks", tuple, time.monotonic() + 60)
            response = await ports._service.top_links(request, context)
            calls += 1
        rate = calls * len(sources) / (time.perf_counter() - started)
        return rate, decode_tensor(response.scores)

    return lambda sources, seconds: ports.on_loop(play(sources, seconds))


@contextmanager
def _faiss(z: np.ndarray) -> Iterator[Play]:
    command = [sys.executable, "-m", "benchmarks.faiss_peer"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer:

        def send(message: object) -> None:
            pickle.dump(message, peer.stdin)
            peer.stdin.flush()

        def play(sources: np.ndarray, seconds: float) -> tuple[float, np.ndarray]:
            """FAISS is timed with one thread and with one a core, and the faster counts."""
            outcomes = []
            for threads in (1, usable_cores()):
                send((sources, K, threads, seconds / 2))
                outcomes.append(pickle.load(peer.stdout))
            return max(outcomes, key=lambda outcome: outcome[0])

        send(z)
        yield play
