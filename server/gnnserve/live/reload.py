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
        # The bundle's code is imported under another name than the old model's, even if it is the
        # same code, so that the two share no globals.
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
    # Constructing a model may patch every module's call for a moment. The user's code must not run
    # meanwhile, either on the engine thread or, as a transform, on the writer's thread.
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

    That is the base in service wherever it can be, because only its features can be shared.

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
    if float_types(packed_graph) != float_types(base):  # The bundle may have more exact values.
        return packed_graph
    if packed_graph.version > base.version:
        # The bundle comes from a snapshot, and its model may be unable to take the changes before
        # that. Compaction moves the base past them.
        try:
            with runtime.metrics.counting("compact"):
                await compact(runtime)
        except (BundleError, StateError) as error:
            log.warning("The reload copies the features, because compaction failed: %s", error)
            return packed_graph
        base = runtime.graph.structure.base
    # The same graph may list its edges in another order, and a model may be tied to that order.
    is_same_version = packed_graph.version == base.version
    if is_same_version and not await runtime.in_background(same_structure, packed_graph, base):
        return packed_graph
    return base


def _placed(runtime: Runtime, packed: Packed) -> Graph:
    """Check a bundle against the graph in service, and return its graph with its version here."""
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
    # A read-only server may be given another graph. One version must never name two graphs.
    least_version = base.version
    if fingerprint(packed.graph) != fingerprint(base):
        least_version += 1
    return replace(packed.graph, version=max(packed.graph.version, least_version))


def _refresh_a_slice(model: ServedModel, graph: LiveGraph) -> bool:
    """Compute some stale rows of the new model, and return whether the reload should go on to more.

    It stops at a row that fails, because background refresh can do the rest after the swap.

    Raises:
        ModelError: The plan is `whole`, so the failure would be that of every read.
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
