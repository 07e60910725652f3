"""This module gives the live graph the attributes that a model's bundle brings.

The values go into the log as ordinary changes, so a replica or a restart needs no bundle for them.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gnnserve.analysis.accepted_changes import find_defaults
from gnnserve.errors import ModelError, RequestError
from gnnserve.graph.changes import logged_steps, make_change
from gnnserve.graph.constraints import Constraints
from gnnserve.graph.editor import Editor
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.matching import earlier_rows
from gnnserve.graph.overlay import Overlay
from gnnserve.graph.store import GRAPH, AttributeKey, EdgeType, Graph, describe_attribute
from gnnserve.graph.view import GraphView
from gnnserve.sizes import MIB
from gnnserve.storage.origins import added_attributes, note_added
from gnnserve.storage.state_store import StateStore
from gnnserve_client.wire.changes import Declaration, Kind, Step
from gnnserve_client.wire.tensors import sendable

log = logging.getLogger("gnnserve")

# A large attribute is logged as several changes of about this size, in one transaction.
_CHANGE_BYTES = 16 * MIB
_ID_BYTES = 32


class NewAttributes(NamedTuple):
    """`NewAttributes` holds a bundle's graph, and the hash of each attribute that it adds."""

    packed: Graph
    hashes: dict[AttributeKey, str]

    def values_for(self, view: GraphView, key: AttributeKey) -> tuple[Indices, Array]:
        """Return the rows of a type in a view, and an attribute's values for them.

        Raises:
            ModelError: The bundle lacks some of those nodes or edges, and has no default.
        """
        store_key, name = key
        stored = self.packed.attributes_of(store_key)[name]
        rows, packed_rows = earlier_rows(view, self.packed, store_key)
        is_newer = packed_rows < 0
        values = np.empty((len(rows), *stored.shape[1:]), stored.dtype)
        values[~is_newer] = stored[packed_rows[~is_newer]]
        if is_newer.any():
            default = find_defaults(self.packed).get(key)
            if default is None:
                noun = "nodes" if isinstance(store_key, str) else "edges"
                raise ModelError(
                    f"the bundle brings {describe_attribute(key)}, but has no value for the"
                    f" {int(is_newer.sum()):,} {noun} that were added after its snapshot. Pack it"
                    f' with defaults={{"{name}": ...}}'
                )
            values[is_newer] = default
        return rows, values

    def added_to(self, view: GraphView) -> Graph:
        """Return the base of a graph that has no log and no edits, with the new attributes."""
        base = view.structure.base
        arrays = {key: dict(store.attributes) for key, store in base.stores.items()}
        constants = dict(base.constants)
        for store_key, name in self.hashes:
            if store_key == GRAPH:
                constants[name] = self.packed.constants[name]
            else:
                _, arrays[store_key][name] = self.values_for(view, (store_key, name))
        return replace(base.with_attributes(arrays.__getitem__), constants=constants)

    def append_to(self, store: StateStore, view: GraphView, constraints: Constraints) -> Overlay:
        """Log the attributes that the graph lacks. Return a draft on `view` with the whole log.

        Raises:
            ModelError: The graph has such an attribute with other values, or a default is needed.
        """
        draft = Overlay(view.structure)
        store.replay(draft, constraints, store.log.extent().head)
        with store.log.lock_head() as head:
            store.replay(draft, constraints, head)
            lacking = self._lacking_in(draft, added_attributes(store.log))
            editor = Editor(draft, constraints.for_replay(), view)
            assert editor.view
            changes = {}
            for step in [step for key in lacking for step in self._steps(editor.view, key)]:
                try:
                    make_change(editor, [step])
                except RequestError as error:
                    raise ModelError(f"the bundle's attribute cannot be added: {error}") from None
                draft.version += 1
                changes[draft.version] = logged_steps(editor)
            if changes:
                note_added(store.log, {key: self.hashes[key] for key in lacking})
                store.log.append(changes, [], {})
        for key in lacking:
            log.info("The graph has %s from version %d on", describe_attribute(key), draft.version)
            if key[0] != GRAPH and key not in draft.defaults:
                log.warning(
                    "%s has no default, so a change that adds to its type must give it", key[1]
                )
        return draft

    def _lacking_in(self, graph: Overlay, added: dict[AttributeKey, str]) -> list[AttributeKey]:
        present = set(graph.attribute_keys)
        for key, digest in self.hashes.items():
            if key in present and added.get(key) != digest:
                raise ModelError(
                    f"the bundle brings {describe_attribute(key)}, which the graph has been given"
                    " already, with other values. Give the attribute another name, or set its"
                    " values with a change and pack the model on a new snapshot"
                )
        return [key for key in self.hashes if key not in present]

    def _steps(self, view: GraphView, key: AttributeKey) -> Iterator[Step]:
        store_key, name = key
        stored = self.packed.attributes_of(store_key)[name]
        default = find_defaults(self.packed).get(key)
        declared = Declaration(stored.dtype.name, None if default is None else sendable(default))
        if store_key == GRAPH:
            value = {name: sendable(stored).reshape(stored.shape[1:])}
            yield Step(Kind.ADD_GRAPH_ATTRIBUTE, None, (), value, declaration=declared)
            return

        graph = view.structure
        rows, values = self.values_for(view, key)
        kind = Kind.ADD_NODE_ATTRIBUTE
        ends = [(store_key, rows)]
        if isinstance(store_key, EdgeType):
            sources, targets = graph.edges[store_key].edge_index()[:, rows]
            order = targets.argsort(kind="stable")
            values = values[order]
            kind = Kind.ADD_EDGE_ATTRIBUTE
            ends = [(store_key.source, sources[order]), (store_key.target, targets[order])]
        # A step never ends within one target's edges, so parallel edges stay together.
        _, sorted_rows = ends[-1]
        size = max(_CHANGE_BYTES // (_ID_BYTES + 2 * values[:1].nbytes), 1)
        cuts = np.unique(sorted_rows.searchsorted(sorted_rows[::size]))
        for start, stop in pairwise([0, *cuts[1:], len(rows)]):
            ids = tuple(graph.nodes[str(each)].ids.of(own[start:stop]) for each, own in ends)
            attributes = {name: sendable(values[start:stop])}
            yield Step(kind, store_key, ids, attributes, declaration=declared)
