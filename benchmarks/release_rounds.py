"""This program plays rounds of load for `release.py`, on the server of the tree that it runs in.

It runs in a release's tree as well, so it may use only what that release has too. It reads a case's
name from each line of its input, and prints that round's rate.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.changing import Changing, changing
from benchmarks.contest import Contest, Entrant, Load, Result, Running
from benchmarks.warm_up import Starter

READS = {
    "32 nodes a call, 4 callers": Load(32, 4),
    "1 node a call, 32 callers": Load(1, 32),
    "1 node a call, 1 caller": Load(1, 1),
}
WRITES_AND_READS = {
    "new features before each read": (Changing.feature_and_read, Load(32, 4)),
    "a new edge before each read": (Changing.edge_and_read, Load(32, 4)),
}
WHAT_IF = "a what-if for a new node, at its p50"
OTHER_CHANGES = {
    WHAT_IF: (Changing.what_if, Load(1, 1)),
    "1 edge a change, 1 caller": (Changing.add_edges, Load(1, 1)),
    "1 edge a change, 32 callers": (Changing.add_edges, Load(1, 32)),
    "1,000 edges a change, 1 caller": (Changing.add_edges, Load(1000, 1)),
}
FLAGS = {"cached": "", "computed": "--plan subgraph --no-answer-cache --no-cached-loader"}
MODELS = {"GraphSAGE": "sage", "GCN": "gcn", "two types": "shop", "GAT": "gat"}
STARTS = {"GraphSAGE, starts an hour": "sage", "GCN, starts an hour": "gcn"}

# A set-up is one server. This maps each set-up to the names of its cases.
SET_UPS = {
    **dict.fromkeys(FLAGS, READS),
    **dict.fromkeys(MODELS, WRITES_AND_READS),
    "changing": OTHER_CHANGES,
    "warming": ["warm-ups an hour"],
    "starting": STARTS,
}
ANSWER = "Rate: "


def answer_each_line(play: Callable[[str, int], float]) -> None:
    print(f"{ANSWER}0", flush=True)  # This says that the server is ready.
    for number, line in enumerate(sys.stdin):
        print(f"{ANSWER}{play(line.strip(), number + 1)}", flush=True)


def play_reads(contest: Contest, server: Running, case: str, seed: int) -> float:
    result = Result(READS[case])
    contest.play(server, result, contest.seconds, seed)
    if result.failures:
        raise SystemExit(f"error: {result.failures}")
    return result.nodes_per_second


def play_changes(contest: Contest, server: Changing, case: str, seed: int) -> float:
    play, load = (WRITES_AND_READS | OTHER_CHANGES)[case]
    result = Result(load)
    play(server, result, contest.seconds)
    return 1000 / result.milliseconds(50) if case == WHAT_IF else result.nodes_per_second


def play_start(contest: Contest, case: str, seed: int) -> float:
    """Time one start, from a new process to its first answer."""
    started = time.perf_counter()
    with contest.serving(Entrant("gnnserve", model=STARTS[case])):
        return 3600 / (time.perf_counter() - started)


def main(set_up: str, device: str, seconds: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        contest = Contest(Path(scratch), device, float(seconds))
        if set_up == "starting":
            for case in STARTS:  # These first starts also pack the models, so they do not count.
                play_start(contest, case, 0)
            answer_each_line(partial(play_start, contest))
        elif set_up == "warming":
            starter = Starter("sage", device)
            starter.start()  # The first start also loads numba's kernels, so it does not count.
            answer_each_line(lambda case, seed: 3600 / starter.start().warm_up_seconds)
        elif set_up in FLAGS:
            with contest.serving(Entrant("gnnserve", arguments=FLAGS[set_up])) as server:
                answer_each_line(partial(play_reads, contest, server))
        else:
            with changing(contest, MODELS.get(set_up, "sage")) as server:
                answer_each_line(partial(play_changes, contest, server))


if __name__ == "__main__":
    main(*sys.argv[1:])
