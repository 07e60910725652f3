"""This module shows a long phase's progress, as a bar on a terminal and as log lines elsewhere."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import Progress, TimeElapsedColumn

from gnnserve.logs import console, log, logs_are_json

_LOG_EVERY_SECONDS = 5.0

# A terminal can show only one live display, so all running phases share this one, with a bar each.
_bars = Progress(
    *Progress.get_default_columns()[:-1],
    TimeElapsedColumn(),
    console=console,
    transient=True,
    redirect_stdout=False,
)
_bars_lock = threading.Lock()


@contextmanager
def phase(
    description: str, total: int | None = None, *, always: bool = False
) -> Iterator[Callable[[int], None]]:
    """Show the progress of the work in a `with` block.

    Yield a function `advance(n)`. The block calls it to report that n more of the `total` units of
    work are done.

    Progress is shown only if the `gnnserve` logger is enabled for INFO. With `always`, a terminal
    gets its bar at any log level.
    """
    started = time.monotonic()
    wanted = always or log.isEnabledFor(logging.INFO)
    on_terminal = console.is_terminal and wanted and not logs_are_json()
    display = _as_bar if on_terminal else _as_log_lines
    with display(description, total) as advance:
        yield advance
    log.info("%s: done in %.1f s", description, time.monotonic() - started)


@contextmanager
def _as_bar(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    with _bars_lock:
        task = _bars.add_task(description, total=total)
        _bars.start()
    try:
        yield lambda units: _bars.advance(task, units)
    finally:
        with _bars_lock:
            _bars.remove_task(task)
            if not _bars.tasks:
                _bars.stop()


@contextmanager
def _as_log_lines(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    started = time.monotonic()
    finished = threading.Event()
    done = 0

    def advance(units: int) -> None:
        nonlocal done
        done += units

    def keep_logging() -> None:
        while not finished.wait(_LOG_EVERY_SECONDS):
            share = f"{done / total:.0%}" if total else "still going"
            log.info("%s: %s after %.0f s", description, share, time.monotonic() - started)

    threading.Thread(target=keep_logging, name="gnnserve-progress", daemon=True).start()
    try:
        yield advance
    finally:
        finished.set()
