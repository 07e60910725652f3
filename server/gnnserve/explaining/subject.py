"""This module defines what is explained, and the small changes that are tried on it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from gnnserve.graph.kernels import Array
from gnnserve.graph.store import EdgeType
from gnnserve.model.accuracy import Outputs
from gnnserve.model.heads import Head
from gnnserve.model.link import Link
from gnnserve.model.links import as_tensors, score
from gnnserve.model.runner import Model
from gnnserve.sampling.subgraph import Targets


@dataclass(frozen=True)
class Subject:
    """A `Subject` is the answer that is explained: a node's output, or the score of a link.

    Attributes:
        nodes: This holds the type and the row of the node, or of the link's source and target.
        head: This is the node's output that is explained.
        attributes: The link's decoder gets these, each of which has one row.
    """

    nodes: tuple[tuple[str, int], ...]
    link: Link | None = None
    head: Head | None = None
    attributes: dict[str, Array] = field(default_factory=dict)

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
            assert self.head
            return self.head.of(ends[0]).reshape(num_copies, -1)
        index = torch.arange(num_copies, device=ends[0].device).repeat(2, 1)
        attributes = as_tensors(self.attributes, [0] * num_copies, index.device)
        return score(model, self.link, ends[0], ends[1], index, attributes).reshape(num_copies, -1)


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
