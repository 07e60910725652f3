"""This module shows an explanation from end to end: guess, try, and keep the strongest."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from gnnserve.engine.jobs import Slices
from gnnserve.engine.served_model import ServedModel
from gnnserve.explaining.candidates import CandidateSearch
from gnnserve.explaining.means import ColumnMeans
from gnnserve.explaining.saliency import ByAttribute
from gnnserve.explaining.subject import Removal, Reset, Subject
from gnnserve.explaining.trials import Trials
from gnnserve.explaining.ways_back import with_ways_back
from gnnserve.graph.kernels import Array
from gnnserve.graph.view import GraphView
from gnnserve.metrics import Timings
from gnnserve_client.wire.changes import Kind

T = TypeVar("T")


class Question(NamedTuple):
    """A `Question` asks for the `top` edges and feature values that matter most to an answer.

    Attributes:
        column: This is the place of the explained number in the answer. None means the largest.
        undirected: If this is true, an edge's way back is removed together with the edge.
    """

    subject: Subject
    column: int | None
    top: int
    undirected: bool


class Explanation(NamedTuple):
    """An `Explanation` pairs each of the strongest trials with the answer under it."""

    column: int
    output: float
    removals: list[tuple[Removal, float]]
    resets: list[tuple[Reset, float]]
    has_tried_every_edge: bool
    has_tried_every_feature: bool


def explain(
    model: ServedModel, means: ColumnMeans, view: GraphView, question: Question, timings: Timings
) -> Slices[Explanation]:
    """Explain an answer on the engine thread. The model's errors on that answer pass through."""
    subject, column, top, undirected = question
    trials = Trials(model.executor, view, subject, timings)
    served = trials.answer_on(view)
    if column is None:
        column = int(np.where(np.isnan(served), -np.inf, served).argmax())

    refusals = model.constraints.refusals
    removable = [name for name in view.structure.edges if (Kind.REMOVE_EDGES, name) not in refusals]
    column_means = yield from _means_of_inputs(model, means, view)
    search = CandidateSearch(model.plan, view, subject, top)
    candidates = yield from search.run(column, column_means, removable)
    timings.lap("sample")

    removals = [Removal((edge,)) for edge in candidates.edges]
    if undirected:
        removals = with_ways_back(view, model.what_if_constraints.reverses, candidates.edges)
    resets = candidates.resets
    answers = yield from trials.run([*removals, *resets], served, candidates.neighbourhood)
    output = float(served[column])
    return Explanation(
        column,
        output,
        _strongest(removals, answers[: len(removals)], column, output)[:top],
        _strongest(resets, answers[len(removals) :], column, output)[:top],
        candidates.has_every_edge,
        candidates.has_every_feature,
    )


def _means_of_inputs(
    model: ServedModel, means: ColumnMeans, view: GraphView
) -> Slices[ByAttribute]:
    """Return the column means of each float attribute of the nodes that the model reads."""
    names = model.servable.bound.model.signature.attributes
    found: ByAttribute = {}
    for node_type in view.structure.nodes:
        for name, dtype in model.selection.dtypes[node_type].items():
            if name in names and dtype.kind == "f":
                found[node_type, name] = yield from means.of(view, node_type, name)
    return found


def _strongest(
    trials: Sequence[T], answers: Sequence[Array | None], column: int, output: float
) -> list[tuple[T, float]]:
    """Sort trials by how far they move the output. To make or to mend a NaN counts as farthest."""

    def effect(result: tuple[T, float]) -> float:
        _, without = result
        if without == output or (np.isnan(without) and np.isnan(output)):
            return 0
        return float(np.nan_to_num(abs(without - output), nan=np.inf))

    pairs = zip(trials, answers, strict=True)
    results = [(trial, float(answer[column])) for trial, answer in pairs if answer is not None]
    return sorted(results, key=effect, reverse=True)
