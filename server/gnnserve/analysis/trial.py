"""This module tests whether one way of running a model gives the same outputs as a reference.

A trial compares each layer's output, and not only the model's. The model's own output can hide an
error. For example, a label from `argmax` is often right even though the scores behind it are wrong.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import Module

from gnnserve.graph.features import Features
from gnnserve.model.accuracy import Outputs, worst_deviation
from gnnserve.model.optimisations import TrimmedModel
from gnnserve.model.runner import Model
from gnnserve.model.trace import LayerCall, Trace
from gnnserve.sampling.batch import Batch, gather
from gnnserve.sampling.subgraph import Subgraph, Targets


class OutputName(NamedTuple):
    """An `OutputName` says which of a run's outputs a tensor is.

    Attributes:
        layer_call: This call of a layer returned the tensor. It is None for the model's own output.
        key: If the layer returned a dict, this is the tensor's key in it.
    """

    node_type: str
    layer_call: LayerCall | None = None
    key: Any = None


# These are the outputs of a model and of its layers. Each tensor has a row for each node.
AllOutputs: TypeAlias = dict[OutputName, Tensor]


@dataclass(frozen=True)
class Trial:
    """A `Trial` is a subgraph to run the model on, and the `reference` outputs of its targets."""

    features: Features
    subgraph: Subgraph
    reference: AllOutputs


def rows_of(outputs: AllOutputs, targets: Targets) -> AllOutputs:
    """Return the targets' rows of a whole graph's outputs. A type with no targets gets no rows."""
    return {name: output[targets.get(name.node_type, [])] for name, output in outputs.items()}


def target_rows(outputs: AllOutputs, subgraph: Subgraph) -> AllOutputs:
    """Return a copy of the targets' rows of a subgraph's outputs."""
    return {
        name: output[: subgraph.nodes[name.node_type].cum_sampled_nodes[0]].clone()
        for name, output in outputs.items()
    }


def final_outputs(outputs: AllOutputs) -> Outputs:
    """Return the model's own outputs, without those of its layers."""
    return {name.node_type: output for name, output in outputs.items() if not name.layer_call}


class Judge:
    """A `Judge` runs trials of a model, either in float64 or in the model's own precision.

    Float64 is preferred because it allows a much stricter tolerance. In float32, a wrong plan can
    come within 4e-6 of the right outputs on a small graph, which looks like rounding, and then fail
    at a real hub.

    Attributes:
        tolerances: These are two limits on the deviation from a reference, and the stricter is
            tried first. The looser limit allows for a model that does part of its work in float32,
            even when its inputs are float64.
    """

    def __init__(self, model: Model, trace: Trace, float64: bool) -> None:
        self.model = model
        self.trace = trace
        self.float64 = float64
        self.tolerances = (1e-9, 1e-6) if float64 else (1e-6, 1e-5)

    def dtype(self, served: torch.dtype) -> torch.dtype:
        """Return the dtype that a tensor has in this judge's runs, given its dtype when served."""
        return torch.float64 if self.float64 and served == torch.float32 else served

    def cast(self, batch: Batch) -> Batch:
        return batch.in_float64() if self.float64 else batch

    def watch(self, run: Callable[[], Outputs]) -> AllOutputs:
        """Call `run`, which runs the model once. Return its outputs, with those of each layer."""
        outputs: AllOutputs = {}
        calls_to_come: defaultdict[Module, deque[LayerCall]] = defaultdict(deque)
        for layer_call in self.trace.layer_calls:
            calls_to_come[layer_call.layer].append(layer_call)

        def note_result(layer: Module, args: Any, result: Any) -> None:
            if not calls_to_come[layer]:
                return
            layer_call = calls_to_come[layer].popleft()
            for key, rows in layer_call.results.items():
                tensor = layer_call.split_result(result).get(key)
                if rows and isinstance(tensor, Tensor):
                    # The result is copied, because the model may go on to write to it.
                    outputs[OutputName(rows.node_type, layer_call, key)] = tensor.clone()

        with ExitStack() as hooks:
            for layer in calls_to_come:
                hooks.enter_context(layer.register_forward_hook(note_result))
            final = run()
        return outputs | {OutputName(node_type): output for node_type, output in final.items()}

    def plain(self, features: Features, subgraph: Subgraph) -> AllOutputs:
        """Return the outputs of all of a subgraph's nodes, computed with no optimisations."""
        feed = self.model.feed(self.cast(gather(features, subgraph)))
        return self.watch(lambda: self.model.run(feed))

    def deviation(self, trimmed: TrimmedModel, trial: Trial) -> float:
        """Return a model's deviation from a trial's reference. The model's errors pass through."""
        batch = self.cast(gather(trial.features, trial.subgraph))
        outputs = target_rows(self.watch(lambda: trimmed.run(batch)), trial.subgraph)
        return deviation_from(trial.reference, outputs)

    def passes(self, trimmed: TrimmedModel, trials: Iterable[Trial], tolerance: float) -> bool:
        """Return whether a model with optimisations is exact in every trial."""
        try:
            return all(self.deviation(trimmed, trial) <= tolerance for trial in trials)
        except Exception:
            # An optimisation that does not suit the model usually raises a shape error. That is an
            # expected way to fail the trial, so the error is not passed on.
            return False


def deviation_from(reference: AllOutputs, outputs: AllOutputs) -> float:
    """Return the largest deviation of any output.

    A layer that only one of the runs has called is not compared. For example, a model may skip its
    layers on a subgraph that has no edges.
    """
    shared = [name for name in reference if name in outputs or not name.layer_call]
    return worst_deviation(
        {name: outputs[name] for name in shared if name in outputs},
        {name: reference[name] for name in shared},
    )
