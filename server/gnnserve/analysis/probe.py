"""The probe learns which ways of running a model are exact, by trying them on small graphs.

It is an independent check of the proof in `proof/`, and it decides alone where the proof has a
doubt. It never assumes that a layer behaves in a certain way because of the name of its class.

The probe works on the CPU, because an optimisation that does not suit a layer can index out of
bounds. On the CPU such an index only raises an exception, but on a GPU it makes every later CUDA
call in the process fail. Only what has passed on the CPU is then tried on the serving device.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import NamedTuple

import torch

from gnnserve.analysis.compilation import Compilation
from gnnserve.analysis.edge_field import find_edge_field
from gnnserve.analysis.graph_values import ProgramGuard, find_value_uses
from gnnserve.analysis.layerwise_trial import Case, find_layerwise_models, from_first_exact
from gnnserve.analysis.proof.verdict import Proof, prove
from gnnserve.analysis.receptive_field import allowed_fields, exact_trials, find_receptive_field
from gnnserve.analysis.search import allowed_by, find_optimisations, with_fallback
from gnnserve.analysis.spot_check import real_trials
from gnnserve.analysis.trial import AllOutputs, Judge, Trial, target_rows
from gnnserve.compiler.rewrites import Keeps
from gnnserve.compiler.stages import CompiledModel
from gnnserve.device import CPU, require_working
from gnnserve.errors import ModelError, ModelRaised, Unsuitable, summary
from gnnserve.graph.features import Features
from gnnserve.graph.store import Graph
from gnnserve.model.accuracy import TOLERANCE
from gnnserve.model.layerwise import LayerwiseModel
from gnnserve.model.optimisations import Optimisations, TrimmedModel
from gnnserve.model.runner import Model
from gnnserve.model.trace import Trace, trace
from gnnserve.plans.edge_outputs import EdgeField
from gnnserve.plans.footprint import FootprintMeter
from gnnserve.sampling.batch import gather
from gnnserve.sampling.probe_graph import ProbeGraph, make_probe_graph
from gnnserve.sampling.sampler import ReceptiveField, Sampler, Sampling
from gnnserve.sampling.subgraph import Subgraph, as_graph, whole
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


class _FirstFindings(NamedTuple):
    trace: Trace
    probe_graphs: list[ProbeGraph]
    output_types: list[str]
    meter: FootprintMeter
    proof: Proof


def start_probe(model: Model, graph: Graph, memory_bytes: int, for_gpu: bool) -> "Probe":
    """Trace the model, make its probe graphs, and try to prove its receptive field.

    Raises:
        ModelRaised: The model does not run on the probe graphs.
    """
    model.to(CPU)
    try:
        traced_graph = make_probe_graph(graph).graph
        traced = trace(model, model.feed(gather(Features(traced_graph), whole(traced_graph))))
        radius = traced.depth + _SPARE_HOPS
        # The checks run on two probe graphs of different sizes. That catches a model that reads the
        # graph's size, and one that remembers something of the first graph and uses it again.
        first = make_probe_graph(graph, radius, seed=1)
        second = make_probe_graph(graph, radius + 1, seed=2, extreme=True)
        output_types = list(model.run_on(second.graph))
        plain = TrimmedModel(model, traced, ReceptiveField(1), Optimisations()).for_whole_graph()
        meter = FootprintMeter.for_model(plain, first.graph)
    except Exception as error:
        raise ModelRaised(error, "on the probe's graph") from None
    proof = prove(model, first.graph, second.graph)
    findings = _FirstFindings(traced, [first, second], output_types, meter, proof)
    return Probe(model, graph, findings, memory_bytes, for_gpu)


class Probe:
    """A `Probe` finds the receptive field, optimisations and layer outputs that suit one model.

    Make one with `start_probe`, and call `find_receptive_field` first. Each `find_` method puts the
    model on the CPU, and each `confirm` method moves it to the serving device.
    """

    def __init__(
        self,
        model: Model,
        graph: Graph,
        findings: _FirstFindings,
        memory_bytes: int,
        for_gpu: bool,
    ) -> None:
        self.proof = findings.proof
        self.meter = findings.meter
        self.value_uses = find_value_uses(findings.proof, model, graph)
        self._model = model
        self._graph = graph
        self._trace = findings.trace
        self._probe_graphs = findings.probe_graphs
        self._output_types = findings.output_types
        self._for_gpu = for_gpu
        self._spot_check_bytes = min(memory_bytes, _SPOT_CHECK_BYTES)
        self._real_trials: list[Trial] = []
        self._references: list[AllOutputs] = []  # These are the outputs on the probe graphs.
        self._tolerance: float | None = None

    def find_receptive_field(self) -> ReceptiveField:
        """Return the cheapest receptive field that the proof allows and the trials find exact.

        Raises:
            Unsuitable: The model is not local, or no subgraphs are exact in the trials.
        """
        if self.proof.obstacle:
            raise Unsuitable(str(self.proof.obstacle))
        with self._judge() as judge:
            graphs = [probe_graph.graph for probe_graph in self._probe_graphs]
            self._references = [judge.plain(Features(graph), whole(graph)) for graph in graphs]
            receptive_field, self._tolerance = find_receptive_field(
                judge, self.proof, self._probe_graphs, self._references
            )
        self._check_on_real_graph(receptive_field)
        return receptive_field

    def why_unproven(self, receptive_field: ReceptiveField) -> str | None:
        """Return why a receptive field from `find_receptive_field` is only tested, if it is."""
        if self.proof.doubt:
            return str(self.proof.doubt)
        proven = allowed_fields(self.proof, self._trace.depth)[0]
        if receptive_field != proven:
            return f"the proof found only {proven}, which the probe did not confirm"
        return None

    def find_edge_field(self, receptive_field: ReceptiveField) -> EdgeField:
        self._model.to(CPU)
        graph = self._probe_graphs[0].graph
        return find_edge_field(self._model, self.proof, receptive_field, graph)

    def program_guard(self) -> ProgramGuard | None:
        """Return a check for new graph-level values, unless the program shows all their uses."""
        opaque = self.value_uses.opaque
        return ProgramGuard(self._model, self._probe_graphs[0].graph, opaque) if opaque else None

    def plain(self, receptive_field: ReceptiveField | None) -> TrimmedModel:
        """Return the model without optimisations, for subgraphs or else for the whole graph."""
        field = receptive_field or ReceptiveField(max(self._trace.depth, 1))
        plain = TrimmedModel(self._model, self._trace, field, Optimisations())
        return plain if receptive_field else plain.for_whole_graph()

    def compile(
        self, receptive_field: ReceptiveField, device: torch.device, keeps: Keeps
    ) -> CompiledModel[str]:
        """Return the model, compiled for the serving device, once that has matched the plain one.

        Raises:
            Unsuitable: The model cannot be compiled, or its compiled form is not exact.
            ModelError: A plain pass of the model fails on the device.
        """
        if self.why_unproven(receptive_field):
            raise Unsuitable("its exactness is only tested")
        if opaque := self.value_uses.opaque:
            raise Unsuitable(
                f"Python code holds the graph-level value {min(opaque)}, which a change may"
                " replace. Keep that value in a tensor"
            )
        self._model.to(CPU)
        compilation = Compilation(self._model, self.proof, receptive_field, keeps)
        judge = Judge(self._model, self._trace, float64=False)
        compiled = compilation.try_on_cpu(judge, self._probe_graphs, self._graph, self._real_trials)
        if device == CPU:
            return compiled
        _, reference = self._serving_judge(device)
        return compilation.try_on_device(self._probe_graphs[0], reference)

    def find_optimisations(
        self, receptive_field: ReceptiveField | None, sampling: Sampling | None
    ) -> TrimmedModel:
        """Return the model with the optimisations that are exact on its subgraphs.

        If `receptive_field` is None, the optimisations are for a pass over the whole graph.
        """
        plain = self.plain(receptive_field)
        allowed = allowed_by(self.proof, plain, is_whole_graph=receptive_field is None)
        if allowed is None:
            return plain
        with self._judge() as judge:
            if receptive_field and not sampling:
                trials = list(exact_trials(self._probe_graphs, self._references, receptive_field))
            else:
                trials = self._trials(judge, receptive_field, sampling, CPU)
            tolerance = self._probe_tolerance(judge)

            def is_exact(optimisations: Optimisations) -> bool:
                return judge.passes(plain.using(optimisations), trials, tolerance)

            found = find_optimisations(plain, is_exact, allowed, for_gpu=self._for_gpu)
            spot_checks = self._real_trials if receptive_field and not sampling else []
            return _first_exact(judge, plain.using(found), spot_checks, self._real_tolerance(judge))

    def find_layerwise_models(self, trimmed: TrimmedModel) -> list[LayerwiseModel]:
        """Return a list of ways to run the model one hop at a time, with the fastest first.

        The first way has been found exact on the CPU. The later ways use fewer optimisations, and
        `confirm_layerwise` tries them if the first is not exact on the serving device.

        Raises:
            Unsuitable: No way of running one hop at a time is exact.
        """
        with self._judge() as judge:
            return find_layerwise_models(judge, self.proof, trimmed, self._layerwise_cases(judge))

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
            ModelRaised: The model fails on a subgraph even without optimisations.
            ModelError: It fails on a whole graph too.
        """
        judge, _ = self._serving_judge(device)
        if not trimmed.optimisations:
            return trimmed
        trials = self._trials(judge, receptive_field, sampling, device)
        return _first_exact(judge, trimmed, trials, TOLERANCE)

    def confirm_layerwise(self, ways: list[LayerwiseModel], device: torch.device) -> LayerwiseModel:
        """Return the first of `ways` that stays exact on the serving device and dtype.

        Raises:
            Unsuitable: None of the ways is exact there.
            ModelError: A plain pass of the model fails on the device.
        """
        graph = self._probe_graphs[0].graph
        judge, reference = self._serving_judge(device)
        try:
            return from_first_exact(judge, ways, [(graph, reference, TOLERANCE)])[0]
        except Unsuitable as obstacle:
            raise Unsuitable(f"on {device}, {obstacle}") from None

    def _check_on_real_graph(self, receptive_field: ReceptiveField) -> None:
        """Raise Unsuitable unless a receptive field is exact at some nodes of the real graph."""
        plain = self.plain(receptive_field)
        with self._judge() as judge:
            try:
                trials = real_trials(
                    judge,
                    self._graph,
                    self._output_types,
                    receptive_field,
                    self.meter.plain,
                    self._spot_check_bytes,
                    # A proven field leaves only the optimisations to check, and one hub does that.
                    num_hubs=1 if self.proof.holds else 2,
                )
                deviations = [judge.deviation(plain, trial) for trial in trials]
            except Exception as error:
                raise ModelRaised(error, "on the real graph") from None
            if max(deviations, default=0) > self._real_tolerance(judge):
                raise Unsuitable(
                    "subgraphs were exact on the probe's graph, but not on the real one"
                )
        self._real_trials = trials

    @contextmanager
    def _judge(self) -> Iterator[Judge]:
        """Move the model to the CPU, and yield a judge that works in float64 if the model can."""
        self._model.to(CPU)
        float64 = self._runs_in_float64
        with self._model.in_float64() if float64 else nullcontext():
            yield Judge(self._model, self._trace, float64)

    @cached_property
    def _runs_in_float64(self) -> bool:
        graph = self._probe_graphs[0].graph
        with self._model.in_float64():
            try:
                Judge(self._model, self._trace, float64=True).plain(Features(graph), whole(graph))
            except Exception:
                return False
        return True

    def _serving_judge(self, device: torch.device) -> tuple[Judge, AllOutputs]:
        """Move the model to the serving device, and return a judge that works in its own dtype.

        Also return the outputs of a plain pass over the first probe graph.

        Raises:
            ModelError: Even a plain pass over a whole graph fails there.
        """
        judge = Judge(self._model, self._trace, float64=False)
        graph = self._probe_graphs[0].graph
        try:
            self._model.to(device)
            return judge, judge.plain(Features(graph, device), whole(graph))
        except Exception as error:
            advice = "" if device == CPU else ". It runs on the CPU, so --device cpu would serve it"
            raise ModelError(f"the model fails on {device}: {summary(error)}{advice}") from error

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

    def _layerwise_cases(self, judge: Judge) -> list[Case]:
        """Return the cases on which to test running the model one hop at a time.

        There is one for each probe graph, and one for each subgraph that was taken from the real
        graph as a spot check.
        """
        cases = []
        for probe_graph, reference in zip(self._probe_graphs, self._references, strict=True):
            cases.append((probe_graph.graph, reference, self._probe_tolerance(judge)))
        for trial in self._real_trials:
            graph = as_graph(trial.subgraph, self._graph)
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
            for subgraph in self._subgraphs(probe_graph, receptive_field, sampling):
                try:
                    reference = target_rows(judge.plain(features, subgraph), subgraph)
                except Exception as error:
                    require_working(device)
                    raise ModelRaised(error, f"on a subgraph, on {device}") from None
                trials.append(Trial(features, subgraph, reference))
        return trials

    def _subgraphs(
        self,
        probe_graph: ProbeGraph,
        receptive_field: ReceptiveField | None,
        sampling: Sampling | None,
    ) -> list[Subgraph]:
        """Return the subgraph of each batch of test targets, or else just the whole graph."""
        if receptive_field is None:
            return [whole(probe_graph.graph)]
        sampler = Sampler(probe_graph.graph, receptive_field, sampling)
        return [sampler.extract(targets) for targets in probe_graph.batches(self._output_types)]


def _first_exact(
    judge: Judge, trimmed: TrimmedModel, trials: list[Trial], tolerance: float
) -> TrimmedModel:
    """Return the model with the first set of optimisations that passes the trials.

    The model's own set is tried first, and then the safer set from `with_fallback`. If neither
    passes, the model is returned with no optimisations.
    """
    for optimisations in with_fallback(trimmed.optimisations):
        candidate = trimmed.using(optimisations)
        if judge.passes(candidate, trials, tolerance):
            return candidate
    return trimmed.using(Optimisations())
