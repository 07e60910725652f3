"""The probe's one test: does this way of running the model give the reference's answers?"""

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


@dataclass(frozen=True)
class Trial:
    features: Features
    extract: Callable[[bool], Subgraph]  # given whether the sampler may end in leaves
    reference: Outputs  # for the subgraph's targets


def extractor(sampler: Sampler, targets: Targets) -> Callable[[bool], Subgraph]:
    return cache(lambda leaves: replace(sampler, leaves=leaves).extract(targets))


def rows_of(outputs: Outputs, targets: Targets) -> Outputs:
    """The targets' rows of a whole graph's outputs."""
    return {k: each[targets[k]] if k in targets else each[:0] for k, each in outputs.items()}


class Judge:
    """Runs a model in one precision."""

    def __init__(self, model: Model, float64: bool) -> None:
        self.model, self.float64 = model, float64
        # Tried in order. In float32 a wrong plan can come within 4e-6 on a small graph and then
        # fail at a real hub, hence float64. The second allows for a model that still takes some
        # step in float32.
        self.tolerances = (1e-9, 1e-6) if float64 else (1e-6, 1e-5)

    def dtype(self, served: torch.dtype) -> torch.dtype:
        return torch.float64 if self.float64 and served == torch.float32 else served

    def cast(self, batch: Batch) -> Batch:
        return batch.in_float64() if self.float64 else batch

    def plain(self, features: Features, subgraph: Subgraph) -> Outputs:
        """The outputs of all of a subgraph's nodes, with no shortcut."""
        return self.model.run(self.model.feed(self.cast(gather(features, subgraph))))

    def error(self, trimmed: TrimmedModel, trial: Trial) -> float:
        batch = trimmed.gather(trial.features, trial.extract(trimmed.optimisations.direct))
        try:
            return worst_deviation(trimmed.run(self.cast(batch)), trial.reference)
        except Exception:  # most unsuitable shortcuts end in a shape error
            return math.inf

    def passes(self, trimmed: TrimmedModel, trials: Iterable[Trial], tolerance: float) -> bool:
        return all(self.error(trimmed, trial) <= tolerance for trial in trials)


@contextmanager
def strictest_judge(model: Model, probe_graph: Graph) -> Iterator[Judge]:
    """Judge in float64 if the model runs in it. The model is back in its own type afterwards."""
    with model.in_float64():
        judge = Judge(model, float64=True)
        try:
            judge.plain(Features(probe_graph), whole(probe_graph))
        except Exception:
            pass
        else:
            yield judge
            return
    yield Judge(model, float64=False)
