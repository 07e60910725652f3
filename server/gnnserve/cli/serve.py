"""This module defines `gnnserve serve`, and handles the signals that a server process gets."""

import gc
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Annotated

import typer

from gnnserve.cli.flags import with_config
from gnnserve.config import Config
from gnnserve.logs import console

Bundle = Annotated[Path, typer.Argument(help="A folder made by gnnserve pack or gnnserve.pack.")]


@with_config()
def serve(bundle: Bundle, config: Config) -> None:
    """Serve a bundle until SIGTERM or Ctrl-C. SIGHUP reloads all models, tokens and TLS files."""
    if sys.platform == "linux":
        # By default, LLVM's OpenMP threads busy-wait for 200 ms after each torch operation, which
        # takes CPU time from the server's event loop. KMP_BLOCKTIME shortens that wait. 400
        # microseconds is still long enough to keep the threads awake between the operations of one
        # forward pass. The variable must be set before torch is imported.
        os.environ.setdefault("KMP_BLOCKTIME", "400us")
    reloader = SighupReloader()
    with until_signalled():
        from gnnserve.frontend.server import Server
        from gnnserve.frontend.tracing import exporting_traces
        from gnnserve.storage.bundle import load_bundle

        with exporting_traces(), Server(lambda: load_bundle(bundle), config) as server:
            # A full garbage collection would visit all of torch's objects, and stall every call
            # meanwhile. `gc.freeze` makes later collections skip all the objects that exist now.
            gc.freeze()
            reloader.start(server._reload)
            server.wait()


class SighupReloader:
    """A `SighupReloader` reloads a server whenever the process gets SIGHUP.

    By default, SIGHUP kills a process. This object therefore starts to catch and queue the signal
    as soon as it is constructed, so that a server that is still starting survives it.
    """

    def __init__(self) -> None:
        # A `SimpleQueue` is used because its `put` is safe to call in a signal handler.
        self._signals: SimpleQueue[None] = SimpleQueue()
        signal.signal(signal.SIGHUP, lambda number, frame: self._signals.put(None))

    def start(self, reload: Callable[[], None]) -> None:
        """Start a thread that calls `reload` after each SIGHUP, including any that came earlier."""
        Thread(target=self._reload_on_each, args=(reload,), daemon=True).start()

    def _reload_on_each(self, reload: Callable[[], None]) -> None:
        while True:
            self._signals.get()
            # If several signals are waiting, one reload is enough for all of them.
            while not self._signals.empty():
                self._signals.get()
            # A reload that fails has already logged its own error.
            with suppress(Exception):
                reload()


@contextmanager
def until_signalled() -> Iterator[None]:
    """Run the `with` block until the process gets SIGTERM or SIGINT.

    The signal raises KeyboardInterrupt inside the block, so that the block's clean-up code runs.
    The process then exits with status 0.

    A second signal kills the process at once.
    """
    stop_signals = (signal.SIGTERM, signal.SIGINT)

    def unwind(number: int, frame: object) -> None:
        # This handler must log nothing, because it may have interrupted a write to the log.
        for stop_signal in stop_signals:
            signal.signal(stop_signal, signal.SIG_DFL)
        raise KeyboardInterrupt

    for stop_signal in stop_signals:
        signal.signal(stop_signal, unwind)
    try:
        yield
    except KeyboardInterrupt:
        console.show_cursor()
        sys.stdout.flush()
        # `os._exit` skips Python's normal shutdown. Another thread may still be running torch to
        # warm up the model, and torch would abort the process if Python shut down under it.
        os._exit(0)
