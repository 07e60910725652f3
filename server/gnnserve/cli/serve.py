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
    """Serve a bundle until SIGTERM or Ctrl-C. SIGHUP reloads it, the tokens and the TLS files."""
    if sys.platform == "linux":
        # LLVM's OpenMP threads spin for 200 ms after each operation, on cores that the event loop
        # needs. A spin of 400 microseconds still spans the gaps within one forward pass. The
        # variable must be set before torch loads.
        os.environ.setdefault("KMP_BLOCKTIME", "400us")
    reloader = SighupReloader()
    with until_signalled():
        from gnnserve.frontend.server import Server
        from gnnserve.storage.bundle import load_bundle

        with Server(lambda: load_bundle(bundle), config) as server:
            # A full garbage collection would walk all of torch's objects, and stall every call.
            gc.freeze()
            reloader.start(server._reload)
            server.wait()


class SighupReloader:
    """A `SighupReloader` reloads a server whenever the process gets SIGHUP.

    It queues the signals from the moment that it is made, so that an early SIGHUP does not kill a
    server that is still starting.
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
            # One reload serves all the signals that came before it.
            while not self._signals.empty():
                self._signals.get()
            # A reload that fails has already logged its own error.
            with suppress(Exception):
                reload()


@contextmanager
def until_signalled() -> Iterator[None]:
    """Run the block until SIGTERM or SIGINT, which unwinds it and exits with status 0.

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
        # The process exits without tearing down the interpreter, because a warm-up may still be
        # inside torch, which would then abort.
        os._exit(0)
