"""This module compiles a model, and checks the result against the plain model before it is used."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from gnnserve.analysis.lowering.translation import lower
from gnnserve.analysis.proof.verdict import Proof
from gnnserve.analysis.trial import AllOutputs, Judge, OutputName, Trial, final_outputs
from gnnserve.compiler.evaluation import Evaluation, Limits
from gnnserve.compiler.expressions import Expression
from gnnserve.compiler.rewrites import Keeps
from gnnserve.compiler.stages import CompiledModel, compile_model
from gnnserve.device import require_working
from gnnserve.errors import Unsuitable, summary
from gnnserve.graph.features import Features
from gnnserve.graph.kernels import Indices
from gnnserve.graph.store import Graph
from gnnserve.metrics import Timings
from gnnserve.model.accuracy import TOLERANCE, deviation
from gnnserve.model.runner import Model
from gnnserve.sampling.probe_graph import ProbeGraph
from gnnserve.sampling.sampler import ReceptiveField
from gnnserve.sampling.subgraph import whole
from gnnserve.sizes import MIB

K = TypeVar("K", bound=Hashable)

_LIMITS = Limits(block_bytes=32 * MIB, max_bytes=math.inf)

# A real hub has larger rounding errors than any node of a probe graph. So a compiled model must
# keep well within the tolerance on a probe graph.
_PROBE_TOLERANCE = TOLERANCE / 5


class Compilation:
    """A `Compilation` compiles one model, first for the CPU and then for the serving device.

    Each method raises Unsuitable if the model cannot be compiled, or if the result is not exact.
    """

    def __init__(
        self, model: Model, proof: Proof, receptive_field: ReceptiveField, keeps: Keeps
    ) -> None:
        """Lower a model that is on the CPU."""
        self._model = model
        self._receptive_field = receptive_field
        self._keeps = keeps
        self._paths = {_place_of(tensor): path for path, tensor in model.tensors().items()}
        with self._any_error_as_unsuitable():
            self._lowered = lower(proof)

    def try_on_cpu(
        self,
        judge: Judge,
        probe_graphs: Sequence[ProbeGraph],
        real_graph: Graph,
        real_trials: Sequence[Trial],
    ) -> CompiledModel[str]:
        """Return the compiled model, once it is exact on the probe graphs and the real one."""
        with self._any_error_as_unsuitable():
            compiled = self._compile(self._lowered.outputs, lambda tensor: tensor)
            for stage in compiled.kept:
                if any(value.form.dtype == torch.bfloat16 for value in stage.values):
                    raise Unsuitable("it would keep values in bfloat16, which NumPy cannot hold")
            for probe_graph in probe_graphs:
                features = Features(probe_graph.graph)
                reference = judge.plain(features, whole(probe_graph.graph))
                _check_outputs(compiled, probe_graph, features, reference)
            self._check_layers(judge, probe_graph.graph, reference)
            for trial in real_trials:
                for name, expected in final_outputs(trial.reference).items():
                    rows = trial.subgraph.nodes[name].targets
                    actual = _compute(compiled, name, real_graph, trial.features, rows)
                    _require_close(actual, expected, TOLERANCE)
        return compiled

    def try_on_device(self, probe_graph: ProbeGraph, reference: AllOutputs) -> CompiledModel[str]:
        """Return the model compiled for the device that it is now on, once it is exact there."""
        device = self._model.device
        moved = self._model.tensors()
        copies: dict[Hashable, Tensor] = {}

        def to_device(tensor: Tensor) -> Tensor:
            # The model's own tensor is used where possible, as an embedding table can be large.
            place = _place_of(tensor)
            if place not in copies:
                path = self._paths.get(place)
                copies[place] = moved[path].detach() if path else tensor.to(device)
            return copies[place]

        with self._any_error_as_unsuitable():
            compiled = self._compile(self._lowered.outputs, to_device)
            _check_outputs(compiled, probe_graph, Features(probe_graph.graph, device), reference)
        return compiled

    def _check_layers(self, judge: Judge, graph: Graph, reference: AllOutputs) -> None:
        """Compare each layer's output too, because an `argmax` at the end can hide an error."""
        outputs = {}
        for number, expression in self._lowered.layer_outputs.items():
            name = OutputName(str(expression.form.store_key), judge.trace.layer_calls[number])
            if name in reference:
                outputs[name] = expression
        compiled = self._compile(outputs, lambda tensor: tensor)
        evaluation = Evaluation(graph, Features(graph), _LIMITS)
        for name, stage in compiled.outputs.items():
            [actual] = evaluation.compute(stage, np.arange(len(reference[name])), Timings())
            _require_close(actual, reference[name], _PROBE_TOLERANCE)

    def _compile(
        self, outputs: Mapping[K, Expression], to_device: Callable[[Tensor], Tensor]
    ) -> CompiledModel[K]:
        field = self._receptive_field
        return compile_model(outputs, field, to_device, self._keeps)

    @contextmanager
    def _any_error_as_unsuitable(self) -> Iterator[None]:
        try:
            yield
        except Unsuitable:
            raise
        except Exception as error:
            require_working(self._model.device)
            raise Unsuitable(f"its compiled form fails ({summary(error)})") from error


def _check_outputs(
    compiled: CompiledModel[str], probe_graph: ProbeGraph, features: Features, reference: AllOutputs
) -> None:
    """Compare the outputs of every node together, and then those of some awkward batches."""
    graph = probe_graph.graph
    expected = final_outputs(reference)
    every_node = {name: np.arange(graph.nodes[name].count) for name in expected}
    for targets in (every_node, *probe_graph.batches(expected)):
        for name, rows in targets.items():
            # The rows are set among the reference's others, which give the tolerance its scale.
            actual = expected[name].to("cpu", copy=True)
            actual[rows] = _compute(compiled, name, graph, features, rows).to(actual)
            _require_close(actual, expected[name], _PROBE_TOLERANCE)


def _compute(
    compiled: CompiledModel[str], node_type: str, graph: Graph, features: Features, rows: Indices
) -> Tensor:
    stage = compiled.outputs[node_type]
    [output] = Evaluation(graph, features, _LIMITS).compute(stage, rows, Timings())
    if output.shape != (len(rows), *stage.values[0].form.row_shape):
        raise Unsuitable("its compiled form gives outputs of another shape")
    return output


def _require_close(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    if deviation(actual, expected) > tolerance:
        raise Unsuitable("its compiled form gives other outputs than the plain model")


def _place_of(tensor: Tensor) -> Hashable:
    """Identify a tensor by where its elements lie in memory."""
    if tensor.is_sparse or tensor.is_sparse_csr:
        return id(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
