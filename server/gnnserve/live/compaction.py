"""Compaction merges the graph's accumulated edits into a new base graph.

The new base is written to disk as a checkpoint, and the server then serves from it.
"""

import asyncio
import time
from contextlib import suppress

from gnnserve.graph.kernels import Indices
from gnnserve.graph.overlay import Overlay
from gnnserve.graph.store import StoreKey
from gnnserve.live.folding import EditedGraph
from gnnserve.live.runtime import Runtime

# A compaction that moves rows needs a moment when no read is running. It waits this long for such a
# moment to come by itself. After that, it holds back changes, and reads that need computing, until
# the running reads have ended.
_POLITE_SECONDS = 60


async def compact(runtime: Runtime) -> None:
    """Write a checkpoint, make it the graph's base, and trim the log unless replicas share it."""
    store = runtime.require_state_store()
    graph = runtime.graph
    async with runtime.write_lock:
        edited = EditedGraph.of(graph.structure)

    def write_checkpoint() -> tuple[Overlay, dict[StoreKey, Indices]]:
        base, dead = edited.fold()
        return Overlay(store.write_checkpoint(base)), dead

    def catch_up() -> None:
        store.replay(folded, runtime.model.constraints, graph.version)
        folded.index_edges()

    def rebase() -> None:
        runtime.pages.on_rebase(graph.structure.base.version, dead)
        graph.rebase(folded, dead)

    folded, dead = await runtime.in_background(write_checkpoint)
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
            async with graph.lock.draining(to_the_last=insists):
                if not (moves_rows and graph.lock.has_readers):
                    await runtime.write(rebase)
                    break
        with suppress(TimeoutError):
            async with asyncio.timeout(polite_until - time.monotonic()):
                await graph.lock.wait_for_long_reads()
    if not store.log.shared:
        await runtime.in_background(store.log.trim, folded.base.version)
