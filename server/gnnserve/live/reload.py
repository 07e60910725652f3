"""A reload warms a bundle's model beside the one in service, and then swaps them.

Usually the new model *joins* the graph in service. It warms up on a *successor*, which is a second
graph on the same base, and which then takes the same edits. The successor copies no features, but
reads them from the base's mapped files. Its rows are those of the graph in service, so at the swap
the model simply moves over.

A server's only model may instead *replace* the graph with that of its own bundle.
"""

import logging
from collections.abc import Callable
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
from gnnserve.graph.lineage import Origin
from gnnserve.graph.overlay import Overlay
from gnnserve.graph.precision import as_precise_as, float_types
from gnnserve.graph.schema import fingerprint, lacking_attributes, same_structure
from gnnserve.graph.selection import without_table_rows
from gnnserve.graph.store import Graph
from gnnserve.live.admission import (
    find_bundle_origin,
    require_precision,
    require_same_schema,
    require_same_transforms,
)
from gnnserve.live.compaction import compact
from gnnserve.live.live_graph import LiveGraph
from gnnserve.live.new_attributes import NewAttributes
from gnnserve.live.runtime import Runtime, Versions, for_a_caller
from gnnserve.live.slot import Slot
from gnnserve.live.warm_up import shadows_of
from gnnserve.metrics import Timings
from gnnserve.model.servable import Servable
from gnnserve.plans.placement import Neighbours, release_pages
from gnnserve.storage.bundle import open_bundle
from gnnserve.storage.packed import Packed
from gnnserve_client.wire.reasons import Reason

log = logging.getLogger("gnnserve")


async def reload(runtime: Runtime, slot: Slot) -> Versions:
    """Read the secrets and one model's bundle again.

    If that fails, this raises RequestError, and the old model goes on serving.
    """
    # The secrets come first, so that a token is revoked even if the bundle is damaged.
    await _reload_secrets(runtime)
    old = slot.model.servable
    if not old.path:
        message = (
            "this server did not start from a bundle, so it has no model to reload. It has read its"
            " token files and certificates again"
        )
        raise RequestError(message, Reason.NO_BUNDLE)
    log.info("Reloading %s", old.path)
    try:
        # Reloads alternate between two module names for the bundle's code. The new model thus
        # shares no global variables with the old one, even if their code is the same.
        copy = old.code().recipe.source.copy ^ 1
        packed = await runtime.in_background(open_bundle, old.path, copy)
        with runtime.warmer.budget.reloading():
            await _Reload(runtime, slot, packed).run()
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


class _Reload:
    """A `_Reload` puts one bundle's model in service. Only the event loop may call `run`."""

    def __init__(self, runtime: Runtime, slot: Slot, packed: Packed) -> None:
        self._runtime = runtime
        self._slot = slot
        self._packed = packed
        self._graph = without_table_rows(packed.graph)
        self._others = [other for other in runtime.slots.values() if other is not slot]

    @property
    def _base(self) -> Graph:
        return self._runtime.graph.structure.base

    async def run(self) -> None:
        runtime = self._runtime
        origin = await runtime.in_background(self._admit)
        servable = await self._restore()
        if await self._can_join(origin):
            await self._join(servable)
        elif origin.version < self._base.version:
            wider = await runtime.in_background(as_precise_as, self._base, self._graph)
            await self._replace_graph(servable, wider)
        else:
            await self._replace_graph(servable, origin.graph_from(self._graph))
        for array in self._base.attribute_arrays:
            await runtime.in_background(release_pages, array)

    def _admit(self) -> Origin:
        """Check that the bundle goes with the graph in service, and find where it comes from.

        Raises:
            ModelError: The bundle has another schema, or another transform.
            StateError: The bundle's graph does not belong to the log.
        """
        runtime = self._runtime
        graph = self._graph
        base = self._base
        require_same_schema(graph, base)
        served_transforms = runtime.model.servable.captured_transforms()
        require_same_transforms(graph, self._packed.code.transforms, served_transforms)
        if not runtime.state_store and not self._others:
            # A read-only server may be reloaded with a different graph. That graph gets a higher
            # version, so that one version number never stands for two different graphs.
            least_version = base.version + (fingerprint(graph) != fingerprint(base))
            return Origin(max(graph.version, least_version), {}, [])

        origin = find_bundle_origin(runtime.state_store, graph, base)
        if runtime.state_store and self._slot is runtime.default:
            origin.require_complete()
        if self._others or origin.added:
            require_precision(graph, base)
        if self._slot is runtime.default:
            for other in self._others:  # After a restart, this bundle's graph will be the base.
                other.model.selection.require_no_narrower(graph, base, other.name)
        return origin

    async def _restore(self) -> Servable:
        runtime = self._runtime
        # While a model is constructed, `to_hetero` may briefly patch how every torch module is
        # called. None of the user's other code may run meanwhile. So every model is paused, and the
        # write lock keeps the writer from running a transform.
        async with runtime.write_lock, runtime.pausing([self._slot, *self._others]):
            module = await self._slot.worker.perform_in_pause(self._packed.construct)
        servable = await runtime.in_background(self._packed.restore, module)
        return replace(servable, name=self._slot.name)

    async def _can_join(self, origin: Origin) -> bool:
        """Make the base in service fit for the new model if possible, and return whether it is."""
        runtime = self._runtime
        if origin.added:
            await self._add_attributes(NewAttributes(self._graph, origin.added))
        if self._others or origin.added:
            async with runtime.write_lock:
                await runtime.replay_up_to(origin.version)
            if origin.version > self._base.version or lacking_attributes(self._base, self._graph):
                await self._compact()
            return True

        # The bundle may hold its features at a higher precision, which using the base would lose.
        shared_types = float_types(self._base)
        is_as_precise = all(
            shared_types.get(k, it) == it for k, it in float_types(self._graph).items()
        )
        if origin.version > runtime.graph.version or not is_as_precise:
            return False
        if origin.version > self._base.version:
            # The bundle's graph is a snapshot that is newer than the base. To start from the base,
            # the new model would have to take the changes from before the snapshot, and it may not
            # accept them. Compaction merges those changes into the base.
            try:
                await self._compact()
            except (BundleError, StateError) as error:
                log.warning("The reload copies the features, because compaction failed: %s", error)
                return False
        # Two graphs at the same version may list their edges in different orders, and a model may
        # rely on the order that it was packed with.
        is_older = origin.version < self._base.version
        return is_older or await runtime.in_background(same_structure, self._graph, self._base)

    async def _compact(self) -> None:
        with self._runtime.metrics.counting("compact"):
            await compact(self._runtime)

    async def _add_attributes(self, new: NewAttributes) -> None:
        runtime = self._runtime
        graph = runtime.graph
        async with runtime.write_lock:
            if store := runtime.state_store:
                draft = await runtime.in_background(
                    new.append_to, store, graph.view, runtime.constraints
                )
                await runtime.in_background(graph.reserve, draft)
                await runtime.apply(draft, Timings())
            else:
                wider = await runtime.in_background(new.added_to, graph.view)
                features = await runtime.in_background(graph.view.features.widened, wider)
                async with runtime.draining():
                    await runtime.write(partial(graph.widen, wider, features))

    async def _join(self, servable: Servable) -> None:
        runtime = self._runtime
        graph = runtime.graph
        old = self._slot.model
        tier = old.plan.forward.placement.features.tier
        placements = [other.model.plan.forward.placement for other in self._others]
        neighbours = Neighbours(self._base, tier, placements)
        features = await runtime.in_background(shadows_of, self._base, runtime.device)
        warm = partial(runtime.warmer.warm, servable, self._slot.worker, neighbours, features)
        model, successor = await runtime.in_background(warm)

        def catch_up() -> Callable[[], None]:
            edits = graph.structure.edits[len(successor.structure.edits) :]
            draft = Overlay(successor.structure)
            draft.version = graph.version

            def take_edits() -> None:
                model.constraints.require_takes(edits)
                for edit in edits:
                    draft.apply(edit)
                successor.apply(draft)

            return take_edits

        await self._swap_when_fresh(
            model, successor, catch_up, partial(graph.resubscribe, old, model)
        )

    async def _replace_graph(self, servable: Servable, base: Graph) -> None:
        runtime = self._runtime
        graph = runtime.graph
        if runtime.state_store:
            await runtime.in_background(runtime.state_store.log.rely_on, base.version)
        warm = partial(runtime.warmer.warm, servable, self._slot.worker, Neighbours(base))
        model, successor = await runtime.in_background(warm)

        def catch_up() -> Callable[[], None]:
            return partial(runtime.catch_up, successor, model.constraints, graph.version)

        def take_over() -> None:
            old = graph.structure
            if base.version != old.base.version:
                has_no_dead_rows = all(it.num_alive == it.count for it in old.nodes.values())
                rows_stay = runtime.state_store and has_no_dead_rows
                runtime.pages.on_rebase(old.base.version, {} if rows_stay else None)
            graph.take_over(successor)

        await self._swap_when_fresh(model, successor, catch_up, take_over)

    async def _swap_when_fresh(
        self,
        model: ServedModel,
        successor: LiveGraph,
        catch_up: Callable[[], Callable[[], None]],
        attach: Callable[[], None],
    ) -> None:
        """Bring a warm model up to date, and put it in service.

        `catch_up` is called while no write runs. It returns the work that brings the successor to
        the version that is then in service.
        """
        runtime = self._runtime

        def swap() -> None:
            attach()
            runtime.put_in_service(model)

        async with runtime.write_lock:
            most_changes = catch_up()
        await runtime.in_background(most_changes)
        while await runtime.in_background(_refresh_a_slice, model, successor):
            pass
        async with runtime.write_lock:
            await runtime.in_background(catch_up())
            async with runtime.draining():
                await runtime.write(swap)


async def _reload_secrets(runtime: Runtime) -> None:
    try:
        await runtime.in_background(runtime.reload_secrets)
    except ConfigError as error:
        message = f"the old tokens, certificates and model are still in use: {for_a_caller(error)}"
        log.error("The reload failed, and %s", message)
        raise RequestError(message, Reason.RELOAD_FAILED) from None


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
