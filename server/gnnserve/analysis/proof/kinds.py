"""This module defines the *kinds* of tensor that the proof tells apart.

| Kind | Example |
| --- | --- |
| `Rowless.CONSTANT` | A weight, or anything else that is computed from no node or edge |
| `Rowless.SIZE` | `edge_index.max() + 1` |
| `RowTensor` | `x`, `edge_attr`, `x[edge_index[0]]`, and also `edge_index` itself |
| `Adjacency` | A sparse `adj_t` |
| `Global` | `x.mean(0)` |
| `Unknown` | The result of an operation that has no rule |
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple, Protocol, TypeAlias

from gnnserve.analysis.proof.dependence import Dependence
from gnnserve.analysis.proof.program import Value
from gnnserve.analysis.proof.source_lines import CallSite
from gnnserve.graph.store import EdgeType, StoreKey

MIXES_ROWS = "mixes rows that no edge joins"
USES_POSITION = "depends on the position of a node or an edge in the whole graph"


class NoRule(Exception):
    """A rule raises this if it cannot tell what an operation's result depends on."""


class NotLocal(Exception):
    """A rule raises this if an operation's result can depend on the whole graph.

    The message follows the operation's name in a sentence, as `MIXES_ROWS` does.
    """


class Finding(NamedTuple):
    """A `Finding` says what one operation does, in words for the user."""

    function: str
    site: CallSite
    what: str

    def __str__(self) -> str:
        text = f"`{self.function}`"
        if self.site.pyg_name:
            text += f" in {self.site.pyg_name}"
        text += f" {self.what}"
        return f"{text}, at {self.site.user_line}" if self.site.user_line else text


class Rowless(Enum):
    """This enum lists the kinds that have no rows."""

    CONSTANT = auto()  # The tensor is the same on every graph.
    SIZE = auto()  # The tensor is a count of nodes that was taken from the largest index.


class End(Enum):
    """This enum says which node or edge an index holds the number of."""

    ITSELF = auto()  # The row's own node or edge is meant, as in `torch.arange(len(x))`.
    SOURCE = auto()
    TARGET = auto()


@dataclass(frozen=True)
class Segment:
    """A `Segment` is a stretch of consecutive rows that belong to the nodes or edges of one type.

    Most tensors are a single segment. An `edge_index` with added self-loops has two: one of edges,
    and one of nodes.

    Attributes:
        store_key: This is the node type or the edge type. It is None for a *filler*, whose rows are
            all equal, as in `torch.ones(num_edges)`. A filler can stand beside rows of any type.
        selected: If masks have picked the rows, these are the nodes or edges that are left.
        own: This is what a row has read at its own node or edge.
        source: An edge's row depends on this, as seen from the edge's source.
        target: An edge's row depends on this, as seen from the edge's target.
        ends: This is empty unless the rows are indices. For `edge_index` it is (SOURCE, TARGET). If
            it has a single item, then every index in a row is of that kind.
        at_loops: If the rows are a mask that compares each edge's two ends, this is the mask's
            value at self-loops.
    """

    size: int
    store_key: StoreKey | None = None
    selected: tuple[int, ...] | None = None
    own: Dependence = Dependence()
    source: Dependence = Dependence()
    target: Dependence = Dependence()
    ends: tuple[End, ...] = ()
    at_loops: bool | None = None

    @property
    def is_filler(self) -> bool:
        return self.store_key is None

    @property
    def is_of_nodes(self) -> bool:
        return isinstance(self.store_key, str)

    def store_at(self, end: End) -> StoreKey | None:
        """Return the type of the nodes or edges that an index of this kind numbers."""
        if end is End.ITSELF:
            return self.store_key
        assert isinstance(self.store_key, EdgeType)
        return self.store_key.source if end is End.SOURCE else self.store_key.target

    def also_reading(self, other: "Segment") -> "Segment":
        """Return this segment after each of its rows has also read the same row of `other`."""
        return replace(
            self,
            own=self.own | other.own,
            source=self.source | other.source,
            target=self.target | other.target,
        )

    def as_data(self) -> "Segment":
        """Return the same rows, with values that are neither indices nor a test for loops."""
        return replace(self, ends=(), at_loops=None)


@dataclass(frozen=True)
class RowTensor:
    """A tensor of this kind has an axis that runs over nodes or edges, which is its *row axis*.

    Attributes:
        merged: A reshape may fold other axes into the row axis. These are the lengths that it has
            folded in before and after the rows. For example, they are (1, 4) when a tensor of shape
            [nodes, 4, 8] becomes [nodes * 4, 8].
    """

    axis: int
    segments: tuple[Segment, ...]
    merged: tuple[int, int] = (1, 1)

    @property
    def size(self) -> int:
        return sum(segment.size for segment in self.segments)

    @property
    def is_merged(self) -> bool:
        return self.merged != (1, 1)

    @property
    def is_index(self) -> bool:
        return any(segment.ends for segment in self.segments)

    @property
    def is_filler(self) -> bool:
        return len(self.segments) == 1 and self.segments[0].is_filler

    @property
    def reads_attributes(self) -> bool:
        return any(
            (segment.own | segment.source | segment.target).reads_attributes
            for segment in self.segments
        )

    def along(self, axis: int) -> "RowTensor":
        return self if axis == self.axis else replace(self, axis=axis)

    def with_segments(self, segments: Iterable[Segment]) -> "RowTensor":
        return replace(self, segments=tuple(segments))

    def as_data(self) -> "RowTensor":
        return self.with_segments(segment.as_data() for segment in self.segments)

    def unmerged_segments(self) -> tuple[Segment, ...]:
        """Return the segments. Raise NoRule if other axes have been folded into the row axis."""
        if self.is_merged:
            raise NoRule
        return self.segments


@dataclass(frozen=True)
class Adjacency:
    """A tensor of this kind is a sparse matrix with an entry for each edge.

    The two `ends` of each segment say which end of an edge gives the entry's row, and which its
    column.
    """

    segments: tuple[Segment, ...]


@dataclass(frozen=True)
class Global:
    """A tensor of this kind can depend on the whole graph."""

    finding: Finding


@dataclass(frozen=True)
class Unknown:
    """A tensor of this kind was computed by an operation that has no rule."""

    finding: Finding


Kind: TypeAlias = Rowless | RowTensor | Adjacency | Global | Unknown


class Scope(Protocol):
    """A `Scope` is what a rule may ask of the interpreter."""

    def __getitem__(self, value: Value) -> Kind:
        """Return a tensor's present kind."""

    def store_of_size(self, size: int) -> StoreKey | None:
        """Return the node type or edge type that has exactly `size` rows, if there is one."""

    def is_size_from_index(self, size: int) -> bool:
        """Return whether Python has taken `size` from the largest index, as `index.max() + 1`."""


def combined(kinds: Iterable[Kind]) -> Kind:
    """Return the kind of a result whose every row is computed from the same row of each operand.

    Each operand must already have its row axis where the result has it.
    """
    operands = [kind for kind in kinds if kind is not Rowless.CONSTANT]
    if not operands:
        return Rowless.CONSTANT
    all_rows = [kind for kind in operands if isinstance(kind, RowTensor) and not kind.is_index]
    if len(all_rows) < len(operands):
        raise NoRule
    # If the axes differ, the result has a value for each pair of rows, as `x @ x.T` has.
    if len({(rows.axis, rows.merged) for rows in all_rows}) > 1:
        raise NoRule
    return all_rows[0].with_segments(combined_segments([rows.segments for rows in all_rows]))


def combined_segments(operands: Sequence[Sequence[Segment]]) -> list[Segment]:
    """Line up the segments of several operands, and return segments that have read all of them."""
    finest = max(operands, key=len)
    result = [Segment(segment.size) for segment in finest]
    for segments in operands:
        for position, segment in enumerate(cut_like(segments, finest)):
            earlier = result[position]
            if earlier.is_filler:
                result[position] = segment.as_data()
            elif not segment.is_filler:
                if (segment.store_key, segment.selected) != (earlier.store_key, earlier.selected):
                    raise NotLocal(MIXES_ROWS)
                result[position] = earlier.also_reading(segment)
    return result


def cut_like(segments: Sequence[Segment], pattern: Sequence[Segment]) -> list[Segment]:
    """Split the fillers among `segments`, so that their sizes match those of `pattern`."""
    remaining = list(segments)
    result = []
    for wanted in pattern:
        segment = remaining.pop(0) if remaining else Segment(0)
        if segment.is_filler and segment.size > wanted.size:
            remaining.insert(0, Segment(segment.size - wanted.size))
            segment = Segment(wanted.size)
        if segment.size != wanted.size:
            raise NoRule
        result.append(segment)
    return result


def require_rows(kind: Kind) -> RowTensor:
    """Return `kind` if it has rows, or else raise NoRule."""
    if not isinstance(kind, RowTensor):
        raise NoRule
    return kind
