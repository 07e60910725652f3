"""This module defines what is explained, and the small changes that are tried on it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from gnnserve.graph.store import EdgeType
from gnnserve.model.accuracy import Outputs
from gnnserve.model.links import score
from gnnserve.model.runner import Model
from gnnserve.model.signature import Link
from gnnserve.sampling.subgraph import Targets


@dataclass(frozen=True)
class Subject:
    """A `Subject` is the answer that is explained: a node's output, or the score of a link.

    Attributes:
        nodes: This holds the type and the row of the node, or of the link's source and target.
    """

    nodes: tuple[tuple[str, int], ...]
    link: Link | None = None

    @cached_property
    def targets(self) -> Targets:
        return {
            name: np.unique([row for node_type, row in self.nodes if node_type == name])
            for name, _ in self.nodes
        }

    def answers(self, model: Model, outputs: Outputs, num_copies: int = 1) -> Tensor:
        """Return the answer for each copy of the targets, as [copies, columns].

        `outputs` starts with every copy of the first target, then every copy of the second.
        """
        ends = []
        for node_type, row in self.nodes:
            start = num_copies * int(self.targets[node_type].searchsorted(row))
            ends.append(outputs[node_type][start : start + num_copies])
        if not self.link:
            return ends[0].reshape(num_copies, -1)
        index = torch.arange(num_copies, device=ends[0].device).repeat(2, 1)
        return score(model, self.link, ends[0], ends[1], index).reshape(num_copies, -1)


class Edge(NamedTuple):
    """An `Edge` names one edge by its id, with the rows of its two ends."""

    edge_type: EdgeType
    edge_id: int
    source: int
    target: int


class Removal(NamedTuple):
    """A `Removal` takes one edge away, and perhaps its way back, which then comes second."""

    edges: tuple[Edge, ...]


class Reset(NamedTuple):
    """A `Reset` sets one feature value of one node to its column's mean."""

    node_type: str
    row: int
    attribute: str
    column: int
    value: float
    mean: float


Trial: TypeAlias = Removal | Reset
