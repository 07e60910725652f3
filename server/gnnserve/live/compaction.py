"""Compaction folds the overlay into a checkpoint, and serves the graph from that."""

import asyncio
import time
from contextlib import suppress

from gnnserve.graph.kernels import Indices
from gnnserve.graph.overlay import Overlay
from gnnserve.graph.store import StoreKey
from gnnserve.live.folding import EditedGraph
from gnnserve.live.runtime import Runtime

# Compaction waits this long for a moment with no long read. After that, it makes such a moment by
# holding back changes and computed reads.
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
    # Dropping dead rows moves the later ones, which would mislead any read that is still running.
    moves_rows = any(map(len, dead.values()))
    polite_until = time.monotonic() + _POLITE_SECONDS
    while True:
        await runtime.in_background(catch_up)  # This replays most changes, while more still come.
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
