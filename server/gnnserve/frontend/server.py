"""A server's life: listen, load, warm up, serve, drain."""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

from gnnserve.config import Config
from gnnserve.device import select_device
from gnnserve.errors import DeviceFailedError, GnnServeError, summary
from gnnserve.frontend.grpc.grpc_server import GrpcServer
from gnnserve.live.background import BackgroundTasks
from gnnserve.live.runtime import Runtime
from gnnserve.metrics import Metrics
from gnnserve.model.servable import Servable
from gnnserve.storage.state_store import StateStore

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
            self._grpc_server = grpc_server = GrpcServer(config, metrics)
            stack.callback(grpc_server.close)
            self.address: str = grpc_server.address
            self.metrics_address: str = grpc_server.metrics_address
            log.info("Listening on %s, not serving yet", self.address)

            state_store = None
            if config.writable:
                state_store = stack.enter_context(StateStore(config.state_dir, config.database))
            runtime = Runtime(state_store, config, device, metrics, self._fail)
            runtime.start(load())
            stack.callback(runtime.stop)
            self._tasks = tasks = BackgroundTasks(runtime, self._fail)
            stack.callback(lambda: grpc_server.on_loop(tasks.stop()))
            grpc_server.on_loop(tasks.start())
            grpc_server.open(tasks)
            stack.callback(grpc_server.drain, config.shutdown_grace_seconds)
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
            GnnServeError: It stopped serving by itself, as when its device failed.
        """
        # In steps, as a signal that lands just before a wait begins does not end that wait.
        while not self._stopped.wait(_SIGNAL_POLL_SECONDS):
            pass
        if self._failure:
            ours = isinstance(self._failure, GnnServeError)
            cause = self._failure if ours else summary(self._failure)
            raise GnnServeError(f"the server cannot go on: {cause}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def _reload(self) -> None:
        """As the RPC does. Raises RequestError."""
        self._grpc_server.on_loop(self._tasks.reload())

    def _fail(self, error: BaseException) -> None:
        """On any thread. Nothing in flight can finish, so nothing is awaited."""

        def give_up() -> None:
            with self._stop_lock:
                if not self._stopped.is_set():
                    self._grpc_server.drain(0)
                self._stopped.set()

        # A device's failure has the model's traceback behind it, which shows where it began.
        explained = isinstance(error, GnnServeError) and not isinstance(error, DeviceFailedError)
        trace = None if explained else error
        log.critical("The engine has stopped: %s", error, exc_info=trace)
        self._failure = error
        threading.Thread(target=give_up, name="gnnserve-failure", daemon=True).start()
