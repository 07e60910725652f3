"""This benchmark times gnnserve's warm-up and PyG's layer-wise inference, over every node."""

import statistics
import time

import numpy as np
import torch
from torch_geometric.loader import NeighborLoader

from benchmarks import workload
from benchmarks.contest import Contest
from benchmarks.planning import plan_and_view
from gnnserve.config import Config
from gnnserve.device import select_device
from gnnserve.metrics import Timings
from gnnserve.storage.bundle import load_bundle

_REPEATS = 3
# PyG is timed with whichever of these batch sizes is the fastest for it.
_PEER_BATCH_SIZES = (512, 1024, 4096)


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

    def ours(**settings: object) -> tuple[float, float]:
        servable, answers = load_bundle(contest.bundle("sage")), np.zeros_like(reference)
        start = time.perf_counter()
        plan, view = plan_and_view(servable, Config.parse(settings), device)
        probed = time.perf_counter()
        plan.warm_up(view, {"node": answers}, Timings())
        seconds = time.perf_counter() - probed
        workload.check(answers, reference)
        return seconds, probed - start

    best = min(_PEER_BATCH_SIZES, key=peer)
    runs: dict[str, list[float]] = {}
    for _ in range(_REPEATS):
        (warm, probe), (uncached, _) = ours(), ours(cached_loader=False)
        times = {
            "BasicGNN.inference": peer(best),
            "warm-up": warm,
            "warm-up, --no-cached-loader": uncached,
            "the proof and the probe, which come before it": probe,
        }
        for name, seconds in times.items():
            runs.setdefault(name, []).append(seconds)
    medians = {name: statistics.median(seconds) for name, seconds in runs.items()}
    print(f"\n| every node, with {torch.get_num_threads()} threads | seconds |\n| --- | --: |")
    for name, seconds in medians.items():
        print(f"| {name} | {seconds:.2f} |")
    return medians
