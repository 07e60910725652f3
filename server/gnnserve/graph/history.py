"""This module defines what a server remembers of past changes, so that none is made twice."""

from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple


class Receipt(NamedTuple):
    """A `Receipt` records which version a request made, so that a retry is not applied twice.

    Attributes:
        digest: This is a hash of the change as the caller sent it.
    """

    request_id: str
    digest: bytes
    version: int


class Position(NamedTuple):
    """A `Position` holds a source's newest offset, and the graph version that it came with."""

    offset: int
    version: int


class History(NamedTuple):
    """A `History` goes with a snapshot, so that a log that begins there knows the earlier changes.

    Attributes:
        positions: This holds the position of each source.
        receipts: This function yields each receipt with its Unix time. They may be too many to hold
            in memory.
    """

    positions: Mapping[str, Position] = MappingProxyType({})
    receipts: Callable[[], Iterable[tuple[Receipt, float]]] = tuple


NO_HISTORY = History()
