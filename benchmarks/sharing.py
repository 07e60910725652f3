"""This benchmark measures the memory that a second model adds to a writable server."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import memory, workload
from benchmarks.contest import Contest, Entrant
from gnnserve_client import Client

# The graph is large, so that a copy of any part of it would stand out from Python's own memory.
_SCALE = 4
_FIRST, _SECOND = "sage", "gcn"


class Memory(NamedTuple):
    """`Memory` is in bytes. `state` is what the server's models keep for every node."""

    resident: int
    state: int


def compare(contest: Contest) -> tuple[Memory, Memory, Memory]:
    """Print a table, and return the memory of the first model alone, the second alone, and both."""

    def prepare(label: str, bundle: Path) -> np.ndarray:
        return workload.prepare(label.removeprefix("large-"), bundle, _SCALE)

    first, second = f"large-{_FIRST}", f"large-{_SECOND}"
    for label in (first, second):
        contest.bundle(label, prepare)
    cases = {
        "GraphSAGE": {"default": first},
        "GCN": {"default": second},
        "both": {"default": first, "v2": second},
    }
    print("\n| models | resident memory | the models' state |\n| --- | --: | --: |")
    measured = []
    for name, models in cases.items():
        measured.append(used := _measure(contest, models))
        print(f"| {name} | {used.resident / 1e6:,.0f} MB | {used.state / 1e6:,.0f} MB |")
    return tuple(measured)


def _measure(contest: Contest, models: dict[str, str]) -> Memory:
    """Start a server, check every answer of each of its models, and read its memory."""
    flags = [f"--model {name}={contest.bundle(it)}" for name, it in models.items()][1:]
    with tempfile.TemporaryDirectory(dir=".tools") as state:
        arguments = " ".join(["--state-dir", state, *flags])
        entrant = Entrant("gnnserve", arguments=arguments, model=models["default"])
        with contest.serving(entrant) as server, Client(server.address) as client:
            for name, label in models.items():
                reference = contest.reference(label)
                for page in client.predict_all(model=name):
                    workload.check(page.outputs, reference[page.ids])
            state_bytes = server.metric("gnnserve_model_state_bytes")
            return Memory(memory.resident(server.pid), int(state_bytes))
