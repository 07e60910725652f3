"""A snapshot is a bundle of one model in service and of the whole graph as it now is."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from gnnserve.device import allow_tf32
from gnnserve.engine.served_model import ServedModel
from gnnserve.errors import BundleError, ModelError, NoRoomError, RequestError, StateError, summary
from gnnserve.graph.history import History
from gnnserve.graph.store import Graph
from gnnserve.live.folding import EditedGraph
from gnnserve.live.runtime import Runtime, Versions, for_a_caller
from gnnserve.live.slot import Slot
from gnnserve.model.accuracy import Outputs
from gnnserve.model.bound import BoundModel
from gnnserve.model.runner import Model
from gnnserve.sampling.probe_graph import refilled
from gnnserve.storage.packed import Packed
from gnnserve_client.wire.reasons import Reason

log = logging.getLogger("gnnserve")

T = TypeVar("T")

# The graph may have rows that the model fails on. So if a golden sample fails, another is drawn
# from fewer distinct rows. These are the limits on that number, for each draw in turn.
_SAMPLE_DRAWS = (None, 16, 16, 4, 4, 1, 1, 1)


async def snapshot(runtime: Runtime, slot: Slot) -> tuple[Path, Versions]:
    """Write a snapshot while calls and changes go on. Raise RequestError if that fails."""
    store = runtime.require_state_store()
    if not runtime.config.state_dir:
        raise RequestError("a snapshot needs --state-dir, to be written in", Reason.READ_ONLY)
    try:
        async with runtime.write_lock:
            positions = await runtime.in_background(store.log.positions)
            # Another replica may have stored an offset for a change that this one still lacks.
            await runtime.replay_up_to(max((at.version for at in positions.values()), default=0))
            edited = EditedGraph.of(runtime.graph.structure)
        servable = slot.model.servable
        code = await runtime.in_background(servable.code)
        graph, _ = await runtime.in_background(edited.fold)
        graph = await runtime.in_background(_for_bundle_of, slot.model, graph)
        bound = await _with_new_golden_sample(runtime, slot, graph)
        collect = partial(Packed.of, replace(servable, bound=bound), code, runtime.device)
        packed = await slot.worker.perform(partial(_exactly, runtime, collect))
        history = History(positions, partial(store.log.receipts_up_to, graph.version))
        path = await runtime.in_background(store.write_snapshot, replace(packed, history=history))
    except ModelError as error:
        raise RequestError(for_a_caller(error), Reason.NO_BUNDLE) from None
    except (BundleError, NoRoomError, StateError) as error:
        log.error("The snapshot failed: %s", error)
        raise RequestError(for_a_caller(error), Reason.STORAGE_FAILED) from None
    log.info("Wrote the snapshot %s", path)
    return path, Versions(graph.version, servable.model_version)


def _for_bundle_of(model: ServedModel, graph: Graph) -> Graph:
    """Add what is one model's own to the shared graph."""
    selection = model.selection
    return replace(
        selection.with_table_rows(graph),
        constants=graph.constants | selection.fixed_constants,
        defaults=graph.defaults | dict(model.what_if_constraints.defaults),
    )


async def _with_new_golden_sample(runtime: Runtime, slot: Slot, graph: Graph) -> BoundModel:
    """Return the model on `graph`, with a golden sample that is drawn from that graph.

    The old sample has feature rows of the packed graph, whose nodes may since have been removed.

    Raises:
        ModelError: The model fails on every sample that is drawn.
    """
    bound = slot.model.servable.bound
    for seed, num_distinct in enumerate(_SAMPLE_DRAWS):
        draw = partial(refilled, bound.golden_graph, graph, seed, num_distinct)
        sample = slot.model.selection.of_graph(await runtime.in_background(draw))
        run = partial(_outputs_on, bound.model, sample)
        try:
            answers = await slot.worker.perform(partial(_exactly, runtime, run))
        except Exception as error:
            await runtime.check_device()
            failure = summary(error)
        else:
            return BoundModel(bound.model, graph, sample, answers)
    raise ModelError(f"the model fails on the graph, so no bundle of it could be loaded: {failure}")


def _outputs_on(model: Model, graph: Graph) -> Outputs:
    return {name: output.cpu() for name, output in model.run_on(graph, model.device).items()}


def _exactly(runtime: Runtime, work: Callable[[], T]) -> T:
    """Do some work without TF32, because a CPU will later have to get the same results."""
    allow_tf32(runtime.device, False)
    try:
        return work()
    finally:
        allow_tf32(runtime.device, runtime.config.tf32)
