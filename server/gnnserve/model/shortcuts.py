"""Hooks that make an unmodified model compute only what its targets need.

With r hops still to come, only the nodes of level r or lower matter, and they are a prefix of
the subgraph. Any of these shortcuts can be silently wrong for some layer, so the probe tries
each against a plain forward pass before it is used.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn import MessagePassing

from gnnserve.graph.convert import ADJ_T
from gnnserve.graph.features import Batch
from gnnserve.graph.sampler import Reach
from gnnserve.graph.store import EDGE, NODE, Direction
from gnnserve.model import sparse
from gnnserve.model.runner import Feed, Model
from gnnserve.model.trace import Slot, Step, Trace


class Inputs(Enum):
    """What a layer is handed, cheapest first."""

    PAIR = "bipartite blocks"  # (source rows, target rows), and the edges between them
    PREFIX = "trimmed inputs"  # the rows that it reads, and the edges into the rows that it yields
    DEGREES = "trimmed inputs with degrees"  # also the edges that make up those rows' degrees


class Messages(Enum):
    """What its `propagate` does, cheapest first. Each leaves out the edges into unneeded rows."""

    NARROW = "sparse products for needed rows"
    SPARSE = "sparse products"
    NEEDED = "only needed messages"


@dataclass(frozen=True)
class Shortcuts:
    inputs: Mapping[type, Inputs] = field(default_factory=dict)  # by the layer's class
    messages: Mapping[type, Messages] = field(default_factory=dict)
    # Whether a layer's output keeps only the rows still needed. If not, it is padded back to full
    # size, which residual connections require.
    shrink: bool = False

    def __bool__(self) -> bool:
        return bool(self.inputs or self.messages or self.shrink)

    def __str__(self) -> str:
        tables: list[Mapping[type, Enum]] = [self.inputs, self.messages]
        parts = [
            f"{kind.__name__}: {', '.join(table[kind].value for table in tables if kind in table)}"
            for kind in {**self.inputs, **self.messages}
        ]
        return "; ".join(parts + ["outputs shrink"] * self.shrink) or "none"


class Diverged(Exception):
    """The model's calls differ from the trace: its control flow depends on the data."""


def has_own_sparse_product(layer: MessagePassing) -> bool:
    """False for a subclass that changes a message but inherits the product that ignores it."""
    for kind in type(layer).__mro__:
        if "message_and_aggregate" in vars(kind):
            return bool(layer.fuse) and layer.flow == "source_to_target"
        if "message" in vars(kind) or "aggregate" in vars(kind):
            break
    return False


class TrimmedModel:
    """A model with shortcuts. Its hooks are in place only during a run."""

    def __init__(self, model: Model, trace: Trace, reach: Reach, shortcuts: Shortcuts) -> None:
        self.model, self.trace, self.reach, self.shortcuts = model, trace, reach, shortcuts
        self._stepping = {step.layer for step in trace.steps} if shortcuts else set()
        self._propagating = {call.layer for call in trace.propagations} if shortcuts else set()

    def using(self, shortcuts: Shortcuts) -> "TrimmedModel":
        return TrimmedModel(self.model, self.trace, self.reach, shortcuts)

    def run(self, batch: Batch) -> Tensor:
        """The outputs of the batch's targets. Raises Diverged, or whatever the model raises."""
        feed = self.model.feed(batch)
        this = _Pass(self, feed)
        with ExitStack() as hooks:
            for layer in self._stepping:
                hooks.enter_context(layer.register_forward_pre_hook(this.enter, with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(this.leave))
            for layer in self._propagating:
                hooks.enter_context(layer.register_propagate_forward_pre_hook(this.propagate))
            return self.model.run(feed)[: batch.subgraph.nodes[NODE].ends[0]]


class _Pass:
    """The hooks of one run, and how far through the trace it has come."""

    def __init__(self, owner: TrimmedModel, feed: Feed) -> None:
        self._shortcuts, self._reach, self._feed = owner.shortcuts, owner.reach, feed
        self._layout = owner.model.signature.sparse_layout
        self._steps, self._propagations = iter(owner.trace.steps), iter(owner.trace.propagations)
        # Hops that the trace did not see, such as a hand-written product, may come at any point.
        self._slack = max(owner.reach.hops - owner.trace.depth, 0)
        self._nesting = 0
        self._rows_in = self._rows_out = 0
        self._exact_block: Tensor | None = None  # edges sorted by target, all of them needed

    def enter(self, layer: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._nesting += 1
        if self._nesting > 1:
            return None
        step = next(self._steps, None)
        if step is None or step.layer is not layer:
            raise Diverged
        hops = [call.hops_after + self._slack for call in step.propagations]
        self._rows_in = self._rows_out = 0
        if not hops or not step.per_node:
            return None
        slots: dict[Slot, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        self._rows_in, self._rows_out = slots[step.per_node[0]].size(0), self._nodes_to(min(hops))
        mode = self._shortcuts.inputs.get(type(layer))
        if mode is None or step.edges is None:
            return None
        slots |= self._block(step, slots, mode, max(hops))
        return tuple(slots[at] for at in range(len(args))), {name: slots[name] for name in kwargs}

    def leave(self, layer: Module, args: Any, result: Any) -> Any:
        self._nesting -= 1
        if self._nesting or not self._rows_in or not isinstance(result, Tensor):
            return None
        return _resized(result, self._rows_out if self._shortcuts.shrink else self._rows_in)

    def propagate(self, layer: MessagePassing, inputs: tuple[Any, Any, dict[str, Any]]) -> Any:
        call = next(self._propagations, None)
        if call is None or call.layer is not layer:
            raise Diverged
        edges, size, kwargs = inputs
        mode = self._shortcuts.messages.get(type(layer))
        if mode is None or edges.layout != torch.strided:
            return None
        needed = self._nodes_to(call.hops_after + self._slack)
        if edges is not self._exact_block:
            targets = edges[1 if layer.flow == "source_to_target" else 0]
            keep = (targets < needed).nonzero().squeeze(1)
            if mode is not Messages.NEEDED:
                keep = keep[targets[keep].argsort(stable=True)]
            edges = edges.index_select(1, keep)
            kwargs = kwargs | {name: kwargs[name].index_select(0, keep) for name in call.per_edge}
        if mode is Messages.NEEDED:
            return edges, size, kwargs

        x, weights = kwargs["x"], kwargs.get("edge_weight")
        sources, others = (x, x) if isinstance(x, Tensor) else x
        rows = needed if mode is Messages.NARROW else len(sources if others is None else others)
        values = sources.new_ones(edges.size(1)) if weights is None else weights.to(sources.dtype)
        return sparse.csr(edges, values.reshape(-1), (rows, len(sources))), size, kwargs

    def _block(
        self, step: Step, slots: dict[Slot, Any], mode: Inputs, level: int
    ) -> dict[Slot, Any]:
        """The arguments for a step whose first propagation must get `level` right."""
        batch, reach = self._feed.batch, self._reach
        edges, rows = batch.edge_index[EDGE], self._nodes_to(level + 1)
        if mode is Inputs.DEGREES:  # the next row stands in for every node beyond
            count = self._edges_to(level + 1) if reach.degrees in reach.follows else edges.size(1)
            edges, rows = edges[:, :count].clamp(max=rows), rows + 1
        else:
            edges = edges[:, : self._edges_to(level)]
            if reach.follows is Direction.IN and len(step.propagations) == 1:
                self._exact_block = edges

        count, shape = edges.size(1), (self._rows_out if mode is Inputs.PAIR else rows, rows)
        block: dict[Any, Any] = {slot: _resized(slots[slot], rows) for slot in step.per_node}
        block |= {slot: slots[slot][:count] for slot in step.per_edge}
        if ADJ_T in batch.edges[EDGE] and self._feed.edges.layout != torch.strided:
            edges = sparse.adj_t(edges, batch.edges[EDGE][ADJ_T][:count], shape, self._layout)
        block[step.edges] = edges
        if mode is Inputs.PAIR:
            x = block[step.per_node[0]]
            block[step.per_node[0]] = x, x[: self._rows_out]
        return block

    def _nodes_to(self, level: int) -> int:
        return self._feed.batch.subgraph.nodes[NODE].ends[: level + 1][-1]

    def _edges_to(self, level: int) -> int:
        return self._feed.batch.subgraph.edges[EDGE].ends[: level + 1][-1]


def _resized(tensor: Tensor, rows: int) -> Tensor:
    """Cut to `rows`, or padded with zeros."""
    if len(tensor) >= rows:
        return tensor[:rows]
    return torch.cat([tensor, tensor.new_zeros(rows - len(tensor), *tensor.shape[1:])])
