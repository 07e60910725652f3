"""This module defines a caller's change on its way to the writer, and its outcome."""

import asyncio
from dataclasses import dataclass
from typing import NamedTuple

from gnnserve.metrics import Timings
from gnnserve_client.wire.changes import Step


class Written(NamedTuple):
    """`Written` is the outcome of an update that has succeeded.

    `version` is a graph version that has the change. It is the first such version, unless the
    update repeats an offset. `repeated` is True if an earlier update had already made the change.
    """

    version: int
    repeated: bool = False


class Events(NamedTuple):
    """`Events` says which events of an ordered source, such as a queue, a change holds."""

    source: str
    first_offset: int
    last_offset: int


@dataclass(eq=False)
class Update:
    """An `Update` is a caller's change, waiting to be written.

    Attributes:
        request_id: This is the caller's name for the update, which makes a retry safe. It may be
            empty.
        digest: This is a hash of the change, which shows whether a retry has the same one.
        done: This gets the outcome once the change is in service, or has failed.
    """

    steps: list[Step]
    events: Events | None
    request_id: str
    digest: bytes
    nbytes: int
    deadline: float
    timings: Timings
    done: asyncio.Future[Written]
