"""The layered plan's kept state: every node's row of every stage, and which rows are fresh."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gnnserve.graph.columns import AnyColumn, Column, Shadow
from gnnserve.model.accuracy import Outputs
from gnnserve.model.layerwise import LayerOutput, LayerwiseModel
from gnnserve.sampling.batch import Batch
from gnnserve.variants import variant


class LayerState:
    """Only the engine thread uses it. The tables may be on the model's device or on the host."""

    def __init__(self, layerwise: LayerwiseModel, tables: Sequence[Column]) -> None:
        self._layerwise = layerwise
        self.tables: dict[LayerOutput, AnyColumn] = dict(zip(layerwise.kept, tables, strict=True))
        self.fresh: dict[tuple[int, str], AnyColumn] = {  # by depth and node type
            (layer_output.depth, layer_output.rows.node_type): Column.of_flags(len(table.tensor))
            for layer_output, table in self.tables.items()
        }

    def columns(self) -> list[tuple[str, Any]]:
        """The tables and the flags, each with its node type."""
        tables = [
            (layer_output.rows.node_type, table) for layer_output, table in self.tables.items()
        ]
        return tables + [(name, flags) for (_, name), flags in self.fresh.items()]

    def shadowed(self) -> "LayerState":
        """A state that reads this one, and keeps what it writes to itself."""
        return variant(
            self,
            tables={layer_output: Shadow(table) for layer_output, table in self.tables.items()},
            fresh={key: Shadow(flags) for key, flags in self.fresh.items()},
        )

    def advance(self, batch: Batch, depth: int) -> Outputs:
        """Compute one depth for a batch's targets. Only the last has outputs, the model's.

        The lower depths must be fresh for all of the batch's nodes.
        """
        blocks = batch.subgraph.nodes

        def read(layer_output: LayerOutput) -> Tensor:
            index = batch.rows[name := layer_output.rows.node_type]
            if layer_output.depth < depth:
                return self.tables[layer_output].take(blocks[name].n_id, index)
            # A deeper stage that comes earlier in the code. Nothing that is wanted depends on it.
            dtype = next(iter(self.tables.values())).tensor.dtype
            return torch.zeros(
                len(index), *layer_output.rows.shape, dtype=dtype, device=index.device
            )

        results, outputs = self._layerwise.run(batch, depth, read)
        for layer_output, values in results.items():
            targets = blocks[name := layer_output.rows.node_type].targets
            self.tables[layer_output].put(targets, values, batch.rows[name][: len(targets)])
        for name in self._layerwise.types_at(depth):
            self.fresh[depth, name].put(blocks[name].targets, True)
        return outputs
