"""The layered plan's kept state: every node's row of every stage, and which rows are fresh."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gnnserve.graph.features import Batch, take_rows
from gnnserve.model.accuracy import Outputs
from gnnserve.model.stages import Stage, StagedModel


class LayerState:
    """Only the engine thread uses it. The tables may be on the model's device or on the host."""

    def __init__(self, staged: StagedModel, tables: Sequence[Tensor]) -> None:
        self._staged = staged
        self.tables = dict(zip(staged.kept, tables, strict=True))
        self.fresh = {  # by depth and node type
            (stage.depth, stage.rows.node_type): np.zeros(len(table), np.bool_)
            for stage, table in self.tables.items()
        }

    def advance(self, batch: Batch, depth: int) -> Outputs:
        """Compute one depth for a batch's targets. Only the last has outputs, the model's.

        The lower depths must be fresh for all of the batch's nodes.
        """
        blocks = batch.subgraph.nodes

        def read(stage: Stage) -> Tensor:
            index = batch.rows[name := stage.rows.node_type]
            if stage.depth < depth:
                return take_rows(self.tables[stage], blocks[name].rows, index)
            # A deeper stage that comes earlier in the code. Nothing that is wanted depends on it.
            dtype = next(iter(self.tables.values())).dtype
            return torch.zeros(len(index), *stage.rows.shape, dtype=dtype, device=index.device)

        results, outputs = self._staged.run(batch, depth, read)
        for stage, values in results.items():
            table, name = self.tables[stage], stage.rows.node_type
            targets = blocks[name].targets
            rows = torch.from_numpy(targets) if table.is_cpu else batch.rows[name][: len(targets)]
            table.index_copy_(0, rows, values.to(table.device, table.dtype))
        for name in self._staged.types_at(depth):
            self.fresh[depth, name][blocks[name].targets] = True
        return outputs
