"""This module times gnnserve on a GPU, beside plain PyG on that GPU and gnnserve on the CPU."""

import itertools
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch_geometric.utils import k_hop_subgraph, to_torch_csr_tensor

from benchmarks import workload
from benchmarks.changing import changing
from benchmarks.contest import Contest, Entrant
from benchmarks.warm_up import Starter
from gnnserve.cli.load import Load, Result, draw

_LOADS = [Load(32, 4), Load(1024, 4)]
_WARM_UPS = 3
_HEADING = (
    "| Nodes a second | gnnserve, GPU | plain PyG, GPU | gnnserve, CPU | over PyG | over CPU |\n"
    "| --- | --: | --: | --: | --: | --: |"
)


def measure(contest: Contest, gpu: torch.device, scale: float) -> str:
    """Time a warm-up, computed reads and reads between writes, and return a Markdown table."""
    peer = _PlainPyG(contest, gpu, scale)
    on_gpu, on_cpu = (_warm_up(contest, name, scale) for name in ("cuda", "cpu"))
    rows = {"Warm-up": (on_gpu, peer.every_node(), on_cpu)}

    peers_rates = [peer.best_rate(load, writing=False) for load in _LOADS]
    for plan in ("layered", "subgraph"):
        flags = f"--plan {plan} --no-answer-cache --no-cached-loader --device"
        entrants = [Entrant(f"{plan}, {it}", arguments=f"{flags} {it}") for it in ("cuda", "cpu")]
        tables = contest.run(_LOADS, entrants, rounds=2)
        for load, peers, results in zip(_LOADS, peers_rates, tables, strict=True):
            on_gpu, on_cpu = (each.nodes_per_second for each in results.values())
            rows[f"Computed reads, `{plan}`, {load.calls}"] = on_gpu, peers, on_cpu

    load = _LOADS[0]
    on_gpu, on_cpu = (_under_writes(contest, load, name, scale) for name in ("cuda", "cpu"))
    peers = peer.best_rate(load, writing=True)
    rows[f"A write before each read, {load.calls}"] = on_gpu, peers, on_cpu

    lines = [
        f"| {name} | {ours:,.0f} | {peers:,.0f} | {cpu:,.0f} |"
        f" {ours / peers:.2f} | {ours / cpu:.2f} |"
        for name, (ours, peers, cpu) in rows.items()
    ]
    return "\n".join([_HEADING, *lines])


def _warm_up(contest: Contest, device: str, scale: float) -> float:
    """Return the nodes a second of a warm-up. Loading and probing the model are not timed."""
    starter = Starter("sage", device, scale)
    seconds = statistics.median(starter.start().warm_up_seconds for _ in range(_WARM_UPS))
    return len(contest.reference("sage")) / seconds


def _under_writes(contest: Contest, load: Load, device: str, scale: float) -> float:
    flags = f"--device {device}"
    with changing(contest, flags=flags, scale=scale, lead_in=2 * contest.seconds) as server:
        server.feature_and_read(result := Result(load), contest.seconds)
    return result.nodes_per_second


class _PlainPyG:
    """This peer runs PyG in this process, with the whole graph on the GPU, and no RPC or log.

    `NeighborLoader` needs pyg-lib, and samples on the CPU. So each figure is that of the fastest of
    three other ways: a 2-hop subgraph, and the whole graph as a list of edges or as a CSR matrix.
    """

    def __init__(self, contest: Contest, gpu: torch.device, scale: float) -> None:
        self._gpu, self._seconds = gpu, contest.seconds
        self._reference = contest.reference("sage")
        self._model = workload.make_model("sage").to(gpu)
        data = workload.make_graph(scale=scale)
        self._x, self._edge_index = data.x.to(gpu), data.edge_index.to(gpu)
        self._adj_t = to_torch_csr_tensor(data.edge_index.flip(0), size=data.num_nodes).to(gpu)

    def every_node(self) -> float:
        calls = itertools.repeat(np.arange(len(self._x)))
        return max(self._rate(way, calls, False) for way in (self._by_edges, self._by_matrix))

    def best_rate(self, load: Load, writing: bool) -> float:
        """Return the nodes a second of the fastest way under a load.

        Each batch holds one call from each caller, as it would with a perfect scheduler.
        """
        batch = Load(load.ids_per_call * load.callers)
        calls = draw(np.arange(len(self._x)), batch, seed=1)
        ways = self._by_subgraph, self._by_edges, self._by_matrix
        return max(self._rate(way, calls, writing) for way in ways)

    @torch.inference_mode()
    def _rate(
        self, way: Callable[[Tensor], Tensor], calls: Iterator[np.ndarray], writing: bool
    ) -> float:
        def call() -> int:
            ids = next(calls)
            index = torch.from_numpy(ids).to(self._gpu)
            if writing:
                # The write gives a row its old value, so that the reference outputs still hold.
                self._x[index[:1]] = self._x[index[:1]]
            answered.append((ids, way(index).cpu().numpy()))
            return len(ids)

        answered: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=4)
        # The first call is not timed, because it loads CUDA's kernels.
        call()
        start = time.perf_counter()
        nodes = call()
        while (seconds := time.perf_counter() - start) < self._seconds / 2:
            nodes += call()
        for ids, outputs in answered:
            workload.check(outputs, self._reference[ids])
        return nodes / seconds

    def _by_subgraph(self, index: Tensor) -> Tensor:
        nodes, edges, places, _ = k_hop_subgraph(
            index, 2, self._edge_index, relabel_nodes=True, num_nodes=len(self._x), directed=True
        )
        return self._model(self._x[nodes], edges)[places]

    def _by_edges(self, index: Tensor) -> Tensor:
        return self._model(self._x, self._edge_index)[index]

    def _by_matrix(self, index: Tensor) -> Tensor:
        return self._model(self._x, self._adj_t)[index]
