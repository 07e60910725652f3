"""This module runs a release beside the working tree, in alternating rounds.

Each tree packs the model, serves it and calls it with its own code, in this same environment. Both
are driven by the working tree's benchmarks and its load generator.
"""

import io
import math
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks import release_rounds
from benchmarks.contest import Contest
from gnnserve.resources import usable_cores

LAST_RELEASE = "f6f6275"

_ROOT = Path(__file__).parents[1]
_LOAD_GENERATOR = "server/gnnserve/cli/load.py", "server/gnnserve/cli/load_results.py"
_ROUNDS = 8


def compare(contest: Contest, revision: str, set_ups: list[str]) -> None:
    """Print each case's two rates, their ratio, and how far that ratio may be off by chance."""
    print(f"\n| rate | {revision} | working tree | ratio | noise |")
    print("| --- | --: | --: | --: | --: |")
    with _checked_out(revision) as release_root:
        for set_up in set_ups:
            with (
                _player(release_root, set_up, contest) as play_release,
                _player(_ROOT, set_up, contest) as play_ours,
            ):
                for case in release_rounds.SET_UPS[set_up]:
                    rates = {play_release: [], play_ours: []}
                    for number in range(_ROUNDS):
                        for play in reversed(rates) if number % 2 else rates:
                            rates[play].append(play(case))
                    print(_row(f"{set_up}: {case}", *rates.values()), flush=True)


@contextmanager
def busy_cores() -> Iterator[None]:
    """Keep each core busy with a process of its own during the block."""
    with ExitStack() as stack:
        for _ in range(usable_cores()):
            spinner = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: 0"]))
            stack.callback(spinner.kill)
        yield


def _row(name: str, theirs: list[float], ours: list[float]) -> str:
    """The noise is twice the standard error of the rounds' ratios."""
    ratios = [own / other for own, other in zip(ours, theirs, strict=True)]
    noise = 2 * statistics.stdev(ratios) / math.sqrt(len(ratios))
    their_rate = statistics.mean(theirs)
    our_rate = statistics.mean(ours)
    ratio = our_rate / their_rate
    return f"| {name} | {their_rate:,.0f} | {our_rate:,.0f} | {ratio:.2f} | {noise:.2f} |"


@contextmanager
def _checked_out(revision: str) -> Iterator[Path]:
    """The tree lies beside ours, so that both servers' logs are on the same disk."""
    archive = subprocess.run(["git", "archive", revision], cwd=_ROOT, capture_output=True)
    if archive.returncode:
        sys.exit(f"error: cannot check out {revision}: {archive.stderr.decode()}")
    (_ROOT / ".tools").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=_ROOT / ".tools") as folder:
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
            tar.extractall(folder, filter="data")
        shutil.copytree(_ROOT / "benchmarks", Path(folder, "benchmarks"), dirs_exist_ok=True)
        for path in _LOAD_GENERATOR:
            shutil.copy(_ROOT / path, Path(folder, path))
        yield Path(folder)


@contextmanager
def _player(root: Path, set_up: str, contest: Contest) -> Iterator[Callable[[str], float]]:
    """Start a tree's server, and give a function that plays one round of a case on it."""
    path = os.pathsep.join(map(str, [root, root / "server", root / "client"]))
    arguments = [set_up, contest.device, str(contest.seconds / _ROUNDS)]
    with subprocess.Popen(
        [sys.executable, "-m", release_rounds.__name__, *arguments],
        cwd=root,
        env=os.environ | {"PYTHONPATH": path},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def next_rate() -> float:
            for line in process.stdout:
                if line.startswith(release_rounds.ANSWER):
                    return float(line.removeprefix(release_rounds.ANSWER))
            sys.exit(f"error: the rounds in {root} have ended early")

        def play(case: str) -> float:
            print(case, file=process.stdin, flush=True)
            return next_rate()

        next_rate()
        yield play
