"""This module presents the load generator's results as a table, as JSON or as a plot."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from gnnserve.cli.load import Result

_PERCENTILES = {"p50": 50, "p95": 95, "p99": 99, "max": 100}
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def as_table(heading: str, results: Sequence[tuple[str, Result]]) -> str:
    """Return named results as a Markdown table, aligned so that it also reads in a terminal."""
    rows = [[heading, "nodes/s", "calls/s", "p50 ms", "p99 ms", "failed"]]
    rows += [[name, *_cells(result)] for name, result in results]
    if not any(result.failures for _, result in results):
        rows = [row[:-1] for row in rows]

    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    rules = [":".rjust(width, "-") for width in widths]
    rows.insert(1, ["-" * name_width, *rules])
    lines = []
    for name, *cells in rows:
        figures = " | ".join(map(str.rjust, cells, widths))
        lines.append(f"| {name:{name_width}} | {figures} |")
    return "\n".join(lines)


def _cells(result: Result) -> list[str]:
    failures = [f"{count:,} {cause.replace('_', ' ')}" for cause, count in result.failures.items()]
    return [
        f"{result.nodes_per_second:,.0f}",
        f"{result.calls_per_second:,.0f}",
        f"{result.milliseconds(50):,.2f}",
        f"{result.milliseconds(99):,.2f}",
        ", ".join(failures),
    ]


def as_json(result: Result) -> dict[str, Any]:
    """Return a result as a dict for JSON, with None for a figure that was not measured."""
    latency = {name: result.milliseconds(percentile) for name, percentile in _PERCENTILES.items()}
    return {
        **asdict(result.load),
        "seconds": result.seconds,
        "answered": len(result.latencies),
        "failed": dict(result.failures),
        "calls_per_second": result.calls_per_second,
        "nodes_per_second": result.nodes_per_second,
        "latency_ms": {name: None if math.isnan(ms) else ms for name, ms in latency.items()},
        "send_lag_p99_ms": 1000 * np.percentile(result.lags, 99) if result.lags else None,
    }


def plot(curves: Mapping[str, Sequence[Result]], title: str, path: Path) -> None:
    """Plot latency against throughput, and save the picture to `path`.

    Each curve joins the median (p50) latencies of its results. A vertical line rises from each
    point to that result's p99 latency.
    """
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, StrMethodFormatter

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, results in curves.items():
        answered = [result for result in results if result.latencies]
        rates = [result.nodes_per_second for result in answered]
        p50 = [result.milliseconds(50) for result in answered]
        p99 = [result.milliseconds(99) for result in answered]
        [line] = axes.plot(rates, p50, "o-", label=name, markersize=4)
        axes.vlines(rates, p50, p99, color=line.get_color(), alpha=0.4)
        axes.plot(rates, p99, "_", color=line.get_color())
    axes.set(title=title, xscale="log", yscale="log")
    axes.set(xlabel="nodes answered a second", ylabel="latency in ms: p50, and up to p99")
    for axis, labels in (
        (axes.xaxis, EngFormatter(sep="")),
        (axes.yaxis, StrMethodFormatter("{x:g}")),
    ):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(labels)
        axis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
