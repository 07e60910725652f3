"""The layered plan's kept state: every node's row of every stage, and which rows are fresh."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gnnserve.graph.features import Batch, take_rows
from gnnserve.graph.store import NODE
from gnnserve.model.stages import Stage, StagedModel


class LayerState:
    """Only the engine thread uses it. The tables may be on the model's device or on the host."""

    def __init__(self, staged: StagedModel, tables: Sequence[Tensor], num_nodes: int) -> None:
        self._staged = staged
        self.tables = dict(zip(staged.kept, tables, strict=True))
        self.fresh = {depth: np.zeros(num_nodes, np.bool_) for depth in range(1, staged.depth)}

    def advance(self, batch: Batch, depth: int) -> Tensor | None:
        """Compute one depth for a batch's targets. The last depth returns the model's output.

        The lower depths must be fresh for all of the batch's nodes.
        """
        block, index = batch.subgraph.nodes[NODE], batch.rows[NODE]

        def read(stage: Stage) -> Tensor:
            if stage.depth < depth:
                return take_rows(self.tables[stage], block.rows, index)
            # A deeper stage that comes earlier in the code. Nothing that is wanted depends on it.
            dtype = next(iter(self.tables.values())).dtype
            return torch.zeros(len(index), *stage.rows.shape, dtype=dtype, device=index.device)

        results = self._staged.run(batch, depth, read)
        if depth == self._staged.depth:
            return results[0]
        targets = block.rows[: block.ends[0]]
        for stage, values in zip(self._staged.kept_at(depth), results, strict=True):
            table = self.tables[stage]
            rows = torch.from_numpy(targets) if table.is_cpu else index[: len(targets)]
            table.index_copy_(0, rows, values.to(table.device, table.dtype))
        self.fresh[depth][targets] = True
        return None
