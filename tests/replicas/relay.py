"""A TCP relay that a test can freeze. To a client, that is a server whose process has stopped."""

import selectors
import socket
import threading
from contextlib import ExitStack, suppress

from tests.waiting import until


class Relay(ExitStack):
    def __init__(self, target, host="127.0.0.1", port=0):
        super().__init__()
        target_host, _, target_port = target.rpartition(":")
        self._target = target_host, int(target_port)
        self._listener = self.enter_context(socket.create_server((host, port)))
        self.address = f"{host}:{self._listener.getsockname()[1]}"
        self._selector = self.enter_context(selectors.DefaultSelector())
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._sockets = self.enter_context(ExitStack())
        self.callback(self.freeze)
        self.thaw()

    def freeze(self):
        """The kernel still accepts connections and bytes, and nothing answers."""
        self._frozen.set()
        self._thread.join()

    def thaw(self):
        self._frozen = threading.Event()
        self._thread = threading.Thread(target=self._relay)
        self._thread.start()

    def _relay(self):
        for _ in until(self._frozen, 400):
            for key, _ in self._selector.select(0.02):
                if key.fileobj is self._listener:
                    self._accept()
                else:
                    self._forward(key.fileobj, key.data)

    def _accept(self):
        near = self._sockets.enter_context(self._listener.accept()[0])
        far = self._sockets.enter_context(socket.create_connection(self._target))
        for source, sink in ((near, far), (far, near)):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._selector.register(source, selectors.EVENT_READ, sink)

    def _forward(self, source, sink):
        with suppress(OSError):
            if data := source.recv(1 << 16):
                sink.sendall(data)
                return
        self._selector.unregister(source)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
