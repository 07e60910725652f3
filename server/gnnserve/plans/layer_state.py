"""This module holds the layered plan's state: the kept layer outputs, and which rows are fresh."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gnnserve.graph.columns import AnyColumn, Column, Shadow
from gnnserve.graph.overlay import AnyGraph
from gnnserve.model.accuracy import Outputs
from gnnserve.model.layerwise import LayerOutput, LayerwiseModel
from gnnserve.sampling.batch import Batch


class LayerState:
    """A `LayerState` holds the layer outputs of every node. Only the engine thread may use it.

    Attributes:
        values: This holds a column for each kept layer output, on the model's device or on the
            host.
        fresh: This holds a flag for each node, which says whether the node's values are up to date.
            The key is a depth, which is the number of hops behind a layer output, and a node type.
    """

    def __init__(
        self,
        layerwise: LayerwiseModel,
        columns: Sequence[AnyColumn],
        node_counts: Mapping[str, int] | None = None,
    ) -> None:
        """Make a state in which every row is stale.

        `node_counts` gives the number of freshness flags for each node type. By default, there is
        one flag for each row of a column.
        """
        self._layerwise = layerwise
        self.values: dict[LayerOutput, AnyColumn] = dict(zip(layerwise.kept, columns, strict=True))
        self.fresh: dict[tuple[int, str], Column] = {}
        for layer_output, column in self.values.items():
            node_type = layer_output.rows.node_type
            count = node_counts[node_type] if node_counts else len(column.tensor)
            self.fresh[layer_output.depth, node_type] = Column.of_flags(count)

    def columns(self) -> list[tuple[str, Column]]:
        """List the values and the flags, each with its node type."""
        values = [
            (layer_output.rows.node_type, column)
            for layer_output, column in self.values.items()
            if isinstance(column, Column)
        ]
        return values + [(node_type, flags) for (_, node_type), flags in self.fresh.items()]

    def scratch_for(self, graph: AnyGraph) -> "LayerState":
        """Make a private state for a what-if, or for a read on an older version of the graph.

        The new state reads this state's values, but never writes to them.

        In the new state, a row is flagged as fresh only if the new state has computed that row.
        """
        shadows = [Shadow(column) for column in self.values.values()]
        node_counts = {name: nodes.count for name, nodes in graph.nodes.items()}
        return LayerState(self._layerwise, shadows, node_counts)

    def advance(self, batch: Batch, depth: int) -> Outputs:
        """Compute the layer outputs at `depth` for a batch's targets, and store them.

        At the last depth, this returns the model's outputs for the targets.

        The lower depths must be fresh for all of the batch's nodes.
        """
        blocks = batch.subgraph.nodes

        def read(layer_output: LayerOutput) -> Tensor:
            node_type = layer_output.rows.node_type
            index = batch.rows[node_type]
            if layer_output.depth < depth:
                return self.values[layer_output].take(blocks[node_type].n_id, index)
            # The model's code calls this layer before it has called all the layers at `depth`. This
            # layer's own depth is `depth` or more, so the layers at `depth` cannot depend on its
            # output. Zeros can therefore stand in for that output.
            dtype = next(iter(self.values.values())).tensor.dtype
            shape = (len(index), *layer_output.rows.shape)
            return torch.zeros(shape, dtype=dtype, device=index.device)

        results, outputs = self._layerwise.run(batch, depth, read)
        for layer_output, values in results.items():
            node_type = layer_output.rows.node_type
            targets = blocks[node_type].targets
            self.values[layer_output].put(targets, values, batch.rows[node_type][: len(targets)])
        for node_type in self._layerwise.types_at(depth):
            self.fresh[depth, node_type].put(blocks[node_type].targets, True)
        return outputs
