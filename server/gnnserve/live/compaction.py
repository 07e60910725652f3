"""Compaction merges the graph's accumulated edits into a new base graph.

The new base is written to disk as a checkpoint, and the server then serves from it. If the edits
include an erasure, compaction also takes the erased nodes out of the rest of the state folder.
"""

import asyncio
import logging
import time
from contextlib import suppress

from gnnserve.errors import BundleError, NoRoomError, RequestError, StateError
from gnnserve.graph.edge_search import build_indexes
from gnnserve.graph.overlay import Overlay
from gnnserve.live.folding import EditedGraph
from gnnserve.live.runtime import Runtime, for_a_caller
from gnnserve.sizes import MIB
from gnnserve.storage.logs.redaction import redact
from gnnserve_client.wire.reasons import Reason

log = logging.getLogger("gnnserve")

# A compaction that moves rows needs a moment when no read is running. It waits this long for such a
# moment to come by itself. After that, it holds back changes, and reads that need computing, until
# the running reads have ended.
_POLITE_SECONDS = 60

_MAX_OVERLAY_BYTES = 256 * MIB

# A reader of the log is far behind once it lags by over this many changes, and a whole compaction.
_MIN_SPARED_CHANGES = 1024

# An edge that was added and removed again takes about this much memory until the next compaction.
_DEAD_EDGE_BYTES = 150
_MIN_DEAD_BYTES = 16 * MIB


async def compact(runtime: Runtime) -> None:
    """Write a checkpoint, make it the graph's base, and trim the log unless replicas share it."""
    store = runtime.require_state_store()
    graph = runtime.graph
    async with runtime.write_lock:
        edited = EditedGraph.of(graph.structure)

    def catch_up() -> None:
        store.replay(folded, runtime.constraints, graph.version)
        folded.index_edges()
        build_indexes(folded, like=graph.structure)

    def rebase() -> None:
        runtime.pages.on_rebase(graph.structure.base.version, dead)
        graph.rebase(folded, dead)

    base, dead = await runtime.in_background(edited.save, store)
    folded = Overlay(base)
    # The rows of removed nodes and edges are dropped, which renumbers the rows after them. A read
    # that was still running would then use the wrong rows.
    moves_rows = any(map(len, dead.values()))
    polite_until = time.monotonic() + _POLITE_SECONDS
    while True:
        # Most changes are replayed here, without the write lock, so that writes can go on. The
        # second replay, under the lock, then has only the latest changes to do.
        await runtime.in_background(catch_up)
        async with runtime.write_lock:
            await runtime.in_background(catch_up)
            insists = moves_rows and time.monotonic() >= polite_until
            async with runtime.draining(to_the_last=insists):
                if not (moves_rows and graph.lock.has_readers):
                    await runtime.write(rebase)
                    break
        with suppress(TimeoutError):
            async with asyncio.timeout(polite_until - time.monotonic()):
                await graph.lock.wait_for_long_reads()
    runtime.checkpoint_version = edited.version
    if not store.log.shared:
        # The changes that a reader of the log has yet to read are kept, unless it is far behind.
        oldest = min(edited.base.version, edited.version - _MIN_SPARED_CHANGES)
        unread = [version for version in runtime.log_readers.versions() if version >= oldest]
        await runtime.in_background(store.log.trim, min([edited.version, *unread]))


async def erase(runtime: Runtime) -> None:
    """Take the nodes of every erasure so far out of the log and the state folder.

    Raises:
        RequestError: The log or the folder cannot be written.
    """
    try:
        if runtime.graph.structure.has_erasure:
            with runtime.metrics.counting("compact"):
                await compact(runtime)
        # Every replica compacts for itself, but only the one that was asked rewrites their log.
        await runtime.in_background(redact, runtime.require_state_store().log)
    except (BundleError, NoRoomError, StateError) as error:
        log.error("The erasure is not finished: %s", error)
        message = f"the nodes are removed, and not yet erased: {for_a_caller(error)}"
        raise RequestError(message, Reason.STORAGE_FAILED) from None


def is_compaction_due(runtime: Runtime) -> bool:
    structure = runtime.graph.structure
    update_log = runtime.require_state_store().log
    if update_log.shared:
        num_changes = structure.version - structure.base.version
    else:
        # The count is of the changes in the log, and not of those since the base. Loading a
        # snapshot can give the graph a newer base without making the log any shorter.
        num_changes = structure.version - max(update_log.trimmed, runtime.checkpoint_version)
    return (
        num_changes >= runtime.config.compact_after
        or structure.nbytes > _MAX_OVERLAY_BYTES
        or structure.has_erasure
        or _has_many_dead_edges(structure)
    )


def _has_many_dead_edges(structure: Overlay) -> bool:
    """Return whether removed edges take more memory than the base, which a compaction rewrites."""
    num_dead = sum(edges.count - edges.num_alive for edges in structure.edges.values())
    dead_bytes = num_dead * _DEAD_EDGE_BYTES
    if dead_bytes < _MIN_DEAD_BYTES:
        return False
    base = structure.base
    return dead_bytes > base.attribute_bytes + sum(array.nbytes for array in base.structure_arrays)
