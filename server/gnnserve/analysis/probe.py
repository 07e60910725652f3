"""The probe: learns what is exact for a model by running it, and never from a class's name.

It works on the CPU. A shortcut that does not suit a layer can index out of bounds, which is an
exception here, but on a GPU ruins the process. Only what has passed is then tried on the device.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from gnnserve.analysis.layerwise_trial import layerwise_error
from gnnserve.analysis.receptive_field import find_receptive_field
from gnnserve.analysis.search import fallbacks, find_optimisations
from gnnserve.analysis.spot_check import real_trials
from gnnserve.analysis.trial import Judge, Trial, extractor, strictest_judge
from gnnserve.device import CPU
from gnnserve.errors import ModelError, Unsuitable, summary
from gnnserve.graph.features import Features
from gnnserve.graph.store import Graph
from gnnserve.model.accuracy import TOLERANCE, Outputs
from gnnserve.model.embedding_tables import why_fixed
from gnnserve.model.layerwise import LayerwiseModel, find_layer_outputs
from gnnserve.model.optimisations import Optimisations, TrimmedModel, of_targets
from gnnserve.model.runner import Model
from gnnserve.model.trace import trace
from gnnserve.plans.footprint import Footprint, measure_footprint
from gnnserve.sampling.batch import gather
from gnnserve.sampling.probe_graph import make_probe_graph
from gnnserve.sampling.sampler import ReceptiveField, Sampler, Sampling
from gnnserve.sampling.subgraph import Subgraph, as_graph, whole
from gnnserve.sizes import GIB

_SPOT_CHECK_BYTES = 2 * GIB
_SPARE_HOPS = 24  # of path beyond the traced depth, for propagation that is written by hand
_PROBE_GRAPH_FANOUT = 2  # few enough to sample even a specimen's nodes


class Probe:
    """Call `find_reach` first. A `find_` puts the model on the CPU, and a `confirm` moves it."""

    def __init__(self, model: Model, graph: Graph, memory_bytes: int, for_gpu: bool) -> None:
        """Raises Unsuitable if the model runs on no graph but its own."""
        self._model, self._graph = model, graph
        self._for_gpu = for_gpu
        self._spot_check_bytes = min(memory_bytes, _SPOT_CHECK_BYTES)
        self._real_trials: list[Trial] = []
        self._tolerance: float | None = None
        model.to(CPU)
        if reason := why_fixed(model, graph):
            raise Unsuitable(reason)
        try:
            first = make_probe_graph(graph).graph
            self._trace = trace(model, model.feed(gather(Features(first), whole(first))))
            # Two, so that every check also follows a change of graph.
            radius = self._trace.depth + _SPARE_HOPS
            self._probe_graphs = [
                make_probe_graph(graph, radius, 1),
                make_probe_graph(graph, radius, 2, extreme=True),
            ]
            for probe_graph in self._probe_graphs:
                self._node_types = list(model.run_on(probe_graph.graph))  # that have outputs
        except Exception as error:
            raise Unsuitable(f"the model runs only on its own graph ({summary(error)})") from None

    def find_receptive_field(self) -> ReceptiveField:
        """The smallest subgraphs that give exact answers. Raises Unsuitable."""
        probe_graph = self._probe_graphs[0].graph
        with self._judge() as judge:
            receptive_field, self._tolerance = find_receptive_field(
                judge, self._trace, self._probe_graphs
            )
        plain = self._plain(receptive_field)
        footprint = measure_footprint(plain, probe_graph, CPU)
        with self._judge() as judge:
            trials = real_trials(
                judge,
                self._graph,
                self._node_types,
                receptive_field,
                footprint,
                self._spot_check_bytes,
            )
            if not judge.passes(plain, trials, self._real_tolerance(judge)):
                raise Unsuitable(
                    "subgraphs were exact on the probe's graph, but not on the real one"
                )
        self._real_trials = trials
        return receptive_field

    def find_optimisations(
        self, receptive_field: ReceptiveField | None, sampling: Sampling | None
    ) -> TrimmedModel:
        """The model with its shortcuts for subgraphs, or with no `reach` for the whole graph."""
        plain = self._plain(receptive_field or ReceptiveField(max(self._trace.depth, 1)))
        with self._judge() as judge:
            trials = self._trials(judge, receptive_field, sampling, CPU)
            tolerance = self._tolerance or judge.tolerances[0]
            found = find_optimisations(
                plain,
                lambda optimisations: judge.passes(plain.using(optimisations), trials, tolerance),
                trim=bool(receptive_field),
                for_gpu=self._for_gpu,
            )
            real = self._real_trials if receptive_field and not sampling else []
            return _first_exact(judge, plain.using(found), real, self._real_tolerance(judge))

    def find_layer_outputs(self, trimmed: TrimmedModel) -> list[LayerwiseModel]:
        """The exact ways to run the model one hop at a time, fastest first. Raises Unsuitable."""
        if trimmed.receptive_field.hops > self._trace.depth:
            raise Unsuitable("some of its hops are not made by a MessagePassing layer")
        with self._judge() as judge:
            strict, lax = self._tolerance or judge.tolerances[0], self._real_tolerance(judge)
            cases = [
                (*self._reference(judge, each.graph, CPU), strict) for each in self._probe_graphs
            ]
            cases += [
                (as_graph(t.extract(False), self._graph), t.reference, lax)
                for t in self._real_trials
            ]
            for layers in (True, False):
                if (layer_outputs := find_layer_outputs(self._trace, layers=layers)) is None:
                    continue
                ways = [
                    LayerwiseModel(trimmed.using(s), layer_outputs)
                    for s in (*fallbacks(trimmed.optimisations), Optimisations())
                ]
                for at, layerwise in enumerate(ways):
                    if all(
                        layerwise_error(judge, layerwise, graph, wanted) <= limit
                        for graph, wanted, limit in cases
                    ):
                        return ways[at:]
        raise Unsuitable("its answers from kept layers differ from the whole graph's")

    def confirm(
        self,
        trimmed: TrimmedModel,
        receptive_field: ReceptiveField | None,
        sampling: Sampling | None,
        device: torch.device,
    ) -> TrimmedModel:
        """Keep the shortcuts that hold as served, since kernels differ by device and type."""
        with self._serving_judge(device) as judge:
            return _first_exact(
                judge, trimmed, self._trials(judge, receptive_field, sampling, device), TOLERANCE
            )

    def confirm_layerwise(self, ways: list[LayerwiseModel], device: torch.device) -> LayerwiseModel:
        """The first way that holds as it will be served. Raises Unsuitable."""
        with self._serving_judge(device) as judge:
            graph, reference = self._reference(judge, self._probe_graphs[0].graph, device)
        for layerwise in ways:
            if layerwise_error(judge, layerwise, graph, reference) <= TOLERANCE:
                return layerwise
        raise Unsuitable(f"on {device}, its answers from kept layers differ from the whole graph's")

    def footprint(self, trimmed: TrimmedModel, device: torch.device) -> Footprint:
        return measure_footprint(trimmed, self._probe_graphs[0].graph, device)

    def _judge(self) -> AbstractContextManager[Judge]:
        self._model.to(CPU)
        return strictest_judge(self._model, self._probe_graphs[0].graph)

    @contextmanager
    def _serving_judge(self, device: torch.device) -> Iterator[Judge]:
        try:
            self._model.to(device)
            yield Judge(self._model, float64=False)
        except Exception as error:
            advice = "" if device == CPU else ". It runs on the CPU, so --device cpu would serve it"
            raise ModelError(f"the model fails on {device}: {summary(error)}{advice}") from error

    def _reference(self, judge: Judge, graph: Graph, device: torch.device) -> tuple[Graph, Outputs]:
        return graph, judge.plain(Features(graph, device), whole(graph))

    def _plain(self, receptive_field: ReceptiveField) -> TrimmedModel:
        return TrimmedModel(self._model, self._trace, receptive_field, Optimisations())

    def _real_tolerance(self, judge: Judge) -> float:
        """Less strict than on a specimen, as rounding grows with a hub's degree."""
        return min(1000 * (self._tolerance or judge.tolerances[0]), TOLERANCE)

    def _trials(
        self,
        judge: Judge,
        receptive_field: ReceptiveField | None,
        sampling: Sampling | None,
        device: torch.device,
    ) -> list[Trial]:
        """What the plan would run for the specimens, each with a plain pass as its reference."""
        if sampling:
            sampling = Sampling(tuple(min(n, _PROBE_GRAPH_FANOUT) for n in sampling.fanout), 0)
        trials = []
        for probe_graph in self._probe_graphs:
            features, everything = Features(probe_graph.graph, device), whole(probe_graph.graph)
            extracts: list[Callable[[bool], Subgraph]] = [lambda _, it=everything: it]  # type: ignore[misc]
            if receptive_field:
                sampler = Sampler(probe_graph.graph, receptive_field, sampling)
                extracts = [
                    extractor(sampler, each) for each in probe_graph.batches(self._node_types)
                ]
            for extract in extracts:
                outputs = judge.plain(features, subgraph := extract(False))
                trials.append(Trial(features, extract, of_targets(outputs, subgraph)))
        return trials


def _first_exact(
    judge: Judge, trimmed: TrimmedModel, trials: list[Trial], tolerance: float
) -> TrimmedModel:
    ways = map(trimmed.using, fallbacks(trimmed.optimisations))
    return next(
        (way for way in ways if judge.passes(way, trials, tolerance)),
        trimmed.using(Optimisations()),
    )
