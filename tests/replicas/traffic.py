"""Readers and writers that keep replicas busy while a test does them harm."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

import numpy as np

from gnnserve_client import UnavailableError
from tests.graphs import assert_exact
from tests.waiting import rounds, until, wait_until

WRITERS, READERS = 4, 3


class Traffic(AbstractContextManager):
    """A writer sends a refused change again, with the same request id. No read may fail."""

    def __init__(self, client, ledger, seconds=400):
        self._client = client
        self._ledger = ledger
        self._seconds = seconds
        self._numbers = itertools.count()
        self._finished = threading.Event()
        self._abandoned = threading.Event()  # The test has failed, so no writer must retry.
        self._versions = {}  # This has the version that each acknowledged change was given.
        self.reads = []
        self.refusals = []

    def __enter__(self):
        self._pool = ThreadPoolExecutor(WRITERS + READERS)
        self._work = [self._pool.submit(self._write) for _ in range(WRITERS)]
        self._work += [self._pool.submit(self._read, seed) for seed in range(READERS)]
        return self

    def __exit__(self, failure, *details):
        self._finished.set()
        if failure:
            self._abandoned.set()
        self._pool.shutdown()
        if not failure:
            for each in self._work:
                each.result()

    def wait_for_changes(self):
        self.wait_for_more(self._versions)

    def wait_for_more(self, done, more=60):
        """Wait until the collection `done` has grown, or raise what ended a reader or a writer."""
        enough = len(done) + more
        wait_until(lambda: len(done) > enough or any(each.done() for each in self._work))
        for each in self._work:
            assert not each.done(), each.result()

    def assert_all_changes_are_in(self, replica):
        order = self._order()
        assert sorted(self._versions.values()) == list(range(1, len(order) + 1))
        wait_until(lambda: replica.describe().graph_version == len(order))
        assert self._ledger.changes_in(replica) == order

    def assert_every_read_was_exact(self):
        order, by_version = self._order(), {}
        for answer in self.reads:
            by_version.setdefault(answer.graph_version, []).append(answer)
        for version, answers in by_version.items():
            outputs = self._ledger.reference(order[:version])
            rows = self._ledger.rows(order[:version])
            for answer in answers:
                assert_exact(answer.outputs, outputs[[rows.get(id, id) for id in answer.ids]])

    def _order(self):
        return sorted(self._versions, key=self._versions.get)

    def _write(self):
        for _ in until(self._finished, self._seconds):
            number = next(self._numbers)
            change = self._ledger.change(number)
            for _ in rounds():
                try:
                    self._versions[number] = self._client.update(change, f"change-{number}")
                    break
                except UnavailableError as error:
                    self.refusals.append(error.reason)
                    if self._abandoned.is_set():
                        raise
            self.reads.append(self._client.predict(self._ledger.pair(number)))

    def _read(self, seed):
        rng = np.random.default_rng(seed)
        for _ in until(self._finished, self._seconds):
            self.reads.append(self._client.predict([2, *rng.integers(2000, size=8)]))
            self._finished.wait(0.005)
