"""This module recognises an update that has been made before, by its request id or its offset."""

from collections.abc import Sequence

from gnnserve.errors import RequestError
from gnnserve.graph.history import Position, Receipt
from gnnserve.graph.naming import invalid
from gnnserve.live.update import Events, Update, Written
from gnnserve.storage.logs.log import Log
from gnnserve_client.wire.reasons import Reason

# A source's offset is kept for ever, so sources must be few, as the partitions of a queue are.
_MAX_SOURCES = 65_536


class RepeatFilter:
    """A `RepeatFilter` serves one group of updates. The log's head must be locked meanwhile.

    Attributes:
        new_receipts, new_positions: These must be stored together with the group's changes.
    """

    def __init__(self, log: Log, group: Sequence[Update]) -> None:
        self.new_receipts: list[Receipt] = []
        self.new_positions: dict[str, Position] = {}
        self._log = log
        self._receipts = log.receipts([update.request_id for update in group])

    def outcome_of(self, update: Update) -> Written | RequestError | None:
        """Return the outcome of an update that must not be made, or None if it is new."""
        receipt = self._receipts.get(update.request_id)
        if not receipt:
            return self._outcome_by_offset(update.events) if update.events else None
        if receipt.digest == update.digest:
            return Written(receipt.version, repeated=True)
        return invalid(
            f"this request_id was used for another change, which made version {receipt.version}"
        )

    def remember(self, update: Update, version: int) -> None:
        if update.request_id:
            receipt = Receipt(update.request_id, update.digest, version)
            self._receipts[update.request_id] = receipt
            self.new_receipts.append(receipt)
        if update.events:
            self.new_positions[update.events.source] = Position(update.events.last_offset, version)

    def _outcome_by_offset(self, events: Events) -> Written | RequestError | None:
        source, first, last = events
        stored = self.new_positions.get(source) or self._log.positions(source).get(source)
        if not stored:
            if self._log.count_sources() < _MAX_SOURCES:
                return None
            message = f"the log has {_MAX_SOURCES:,} sources, and takes no more"
            return RequestError(message, Reason.OVER_LIMIT)
        if last <= stored.offset:
            return Written(stored.version, repeated=True)
        if first <= stored.offset:
            return RequestError(
                f"the change has the events from {first} to {last}, and those up to {stored.offset}"
                f" have been applied. Go on from {stored.offset + 1}",
                Reason.OFFSET_OVERLAP,
            )
        return None
