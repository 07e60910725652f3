"""This module computes the exact answer under each of an explanation's trials.

A trial is a what-if. For a small neighbourhood, the fixed cost of a what-if far outweighs its
arithmetic. So many trials then share one pass of the model, each on its own copy of the
neighbourhood.
"""

import logging
from collections.abc import Collection, Sequence

import numpy as np
import torch

from gnnserve.device import require_working
from gnnserve.engine.executor import Executor
from gnnserve.engine.jobs import Slices
from gnnserve.errors import summary
from gnnserve.explaining.subject import Removal, Reset, Subject, Trial
from gnnserve.graph.kernels import Array
from gnnserve.graph.overlay import Edit, Overlay
from gnnserve.graph.store import EdgeType
from gnnserve.graph.view import GraphView
from gnnserve.metrics import Timings
from gnnserve.model.accuracy import TOLERANCE, deviation
from gnnserve.sampling.batch import gather
from gnnserve.sampling.subgraph import EdgeBlock, NodeBlock, Subgraph
from gnnserve.sizes import MIB
from gnnserve_client.wire.changes import Kind

log = logging.getLogger("gnnserve")

# One pass over copies may use about this much memory. Copies pay only if this many fit in it.
_PASS_BYTES = 64 * MIB
_MIN_COPIES = 64


class Trials:
    """`Trials` answers a subject on one view, as it is and under trials, on the engine thread."""

    def __init__(
        self, executor: Executor, view: GraphView, subject: Subject, timings: Timings
    ) -> None:
        self._executor = executor
        self._view = view
        self._subject = subject
        self._timings = timings
        self._model = executor.plan.forward.trimmed.model

    def answer_on(self, view: GraphView) -> Array:
        """Return the subject's flattened answer, just as a call on this view would get it."""
        outputs = self._executor.get(view, self._subject.targets, self._timings)
        tensors = {name: torch.from_numpy(rows) for name, rows in outputs.items()}
        if self._subject.link and self._subject.link.form:
            tensors = {name: rows.to(self._model.device) for name, rows in tensors.items()}
        return self._subject.answers(self._model, tensors)[0].cpu().numpy()

    def run(
        self, trials: Sequence[Trial], served: Array, neighbourhood: Subgraph | None
    ) -> Slices[list[Array | None]]:
        """Return the answer under each trial, or None if the model fails under it.

        `served` is the answer under no trial, and `neighbourhood` is all that it depends on.
        """
        answers: list[Array | None] = []
        if neighbourhood and (group_size := self._copies_a_pass(neighbourhood) - 1) >= _MIN_COPIES:
            while group := trials[len(answers) : len(answers) + group_size]:
                yield
                on_copies = self._on_copies(group, served, neighbourhood)
                if not on_copies:
                    break
                answers += on_copies
        for trial in trials[len(answers) :]:
            yield
            answers.append(self._as_what_if(trial))
        return answers

    def _as_what_if(self, trial: Trial) -> Array | None:
        draft = Overlay(self._view.structure)
        for edit in self._edits_of(trial):
            draft.apply(edit)
        try:
            return self.answer_on(self._view.with_change(draft))
        except Exception as error:
            require_working(self._model.device)
            log.debug("An explanation leaves out a trial that fails: %s", summary(error))
            return None

    def _edits_of(self, trial: Trial) -> list[Edit]:
        if isinstance(trial, Reset):
            rows = np.array([trial.row])
            values = self._view.features.read(trial.node_type, trial.attribute, rows)
            values.flat[trial.column] = trial.mean
            return [Edit(Kind.SET_FEATURES, trial.node_type, rows, {trial.attribute: values})]
        edits = []
        for edge_type, edge_id, source, target in trial.edges:
            ends = np.array([[source], [target]])
            edits.append(
                Edit(Kind.REMOVE_EDGES, edge_type, np.array([edge_id]), {}, edge_index=ends)
            )
        return edits

    def _copies_a_pass(self, neighbourhood: Subgraph) -> int:
        plan = self._executor.plan
        if not plan.divisible or plan.exactness == "sampled":
            return 0
        # A compiled plan's own footprint is not that of the model, which the copies are run on.
        footprint = plan.forward.plain_footprint if plan.is_compiled else plan.forward.footprint
        copy_bytes = footprint.of(neighbourhood.num_nodes, neighbourhood.num_edges)
        return int(min(_PASS_BYTES, plan.forward.memory_bytes) / copy_bytes)

    def _on_copies(
        self, trials: Sequence[Trial], served: Array, neighbourhood: Subgraph
    ) -> list[Array]:
        """Return each trial's answer from one pass, or nothing if that pass cannot be trusted.

        One more copy is left as it is, and must give the served answer.
        """
        forward = self._executor.plan.forward
        num_copies = len(trials) + 1
        try:
            forward.check_values(self._view)
            copies = _copies_of(neighbourhood, trials, forward.sorted_by_target)
            batch = gather(forward.inputs.features_of(self._view), copies)
            for copy, trial in enumerate(trials):
                if isinstance(trial, Reset):
                    index = int((neighbourhood.nodes[trial.node_type].n_id == trial.row).argmax())
                    row = batch.nodes[trial.node_type][trial.attribute][index * num_copies + copy]
                    row.view(-1)[trial.column] = float(trial.mean)
            outputs = forward.trimmed.run(batch)
            outputs = {name: rows.to(forward.dtype) for name, rows in outputs.items()}
            answers = self._subject.answers(self._model, outputs, num_copies).cpu()
        except Exception as error:
            require_working(self._model.device)
            log.debug("An explanation's trials cannot share a pass: %s", summary(error))
            return []
        self._timings.lap("forward")
        if deviation(answers[-1], torch.from_numpy(served)) > TOLERANCE:
            return []
        # A trial that changes nothing must show no effect, even if this pass rounds differently.
        return [served if torch.equal(row, answers[-1]) else row.numpy() for row in answers[:-1]]


def _copies_of(
    subgraph: Subgraph, trials: Sequence[Trial], sorted_by_target: Collection[EdgeType]
) -> Subgraph:
    """Return a copy of a subgraph for each trial and one more, without the trials' removed edges.

    The copies are interleaved, so that nodes and edges stay sorted by level. With n copies, node i
    of copy k gets the index i * n + k.
    """
    count = len(trials) + 1
    nodes = {
        name: NodeBlock(block.n_id.repeat(count), [count * end for end in block.cum_sampled_nodes])
        for name, block in subgraph.nodes.items()
    }
    stays = {name: np.ones((len(it.e_id), count), np.bool_) for name, it in subgraph.edges.items()}
    for copy, trial in enumerate(trials):
        for edge in trial.edges if isinstance(trial, Removal) else ():
            stays[edge.edge_type][subgraph.edges[edge.edge_type].e_id == edge.edge_id, copy] = False
    edges = {}
    for edge_type, block in subgraph.edges.items():
        positions, copies = stays[edge_type].nonzero()
        ends = positions.searchsorted(block.cum_sampled_edges).tolist()
        edge_index = block.edge_index[:, positions] * count + copies
        if edge_type in sorted_by_target:
            order = edge_index[1].argsort(kind="stable")
            edge_index = edge_index[:, order]
            positions = positions[order]
        edges[edge_type] = EdgeBlock(np.ascontiguousarray(edge_index), block.e_id[positions], ends)
    return Subgraph(nodes, edges, subgraph.has_stand_ins)
