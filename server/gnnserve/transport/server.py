"""A server's life: listen, load, warm up, serve, drain."""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

from gnnserve.config import Config
from gnnserve.device import select_device
from gnnserve.engine.engine import start_engine
from gnnserve.errors import GnnServeError, summary
from gnnserve.metrics import Metrics
from gnnserve.model.servable import Servable
from gnnserve.transport.listener import Listener

log = logging.getLogger("gnnserve")

_SIGNAL_POLL_SECONDS = 0.5


class Server:
    """A running server, made by `gnnserve.serve`. Leaving its `with` block stops it.

    Attributes:
        address: "host:port", for `Client`.
        metrics_address: "host:port" of the Prometheus endpoint, whose path is /metrics.
    """

    def __init__(self, load: Callable[[], Servable], config: Config) -> None:
        device, metrics = select_device(config.device), Metrics()
        self._failure: BaseException | None = None
        self._stopped = threading.Event()
        self._stop_lock = threading.Lock()
        with ExitStack() as stack:
            self._listener = listener = Listener(config, metrics)
            stack.callback(listener.close)
            self.address: str = listener.address
            self.metrics_address: str = listener.metrics_address
            log.info("Listening on %s, not serving yet", self.address)

            engine = start_engine(load(), config, device, metrics, self._fail)
            stack.callback(engine.stop)
            listener.open(engine)
            stack.callback(listener.drain, config.shutdown_grace_seconds)
            stack.callback(log.info, "Stopping")
            self._running = stack.pop_all()
        log.info(
            "Ready on %s, with metrics at http://%s/metrics", self.address, self.metrics_address
        )

    def stop(self) -> None:
        """Report NOT_SERVING, let the calls in flight finish, and free the ports."""
        with self._stop_lock:
            self._running.close()
        self._stopped.set()

    def wait(self) -> None:
        """Block until the server has been stopped.

        Raises:
            GnnServeError: It stopped serving by itself, because its device failed.
        """
        # In steps, as a signal that lands just before a wait begins does not end that wait.
        while not self._stopped.wait(_SIGNAL_POLL_SECONDS):
            pass
        if self._failure:
            raise GnnServeError(f"the server cannot go on: {summary(self._failure)}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def _fail(self, error: BaseException) -> None:
        """On the engine thread, as it dies. Nothing in flight can finish, so nothing is awaited."""
        self._failure = error
        self._listener.drain(0)
        self._stopped.set()
