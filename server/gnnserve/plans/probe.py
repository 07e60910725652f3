"""The probe: learns what is exact for a model by running it, and never from a class's name.

It works on the CPU. A shortcut that does not suit a layer can index out of bounds, which is an
exception here, but on a GPU ruins the process. Only what has passed is then tried on the device.
"""

from collections.abc import Callable
from dataclasses import replace

import torch

from gnnserve.device import CPU
from gnnserve.errors import ModelError, summary
from gnnserve.graph.features import Features
from gnnserve.graph.sampler import Reach, Sampler, Sampling
from gnnserve.graph.specimen import make_specimen
from gnnserve.graph.store import NODE, Graph
from gnnserve.graph.subgraph import Subgraph, whole
from gnnserve.model.accuracy import TOLERANCE
from gnnserve.model.runner import Model
from gnnserve.model.shortcuts import Shortcuts, TrimmedModel
from gnnserve.model.trace import trace
from gnnserve.plans.footprint import Footprint, measure_footprint
from gnnserve.plans.reach import NotLocal, find_reach
from gnnserve.plans.search import fallbacks, find_shortcuts
from gnnserve.plans.spot_check import real_trials
from gnnserve.plans.trial import Judge, Trial, extractor, strictest_judge
from gnnserve.sizes import GIB

_SPOT_CHECK_BYTES = 2 * GIB
_SPARE_HOPS = 24  # of path beyond the traced depth, for propagation that is written by hand
_JITTER = 0.5  # below 1, so that a whole number stored as a float keeps its integer part
_SPECIMEN_FANOUT = 2  # few enough to sample even a specimen's nodes


class Probe:
    """Call `find_reach`, then `tune`. The model must be on the CPU until `tune` moves it."""

    def __init__(self, model: Model, graph: Graph, memory_bytes: int) -> None:
        """Raises NotLocal if the model runs on no graph but its own."""
        self._model, self._graph = model, graph
        self._spot_check_bytes = min(memory_bytes, _SPOT_CHECK_BYTES)
        self._real_trials: list[Trial] = []
        self._tolerance: float | None = None
        try:
            first = make_specimen(graph).graph
            self._trace = trace(model, model.feed(Features(first).gather(whole(first))))
            # Two, so that every check also follows a change of graph.
            radius = self._trace.depth + _SPARE_HOPS
            self._specimens = [
                make_specimen(graph, radius, 1),
                make_specimen(graph, radius, 2, _JITTER),
            ]
            for specimen in self._specimens:
                model.run_on(specimen.graph)
        except Exception as error:
            raise NotLocal(f"the model runs only on its own graph ({summary(error)})") from None

    def find_reach(self) -> Reach:
        """The smallest subgraphs that give exact answers. Raises NotLocal."""
        specimen = self._specimens[0].graph
        with strictest_judge(self._model, specimen) as judge:
            reach, self._tolerance = find_reach(judge, self._trace, self._specimens)
        plain = self._plain(reach)
        footprint = measure_footprint(plain, specimen, CPU)
        with strictest_judge(self._model, specimen) as judge:
            trials = real_trials(judge, self._graph, reach, footprint, self._spot_check_bytes)
            if not judge.passes(plain, trials, self._real_tolerance(judge)):
                raise NotLocal("subgraphs were exact on the probe's graph, but not on the real one")
        self._real_trials = trials
        return reach

    def tune(
        self,
        reach: Reach | None,
        sampling: Sampling | None,
        device: torch.device,
        home: torch.device,
    ) -> tuple[TrimmedModel, Footprint]:
        """Find the shortcuts for subgraphs, or with no `reach` for the whole graph.

        Features will be at `home`. It leaves the model on `device`.
        Raises ModelError if the model does not run there.
        """
        plain = self._plain(reach or Reach(max(self._trace.depth, 1)))
        with strictest_judge(self._model, self._specimens[0].graph) as judge:
            trials = self._trials(judge, reach, sampling, CPU)
            tolerance = self._tolerance or judge.tolerances[0]
            found = find_shortcuts(
                plain, lambda s: judge.passes(plain.using(s), trials, tolerance), trim=bool(reach)
            )
            if reach and not sampling:
                found = _first_exact(
                    judge, plain, found, self._real_trials, self._real_tolerance(judge)
                )

        if home != device:  # the features are not where a product could read them in place
            found = replace(found, direct=False)

        # Sparse kernels differ by device and by type, so confirm them as they will be served.
        self._model.to(device)
        judge = Judge(self._model, float64=False)
        try:
            trials = self._trials(judge, reach, sampling, device)
        except Exception as error:
            raise ModelError(f"the model fails on {device}: {summary(error)}") from error
        trimmed = plain.using(_first_exact(judge, plain, found, trials, TOLERANCE))
        return trimmed, measure_footprint(trimmed, self._specimens[0].graph, device)

    def _plain(self, reach: Reach) -> TrimmedModel:
        return TrimmedModel(self._model, self._trace, reach, Shortcuts())

    def _real_tolerance(self, judge: Judge) -> float:
        """Less strict than on a specimen, as rounding grows with a hub's degree."""
        return min(1000 * (self._tolerance or judge.tolerances[0]), TOLERANCE)

    def _trials(
        self, judge: Judge, reach: Reach | None, sampling: Sampling | None, device: torch.device
    ) -> list[Trial]:
        """What the plan would run for the specimens, each with a plain pass as its reference."""
        if sampling:
            sampling = Sampling(tuple(min(n, _SPECIMEN_FANOUT) for n in sampling.fanout), 0)
        trials = []
        for specimen in self._specimens:
            features, everything = Features(specimen.graph, device), whole(specimen.graph)
            extracts: list[Callable[[bool], Subgraph]] = [lambda _, it=everything: it]  # type: ignore[misc]
            if reach:
                sampler = Sampler(specimen.graph, reach, sampling)
                extracts = [extractor(sampler, rows) for rows in specimen.batches]
            for extract in extracts:
                targets = (subgraph := extract(False)).nodes[NODE].ends[0]
                trials.append(Trial(features, extract, judge.plain(features, subgraph)[:targets]))
        return trials


def _first_exact(
    judge: Judge, plain: TrimmedModel, found: Shortcuts, trials: list[Trial], tolerance: float
) -> Shortcuts:
    exact = (s for s in fallbacks(found) if judge.passes(plain.using(s), trials, tolerance))
    return next(exact, Shortcuts())
