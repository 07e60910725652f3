"""An audit recomputes some served answers with the plain model, and compares them.

The plain model runs without hooks or optimisations, and reads nothing that a plan has kept: no
layer outputs, no cached subgraphs and no cached answers. It runs on the whole graph if that is
cheap, and otherwise on a subgraph that is one hop wider than the plan believes it needs. If that is
too large as well, it runs on the plan's own receptive field, which checks only optimisations and
kept results.
"""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from gnnserve.device import require_working
from gnnserve.engine.served_model import ServedModel
from gnnserve.errors import TooLargeError, summary
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.overlay import alive
from gnnserve.graph.view import GraphView
from gnnserve.metrics import Timings
from gnnserve.model.accuracy import TOLERANCE, distances, scale_of
from gnnserve.plans.plan import Plan
from gnnserve.plans.safer import compute_plainly, plain_whole_plan, safer_plan
from gnnserve.sampling.sampler import ReceptiveField
from gnnserve.sizes import GIB, MIB
from gnnserve_client.wire.ids import preview

log = logging.getLogger("gnnserve")

Result: TypeAlias = Literal["match", "mismatch", "skipped"]
# A reference is a function that computes the audited nodes' outputs with the plain model.
_Reference: TypeAlias = Callable[[], Array]

# Other calls wait while an audit runs, so the whole graph is used only if its pass is this small.
# If exactness is not proven, only the whole graph can show every kind of error, so a longer wait is
# worth it.
_WHOLE_GRAPH_BYTES = {"proven": 256 * MIB, "tested": 2 * GIB}
_MAX_SUBGRAPH_EDGES = 1 << 15
_SAMPLE_NODES = 8

# The weights are nudged by this share of their size, to see how much rounding can move an output.
_NUDGE = 1e-5
# The nudges of one random direction can cancel out in some node's output, so several are tried.
_NUM_DIRECTIONS = 4


def audit(model: ServedModel, view: GraphView, rng: np.random.Generator) -> Result:
    """Audit a sample of one node type's answers. On a mismatch, move the model to a safer plan.

    Only the engine thread may call this, with the current view.
    """
    try:
        return _Audit(model, view, str(rng.choice(list(model.caches)))).run(rng)
    except Exception as error:
        # For example, the model fails on a value that a change has brought.
        require_working(model.device)
        log.debug("An audit was skipped: %s", summary(error))
        return "skipped"


class _Audit:
    def __init__(self, model: ServedModel, view: GraphView, node_type: str) -> None:
        self._model = model
        self._plan: Plan = model.plan
        self._view = view
        self._node_type = node_type
        self._nodes = view.structure.nodes[node_type]

    def run(self, rng: np.random.Generator) -> Result:
        rows, reference, expected = self._compute_reference(self._draw_sample(rng))
        served = self._model.executor.get(self._view, {self._node_type: rows}, Timings())
        actual = served[self._node_type]
        tolerance = TOLERANCE * scale_of(torch.from_numpy(expected))
        allowed: Array = np.full(expected.shape, tolerance)
        for seed in range(_NUM_DIRECTIONS):
            if _wrong_rows(actual, expected, allowed).any():
                effect = self._effect_of_rounding(reference, expected, seed)
                allowed = np.maximum(allowed, tolerance + effect)
        is_wrong = _wrong_rows(actual, expected, allowed)
        if not is_wrong.any():
            return "match"

        first = int(is_wrong.argmax())
        node = f"{self._node_type} {preview([self._nodes.ids.id_of(int(rows[first]))])}"
        log.error(
            "An audit found a wrong answer for %s at graph version %d, which is off by %.3g",
            node,
            self._view.version,
            _distance(actual[first], expected[first]).max(),
        )
        suspects = rng.permutation(is_wrong.nonzero()[0])[:_SAMPLE_NODES]
        is_field_right = self._is_field_right(rows[suspects], expected[suspects], allowed[suspects])
        reason = f"an audit found a wrong answer for {node} under plan {self._plan.name}"
        self._model.executor.move_to(
            safer_plan(self._plan, self._view.structure, reason, is_field_right=is_field_right)
        )
        return "mismatch"

    def _draw_sample(self, rng: np.random.Generator) -> Indices:
        """Draw some nodes, of which up to half are among those that the latest write affected."""
        living = alive(self._nodes)
        rows = rng.choice(living, _SAMPLE_NODES)
        affected = self._model.last_affected.get(self._node_type)
        if affected and len(affected.n_id):
            recent = rng.choice(affected.n_id, _SAMPLE_NODES // 2)
            # The write may have removed some of those nodes.
            recent = recent[living.take(living.searchsorted(recent), mode="clip") == recent]
            rows[: len(recent)] = recent
        return rng.permutation(np.unique(rows))

    def _compute_reference(self, sample: Indices) -> tuple[Indices, _Reference, Array]:
        """Return the rows to audit, the reference for them, and that reference's outputs.

        Raises:
            TooLargeError: No reference is cheap enough.
        """
        plan = self._plan
        structure = self._view.structure
        whole_bytes = plan.forward.plain_footprint.of(structure.num_nodes, structure.num_edges)
        limit_bytes = min(_WHOLE_GRAPH_BYTES[plan.exactness], plan.forward.memory_bytes)
        field = plan.receptive_field
        if not field or whole_bytes <= limit_bytes:
            # The pass gives every node's output, so every cached answer is checked too.
            living = alive(self._nodes)
            is_cached = self._model.executor.is_fresh(self._view, self._node_type, living)
            rows = np.union1d(sample, living[is_cached])
            reference = partial(self._on_whole_graph, rows)
            return rows, reference, reference()

        wider = replace(field, hops=field.hops + 1)
        for rows, tried_field in ((sample, wider), (sample[:1], wider), (sample, field)):
            reference = partial(self._on_subgraph, rows, tried_field)
            with suppress(TooLargeError):
                return rows, reference, reference()
        reference = partial(self._on_subgraph, sample[:1], field)
        return sample[:1], reference, reference()

    def _on_whole_graph(self, rows: Indices) -> Array:
        plan = plain_whole_plan(self._plan, reason="")
        return plan.compute(self._view, {self._node_type: rows}, Timings())[self._node_type]

    def _on_subgraph(
        self, rows: Indices, field: ReceptiveField, max_edges: float = _MAX_SUBGRAPH_EDGES
    ) -> Array:
        targets = {self._node_type: rows}
        return compute_plainly(self._plan, self._view, targets, field, max_edges)[self._node_type]

    def _effect_of_rounding(self, reference: _Reference, expected: Array, seed: int) -> Array:
        """Return how far each output moves when the weights are nudged one way and then the other.

        An output that moves much is at the mercy of rounding, as a label is when two classes tie.
        """
        effect = np.zeros(expected.shape)
        for nudge in (_NUDGE, -_NUDGE):
            generator = torch.Generator().manual_seed(seed)
            with self._plan.forward.trimmed.model.altered(partial(_nudged, nudge, generator)):
                moved = _distance(reference(), expected)
            effect = np.maximum(effect, np.nan_to_num(moved, posinf=0))
        return effect

    def _is_field_right(self, rows: Indices, expected: Array, allowed: Array) -> bool:
        """Return whether the plan's receptive field gives these nodes their right outputs.

        If it does, the fault lies in an optimisation or in what the plan has kept.
        """
        field = self._plan.receptive_field
        if not field:
            return False
        try:
            alone = [self._on_subgraph(row, field, math.inf) for row in rows[:, None]]
        except Exception:
            require_working(self._model.device)
            return False
        return not _wrong_rows(np.concatenate(alone), expected, allowed).any()


def _distance(actual: Array, expected: Array) -> Array:
    return distances(torch.tensor(actual), torch.tensor(expected)).numpy()


def _wrong_rows(actual: Array, expected: Array, allowed: Array) -> Array:
    is_too_far = _distance(actual, expected) > allowed
    return np.asarray(is_too_far.reshape(len(actual), -1).any(axis=1))


def _nudged(share: float, generator: torch.Generator, weights: Tensor) -> Tensor:
    """Return weights that are each larger or smaller by about `share` of their size."""
    if not weights.is_floating_point() or weights.layout != torch.strided:
        return weights
    noise = torch.randn(weights.shape, generator=generator).to(weights)
    return weights * (1 + share * noise)
