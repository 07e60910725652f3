"""`gnnserve serve`."""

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
        # needs. This still spans the gaps within one pass. It must be set before torch loads.
        os.environ.setdefault("KMP_BLOCKTIME", "400us")
    hang_ups = HangUps()
    with until_signalled():
        from gnnserve.frontend.server import Server
        from gnnserve.storage.bundle import load_bundle

        with Server(lambda: load_bundle(bundle), config) as server:
            gc.freeze()  # a full collection would walk all of torch, and stall every call
            hang_ups.answer_with(server._reload)
            server.wait()


class HangUps:
    """Collects SIGHUPs from the moment that it is made, so that none ends a starting server."""

    def __init__(self) -> None:
        self._signals: SimpleQueue[None] = SimpleQueue()  # Its `put` is safe in a signal handler.
        signal.signal(signal.SIGHUP, lambda number, frame: self._signals.put(None))

    def answer_with(self, reload: Callable[[], None]) -> None:
        Thread(target=self._reload_on_each, args=(reload,), daemon=True).start()

    def _reload_on_each(self, reload: Callable[[], None]) -> None:
        while True:
            self._signals.get()
            while not self._signals.empty():  # One reload answers all the signals before it.
                self._signals.get()
            with suppress(Exception):  # The reload has logged its own failure.
                reload()


@contextmanager
def until_signalled() -> Iterator[None]:
    """SIGTERM or SIGINT unwinds the block, and the command succeeds. A second one kills it."""
    signals = (signal.SIGTERM, signal.SIGINT)

    def unwind(number: int, frame: object) -> None:
        for each in signals:
            signal.signal(each, signal.SIG_DFL)
        raise KeyboardInterrupt  # and log nothing: this may have interrupted a write to the log

    for each in signals:
        signal.signal(each, unwind)
    try:
        yield
    except KeyboardInterrupt:
        # A warm-up may still be inside torch, which aborts if the interpreter is torn down.
        console.show_cursor()
        sys.stdout.flush()
        os._exit(0)
