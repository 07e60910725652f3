"""This module defines the *kinds* of tensor that the proof tells apart.

| Kind | Example |
| --- | --- |
| `Plain.CONSTANT` | A weight, or a graph-level value |
| `Plain.SIZE` | `edge_index.max() + 1` |
| `Rows` | `x`, `edge_attr`, `x[edge_index[0]]`, and also `edge_index` itself |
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
        return " ".join(filter(None, [f"`{self.function}`", str(self.site), self.what]))


class Plain(Enum):
    """This enum lists the kinds that have no rows."""

    CONSTANT = auto()  # The tensor is the same on every graph.
    SIZE = auto()  # The tensor is a count of nodes that was taken from the largest index.


class End(Enum):
    """This enum says which node or edge an index holds the number of."""

    ITSELF = auto()  # The row's own node or edge is meant, as in `torch.arange(len(x))`.
    SOURCE = auto()
    TARGET = auto()


@dataclass(frozen=True)
class Run:
    """A `Run` is a stretch of consecutive rows that belong to the nodes or edges of one type.

    Most tensors are a single run. An `edge_index` with added self-loops has two: one of edges, and
    one of nodes.

    Attributes:
        store_key: This is the node type or the edge type. It is None for a *filler*, whose rows are
            all equal, as in `torch.ones(num_edges)`. A filler can stand beside rows of any type.
        selected: If masks have picked the rows, these are the nodes or edges that are left.
        own: A node's row depends on this.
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

    def store_at(self, end: End) -> StoreKey | None:
        """Return the type of the nodes or edges that an index of this kind numbers."""
        if end is End.ITSELF:
            return self.store_key
        assert isinstance(self.store_key, EdgeType)
        return self.store_key.source if end is End.SOURCE else self.store_key.target

    def reading(self, other: "Run") -> "Run":
        """Return this run after each of its rows has also read the same row of `other`."""
        return replace(
            self,
            own=self.own | other.own,
            source=self.source | other.source,
            target=self.target | other.target,
        )

    def as_data(self) -> "Run":
        """Return a run of the same rows, whose values are neither indices nor a test for loops."""
        return replace(self, ends=(), at_loops=None)


@dataclass(frozen=True)
class Rows:
    """A tensor of this kind has an axis that runs over nodes or edges, which is its *row axis*.

    Attributes:
        merged: A reshape may fold other axes into the row axis. These are the lengths that it has
            folded in before and after the rows. For example, they are (1, 4) when a tensor of shape
            [nodes, 4, 8] becomes [nodes * 4, 8].
    """

    axis: int
    runs: tuple[Run, ...]
    merged: tuple[int, int] = (1, 1)

    @property
    def size(self) -> int:
        return sum(run.size for run in self.runs)

    @property
    def is_index(self) -> bool:
        return any(run.ends for run in self.runs)

    @property
    def is_filler(self) -> bool:
        return len(self.runs) == 1 and self.runs[0].is_filler

    @property
    def reads_attributes(self) -> bool:
        return any((run.own | run.source | run.target).reads_attributes for run in self.runs)

    def along(self, axis: int) -> "Rows":
        return self if axis == self.axis else replace(self, axis=axis)

    def with_runs(self, runs: Iterable[Run]) -> "Rows":
        return replace(self, runs=tuple(runs))

    def as_data(self) -> "Rows":
        return self.with_runs(run.as_data() for run in self.runs)

    def unmerged_runs(self) -> tuple[Run, ...]:
        """Return the runs. Raise NoRule if other axes have been folded into the row axis."""
        if self.merged != (1, 1):
            raise NoRule
        return self.runs


@dataclass(frozen=True)
class Adjacency:
    """A tensor of this kind is a sparse matrix with an entry for each edge.

    The two `ends` of each run say which end of an edge gives the entry's row, and which its column.
    """

    runs: tuple[Run, ...]


@dataclass(frozen=True)
class Global:
    """A tensor of this kind can depend on the whole graph."""

    finding: Finding


@dataclass(frozen=True)
class Unknown:
    """A tensor of this kind was computed by an operation that has no rule."""

    finding: Finding


Kind: TypeAlias = Plain | Rows | Adjacency | Global | Unknown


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
    operands = [kind for kind in kinds if kind is not Plain.CONSTANT]
    if not operands:
        return Plain.CONSTANT
    all_rows = [kind for kind in operands if isinstance(kind, Rows) and not kind.is_index]
    if len(all_rows) < len(operands):
        raise NoRule
    # If the axes differ, the result has a value for each pair of rows, as `x @ x.T` has.
    if len({(rows.axis, rows.merged) for rows in all_rows}) > 1:
        raise NoRule
    return all_rows[0].with_runs(combined_runs([rows.runs for rows in all_rows]))


def combined_runs(operands: Sequence[Sequence[Run]]) -> list[Run]:
    """Line up the runs of several operands, and return runs that have read all of them."""
    finest = max(operands, key=len)
    result = [Run(run.size) for run in finest]
    for runs in operands:
        for position, run in enumerate(cut_like(runs, finest)):
            earlier = result[position]
            if earlier.is_filler:
                result[position] = run.as_data()
            elif not run.is_filler:
                if (run.store_key, run.selected) != (earlier.store_key, earlier.selected):
                    raise NotLocal(MIXES_ROWS)
                result[position] = earlier.reading(run)
    return result


def cut_like(runs: Sequence[Run], pattern: Sequence[Run]) -> list[Run]:
    """Split the fillers among `runs`, so that the runs have the sizes of those in `pattern`."""
    remaining = list(runs)
    result = []
    for wanted in pattern:
        run = remaining.pop(0) if remaining else Run(0)
        if run.is_filler and run.size > wanted.size:
            remaining.insert(0, Run(run.size - wanted.size))
            run = Run(wanted.size)
        if run.size != wanted.size:
            raise NoRule
        result.append(run)
    return result


def rows_of(kind: Kind) -> Rows:
    """Return `kind` if it has rows, or else raise NoRule."""
    if not isinstance(kind, Rows):
        raise NoRule
    return kind
