"""A reload warms the bundle's model beside the one in service, and then swaps them.

The new model warms up on a graph of its own, its *successor*, which starts at the same base as the
graph in service and replays the log. The successor copies no features. It reads them from the
base's mapped files, and at the swap it takes over the columns that are in service.
"""

import logging
from dataclasses import replace
from functools import partial

from gnnserve.engine.served_model import ServedModel
from gnnserve.errors import (
    BundleError,
    ConfigError,
    DeviceFailedError,
    GnnServeError,
    ModelError,
    RequestError,
    StateError,
    summary,
)
from gnnserve.graph.precision import float_types
from gnnserve.graph.schema import fingerprint, same_structure, schema
from gnnserve.graph.store import Graph
from gnnserve.live.compaction import compact
from gnnserve.live.live_graph import LiveGraph
from gnnserve.live.runtime import Runtime, Versions, for_a_caller
from gnnserve.live.warm_up import SharedFeatures
from gnnserve.metrics import Timings
from gnnserve.model.preprocessing import require_same
from gnnserve.plans.placement import release_pages
from gnnserve.storage.bundle import open_bundle
from gnnserve.storage.packed import Packed
from gnnserve_client.wire.reasons import Reason

log = logging.getLogger("gnnserve")


async def reload(runtime: Runtime) -> Versions:
    """Read the secrets and the bundle again.

    If that fails, this raises RequestError, and the old model goes on serving.
    """
    # The secrets come first, so that a token is revoked even if the bundle is damaged.
    await _reload_secrets(runtime)
    old = runtime.model.servable
    if not old.path:
        message = (
            "this server did not start from a bundle, so it has no model to reload. It has read its"
            " token files and certificates again"
        )
        raise RequestError(message, Reason.NO_BUNDLE)
    log.info("Reloading %s", old.path)
    try:
        # Reloads alternate between two module names for the bundle's code, numbered 0 and 1. The
        # new model thus shares no global variables with the old one, even if their code is the
        # same.
        copy = 1 - old.code().recipe.source.copy
        packed = await runtime.in_background(open_bundle, old.path, copy)
        with runtime.warmer.budget.reloading():
            await _replace_model(runtime, packed)
    except Exception as error:
        is_expected = isinstance(error, GnnServeError)
        log.error(
            "The reload failed, and model %s serves on: %s",
            old.model_version,
            error,
            exc_info=not is_expected,
        )
        cause = for_a_caller(error) if is_expected else "the server's log has the cause"
        message = f"the old model is still serving: {cause}"
        raise RequestError(message, Reason.RELOAD_FAILED) from None
    log.info("Model %s has taken over", packed.model_version)
    return Versions(runtime.graph.version, packed.model_version)


async def _replace_model(runtime: Runtime, packed: Packed) -> None:
    base = await _choose_base(runtime, packed)
    # While a model is constructed, `to_hetero` may briefly patch how every torch module is called.
    # None of the user's other code may run meanwhile. Constructing on the engine thread keeps the
    # old model from running, and the write lock keeps the writer from running a transform.
    async with runtime.write_lock:
        module = await runtime.worker.perform(packed.construct)

    def warm() -> tuple[ServedModel, LiveGraph]:
        if runtime.state_store:
            runtime.state_store.log.rely_on(base.version)
        feature_tier = runtime.model.plan.forward.placement.features.tier
        shared = SharedFeatures(runtime.graph.structure.base, feature_tier)
        return runtime.warmer.warm(packed.restore(module), base, shared)

    def catch_up() -> None:
        runtime.catch_up(successor, model, runtime.graph.version)

    model, successor = await runtime.in_background(warm)
    await runtime.in_background(catch_up)
    while await runtime.in_background(_refresh_a_slice, model, successor):
        pass
    async with runtime.write_lock:
        await runtime.in_background(catch_up)
        async with runtime.graph.lock.draining():
            await runtime.write(partial(_swap, runtime, model, successor))
    for array in base.attribute_arrays:
        await runtime.in_background(release_pages, array)


async def _reload_secrets(runtime: Runtime) -> None:
    try:
        await runtime.in_background(runtime.reload_secrets)
    except ConfigError as error:
        message = f"the old tokens, certificates and model are still in use: {for_a_caller(error)}"
        log.error("The reload failed, and %s", message)
        raise RequestError(message, Reason.RELOAD_FAILED) from None


async def _choose_base(runtime: Runtime, packed: Packed) -> Graph:
    """Return the graph to warm the new model on.

    This is the base graph that is in service, where possible, because the new model can then share
    the features that are already loaded. Otherwise it is the bundle's own graph.

    Raises:
        ModelError: The bundle has another schema, or another transform.
        StateError: The bundle's graph does not belong to the log.
    """
    packed_graph = await runtime.in_background(_placed, runtime, packed)
    base = runtime.graph.structure.base
    if packed_graph.version < base.version:
        return base
    if packed_graph.version > runtime.graph.version:
        return packed_graph
    # The bundle may hold its features at a higher precision, which using the base would lose.
    if float_types(packed_graph) != float_types(base):
        return packed_graph
    if packed_graph.version > base.version:
        # The bundle's graph is a snapshot that is newer than the base. To start from the base, the
        # new model would have to replay the changes from before the snapshot, and it may not accept
        # them. Compaction merges those changes into the base, so they need no replay.
        try:
            with runtime.metrics.counting("compact"):
                await compact(runtime)
        except (BundleError, StateError) as error:
            log.warning("The reload copies the features, because compaction failed: %s", error)
            return packed_graph
        base = runtime.graph.structure.base
    # Two graphs at the same version may list their edges in different orders, and a model may rely
    # on the order that it was packed with. If the orders differ, the bundle's graph is used.
    is_same_version = packed_graph.version == base.version
    if is_same_version and not await runtime.in_background(same_structure, packed_graph, base):
        return packed_graph
    return base


def _placed(runtime: Runtime, packed: Packed) -> Graph:
    """Check that a bundle is compatible with the graph in service.

    Return the bundle's graph, with the version number that it has on this server.
    """
    base = runtime.graph.structure.base
    facts = schema(packed.graph)
    for about, served in schema(base).items():
        if facts[about] != served:
            raise ModelError(
                f"the bundle has another schema: {about} are {facts[about]}, and not {served}"
            )
    require_same(packed.code.transforms, runtime.model.servable.code().transforms)
    if runtime.state_store:
        return runtime.state_store.placed(packed.graph)
    # A read-only server may be reloaded with a different graph. That graph gets a higher version,
    # so that one version number never stands for two different graphs.
    least_version = base.version
    if fingerprint(packed.graph) != fingerprint(base):
        least_version += 1
    return replace(packed.graph, version=max(packed.graph.version, least_version))


def _refresh_a_slice(model: ServedModel, graph: LiveGraph) -> bool:
    """Compute some of the new model's stale rows, and return whether to call this again.

    This returns False if the model fails on a row. Background refresh can compute the remaining
    rows once the new model is in service.

    Raises:
        ModelError: The model failed under the `whole` plan. Every read runs that same pass, so
            every read would fail.
    """
    try:
        return model.executor.refresh(graph.view, Timings())
    except DeviceFailedError:
        raise
    except Exception as error:
        if not model.plan.divisible:
            raise ModelError(f"the model fails on the graph: {summary(error)}") from error
        log.warning("The new model fails on a row, which stays stale: %s", summary(error))
        return False


def _swap(runtime: Runtime, model: ServedModel, successor: LiveGraph) -> None:
    old = runtime.graph.structure
    if successor.structure.base.version != old.base.version:
        has_no_dead_rows = all(nodes.num_alive == nodes.count for nodes in old.nodes.values())
        rows_stay = runtime.state_store and has_no_dead_rows
        runtime.pages.on_rebase(old.base.version, {} if rows_stay else None)
    runtime.graph.take_over(successor)
    runtime.put_in_service(model)
