"""Work that grows with the graph, and goes on beside calls and changes. One runs at a time."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gnnserve.engine.engine import Engine
from gnnserve.errors import (
    BundleError,
    ConfigError,
    GnnServeError,
    ModelError,
    RequestError,
    StateError,
)
from gnnserve.graph.kernels import Indices
from gnnserve.graph.overlay import Edit, Overlay
from gnnserve.graph.schema import fingerprint, schema
from gnnserve.graph.store import Graph, StoreKey
from gnnserve.live.folding import fold
from gnnserve.live.runtime import Runtime
from gnnserve.metrics import Timings
from gnnserve.model.preprocessing import require_same
from gnnserve.storage.bundle import open_bundle
from gnnserve.storage.packed import Packed
from gnnserve_client.wire.reasons import Reason

log = logging.getLogger("gnnserve")


class Versions(NamedTuple):
    graph: int
    model: str


async def compact(runtime: Runtime) -> None:
    """Fold the overlay into a checkpoint, serve from that, and trim a log of our own."""
    state_store, engine = runtime.require_state_store(), runtime.engine
    frozen = await _frozen(runtime)

    def write() -> tuple[Overlay, dict[StoreKey, Indices]]:
        graph, dead = fold(*frozen)
        return Overlay(state_store.write_checkpoint(graph)), dead

    def catch_up() -> None:
        state_store.replay(folded, engine.constraints, engine.graph.version)
        folded.settle()

    def rebase() -> None:
        runtime.pages.moved(engine.graph.base.version, dead)
        engine.rebase(folded, dead)

    folded, dead = await runtime.in_background(write)
    await runtime.in_background(catch_up)  # with most of them, while more changes come
    async with runtime.turn:
        await runtime.in_background(catch_up)
        await runtime.alone(rebase)
    if not state_store.log.shared:
        await runtime.in_background(state_store.log.trim, folded.base.version)


async def snapshot(runtime: Runtime) -> tuple[Path, Versions]:
    """Raises RequestError."""
    state_store, servable = runtime.require_state_store(), runtime.engine.servable
    if not runtime.config.state_dir:
        raise RequestError("a snapshot needs --state-dir, to be written in", Reason.READ_ONLY)
    frozen = await _frozen(runtime)
    try:
        code = await runtime.in_background(servable.code)
        packed = await runtime.on_engine(partial(Packed.of, servable, code, runtime.device))
        graph, _ = await runtime.in_background(fold, *frozen)
        path = await runtime.in_background(state_store.write_snapshot, replace(packed, graph=graph))
    except ModelError as error:
        raise RequestError(_brief(error), Reason.NO_BUNDLE) from None
    except (BundleError, StateError) as error:
        log.error("The snapshot failed: %s", error)
        raise RequestError(_brief(error), Reason.STORAGE_FAILED) from None
    log.info("Wrote the snapshot %s", path)
    return path, Versions(graph.version, servable.model_version)


async def reload(runtime: Runtime) -> Versions:
    """Warm the bundle's model beside the one in service, and swap them. Raises RequestError."""
    await _reload_secrets(runtime)
    old = runtime.engine
    if not (path := old.servable.path):
        message = (
            "this server did not start from a bundle, so it has no model to reload. It has read its"
            " token files and certificates again"
        )
        raise RequestError(message, Reason.NO_BUNDLE)
    log.info("Reloading %s", path)
    try:
        source = old.servable.code().recipe.source
        packed = await runtime.in_background(open_bundle, path, 1 - source.copy)
        base = await runtime.in_background(_base_for, runtime, packed)
        async with runtime.turn:  # as the writer's thread runs the user's transform
            module = await runtime.on_engine(packed.construct)
        new = await runtime.in_background(lambda: runtime.warm(packed.restore(module), base))
        await runtime.in_background(runtime.catch_up, new)
        while await runtime.in_background(new.answerer.refresh, Timings()):
            pass
        async with runtime.turn:
            await runtime.in_background(runtime.catch_up, new)
            await runtime.alone(_swap, runtime, new)
    except Exception as error:
        expected = isinstance(error, GnnServeError)
        log.error(
            "The reload failed, and model %s serves on: %s",
            old.servable.model_version,
            error,
            exc_info=not expected,
        )
        cause = _brief(error) if expected else "the server's log has the cause"
        message = f"the old model is still serving: {cause}"
        raise RequestError(message, Reason.RELOAD_FAILED) from None
    log.info("Model %s has taken over", new.servable.model_version)
    return Versions(new.graph.version, new.servable.model_version)


async def _reload_secrets(runtime: Runtime) -> None:
    """They come before the model, so that a token is revoked even if the bundle is damaged."""
    try:
        await runtime.in_background(runtime.reload_secrets)
    except ConfigError as error:
        message = f"the old tokens, certificates and model are still in use: {_brief(error)}"
        log.error("The reload failed, and %s", message)
        raise RequestError(message, Reason.RELOAD_FAILED) from None


async def _frozen(runtime: Runtime) -> tuple[Graph, list[Edit], int]:
    async with runtime.turn:
        graph = runtime.engine.graph
        return graph.base, list(graph.edits), graph.version


def _base_for(runtime: Runtime, packed: Packed) -> Graph:
    """The graph to warm a new model on. Raises ModelError or StateError if it does not fit."""
    old = runtime.engine
    base, facts = old.graph.base, schema(packed.graph)
    for about, served in schema(base).items():
        if facts[about] != served:
            raise ModelError(
                f"the bundle has another schema: {about} are {facts[about]}, and not {served}"
            )
    require_same(packed.code.transforms, old.servable.code().transforms)
    if runtime.state_store:
        return max(runtime.state_store.placed(packed.graph), base, key=lambda graph: graph.version)
    # One version never names two graphs.
    least = base.version + (fingerprint(packed.graph) != fingerprint(base))
    return replace(packed.graph, version=max(packed.graph.version, least))


def _swap(runtime: Runtime, new: Engine) -> None:
    old = runtime.engine.graph
    if new.graph.base.version != old.base.version:
        unmoved = runtime.state_store and all(n.num_alive == n.count for n in old.nodes.values())
        runtime.pages.moved(old.base.version, {} if unmoved else None)
    runtime.take_over(new)


def _brief(error: Exception) -> str:
    return str(error).encode()[:2000].decode(errors="ignore")  # gRPC limits trailers to 8 KB
