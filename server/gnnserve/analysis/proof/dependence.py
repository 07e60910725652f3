"""This module defines `Dependence`, which says how far from a node a value's inputs can lie."""

from dataclasses import dataclass

from gnnserve.graph.store import Direction
from gnnserve.sampling.sampler import ReceptiveField

NEVER = -1


@dataclass(frozen=True)
class Dependence:
    """A `Dependence` bounds what a value for one node has been computed from.

    Each distance is in hops from that node, or is `NEVER` if the value reads no such thing. For
    example, after one GCN layer, `features` and `in_edges` are both 1: the layer reads each
    neighbour's features, and counts each neighbour's in-edges.

    Attributes:
        features: The attributes of nodes are read up to this distance.
        layer_outputs: The outputs of layers are read up to this distance. This is used only when
            the interpreter is told to treat those outputs as inputs.
        in_edges: The in-edges of nodes, with their attributes, are read up to this distance.
        out_edges: This is the same for out-edges.
        followed: The nodes that are read lie along edges in these directions.
        reads_attributes: This is False if the value depends on the graph's structure alone.
    """

    features: int = NEVER
    layer_outputs: int = NEVER
    in_edges: int = NEVER
    out_edges: int = NEVER
    followed: Direction = Direction.NONE
    reads_attributes: bool = False

    @property
    def hops(self) -> int:
        """Return the distance of the farthest node that anything is read from."""
        return max(self.features, self.layer_outputs, self.in_edges, self.out_edges)

    def __or__(self, other: "Dependence") -> "Dependence":
        """Return the dependence of a value that is computed from two values for the same node."""
        return Dependence(
            max(self.features, other.features),
            max(self.layer_outputs, other.layer_outputs),
            max(self.in_edges, other.in_edges),
            max(self.out_edges, other.out_edges),
            self.followed | other.followed,
            self.reads_attributes or other.reads_attributes,
        )

    def seen_across(self, direction: Direction) -> "Dependence":
        """Return a neighbour's dependence as a node sees it, across its in-edges or out-edges."""
        distances = (self.features, self.layer_outputs, self.in_edges, self.out_edges)
        features, layer_outputs, in_edges, out_edges = (
            NEVER if distance == NEVER else distance + 1 for distance in distances
        )
        neighbour = Dependence(
            features,
            layer_outputs,
            in_edges,
            out_edges,
            self.followed if self.hops == NEVER else self.followed | direction,
            self.reads_attributes,
        )
        edges = Dependence(in_edges=0) if direction is Direction.IN else Dependence(out_edges=0)
        return neighbour | edges

    def lies_within(self, field: ReceptiveField) -> bool:
        return (
            self.hops <= field.hops
            and self.followed in field.direction_followed
            and self._edges_missing_from(field) in field.degrees
        )

    def _edges_missing_from(self, field: ReceptiveField) -> Direction:
        """Return the directions in which the model reads edges that `field`'s hops leave out."""
        missing = Direction.NONE
        for direction, distance in ((Direction.IN, self.in_edges), (Direction.OUT, self.out_edges)):
            is_walked = direction in field.direction_followed and distance < field.hops
            if distance != NEVER and not is_walked:
                missing |= direction
        return missing
