"""This module gives a plan its memory, its way to run the model, and its place on disk."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from gnnserve.config import Config
from gnnserve.errors import Unsuitable
from gnnserve.graph.selection import ModelInputs, Selection
from gnnserve.model.optimisations import TrimmedModel
from gnnserve.model.runner import float_dtype
from gnnserve.model.servable import Servable
from gnnserve.plans.footprint import Footprint
from gnnserve.plans.forward import Forward
from gnnserve.plans.layer_state import Kept
from gnnserve.plans.placement import MemoryBudget, MemoryTier, Placement
from gnnserve.sizes import format_size
from gnnserve.storage.saved_layers import SavedLayers


@dataclass(frozen=True)
class Outfitter:
    """An `Outfitter` makes the parts that any plan for one model and one server needs.

    Attributes:
        selection: This picks the model's own attributes from the shared graph.
    """

    servable: Servable
    config: Config
    budget: MemoryBudget
    selection: Selection

    @property
    def device(self) -> torch.device:
        return self.budget.device

    def place(self, kept: Sequence[Kept] = ()) -> Placement:
        """Move the model to its device, and decide where its arrays will lie.

        Raises:
            Unsuitable: The kept values fit neither in memory nor on disk.
        """
        bound = self.servable.bound
        bound.model.to(self.device)
        counts = {name: nodes.count for name, nodes in bound.graph.nodes.items()}
        state_bytes = sum(
            counts[stage.node_type] * math.prod(row_shape) * dtype.itemsize
            for _, stage, row_shape, dtype in kept
        )
        output_bytes = 0
        if self.config.answer_cache:
            item_bytes = float_dtype(bound.model.module).itemsize
            for name, sample in bound.answers.items():
                output_bytes += counts[name] * math.prod(sample.shape[1:]) * item_bytes
        placement = self.budget.place(bound.graph, bound.model.nbytes, output_bytes, state_bytes)
        is_mapped = placement.state.tier is MemoryTier.MAPPED
        if is_mapped and state_bytes > shutil.disk_usage(placement.scratch).free:
            raise Unsuitable(
                f"its {format_size(state_bytes)} of state fit neither in --memory"
                f" nor in {placement.scratch}"
            )
        return placement

    def forward(
        self,
        trimmed: TrimmedModel,
        footprint: Footprint,
        plain_footprint: Footprint,
        placement: Placement,
    ) -> Forward:
        bound = self.servable.bound
        golden_edges = bound.golden_graph.edges
        return Forward(
            trimmed,
            footprint,
            placement,
            ModelInputs(self.selection, bound.graph),
            float_dtype(bound.model.module),
            node_types=list(bound.answers),
            plain_footprint=plain_footprint,
            sorted_by_target=[
                key for key, edges in golden_edges.items() if edges.is_sorted_by_target
            ],
        )

    def saved_layers(self, layout: object) -> SavedLayers | None:
        """Return where the layered plan saves its state, if the server has a state folder.

        `layout` is a JSON value that says what the kept values are. Saved state is used again only
        if its layout is the same.
        """
        if not self.config.state_dir:
            return None
        return SavedLayers(self.config.state_dir, self.servable, [layout, self.config.tf32])

    def cache_bytes(self, placement: Placement) -> int:
        """Return the most memory that the cached loader may take."""
        capacity_bytes = self.config.cache_size
        # If arrays are paged in from mapped files, the loader's cache gets at most a sixteenth of
        # the memory budget. The rest does more good in the operating system's cache of those files.
        if placement.paged:
            capacity_bytes = min(capacity_bytes, placement.budget_bytes // 16)
        return capacity_bytes
