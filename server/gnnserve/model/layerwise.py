"""Runs an unmodified model one hop at a time.

A *stage* is a result that is worth keeping for every node: a layer's output or, where a layer
propagates several times in a row, each propagation's. A layer that yields several node types has
a stage for each. A stage's *depth* is the number of hops behind it.

To compute the stages of one depth, the whole model is run on the targets and their direct
neighbours. Every other stage is skipped, and its kept rows are put in its place. Whatever lies
between the stages, such as norms, residuals and jumping knowledge, runs as it was written.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from gnnserve.model.accuracy import Outputs
from gnnserve.model.hooks import Arguments, Given
from gnnserve.model.optimisations import Diverged, Pass, TrimmedModel, of_targets, resized
from gnnserve.model.runner import Feed
from gnnserve.model.trace import LayerCall, Propagation, Rows, Trace
from gnnserve.sampling.batch import Batch


@dataclass(frozen=True, eq=False)
class LayerOutput:
    call: LayerCall | Propagation
    key: Any  # within a layer's results
    depth: int
    rows: Rows

    @property
    def row_bytes(self) -> int:
        return math.prod(self.rows.shape) * self.rows.dtype.itemsize


def find_layer_outputs(trace: Trace, *, layers: bool) -> list[LayerOutput] | None:
    """None if some propagation does not give a row for each node.

    With `layers`, a layer's output stands for its propagations where it can. It is often far
    narrower, and keeping it saves the layer's own work too.
    """
    layer_outputs: dict[LayerCall | Propagation, list[LayerOutput]] = {}
    owners = {
        call: layer_call for layer_call in trace.layer_calls for call in layer_call.propagations
    }
    for call in trace.propagations:
        layer_call, depth = owners.get(call), call.hops_before + 1
        single = layer_call and len({each.hops_before for each in layer_call.propagations}) == 1
        if layers and layer_call and single and any(layer_call.results.values()):
            layer_outputs[layer_call] = [
                LayerOutput(layer_call, key, depth, r) for key, r in layer_call.results.items() if r
            ]
        elif call.rows:
            layer_outputs[call] = [LayerOutput(call, None, depth, call.rows)]
        else:
            return None
    return [layer_output for some in layer_outputs.values() for layer_output in some]


class LayerwiseModel:
    def __init__(self, trimmed: TrimmedModel, layer_outputs: list[LayerOutput]) -> None:
        """`trimmed` has the reach of the whole model."""
        receptive_field = replace(
            trimmed.receptive_field, hops=min(trimmed.receptive_field.hops, 1)
        )
        optimisations = replace(trimmed.optimisations, shrink=False, direct=False)
        self.trimmed = TrimmedModel(trimmed.model, trimmed.trace, receptive_field, optimisations)
        self.layer_outputs: dict[LayerCall | Propagation, list[LayerOutput]] = {}
        for layer_output in layer_outputs:
            self.layer_outputs.setdefault(layer_output.call, []).append(layer_output)
        # The pass for the last depth runs on to the model's output, and keeps no stage.
        self.depth = max(trimmed.trace.depth, 1)
        self.kept = [
            layer_output for layer_output in layer_outputs if layer_output.depth < self.depth
        ]

    def kept_at(self, depth: int) -> list[LayerOutput]:
        return [layer_output for layer_output in self.kept if layer_output.depth == depth]

    def types_at(self, depth: int) -> list[str]:
        return list(
            dict.fromkeys(layer_output.rows.node_type for layer_output in self.kept_at(depth))
        )

    def run(
        self, batch: Batch, depth: int, read: Callable[[LayerOutput], Tensor]
    ) -> tuple[dict[LayerOutput, Tensor], Outputs]:
        """The targets' rows of `kept_at(depth)`, and at the last depth of the model's outputs.

        `read` gives a stage's rows for the batch's nodes. Only those of lower depths must be right.
        """
        model = self.trimmed.model
        this = _LayerwisePass(self, feed := model.feed(batch), depth, read)
        try:
            with this.attached(self.trimmed.trace.layers):
                outputs = model.run(feed)
        except _Finished:
            return this.results, {}
        if depth < self.depth:
            raise Diverged
        return {}, of_targets(outputs, batch.subgraph)


class _Finished(BaseException):
    """Every stage of the depth is computed. The model's own `except Exception` must not see it."""


class _LayerwisePass(Pass):
    def __init__(
        self, owner: LayerwiseModel, feed: Feed, depth: int, read: Callable[[LayerOutput], Tensor]
    ) -> None:
        super().__init__(owner.trimmed, feed)
        self._layer_outputs, self._depth, self._read = owner.layer_outputs, depth, read
        self._wanted = len(owner.kept_at(depth))
        self._nodes = feed.batch.subgraph.nodes
        self.results: dict[LayerOutput, Tensor] = {}

    def level(self, call: Propagation) -> int:
        return 0

    def run_layer(
        self, layer_call: LayerCall, forward: Callable[[Arguments], Any], arguments: Arguments
    ) -> Any:
        if not (layer_outputs := self._layer_outputs.get(layer_call)):
            return forward(arguments)
        if layer_outputs[0].depth == self._depth:
            self._shrink = (
                len(self.results) + len(layer_outputs) == self._wanted
            )  # the run ends with it
            parts = layer_call.parts(super().run_layer(layer_call, forward, arguments))
            found = {
                layer_output.key: self._note(layer_output, parts[layer_output.key])
                for layer_output in layer_outputs
            }
        else:
            self.skip(layer_call)
            found = {layer_output.key: self._read(layer_output) for layer_output in layer_outputs}
        return layer_call.whole(dict.fromkeys(layer_call.results) | found)

    def run_propagation(
        self, call: Propagation, propagate: Callable[..., Any], given: Given
    ) -> Any:
        if call not in self._layer_outputs:
            return super().run_propagation(call, propagate, given)
        [layer_output] = self._layer_outputs[call]
        if layer_output.depth != self._depth:
            return self._read(layer_output).movedim(0, layer_output.rows.axis)
        result = super().run_propagation(call, propagate, given).movedim(layer_output.rows.axis, 0)
        rows = resized(result, self._nodes[layer_output.rows.node_type].cum_sampled_nodes[-1])
        return self._note(layer_output, rows).movedim(0, layer_output.rows.axis)

    def _note(self, layer_output: LayerOutput, rows: Tensor) -> Tensor:
        if self._wanted:
            self.results[layer_output] = rows[
                : self._nodes[layer_output.rows.node_type].cum_sampled_nodes[0]
            ]
            if len(self.results) == self._wanted:
                raise _Finished
            self.results[layer_output] = self.results[
                layer_output
            ].clone()  # the model may write to `rows`
        return rows
