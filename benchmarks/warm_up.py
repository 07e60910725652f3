"""This benchmark times gnnserve's warm-up and PyG's layer-wise inference, over every node."""

import logging
import statistics
import time
from logging.handlers import BufferingHandler
from typing import NamedTuple

import numpy as np
import torch
from torch_geometric.loader import NeighborLoader

import gnnserve
from benchmarks import workload
from benchmarks.contest import Contest
from benchmarks.oracle import Oracle
from gnnserve.device import select_device
from gnnserve_client import Client

_REPEATS = 3
# PyG is timed with whichever of these batch sizes is the fastest for it.
_PEER_BATCH_SIZES = (512, 1024, 4096)


class Start(NamedTuple):
    """A `Start` holds what a server has logged about its start."""

    warm_up_seconds: float
    probe_seconds: float
    memory: str


class Starter:
    """A `Starter` starts servers for one model in this process, and checks their answers."""

    def __init__(self, name: str, device: str, scale: float = 1) -> None:
        self._device = device
        self._model = workload.make_model(name)
        self._data = workload.make_graph(name, scale)
        self._oracle = Oracle(name, scale)

    def start(self, **settings: object) -> Start:
        log = logging.getLogger("gnnserve")
        handler = BufferingHandler(capacity=10_000)
        log.setLevel(logging.INFO)
        log.propagate = False
        log.addHandler(handler)
        settings |= {"device": self._device, "port": 0, "metrics_port": 0}
        with (
            gnnserve.serve(self._model, self._data, **settings) as server,
            Client(server.address) as client,
        ):
            count = self._oracle.count(self._oracle.node_type)
            self._oracle.check(client.predict(np.linspace(0, count - 1, 32, dtype=int)))
        log.removeHandler(handler)
        # A record's arguments hold a phase's time before it is rounded.
        seconds = dict(record.args for record in handler.buffer if "done in" in record.msg)
        [memory] = (str(record.args[0]) for record in handler.buffer if "Memory:" in record.msg)
        return Start(seconds["Warming up"], seconds["Probing the model"], memory)


def compare(contest: Contest) -> dict[str, float]:
    """Print a table of the median seconds that each way takes, and return them by name."""
    device, reference = select_device(contest.device), contest.reference("sage")
    data, model = workload.make_graph(), workload.make_model("sage").to(device)

    def peer(batch_size: int) -> float:
        loader = NeighborLoader(data, [-1], batch_size=batch_size)
        start = time.perf_counter()
        outputs = model.inference(loader, device, embedding_device=device, cache=True).cpu()
        seconds = time.perf_counter() - start
        workload.check(outputs.numpy(), reference)
        return seconds

    best = min(_PEER_BATCH_SIZES, key=peer)
    usual, large = Starter("sage", contest.device), Starter("sage", contest.device, scale=10)
    usual.start()  # The first start also loads numba's kernels, so it does not count.
    runs: dict[str, list[float]] = {}
    for _ in range(_REPEATS):
        start = usual.start()
        times = {
            "BasicGNN.inference": peer(best),
            "warm-up": start.warm_up_seconds,
            "warm-up, --no-compile": usual.start(compile=False).warm_up_seconds,
            "warm-up, ten times the graph": large.start().warm_up_seconds,
            "the proof, the probe and compiling, which come before it": start.probe_seconds,
        }
        for name, seconds in times.items():
            runs.setdefault(name, []).append(seconds)
    medians = {name: statistics.median(seconds) for name, seconds in runs.items()}
    print(f"\n| every node, with {torch.get_num_threads()} threads | seconds |\n| --- | --: |")
    for name, seconds in medians.items():
        print(f"| {name} | {seconds:.2f} |")
    return medians


def print_memory(contest: Contest) -> None:
    """Print how much each model keeps for every node, compiled and not."""
    for name in ("sage", "gcn", "gat", "shop"):
        starter = Starter(name, contest.device)
        print(f"{name}: {starter.start().memory}")
        print(f"{name}, --no-compile: {starter.start(compile=False).memory}", flush=True)
