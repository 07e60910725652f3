"""A reader of `watch` on a thread of its own, which keeps the set of nodes above the threshold."""

import threading

import numpy as np

from gnnserve_client import Client, UnavailableError
from tests.waiting import PATIENCE_SECONDS, wait_until


class Watcher:
    def __init__(self, address, above, column=0, node_type=None):
        self.ids, self.predictions, self._failure = set(), [], None
        self._above, self._column = above, column
        self._client = Client(address, timeout=PATIENCE_SECONDS)
        self._stream = self._client.watch(above, column, node_type)
        self._thread = threading.Thread(target=self._read, daemon=True)
        self._thread.start()

    def _read(self):
        try:
            for prediction in self._stream:
                values = prediction.outputs[:, self._column]
                ids = set(self.ids)
                for id, value in zip(prediction.ids, values, strict=True):
                    assert (id in ids) != (value > self._above), f"{id} has not crossed"
                    ids ^= {id}
                self.ids = ids
                self.predictions.append(prediction)
        except BaseException as error:
            self._failure = error

    def wait_for(self, ids, outputs):
        """Wait until the set is what these outputs give, apart from any at the threshold."""
        values = np.asarray(outputs)[:, self._column]
        must = {id for id, value in zip(ids, values, strict=True) if value > self._above + 1e-4}
        may = {id for id, value in zip(ids, values, strict=True) if value > self._above - 1e-4}
        wait_until(lambda: self._failure or (self.predictions and must <= self.ids <= may))
        assert not self._failure, self._failure

    def close(self):
        self._client.close()
        self._thread.join(PATIENCE_SECONDS)
        assert isinstance(self._failure, UnavailableError), self._failure
