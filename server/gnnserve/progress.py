"""Shows that a long step is moving: a bar on a terminal, and log lines elsewhere."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

log = logging.getLogger("gnnserve")
console = Console(stderr=True)

_LOG_EVERY_SECONDS = 5.0


@contextmanager
def step(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Report on the enclosed work. The function given counts units of `total` as done.

    Like the log, it is silent unless the `gnnserve` logger shows INFO.
    """
    started, finished = time.monotonic(), threading.Event()
    columns = (*Progress.get_default_columns()[:-1], TimeElapsedColumn())
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(description, total=total)

    def keep_logging() -> None:
        while not finished.wait(_LOG_EVERY_SECONDS):
            share = f"{bar.tasks[0].percentage:.0f}% after " if total else "still going after "
            log.info("%s: %s%.0f s", description, share, time.monotonic() - started)

    with ExitStack() as stack:
        stack.callback(finished.set)
        if log.isEnabledFor(logging.INFO):
            if console.is_terminal:
                stack.enter_context(bar)
            else:
                threading.Thread(target=keep_logging, name="gnnserve-progress", daemon=True).start()
        yield lambda units: bar.advance(task, units)
    log.info("%s: done in %.1f s", description, time.monotonic() - started)
