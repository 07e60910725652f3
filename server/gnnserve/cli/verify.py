"""This module defines `gnnserve verify`, which compares a bundle's answers with plain PyG's."""

import logging
import sys
from typing import Annotated

import typer

from gnnserve.cli.flags import with_config
from gnnserve.cli.serve import Bundle
from gnnserve.config import Config


@with_config(
    "device",
    "plan",
    "compile",
    "answer_cache",
    "cached_loader",
    "memory",
    "batch_memory",
    "threads",
)
def verify(
    bundle: Bundle,
    config: Config,
    rounds: Annotated[int, typer.Option(min=0, help="Rounds of random changes.")] = 3,
    seed: Annotated[int, typer.Option(min=0, help="Which changes are drawn.")] = 0,
) -> None:
    """Compare every served answer with plain PyG, before and after some random changes."""
    from gnnserve.cli.comparison import compare, private_server
    from gnnserve.logs import console, log
    from gnnserve.model.accuracy import TOLERANCE

    if not console.is_terminal:
        log.setLevel(logging.WARNING)
    largest = 0.0
    with private_server(bundle, config) as client:
        description = client.describe()
        print(f"Plan {description.plan} on {description.device}, exactness {description.exactness}")
        print("Differences are relative to the largest output, or to 1 if that is smaller.")
        for comparison in compare(bundle, client, rounds, seed):
            print(comparison)
            largest = max(largest, comparison.difference)
    if largest > TOLERANCE:
        sys.exit(f"error: the largest difference is {largest:.2g}, over the {TOLERANCE:g} allowed")
    print(f"The largest difference is {largest:.2g}, within the {TOLERANCE:g} allowed")
