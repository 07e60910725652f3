"""This module defines `gnnserve bench`, which measures a running server under load."""

import gc
import json
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

import numpy as np
import typer
import uvloop

from gnnserve.cli.connection import Address, Connection, Model, NodeType, with_connection
from gnnserve.cli.load import Load, Result, draw, drive
from gnnserve.cli.load_results import PLOT_SUFFIXES, as_json, as_table, plot
from gnnserve.errors import ConfigError, GnnServeError
from gnnserve.logs import log
from gnnserve.progress import phase
from gnnserve_client import AsyncClient, Description

N = TypeVar("N", int, float)

_DEFAULT_CALLERS = "1,4,16,64"
_LAG_TO_WARN_SECONDS = 0.01


@with_connection
def bench(
    connection: Connection,
    server: Address = None,
    callers: Annotated[
        str | None,
        typer.Option(
            metavar="N,N",
            help="Closed loop: a run with each number of callers, who wait for their answers."
            f" Default, without --rate: {_DEFAULT_CALLERS}.",
        ),
    ] = None,
    rate: Annotated[
        str | None,
        typer.Option(metavar="N,N", help="Fixed rate: a run at each number of calls a second."),
    ] = None,
    ids_per_call: Annotated[int, typer.Option(min=1, max=1 << 20, help="Nodes in a call.")] = 32,
    node_type: NodeType = None,
    model: Model = None,
    skewed: Annotated[bool, typer.Option("--skewed", help="Draw ids by Zipf's law.")] = False,
    seconds: Annotated[float, typer.Option(help="The length of each run.")] = 5,
    seed: Annotated[int, typer.Option(min=0, help="Which ids are drawn.")] = 0,
    timeout: Annotated[float, typer.Option(help="Seconds that a call may take.")] = 30,
    merge: Annotated[bool, typer.Option(help="Let waiting calls share an RPC.")] = True,
    to_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    picture: Annotated[
        Path | None,
        typer.Option("--plot", help="Plot latency against throughput: a .png, .svg or .pdf file."),
    ] = None,
) -> None:
    """Put a running server under load, and report its throughput and latency."""
    if not 0 < seconds < math.inf:
        raise ConfigError(f"--seconds is {seconds}, but must be above 0")
    if picture and (picture.suffix.lower() not in PLOT_SUFFIXES or not picture.parent.is_dir()):
        raise ConfigError(f"--plot must be a .png, .svg or .pdf in a folder that exists: {picture}")
    if callers is None and rate is None:
        callers = _DEFAULT_CALLERS
    make_load = partial(Load, ids_per_call, skewed=skewed)
    loads = [make_load(callers=n) for n in _parse_numbers("--callers", callers, int, 10**4)]
    loads += [make_load(rate=n) for n in _parse_numbers("--rate", rate, float, 10**6)]
    results = [Result(load) for load in loads]

    # Retries are off. A retry would hide that the server had refused a call, and would also add to
    # the load that is being measured.
    options = connection.client_options(server) | {"timeout": timeout, "merge": merge, "retries": 0}
    heading = loads[0].calls
    try:
        description = uvloop.run(_run(options, node_type, model, results, seconds, seed))
    except KeyboardInterrupt:
        if finished := [result for result in results if result.seconds]:
            print(_results_table(heading, finished), file=sys.stderr if to_json else sys.stdout)
        raise
    if to_json:
        print(_results_json(description, results))
    else:
        print(_results_table(heading, results))
    if not any(result.latencies for result in results):
        raise GnnServeError("no call was answered")
    if picture:
        _plot(results, f"{heading}: {description.plan} on {description.device}", picture)


async def _run(
    options: dict[str, Any],
    node_type: str | None,
    model: str | None,
    results: list[Result],
    seconds: float,
    seed: int,
) -> Description:
    """Run the benchmark once for each of `results`, and return the server's description.

    Each `Result` starts with only its `load`, which says what calls to send. The run adds the
    measurements to it.
    """
    async with AsyncClient(**options) as client:
        description = await client.describe(model=model)
        ids = await client.ids(node_type, model=model)
        population = np.array(ids, object if isinstance(ids[0], str) else np.int64)
        for number, result in enumerate(results):
            calls = draw(population, result.load, seed + number)
            # A full garbage collection would pause this process, and the pause would be counted as
            # the server's latency. `gc.freeze` makes later collections skip all existing objects.
            gc.freeze()
            with phase(str(result.load)):
                await drive(
                    partial(client.predict, node_type=node_type, model=model),
                    calls,
                    seconds,
                    result,
                )
            _warn_if_lagging(result)
    return description


def _warn_if_lagging(result: Result) -> None:
    """Log a warning if this process sent its calls late, which inflates the measured latency."""
    if not result.lags:
        return
    lag = np.percentile(result.lags, 99)
    if lag > _LAG_TO_WARN_SECONDS:
        log.warning("This process fell %.0f ms behind, and latency counts that", 1000 * lag)


def _results_table(heading: str, results: list[Result]) -> str:
    return as_table(heading, [(result.load.pressure, result) for result in results])


def _results_json(description: Description, results: list[Result]) -> str:
    document = {
        "model_version": description.model_version,
        "plan": description.plan,
        "device": description.device,
        "runs": [as_json(result) for result in results],
    }
    return json.dumps(document, indent=2)


def _plot(results: list[Result], title: str, path: Path) -> None:
    curves: dict[str, list[Result]] = {}
    for result in results:
        name = "fixed rate" if result.load.rate else "closed loop"
        curves.setdefault(name, []).append(result)
    try:
        plot(curves, title, path)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def _parse_numbers(flag: str, text: str | None, parse: Callable[[str], N], most: int) -> list[N]:
    """Parse a flag's comma-separated numbers, such as "1,4,16".

    Raise ConfigError unless every number is above 0 and no greater than `most`.
    """
    if text is None:
        return []
    with suppress(ValueError):
        numbers = [parse(item) for item in text.split(",")]
        if all(0 < number <= most for number in numbers):
            return numbers
    raise ConfigError(f"{flag} is {text!r}, but must be like 10,20: above 0, up to {most}")
