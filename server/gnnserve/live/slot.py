"""A slot holds the model that is served under one name, and outlives each reload of it."""

import asyncio

from gnnserve.engine.served_model import ServedModel
from gnnserve.engine.worker import Worker


class Slot:
    """Each `Slot` has a queue and an engine thread of its own, so no model waits for another.

    Attributes:
        may_have_stale_rows: Each write sets this, to wake background refresh.
    """

    model: ServedModel

    def __init__(self, name: str, worker: Worker) -> None:
        self.name = name
        self.worker = worker
        self.may_have_stale_rows = asyncio.Event()
