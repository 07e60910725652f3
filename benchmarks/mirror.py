"""This module draws random changes to the workload's graph, and runs plain PyG on the result."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch
from torch_geometric.utils import k_hop_subgraph

from benchmarks import workload
from gnnserve_client import Change

_FRIENDS = 5
_KEPT_VISITORS = 1000
# A server needs this much memory for a node and for an edge, as docs/capacity.md counts it.
_NODE_BYTES, _EDGE_BYTES = 1040, 24


class Step(NamedTuple):
    """A `Step` describes one call of a method of `Change`.

    Attributes:
        method: This is the method's name.
        ids: These are the ids of the nodes, or of the edges' sources.
        other: This is the nodes' features or the edges' targets, if the method takes either.
    """

    method: str
    ids: list[int]
    other: Any = None


class Mirror:
    """A `Mirror` keeps a copy of the server's graph, on which plain PyG gives reference outputs.

    `draw` makes up a change, but the copy has it only after `apply`, which may come several changes
    later. The ids of added nodes start above the rows of the original graph.
    """

    def __init__(self) -> None:
        self._data, self._rng = workload.make_graph(), np.random.default_rng(1)
        # These are the nodes that drawn changes have added and not yet removed, oldest first.
        self._drawn: deque[int] = deque()
        self._next_id = workload.NODES
        # Each node that applied changes have added maps to its features.
        self._added: dict[int, np.ndarray] = {}
        # The added edges are grouped by the greater of the ids at their two ends.
        self._edges: dict[int, list[tuple[int, int]]] = {}
        self.version, self.touched = 0, [0]

    @property
    def gained_bytes(self) -> int:
        return len(self._added) * _NODE_BYTES + sum(map(len, self._edges.values())) * _EDGE_BYTES

    def draw(self) -> list[Step]:
        self.touched = [a, b] = self._rng.integers(workload.NODES, size=2).tolist()
        kind = self._rng.integers(3)
        if kind == 0:
            return [Step("set_features", [a], self._features())]
        if kind == 1:
            return [Step("add_edges", [a], [b])]
        self._drawn.append(id := self._next_id)
        self._next_id += 1
        steps = self.visit(id)
        self.touched = steps[-1].other
        if len(self._drawn) > _KEPT_VISITORS:
            steps.append(Step("remove_nodes", [self._drawn.popleft()]))
        return steps

    def visit(self, id: int) -> list[Step]:
        """Return the steps that add a *visitor*: a new node with edges to and from old nodes."""
        friends = self._rng.integers(workload.NODES, size=_FRIENDS).tolist()
        return [
            Step("add_nodes", [id], self._features()),
            Step("add_edges", friends, [id] * _FRIENDS),
            Step("add_edges", [id] * _FRIENDS, friends),
        ]

    def change(self, steps: list[Step]) -> Change:
        change = Change()
        for method, ids, other in steps:
            getattr(change, method)(ids, *[other] * (other is not None))
        return change

    def apply(self, steps: list[Step]) -> None:
        self.version += 1
        for method, ids, other in steps:
            if method == "set_features":
                self._data.x[ids] = torch.from_numpy(other)
            elif method == "add_nodes":
                self._added[ids[0]] = other
            elif method == "add_edges":
                for edge in zip(ids, other, strict=True):
                    self._edges.setdefault(max(edge), []).append(edge)
            else:
                del self._added[ids[0]], self._edges[ids[0]]

    @torch.no_grad()
    def outputs(self, model: torch.nn.Module, ids: list[int], assumed: list[Step]) -> np.ndarray:
        """Return plain PyG's outputs for some nodes, as if the `assumed` steps had been applied.

        `assumed` must be empty or come from `visit`. The model runs on the nodes' 2-hop subgraph,
        which is all that it sees.
        """
        added = self._added | {step.ids[0]: step.other for step in assumed[:1]}
        edges = [edge for some in self._edges.values() for edge in some]
        edges += [edge for step in assumed[1:] for edge in zip(step.ids, step.other, strict=True)]
        rows = {id: row for row, id in enumerate(added, workload.NODES)}
        index = torch.tensor([rows.get(id, id) for edge in edges for id in edge], dtype=torch.long)
        index = torch.cat([self._data.edge_index, index.view(-1, 2).T], dim=1)
        x = torch.cat([self._data.x, *map(torch.from_numpy, added.values())])
        targets = [rows.get(id, id) for id in ids]
        nodes, index, places, _ = k_hop_subgraph(targets, 2, index, True, len(x))
        return model(x[nodes], index)[places].numpy()

    def _features(self) -> np.ndarray:
        return self._rng.standard_normal((1, workload.FEATURES), np.float32)
