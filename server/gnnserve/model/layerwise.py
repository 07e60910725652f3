"""This module runs an unmodified model one hop at a time.

A *layer output* is a result that is worth keeping for every node. It is what a layer returns or,
where a layer propagates several times in a row, what each propagation returns. A layer that returns
several node types has a layer output for each. A layer output's *depth* is the number of hops that
it takes to compute it from the input features.

To compute the layer outputs of one depth, the whole model is run on the targets and their direct
neighbours. The layers and propagations of every other depth are skipped, and the rows that are kept
for them are returned as their results. For example, to compute depth 2, the first layer is not run,
and the second layer reads the first layer's kept outputs. The code between the layers, such as
norms, residuals and jumping knowledge, runs as written.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from gnnserve.model.accuracy import Outputs
from gnnserve.model.divergence import Diverged, refusing_unused_layers
from gnnserve.model.hooks import Arguments, PropagateArguments
from gnnserve.model.optimisations import OptimisedPass, TrimmedModel, of_targets, resized
from gnnserve.model.runner import Feed
from gnnserve.model.trace import LayerCall, Propagation, Rows, Trace
from gnnserve.sampling.batch import Batch


@dataclass(frozen=True, eq=False)
class LayerOutput:
    """A `LayerOutput` describes one result of a layer or a propagation, for one node type.

    Attributes:
        call: This call in the trace makes the result.
        key: This is the result's key in a dict that the layer returns, or None if there is no dict.
    """

    call: LayerCall | Propagation
    key: Any
    depth: int
    rows: Rows


def find_layer_outputs(trace: Trace, *, prefer_layers: bool) -> list[LayerOutput] | None:
    """Return a model's layer outputs, or None if one would not have a row for each node.

    With `prefer_layers`, what a layer returns is kept where possible, instead of what its
    `propagate` calls return. The layer's result often has far fewer columns. Keeping it also saves
    repeating the work that the layer does after `propagate`, such as a linear map.
    """
    layer_call_of = {
        call: layer_call for layer_call in trace.layer_calls for call in layer_call.propagations
    }
    by_call: dict[LayerCall | Propagation, list[LayerOutput]] = {}
    for call in trace.propagations:
        layer_call = layer_call_of.get(call)
        depth = call.hops_before + 1
        if prefer_layers and layer_call and _can_keep_result(layer_call):
            by_call[layer_call] = [
                LayerOutput(layer_call, key, depth, rows)
                for key, rows in layer_call.results.items()
                if rows
            ]
        elif call.rows:
            by_call[call] = [LayerOutput(call, None, depth, call.rows)]
        else:
            return None
    return [output for outputs in by_call.values() for output in outputs]


def _can_keep_result(layer_call: LayerCall) -> bool:
    """Return whether a layer makes exactly one hop, and returns a row for each node."""
    depths = {call.hops_before for call in layer_call.propagations}
    return len(depths) == 1 and any(layer_call.results.values())


class LayerwiseModel:
    """A `LayerwiseModel` computes one depth of a model at a time, from one-hop subgraphs.

    Attributes:
        trimmed: This is the model with a receptive field of at most one hop.
        layer_outputs: This dict holds all layer outputs, by the call that makes them.
        depth: This is the model's number of hops, and at least 1. A run for this last depth does
            not stop at a layer, but goes on to give the model's own output.
        kept: These layer outputs are stored for every node. They are all but those of the last
            depth.
    """

    def __init__(self, trimmed: TrimmedModel, layer_outputs: list[LayerOutput]) -> None:
        """Wrap `trimmed`, which must have the receptive field of the whole model."""
        one_hop = replace(trimmed.receptive_field, hops=min(trimmed.receptive_field.hops, 1))
        optimisations = replace(trimmed.optimisations, shrink=False)
        self.trimmed = TrimmedModel(trimmed.model, trimmed.trace, one_hop, optimisations)
        self.layer_outputs: dict[LayerCall | Propagation, list[LayerOutput]] = {}
        for output in layer_outputs:
            self.layer_outputs.setdefault(output.call, []).append(output)
        self.depth = max(trimmed.trace.depth, 1)
        self.kept = [output for output in layer_outputs if output.depth < self.depth]

    def kept_at(self, depth: int) -> list[LayerOutput]:
        return [output for output in self.kept if output.depth == depth]

    def types_at(self, depth: int) -> list[str]:
        """Return the distinct node types that have a kept layer output at a depth."""
        return list(dict.fromkeys(output.rows.node_type for output in self.kept_at(depth)))

    def run(
        self, batch: Batch, depth: int, read: Callable[[LayerOutput], Tensor]
    ) -> tuple[dict[LayerOutput, Tensor], Outputs]:
        """Compute one depth for a batch's targets, and return (layer outputs, model outputs).

        At the last depth, the first dict is empty. At any other depth, the second dict is empty,
        and the first holds the layer outputs of `kept_at(depth)`.

        `read(layer_output)` must return the kept rows of that layer output for all of the batch's
        nodes. Only the rows of depths below `depth` need to hold correct values.

        Raises:
            Diverged: The run does not match the trace.
        """
        model = self.trimmed.model
        trace = self.trimmed.trace
        feed = model.feed(batch)
        hooks = _LayerwisePass(self, feed, depth, read)
        try:
            with refusing_unused_layers(trace), hooks.attached(trace.layers):
                outputs = model.run(feed)
        except _Finished:
            return hooks.results, {}
        if depth < self.depth:
            raise Diverged
        return {}, of_targets(outputs, batch.subgraph)


class _Finished(BaseException):
    """This exception ends a run as soon as every layer output of the wanted depth is computed.

    It derives from `BaseException` so that an `except Exception` in the model does not catch it.
    """


class _LayerwisePass(OptimisedPass):
    """A `_LayerwisePass` hooks one run of the model, to compute the layer outputs of one depth.

    The calls that make the layer outputs of other depths are skipped, and return kept rows instead.

    Attributes:
        results: For each layer output that this run has computed, this holds the targets' rows.
    """

    def __init__(
        self,
        layerwise: LayerwiseModel,
        feed: Feed,
        depth: int,
        read: Callable[[LayerOutput], Tensor],
    ) -> None:
        super().__init__(layerwise.trimmed, feed)
        self._layer_outputs = layerwise.layer_outputs
        self._depth = depth
        self._read = read
        self._num_wanted = len(layerwise.kept_at(depth))
        self._nodes = feed.batch.subgraph.nodes
        self.results: dict[LayerOutput, Tensor] = {}

    def level(self, call: Propagation) -> int:
        """Return level 0, the targets themselves: a pass for one depth needs no other rows."""
        return 0

    def run_layer(
        self, layer_call: LayerCall, forward: Callable[[Arguments], Any], arguments: Arguments
    ) -> Any:
        outputs = self._layer_outputs.get(layer_call)
        if not outputs:
            return forward(arguments)
        if outputs[0].depth == self._depth:
            # A layer's result is normally padded back to full size for the code that follows. If
            # this layer gives the last of the wanted outputs, the run ends here, so the padding is
            # left out.
            self._shrink = len(self.results) + len(outputs) == self._num_wanted
            parts = layer_call.split_result(super().run_layer(layer_call, forward, arguments))
            found = {}
            for output in outputs:
                found[output.key] = parts[output.key]
                self._record(output, parts[output.key])
        else:
            self.skip(layer_call)
            found = {output.key: self._read(output) for output in outputs}
        return layer_call.join_result(dict.fromkeys(layer_call.results) | found)

    def run_propagation(
        self, call: Propagation, propagate: Callable[..., Any], arguments: PropagateArguments
    ) -> Any:
        if call not in self._layer_outputs:
            return super().run_propagation(call, propagate, arguments)
        [output] = self._layer_outputs[call]
        # Kept rows have their nodes on axis 0, but a propagation may have them on another axis.
        node_axis = output.rows.axis
        if output.depth != self._depth:
            return self._read(output).movedim(0, node_axis)
        result = super().run_propagation(call, propagate, arguments)
        num_nodes = self._nodes[output.rows.node_type].cum_sampled_nodes[-1]
        rows = resized(result.movedim(node_axis, 0), num_nodes)
        self._record(output, rows)
        return rows.movedim(0, node_axis)

    def _record(self, output: LayerOutput, rows: Tensor) -> None:
        """Save the targets' rows of a layer output. Raise `_Finished` once all are saved."""
        if not self._num_wanted:
            return
        num_targets = self._nodes[output.rows.node_type].cum_sampled_nodes[0]
        self.results[output] = rows[:num_targets]
        if len(self.results) == self._num_wanted:
            raise _Finished
        # The model runs on and may write to `rows`, so the saved rows must be a copy.
        self.results[output] = self.results[output].clone()
