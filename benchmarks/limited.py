"""This benchmark serves a graph from a container with a third of the memory that its arrays take.

Run it with `make bench-limited`, which needs Docker. It prints a table for docs/capacity.md.
"""

import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.contest import Contest, Entrant, Running
from gnnserve.cli.load import Load, Result
from tests.stack import large
from tests.stack.compose import ADDRESSES, Stack

_SECONDS = 20
_CASES = {
    "The default plan": {},
    "`--plan subgraph --no-answer-cache`": {
        "GNNSERVE_PLAN": "subgraph",
        "GNNSERVE_ANSWER_CACHE": "false",
    },
}


def measure(contest: Contest, folder: Path, settings: dict, limited: bool) -> tuple[float, float]:
    """Return the seconds that a first start takes, and then the nodes answered a second."""
    bundle = contest.bundle("large", lambda _, path: large.pack_large_graph(path, large.EDGES))
    large.drop_from_page_cache(bundle)
    with redirect_stdout(None), Stack(folder) as stack:
        stack.configure(BUNDLE=bundle, **settings)
        if limited:
            stack.limit_memory(large.LIMIT_BYTES)
        started = time.perf_counter()
        stack.up("gnnserve")
        start_seconds = time.perf_counter() - started

        server = Running(Entrant("gnnserve", model="large"), ADDRESSES["gnnserve"], "", pid=0)
        result = Result(Load(32, 4))
        contest.play(server, result, contest.seconds, seed=1)
        if result.failures:
            raise SystemExit(f"error: {result.failures}")
        return start_seconds, result.nodes_per_second


def main() -> None:
    # The bundle must be on a disk, and the system's temp folder may be in memory.
    with tempfile.TemporaryDirectory(dir=".tools") as name:
        scratch = Path(name).absolute()
        Stack(scratch / "build").build()
        contest = Contest(scratch, "cpu", _SECONDS)
        print("| | No limit | A third of the arrays | Ratio |\n| --- | --: | --: | --: |")
        for number, (case, settings) in enumerate(_CASES.items()):
            free, limited = (
                measure(contest, scratch / f"{number}-{limit}", settings, limit)
                for limit in (False, True)
            )
            for figure, a, b in zip(
                ("seconds to start", "nodes a second"), free, limited, strict=True
            ):
                print(f"| {case}: {figure} | {a:,.0f} | {b:,.0f} | {b / a:.2f} |", flush=True)


if __name__ == "__main__":
    main()
