"""This module runs a server through its life: it listens, loads, warms up, serves and drains."""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Self

from gnnserve.config import Config
from gnnserve.device import select_device
from gnnserve.errors import DeviceFailedError, GnnServeError, RequestError, summary
from gnnserve.frontend.ports import Ports
from gnnserve.live.background import BackgroundTasks
from gnnserve.live.runtime import Runtime
from gnnserve.metrics import Metrics
from gnnserve.model.servable import Servable
from gnnserve.storage.state_store import StateStore

log = logging.getLogger("gnnserve")

_SIGNAL_POLL_SECONDS = 0.5


class Server:
    """`gnnserve.serve` returns a running `Server`. Leaving the server's `with` block stops it.

    Attributes:
        address: This is the "host:port" to give to a `Client`.
        metrics_address: This is the "host:port" of the Prometheus endpoint, whose path is /metrics.
        http_address: This is the "host:port" of HTTP and the console, or None without `http_port`.
    """

    def __init__(self, load: Callable[[], Servable], config: Config) -> None:
        """Listen, get the model and the graph from `load`, and return once the server is ready."""
        device = select_device(config.device)
        metrics = Metrics()
        self._failure: BaseException | None = None
        self._stopped = threading.Event()
        self._stop_lock = threading.Lock()
        # The stack's callbacks run in reverse order, when the server stops or if its start fails.
        with ExitStack() as stack:
            ports = Ports(config, metrics)
            self._ports = ports
            stack.callback(ports.close)
            self.address: str = ports.address
            self.metrics_address: str = ports.metrics_address
            self.http_address: str | None = ports.http_address
            log.info("Listening on %s, not serving yet", self.address)

            state_store = None
            if config.writable:
                state_store = stack.enter_context(StateStore(config.state_dir, config.database))
            runtime = Runtime(state_store, config, device, metrics, self._fail)
            stack.callback(runtime.stop)
            runtime.start(load())
            tasks = BackgroundTasks(runtime, self._fail)
            self._tasks = tasks
            stack.callback(lambda: ports.on_loop(tasks.stop()))
            ports.on_loop(tasks.start())
            ports.open(tasks)
            stack.callback(ports.drain, config.shutdown_grace_seconds)
            stack.callback(log.info, "Stopping")
            self._running = stack.pop_all()
        log.info(
            "Ready on %s, with metrics at http://%s/metrics", self.address, self.metrics_address
        )
        if self.http_address:
            scheme = "https" if config.tls_cert else "http"
            log.info("The console and HTTP are at %s://%s/", scheme, self.http_address)

    def stop(self) -> None:
        """Report NOT_SERVING, let the calls in flight finish, and free the ports."""
        with self._stop_lock:
            self._running.close()
            self._stopped.set()

    def wait(self) -> None:
        """Block until the server has been stopped.

        Raises:
            GnnServeError: The server stopped by itself, for example because its device failed.
        """
        # Python handles a signal that arrives just before a wait only once that wait has ended.
        # Each wait is therefore short, so that a signal such as Ctrl-C is never delayed for long.
        while not self._stopped.wait(_SIGNAL_POLL_SECONDS):
            pass
        if self._failure:
            explained = isinstance(self._failure, GnnServeError)
            cause = self._failure if explained else summary(self._failure)
            raise GnnServeError(f"the server cannot go on: {cause}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def _reload(self) -> None:
        """Reload each model in turn, as the Reload RPC does. One that fails logs its own error."""
        for name in self._tasks.runtime.slots:
            with suppress(RequestError):
                self._ports.on_loop(self._tasks.reload(name))

    def _fail(self, error: BaseException) -> None:
        """Stop serving after a fatal error. Any thread may call this method.

        The calls in flight can no longer finish, so they get no grace period.
        """

        def give_up() -> None:
            with self._stop_lock:
                if not self._stopped.is_set():
                    self._ports.drain(0)
                self._stopped.set()

        # gnnserve's own errors explain themselves, so they are logged without a traceback. A device
        # failure is the exception, because its traceback shows where in the model it began.
        explained = isinstance(error, GnnServeError) and not isinstance(error, DeviceFailedError)
        trace = None if explained else error
        log.critical("The engine has stopped: %s", error, exc_info=trace)
        self._failure = error
        threading.Thread(target=give_up, name="gnnserve-failure", daemon=True).start()
