"""The probe learns which ways of running a model are exact, by trying them on small graphs.

It never assumes that a layer behaves in a certain way because of the name of its class.

The probe works on the CPU, because an optimisation that does not suit a layer can index out of
bounds. On the CPU such an index only raises an exception, but on a GPU it makes every later CUDA
call in the process fail. Only what has passed on the CPU is then tried on the serving device.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from gnnserve.analysis.layerwise_trial import layerwise_error
from gnnserve.analysis.receptive_field import find_receptive_field
from gnnserve.analysis.search import fallbacks, find_optimisations
from gnnserve.analysis.spot_check import real_trials
from gnnserve.analysis.trial import Extractor, Judge, Trial, extractor, strictest_judge
from gnnserve.device import CPU
from gnnserve.errors import ModelError, Unsuitable, summary
from gnnserve.graph.features import Features
from gnnserve.graph.store import Graph
from gnnserve.model.accuracy import TOLERANCE, Outputs
from gnnserve.model.embedding_tables import why_tied_to_graph
from gnnserve.model.layerwise import LayerwiseModel, find_layer_outputs
from gnnserve.model.optimisations import Optimisations, TrimmedModel, of_targets
from gnnserve.model.runner import Model
from gnnserve.model.trace import trace
from gnnserve.plans.footprint import Footprint, measure_footprint
from gnnserve.sampling.batch import gather
from gnnserve.sampling.probe_graph import ProbeGraph, make_probe_graph
from gnnserve.sampling.sampler import ReceptiveField, Sampler, Sampling
from gnnserve.sampling.subgraph import as_graph, whole
from gnnserve.sizes import GIB

_SPOT_CHECK_BYTES = 2 * GIB
# Each probe graph has a long path, on which the probe measures how far a node's effect travels. The
# path reaches this many hops further than the model's chain of `propagate` calls. The extra length
# reveals hops that the model makes in other ways, such as by a hand-written matrix product.
_SPARE_HOPS = 24
# On a probe graph, at most this many neighbours are sampled for each node, whatever `--fanout`
# says. Most nodes there have few neighbours, so a fan-out such as 15 would keep them all, and
# sampling would hardly be tested.
_PROBE_GRAPH_FANOUT = 2


class Probe:
    """A `Probe` finds the receptive field, optimisations and layer outputs that suit one model.

    Call `find_receptive_field` first. Each `find_` method puts the model on the CPU, and each
    `confirm` method moves it to the serving device.
    """

    def __init__(self, model: Model, graph: Graph, memory_bytes: int, for_gpu: bool) -> None:
        """Trace the model, and make its probe graphs.

        Raises:
            Unsuitable: The model runs on no graph but its own.
        """
        self._model = model
        self._graph = graph
        self._for_gpu = for_gpu
        self._spot_check_bytes = min(memory_bytes, _SPOT_CHECK_BYTES)
        self._real_trials: list[Trial] = []
        self._tolerance: float | None = None
        model.to(CPU)
        if reason := why_tied_to_graph(model, graph):
            raise Unsuitable(reason)
        try:
            traced_graph = make_probe_graph(graph).graph
            batch = gather(Features(traced_graph), whole(traced_graph))
            self._trace = trace(model, model.feed(batch))
            radius = self._trace.depth + _SPARE_HOPS
            # The checks run on two different probe graphs. That also catches a model that
            # remembers something of the first graph and applies it to the second.
            self._probe_graphs = [
                make_probe_graph(graph, radius, seed=1),
                make_probe_graph(graph, radius, seed=2, extreme=True),
            ]
            for probe_graph in self._probe_graphs:
                self._output_types = list(model.run_on(probe_graph.graph))
        except Exception as error:
            raise Unsuitable(f"the model runs only on its own graph ({summary(error)})") from None

    def find_receptive_field(self) -> ReceptiveField:
        """Return the cheapest receptive field whose subgraphs give exact answers in the trials.

        Raises:
            Unsuitable: No subgraphs are exact, either on the probe graphs or on the real graph.
        """
        with self._judge() as judge:
            receptive_field, self._tolerance = find_receptive_field(
                judge, self._trace, self._probe_graphs
            )
        plain = self._plain(receptive_field)
        footprint = self.footprint(plain, CPU)
        with self._judge() as judge:
            trials = real_trials(
                judge,
                self._graph,
                self._output_types,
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
        """Return the model with the optimisations that are exact on its subgraphs.

        If `receptive_field` is None, the optimisations are for a pass over the whole graph.
        """
        plain = self._plain(receptive_field or ReceptiveField(max(self._trace.depth, 1)))
        with self._judge() as judge:
            trials = self._trials(judge, receptive_field, sampling, CPU)
            tolerance = self._probe_tolerance(judge)

            def is_exact(optimisations: Optimisations) -> bool:
                return judge.passes(plain.using(optimisations), trials, tolerance)

            trim = receptive_field is not None
            found = find_optimisations(plain, is_exact, trim=trim, for_gpu=self._for_gpu)
            spot_checks = self._real_trials if trim and not sampling else []
            return _first_exact(judge, plain.using(found), spot_checks, self._real_tolerance(judge))

    def find_layer_outputs(self, trimmed: TrimmedModel) -> list[LayerwiseModel]:
        """Return a list of ways to run the model one hop at a time, with the fastest first.

        The first way has been found exact on the CPU. The later ways use fewer optimisations, and
        `confirm_layerwise` tries them if the first is not exact on the serving device.

        Raises:
            Unsuitable: No way of running one hop at a time is exact.
        """
        if trimmed.receptive_field.hops > self._trace.depth:
            raise Unsuitable("some of its hops are not made by a MessagePassing layer")
        with self._judge() as judge:
            cases = self._layerwise_cases(judge)
            for prefer_layers in (True, False):
                layer_outputs = find_layer_outputs(self._trace, prefer_layers=prefer_layers)
                if layer_outputs is None:
                    continue
                ways = [
                    LayerwiseModel(trimmed.using(optimisations), layer_outputs)
                    for optimisations in (*fallbacks(trimmed.optimisations), Optimisations())
                ]
                for position, layerwise in enumerate(ways):
                    if all(
                        layerwise_error(judge, layerwise, graph, reference) <= tolerance
                        for graph, reference, tolerance in cases
                    ):
                        return ways[position:]
        raise Unsuitable("its answers from kept layers differ from the whole graph's")

    def confirm(
        self,
        trimmed: TrimmedModel,
        receptive_field: ReceptiveField | None,
        sampling: Sampling | None,
        device: torch.device,
    ) -> TrimmedModel:
        """Return the model with the optimisations that stay exact on the serving device and dtype.

        The optimisations were found on the CPU, in float64 where possible. They must be checked
        again, because each device and dtype has kernels of its own.

        Raises:
            ModelError: The model fails on the device even without optimisations.
        """
        with self._serving_judge(device) as judge:
            trials = self._trials(judge, receptive_field, sampling, device)
            return _first_exact(judge, trimmed, trials, TOLERANCE)

    def confirm_layerwise(self, ways: list[LayerwiseModel], device: torch.device) -> LayerwiseModel:
        """Return the first of `ways` that stays exact on the serving device and dtype.

        Raises:
            Unsuitable: None of the ways is exact there.
            ModelError: A plain pass of the model fails on the device.
        """
        graph = self._probe_graphs[0].graph
        with self._serving_judge(device) as judge:
            reference = judge.plain(Features(graph, device), whole(graph))
        for layerwise in ways:
            if layerwise_error(judge, layerwise, graph, reference) <= TOLERANCE:
                return layerwise
        raise Unsuitable(f"on {device}, its answers from kept layers differ from the whole graph's")

    def footprint(self, trimmed: TrimmedModel, device: torch.device) -> Footprint:
        """Measure on a probe graph how much memory a run of the model takes."""
        return measure_footprint(trimmed, self._probe_graphs[0].graph, device)

    def _judge(self) -> AbstractContextManager[Judge]:
        """Move the model to the CPU, and return a context that gives a `Judge` to run trials.

        The judge works in float64 if the model can, and otherwise in the model's own precision.
        """
        self._model.to(CPU)
        return strictest_judge(self._model, self._probe_graphs[0].graph)

    @contextmanager
    def _serving_judge(self, device: torch.device) -> Iterator[Judge]:
        """Yield a judge for the serving device and dtype. Any failure becomes a ModelError."""
        try:
            self._model.to(device)
            yield Judge(self._model, float64=False)
        except Exception as error:
            advice = "" if device == CPU else ". It runs on the CPU, so --device cpu would serve it"
            raise ModelError(f"the model fails on {device}: {summary(error)}{advice}") from error

    def _plain(self, receptive_field: ReceptiveField) -> TrimmedModel:
        return TrimmedModel(self._model, self._trace, receptive_field, Optimisations())

    def _probe_tolerance(self, judge: Judge) -> float:
        """Return the largest deviation to allow on a probe graph.

        This is the tolerance that the unoptimised model met in `find_receptive_field`. If that
        method found no receptive field, it is the judge's strictest tolerance.
        """
        return self._tolerance or judge.tolerances[0]

    def _real_tolerance(self, judge: Judge) -> float:
        """Return the largest deviation to allow on the real graph.

        It is looser than on a probe graph, because a real hub sums far more neighbours, and so has
        larger rounding errors.
        """
        return min(1000 * self._probe_tolerance(judge), TOLERANCE)

    def _layerwise_cases(self, judge: Judge) -> list[tuple[Graph, Outputs, float]]:
        """Return the cases on which to test running the model one hop at a time.

        Each case is (graph, expected outputs, tolerance). There is one for each probe graph, and
        one for each subgraph that was taken from the real graph as a spot check.
        """
        cases = []
        for probe_graph in self._probe_graphs:
            graph = probe_graph.graph
            reference = judge.plain(Features(graph, CPU), whole(graph))
            cases.append((graph, reference, self._probe_tolerance(judge)))
        for trial in self._real_trials:
            graph = as_graph(trial.extract(False), self._graph)
            cases.append((graph, trial.reference, self._real_tolerance(judge)))
        return cases

    def _trials(
        self,
        judge: Judge,
        receptive_field: ReceptiveField | None,
        sampling: Sampling | None,
        device: torch.device,
    ) -> list[Trial]:
        """Return trials of the subgraphs that a plan would take from the probe graphs.

        Each trial expects the outputs that the model gives on the same subgraph without
        optimisations.
        """
        if sampling:
            fanout = tuple(min(count, _PROBE_GRAPH_FANOUT) for count in sampling.fanout)
            sampling = Sampling(fanout, seed=0)
        trials = []
        for probe_graph in self._probe_graphs:
            features = Features(probe_graph.graph, device)
            for extract in self._extractors(probe_graph, receptive_field, sampling):
                subgraph = extract(False)
                reference = of_targets(judge.plain(features, subgraph), subgraph)
                trials.append(Trial(features, extract, reference))
        return trials

    def _extractors(
        self,
        probe_graph: ProbeGraph,
        receptive_field: ReceptiveField | None,
        sampling: Sampling | None,
    ) -> list[Extractor]:
        """Return, for each batch of test targets, a function that extracts the batch's subgraph.

        If `receptive_field` is None, return a single extractor, which gives the whole graph.
        """
        if receptive_field is None:
            whole_graph = whole(probe_graph.graph)
            return [lambda leaves: whole_graph]
        sampler = Sampler(probe_graph.graph, receptive_field, sampling)
        return [extractor(sampler, targets) for targets in probe_graph.batches(self._output_types)]


def _first_exact(
    judge: Judge, trimmed: TrimmedModel, trials: list[Trial], tolerance: float
) -> TrimmedModel:
    """Return the model with the first set of optimisations that passes the trials.

    The model's own set is tried first, and then the safer set from `fallbacks`. If neither
    passes, the model is returned with no optimisations.
    """
    for optimisations in fallbacks(trimmed.optimisations):
        candidate = trimmed.using(optimisations)
        if judge.passes(candidate, trials, tolerance):
            return candidate
    return trimmed.using(Optimisations())
