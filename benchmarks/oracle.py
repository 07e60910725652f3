"""This module runs plain PyG on a copy of a workload's graph, to check a changing server."""

import copy
from typing import Self

import numpy as np
import torch
from torch import Tensor

from benchmarks import workload
from gnnserve_client import Prediction

_PLAIN_EDGES = ("node", "to", "node")


class Oracle:
    """An `Oracle` holds a model, and a graph to which the server's changes are made too.

    Attributes:
        node_type: Calls ask about nodes of this type, and changes set their features.
        edge_type: Changes add edges of this type, whose targets are those nodes.
    """

    def __init__(self, name: str, scale: float) -> None:
        data = workload.make_graph(name, scale)
        self._model = workload.make_model(name)
        self._is_typed = name == "shop"
        # A GCN also reads the degrees of its farthest nodes.
        self._hops = 3 if name == "gcn" else 2
        self.edge_type = workload.BOUGHT_BY if self._is_typed else _PLAIN_EDGES
        self.node_type = self.edge_type[2]
        self._x = data.x_dict if self._is_typed else {"node": data.x}
        self._edges = data.edge_index_dict if self._is_typed else {_PLAIN_EDGES: data.edge_index}
        self._new_edges: list[Tensor] = []

    def count(self, node_type: str) -> int:
        return len(self._x[node_type])

    def set_features(self, nodes: np.ndarray, x: np.ndarray) -> None:
        self._x[self.node_type][nodes] = torch.from_numpy(x)

    def add_edges(self, sources: np.ndarray, targets: np.ndarray) -> None:
        self._new_edges.append(torch.from_numpy(np.stack([sources, targets])))

    def replace_edges(self, edge_index: np.ndarray) -> None:
        self._edges[self.edge_type] = torch.from_numpy(edge_index)
        self._new_edges = []

    def with_new_node(self, x: np.ndarray, friends: np.ndarray) -> Self:
        """Return a copy that has one more node, with edges to and from its friends."""
        other = copy.copy(self)
        other._x = {self.node_type: torch.cat([self._x[self.node_type], torch.from_numpy(x)])}
        other._edges = dict(self._edges)
        other._new_edges = list(self._new_edges)
        new_node = np.full_like(friends, self.count(self.node_type))
        other.add_edges(new_node, friends)
        other.add_edges(friends, new_node)
        return other

    @torch.no_grad()
    def check(self, answer: Prediction) -> None:
        """End the program unless an answer is that of plain PyG on all that the model can see."""
        self._edges[self.edge_type] = torch.cat([self._edges[self.edge_type], *self._new_edges], 1)
        self._new_edges = []
        is_reached, edges = self._neighbourhood(answer.ids)
        x = {name: self._x[name][mask] for name, mask in is_reached.items()}
        places = {name: mask.cumsum(0) - 1 for name, mask in is_reached.items()}
        for (source_type, relation, target_type), (sources, targets) in edges.items():
            ends = places[source_type][sources], places[target_type][targets]
            edges[source_type, relation, target_type] = torch.stack(ends)
        inputs = (x, edges) if self._is_typed else (x["node"], edges[_PLAIN_EDGES])
        outputs = self._model(*inputs)[places[self.node_type][answer.ids]]
        workload.check(answer.outputs, outputs.numpy())

    def _neighbourhood(self, ids: list[int]) -> tuple[dict[str, Tensor], dict[tuple, Tensor]]:
        """Return a mask of the nodes that the model reads for some ids, and the edges it reads."""
        is_reached = {name: torch.zeros(len(x), dtype=torch.bool) for name, x in self._x.items()}
        is_reached[self.node_type][ids] = True
        for _ in range(self._hops):
            edges = {
                edge_type: edge_index[:, is_reached[edge_type[2]][edge_index[1]]]
                for edge_type, edge_index in self._edges.items()
            }
            for (source_type, _, _), (sources, _) in edges.items():
                is_reached[source_type][sources] = True
        return is_reached, edges
