"""A snapshot is a bundle of the model in service and the graph as it now is."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

from gnnserve.errors import BundleError, ModelError, RequestError, StateError
from gnnserve.live.folding import EditedGraph
from gnnserve.live.runtime import Runtime, Versions, for_a_caller
from gnnserve.storage.packed import Packed
from gnnserve_client.wire.reasons import Reason

log = logging.getLogger("gnnserve")


async def snapshot(runtime: Runtime) -> tuple[Path, Versions]:
    """Write a snapshot while calls and changes go on. Raise RequestError if that fails."""
    store = runtime.require_state_store()
    if not runtime.config.state_dir:
        raise RequestError("a snapshot needs --state-dir, to be written in", Reason.READ_ONLY)
    servable = runtime.model.servable
    async with runtime.write_lock:
        edited = EditedGraph.of(runtime.graph.structure)
    try:
        code = await runtime.in_background(servable.code)
        packed = await runtime.worker.perform(partial(Packed.of, servable, code, runtime.device))
        graph, _ = await runtime.in_background(edited.fold)
        path = await runtime.in_background(store.write_snapshot, replace(packed, graph=graph))
    except ModelError as error:
        raise RequestError(for_a_caller(error), Reason.NO_BUNDLE) from None
    except (BundleError, StateError) as error:
        log.error("The snapshot failed: %s", error)
        raise RequestError(for_a_caller(error), Reason.STORAGE_FAILED) from None
    log.info("Wrote the snapshot %s", path)
    return path, Versions(graph.version, servable.model_version)
