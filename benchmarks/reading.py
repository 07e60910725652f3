"""This benchmark compares `read_graph` with pandas at reading edges and mapping their ids to rows.

Each read has a process of its own, which has imported both libraries before it is measured.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import time
import zlib
from pathlib import Path
from typing import NamedTuple

# torch is imported first, because pyarrow could otherwise load an older libstdc++.
import torch  # noqa: F401  # isort: skip

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from benchmarks import memory, workload
from gnnserve import read_graph

NODES, EDGES = 10 * workload.NODES, 23_000_000
OURS, PEERS = "read_graph", ("pandas, C engine", "pandas, pyarrow engine")


class Case(NamedTuple):
    text_ids: bool
    node_table: bool

    def __str__(self) -> str:
        ids = "text ids" if self.text_ids else "integer ids"
        return f"{ids}, {'with' if self.node_table else 'without'} a table of nodes"


class Cost(NamedTuple):
    seconds: float
    # The peak counts only the memory above what the process held before the read.
    peak_bytes: float


def compare(case: Case, folder: Path) -> dict[str, Cost]:
    """Return each reader's median cost. Exit if a read does not give the edges in the file."""
    checksum = _write(case, folder)
    runs: dict[str, list[Cost]] = {}
    (folder / "tiny.csv").write_text("1,2\n")
    # A first read leaves the compiled kernels on disk, so that no timed read has to compile them.
    read_graph(edges=folder / "tiny.csv", quiet=True)
    # Text ids are read only once, because pandas takes minutes over them.
    for _ in range(1 if case.text_ids else 3):
        for name in (OURS, *PEERS):
            runs.setdefault(name, []).append(_measure(name, case, folder, checksum))
    costs = {name: Cost(*map(statistics.median, zip(*r, strict=True))) for name, r in runs.items()}
    size = (folder / "edges.csv").stat().st_size
    print(f"\n| {case}, {size / 1e6:.0f} MB | seconds | peak MB |\n| --- | --: | --: |")
    for name, cost in costs.items():
        print(f"| {name} | {cost.seconds:.2f} | {cost.peak_bytes / 1e6:,.0f} |")
    return costs


def _write(case: Case, folder: Path) -> int:
    rng = np.random.default_rng(0)
    numbers = rng.choice(50 * NODES, NODES, replace=False)
    edges = numbers[workload.draw_edges(rng, EDGES, NODES, NODES)]

    def ids(numbers: np.ndarray) -> pa.Array:
        array = pa.array(numbers)
        return (
            pc.binary_join_element_wise("user-", array.cast("str"), "") if case.text_ids else array
        )

    plain = pa.csv.WriteOptions(quoting_style="none")
    pa.csv.write_csv(pa.table({"id": ids(numbers)}), folder / "nodes.csv", plain)
    table = pa.table({"source": ids(edges[0]), "target": ids(edges[1])})
    pa.csv.write_csv(table, folder / "edges.csv", plain)
    return zlib.crc32(np.ascontiguousarray(edges))


def _measure(name: str, case: Case, folder: Path, checksum: int) -> Cost:
    finished = subprocess.run(
        [sys.executable, "-m", __name__, name, str(folder), "with" if case.node_table else ""],
        capture_output=True,
        text=True,
        # These variables make `read_graph` draw its progress bar, as it does on a terminal.
        env=os.environ | {"FORCE_COLOR": "1", "TERM": "xterm"},
    )
    if finished.returncode:
        raise SystemExit(finished.stderr)
    *cost, found = json.loads(finished.stdout)
    if found != checksum or (name == OURS and not re.search(r"[1-9]\d%", finished.stderr)):
        raise SystemExit(f"error: {name} read other edges, or showed no progress")
    return Cost(*cost)


def _with_pandas(nodes: Path | None, edges: Path, engine: str) -> tuple[np.ndarray, pd.Index]:
    """Read the edges with pandas, and return their `edge_index` and the id of each row.

    This is the quickest way that was found to map ids to rows. It does not check for unknown ids.
    """
    table = pd.read_csv(edges, engine=engine)
    if not nodes:
        ends = pd.concat([table.pop("source"), table.pop("target")], ignore_index=True)
        rows, ids = pd.factorize(ends)
        return rows.reshape(2, -1), ids
    ids, index = pd.Index(pd.read_csv(nodes, engine=engine)["id"]), np.empty((2, len(table)), int)
    for side, name in enumerate(("source", "target")):
        index[side] = ids.get_indexer(table.pop(name))
    return index, ids


def _read(name: str, folder: Path, node_table: bool) -> None:
    nodes, edges = folder / "nodes.csv" if node_table else None, folder / "edges.csv"
    before, start = memory.resident(), time.perf_counter()
    if name == OURS:
        data, ids = read_graph(nodes=nodes, edges=edges)
        index = data.edge_index.numpy()
    else:
        index, ids = _with_pandas(nodes, edges, "pyarrow" if "pyarrow" in name else "c")
    cost = time.perf_counter() - start, memory.peak() - before
    numbers = np.array([int(str(each).removeprefix("user-")) for each in ids])
    print(json.dumps([*cost, zlib.crc32(numbers[index])]))


if __name__ == "__main__":
    _read(sys.argv[1], Path(sys.argv[2]), bool(sys.argv[3]))
