"""Check that answers on a GPU are exact, time them, and write a table for docs/benchmarks.md."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch_geometric

from benchmarks import workload
from benchmarks.contest import Contest
from benchmarks.gpu import exactness, speed
from gnnserve.device import allow_tf32, select_device
from gnnserve.errors import ConfigError
from gnnserve.resources import usable_cores


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--output", type=Path, help="Write the table to this file too.")
    parser.add_argument(
        "--brief", action="store_true", help="Only show that it runs, on a tiny graph."
    )
    options = parser.parse_args()
    scale, seconds = (0.005, 0.2) if options.brief else (1, 4)
    try:
        gpu = select_device("cuda")
    except ConfigError as error:
        sys.exit(f"error: this benchmark needs a GPU. {error}")
    # TF32 is turned off, so that plain PyG is as exact as the server is.
    allow_tf32(gpu, False)

    with tempfile.TemporaryDirectory() as scratch:
        checked = exactness.check_all(Path(scratch), options.brief)
        contest = Contest(Path(scratch), "cuda", seconds)
        contest.bundle("sage", partial(workload.prepare, scale=scale))
        table = speed.measure(contest, gpu, scale)

    name = torch.cuda.get_device_name(gpu) if gpu.type == "cuda" else f"{gpu}, which is no GPU"
    report = (
        f"On {name}, beside {usable_cores()} CPU cores, with torch {torch.__version__} and PyG"
        f" {torch_geometric.__version__}.\n"
        f"Set-ups that were exact through a what-if, a change and a reload: {checked}.\n\n{table}\n"
    )
    print(f"\n{report}")
    if options.output:
        options.output.write_text(report)


if __name__ == "__main__":
    main()
