"""This module finds the base graph that a starting server warms its models up on.

The default model's bundle, or the checkpoint, gives the base. The log is then replayed on top.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from gnnserve.config import Config
from gnnserve.errors import ModelError
from gnnserve.graph.constraints import Constraints
from gnnserve.graph.features import Features
from gnnserve.graph.lineage import Origin
from gnnserve.graph.overlay import Overlay
from gnnserve.graph.precision import as_precise_as
from gnnserve.graph.schema import lacking_attributes
from gnnserve.graph.selection import without_table_rows
from gnnserve.graph.store import Graph
from gnnserve.graph.view import GraphView
from gnnserve.live.admission import (
    find_bundle_origin,
    naming_model,
    require_precision,
    require_same_schema,
    require_same_transforms,
)
from gnnserve.live.folding import EditedGraph
from gnnserve.live.new_attributes import NewAttributes
from gnnserve.model.servable import Servable
from gnnserve.progress import phase
from gnnserve.storage.bundle import load_bundle
from gnnserve.storage.state_store import StateStore


def load_models(default: Servable, config: Config) -> list[Servable]:
    """Return the default model, and then those of --model. Raise BundleError if one fails."""
    servables = [default]
    for name, path in config.models:
        # Each model has two numbers of its own for its code, between which its reloads alternate.
        # So no two models share a global variable, even if their code is the same.
        servables.append(replace(load_bundle(path, copy=2 * len(servables)), name=name))
    return servables


def find_base(store: StateStore | None, servables: Sequence[Servable]) -> Graph:
    """Return a base that has every model's attributes, and is no older than any model's graph.

    Raises:
        GnnServeError: The models and the stored state do not go together.
    """
    default, *others = servables
    base = without_table_rows(default.packed_graph)
    origins = [Origin(base.version, {}, [])]
    if store:
        base, origins[0] = store.base_for(base, default.history)
        with suppress(ModelError):  # This skips the check if a function's source is not found.
            store.require_same_transforms(default.captured_transforms())
        store.log.rely_on(base.version)
        base = as_precise_as(base, default.packed_graph)  # An older checkpoint may be narrower.

    for servable in others:
        packed = servable.packed_graph
        with naming_model(servable.name, servable.path):
            require_same_schema(packed, base)
            transforms = servable.captured_transforms()
            require_same_transforms(packed, transforms, default.captured_transforms())
            require_precision(packed, base)
            origins.append(find_bundle_origin(store, packed, base))
            if not store and origins[-1].added:
                base = NewAttributes(packed, origins[-1].added).added_to(_view_of(base))
    return _late_enough(store, base, servables, origins) if store else base


def _late_enough(
    store: StateStore, base: Graph, servables: Sequence[Servable], origins: Sequence[Origin]
) -> Graph:
    """Log the models' new attributes. If `base` is then too old, fold the log into a checkpoint.

    A model may be unable to take the changes from before its own snapshot, so it must not start on
    an older base.
    """

    def will_do(graph: Graph) -> bool:
        lacks_some = any(lacking_attributes(graph, it.bound.graph) for it in servables)
        return not lacks_some and graph.version >= max(origin.version for origin in origins)

    if not will_do(base):
        base = as_precise_as(store.checkpoint_if_newer_than(base), base)
    view = _view_of(base)
    for servable, origin in zip(servables, origins, strict=True):
        if origin.added:
            with naming_model(servable.name, servable.path):
                new = NewAttributes(servable.packed_graph, origin.added)
                new.append_to(store, view, Constraints())
    if will_do(base):
        return base
    with phase("Folding the log into a checkpoint"):
        structure = Overlay(base)
        store.replay(structure, Constraints(), store.log.extent().head)
        checkpoint, _ = EditedGraph.of(structure).save(store)
    return checkpoint


def _view_of(base: Graph) -> GraphView:
    return GraphView(Overlay(base), Features(base))
