"""This module tests whether one way of running a model gives the same outputs as a reference."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

import torch

from gnnserve.graph.features import Features
from gnnserve.graph.store import Graph
from gnnserve.model.accuracy import Outputs, worst_deviation
from gnnserve.model.optimisations import TrimmedModel
from gnnserve.model.runner import Model
from gnnserve.sampling.batch import Batch, gather
from gnnserve.sampling.sampler import Sampler
from gnnserve.sampling.subgraph import Subgraph, Targets, whole

# An extractor returns the subgraph of a trial. Its argument is the sampler's `leaves` option. If
# that is True, each edge of the last hop gets its own copy of its outer node, which saves finding
# the distinct nodes. The option is used when those nodes' features are read straight from the
# store.
Extractor = Callable[[bool], Subgraph]


@dataclass(frozen=True)
class Trial:
    """A `Trial` is a subgraph to run the model on, and the `reference` outputs of its targets."""

    features: Features
    extract: Extractor
    reference: Outputs


def extractor(sampler: Sampler, targets: Targets) -> Extractor:
    """Return a function that extracts the targets' subgraph, and caches it for later calls."""
    return cache(lambda leaves: replace(sampler, leaves=leaves).extract(targets))


def rows_of(outputs: Outputs, targets: Targets) -> Outputs:
    """Return the targets' rows of a whole graph's outputs. A type with no targets gets no rows."""
    return {
        name: output[targets[name]] if name in targets else output[:0]
        for name, output in outputs.items()
    }


class Judge:
    """A `Judge` runs trials of a model, either in float64 or in the model's own precision.

    Attributes:
        tolerances: These are two limits on the deviation from a reference, and the stricter is
            tried first. The looser limit allows for a model that does part of its work in float32,
            even when its inputs are float64.
    """

    def __init__(self, model: Model, float64: bool) -> None:
        self.model = model
        self.float64 = float64
        self.tolerances = (1e-9, 1e-6) if float64 else (1e-6, 1e-5)

    def dtype(self, served: torch.dtype) -> torch.dtype:
        """Return the dtype that a tensor has in this judge's runs, given its dtype when served."""
        return torch.float64 if self.float64 and served == torch.float32 else served

    def cast(self, batch: Batch) -> Batch:
        return batch.in_float64() if self.float64 else batch

    def plain(self, features: Features, subgraph: Subgraph) -> Outputs:
        """Return the outputs of all of a subgraph's nodes, computed with no optimisations."""
        batch = self.cast(gather(features, subgraph))
        return self.model.run(self.model.feed(batch))

    def error(self, trimmed: TrimmedModel, trial: Trial) -> float:
        """Return a model's deviation from a trial's reference, or infinity if the run fails."""
        subgraph = trial.extract(trimmed.optimisations.read_in_place)
        batch = trimmed.gather(trial.features, subgraph)
        try:
            return worst_deviation(trimmed.run(self.cast(batch)), trial.reference)
        except Exception:
            # An optimisation that does not suit the model usually raises a shape error. That is an
            # expected way to fail the trial, so the error is not passed on.
            return math.inf

    def passes(self, trimmed: TrimmedModel, trials: Iterable[Trial], tolerance: float) -> bool:
        return all(self.error(trimmed, trial) <= tolerance for trial in trials)


@contextmanager
def strictest_judge(model: Model, probe_graph: Graph) -> Iterator[Judge]:
    """Yield a float64 judge if the model runs in float64, or else a judge in its own precision.

    Float64 is preferred because it allows a much stricter tolerance. In float32, a wrong plan can
    come within 4e-6 of the right outputs on a small graph, which looks like rounding, and then fail
    at a real hub. The model is back in its own precision when the context ends.
    """
    with model.in_float64():
        judge = Judge(model, float64=True)
        if _can_run(judge, probe_graph):
            yield judge
            return
    yield Judge(model, float64=False)


def _can_run(judge: Judge, graph: Graph) -> bool:
    try:
        judge.plain(Features(graph), whole(graph))
    except Exception:
        return False
    return True
