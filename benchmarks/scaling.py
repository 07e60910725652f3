"""This benchmark measures a graph with text ids, at the workload's size and at ten times that."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import gnnserve
from benchmarks import memory, workload
from benchmarks.contest import Contest, Entrant
from gnnserve.cli.load import Load, Result

FIGURES = {
    "pack_seconds": "pack time",
    "pack_bytes": "pack's memory",
    "start_seconds": "start time",
    "kept_bytes": "arrays kept",
    "peak_bytes": "peak memory",
    "resident_bytes": "memory once warm",
    "anonymous_bytes": "the part of it in no file",
    "rate": "nodes a second",
    "cpu_rate": "nodes a second of the server's CPU time",
}
_ROUNDS = 8


@dataclass
class Cost:
    pack_seconds: float
    # This is the peak memory of `pack`, above what the data and the ids already take.
    pack_bytes: int
    kept_bytes: int
    start_seconds: float = 0
    peak_bytes: int = 0
    resident_bytes: int = 0
    anonymous_bytes: int = 0
    rate: float = 0
    cpu_rate: float = 0


def compare(contest: Contest, load: Load) -> list[Cost]:
    """Return the costs of three writable servers.

    They serve the small graph, the large graph, and the large graph with a low --memory.
    """
    costs = [_pack(contest, 1), large := _pack(contest, 10), replace(large)]
    cases = {
        "2.3 million edges": (1, ""),
        "23 million edges": (10, ""),
        "with half of the arrays as --memory": (10, f"--memory {large.kept_bytes // 2}"),
    }
    with ExitStack() as stack:
        servers = []
        for name, (scale, flags) in cases.items():
            # The state folder must be on a disk, and the system's temp folder may be in memory.
            state = stack.enter_context(tempfile.TemporaryDirectory(dir=".tools"))
            arguments = f"--state-dir {state} {flags}"
            entrant = Entrant(name, arguments=arguments, model=f"text-{scale}", text_ids=True)
            servers.append(stack.enter_context(contest.serving(entrant)))
        results, warm = [Result(load) for _ in servers], [each.cpu_seconds() for each in servers]
        for turn in range(_ROUNDS):
            for server, result in zip(servers, results, strict=True):
                contest.play(server, result, contest.seconds / _ROUNDS, turn + 1)
        for cost, server, result, cpu_seconds in zip(costs, servers, results, warm, strict=True):
            cost.start_seconds, cost.rate = server.start_seconds, result.nodes_per_second
            cost.cpu_rate = cost.rate * result.seconds / (server.cpu_seconds() - cpu_seconds)
            cost.peak_bytes, cost.resident_bytes, cost.anonymous_bytes = (
                read(server.pid) for read in (memory.peak, memory.resident, memory.anonymous)
            )
    print(f"\n| | {' | '.join(cases)} |\n| --- |{' --: |' * len(cases)}")
    for name, label in FIGURES.items():
        print(f"| {label} |", *(f"{_shown(name, getattr(each, name))} |" for each in costs))
    return costs


def _shown(name: str, value: float) -> str:
    if name.endswith("_bytes"):
        return f"{value / 1e9:.2f} GB"
    return f"{value:.1f} s" if name.endswith("_seconds") else f"{value:,.0f}"


def _pack(contest: Contest, scale: int) -> Cost:
    """Pack the graph in a new process, so that the peak memory is that of this graph alone."""

    def prepare(_: str, bundle: Path) -> np.ndarray:
        subprocess.run([sys.executable, "-m", __name__, str(scale), bundle], check=True)
        return np.load(bundle.with_suffix(".npy"))

    bundle = contest.bundle(f"text-{scale}", prepare)
    return Cost(*json.loads(bundle.with_suffix(".json").read_text()))


def _pack_here(scale: int, bundle: Path) -> None:
    data, model = workload.make_graph(scale=scale), workload.make_model("sage")
    nodes, edges = data.num_nodes, data.num_edges
    ids, options = workload.text_ids(np.arange(nodes)), {"args": {"name": "sage"}}
    memory.forget_peak()
    before, started = memory.resident(), time.perf_counter()
    gnnserve.pack(bundle, model=model, data=data, ids=ids, build=workload.make_model, **options)
    cost = time.perf_counter() - started, memory.peak() - before

    # The size of the arrays that a server keeps follows the formula in docs/capacity.md.
    layer_state_width = 2 * model.out_channels
    widths = model.in_channels + layer_state_width + model.out_channels
    kept = nodes * (4 * widths + 48) + sum(map(len, ids)) + 24 * edges
    bundle.with_suffix(".json").write_text(json.dumps([*cost, kept]))
    np.save(bundle.with_suffix(".npy"), workload.outputs_on_a_large_graph(model, data))


if __name__ == "__main__":
    _pack_here(int(sys.argv[1]), Path(sys.argv[2]))
