"""The interpreter goes through a program's steps, and gives each tensor its kind."""

import math
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from gnnserve.analysis.proof import python_code, rowwise
from gnnserve.analysis.proof.dependence import Dependence
from gnnserve.analysis.proof.kinds import (
    MIXES_ROWS,
    Adjacency,
    End,
    Finding,
    Global,
    Kind,
    NoRule,
    NotLocal,
    Rowless,
    RowTensor,
    Segment,
    Unknown,
    combined,
)
from gnnserve.analysis.proof.program import (
    CallArgument,
    CallId,
    CallResult,
    Operation,
    Program,
    PythonRead,
    ReadKind,
    Value,
)
from gnnserve.analysis.proof.rules import BROADCASTERS, MAKERS, rule_for
from gnnserve.graph.store import EdgeType, StoreKey

_NO_RULE = "is used in a way that the proof cannot follow"
_USES_SIZE = "computes with a number that depends on the size of the graph"
_AS_INPUT = Dependence(layer_outputs=0, reads_attributes=True)
# The length of these operators' results depends on the data, as it does where a mask picks rows.
_DATA_SIZED_PREFIXES = ("nonzero", "masked_select", "_unique", "unique")
# These operators give a view of a sparse matrix's memory.
_SPARSE_VIEWS = {"_values", "values", "_indices", "indices", "crow_indices", "col_indices"}


class Read(NamedTuple):
    """A `Read` holds a step at which Python looked at a tensor, and what that tensor then was.

    Attributes:
        data_axes: The lengths of these axes depend on the data, as after `x[mask]`.
    """

    step: PythonRead
    kind: Kind
    data_axes: frozenset[int]


class Interpreter:
    """An `Interpreter` finds the kind of each tensor of one program. Call `run` once.

    Attributes:
        reads: This holds each time that Python looked at a tensor.
        call_results: This holds the kind of each tensor that a layer or a propagation returned.
        results: This holds the kinds of each operation's results.
        outputs: This holds the kind of the model's output for each node type.
        hop_outside_propagate: This is the first operation outside `propagate` that brings a node's
            features along an edge.
        has_empty_selection: This is True if a mask has picked no row at all.
    """

    def __init__(
        self, program: Program, kept: Collection[CallId] = (), alone: Collection[CallId] = ()
    ) -> None:
        """Prepare to interpret `program`.

        The results of the `kept` calls count as inputs for the steps that follow them. That shows
        how far a run must look if it can read those results from a store, as the layered plan can.

        The arguments of the `alone` calls count as inputs. That shows what each such call reads
        itself.
        """
        self.reads: list[Read] = []
        self.call_results: list[tuple[CallId, Kind]] = []
        self.results: dict[Operation, list[Kind]] = {}
        self.outputs: dict[str, Kind] = {}
        self.hop_outside_propagate: Finding | None = None
        self.has_empty_selection = False
        self._program = program
        self._kept = kept
        self._alone = alone
        self._data_lengths: set[int] = set()  # The data has decided these lengths.
        self._kinds: dict[Value, Kind] = {}
        self._views: defaultdict[int, list[Value]] = defaultdict(list)
        self._stores_by_size = {count: key for key, count in program.counts.items()}
        # Once Python holds some of the graph's data, any number that it passes to torch may have
        # come from that data, and not from the graph's size.
        self._has_python_seen_data = False

    def run(self) -> "Interpreter":
        self._set_inputs()
        for step in self._program.steps:
            if isinstance(step, Operation):
                self._apply(step)
            elif isinstance(step, CallResult):
                self._note_call_result(step)
            elif isinstance(step, CallArgument):
                self._note_call_argument(step)
            else:
                self._note_read(step)
        self.outputs = {name: self[value] for name, value in self._program.outputs.items()}
        return self

    def __getitem__(self, value: Value) -> Kind:
        return self._kinds.get(value, Rowless.CONSTANT)

    def store_of_size(self, size: int) -> StoreKey | None:
        return self._stores_by_size.get(size)

    def is_size_from_index(self, size: int) -> bool:
        numbers = [read.step.number for read in self.reads if read.kind is Rowless.SIZE]
        return size in numbers or size - 1 in numbers

    def _set(self, value: Value, kind: Kind) -> None:
        if value not in self._kinds:
            self._views[value.storage].append(value)
        self._kinds[value] = kind

    def _set_inputs(self) -> None:
        program = self._program
        edge_attribute = Dependence(reads_attributes=True)
        node_attribute = Dependence(features=0, reads_attributes=True)
        for (store_key, _), value in program.attributes.items():
            own = edge_attribute if isinstance(store_key, EdgeType) else node_attribute
            self._set(
                value, RowTensor(0, (Segment(program.counts[store_key], store_key, own=own),))
            )
        for edge_type, value in program.edge_indices.items():
            edges = Segment(program.counts[edge_type], edge_type, ends=(End.SOURCE, End.TARGET))
            self._set(value, RowTensor(1, (edges,)))
            if adj_t := program.adjacencies.get(edge_type):
                entries = replace(edges, own=edge_attribute, ends=(End.TARGET, End.SOURCE))
                self._set(adj_t, Adjacency((entries,)))

    def _note_read(self, read: PythonRead) -> None:
        kind = self[read.value]
        self.reads.append(Read(read, kind, self._data_axes(read.value)))
        if read.kind is not ReadKind.SIZE and not isinstance(kind, Rowless | Global):
            self._has_python_seen_data |= not python_code.is_harmless(read.site)

    def _data_axes(self, value: Value) -> frozenset[int]:
        kind = self[value]
        if isinstance(kind, RowTensor):
            is_picked = any(segment.selected is not None for segment in kind.segments)
            return frozenset([kind.axis] if is_picked or not kind.size else [])
        if isinstance(kind, Global | Unknown):
            # Such a tensor's axes are not followed, so a length is recognised by its value.
            lengths = enumerate(value.shape)
            return frozenset(axis for axis, length in lengths if length in self._data_lengths)
        return frozenset()

    def _note_data_length(self, operation: Operation) -> None:
        """Remember the length of an operation's result, if the data has decided it."""
        if operation.name == "index" and operation.masks:
            axis = operation.arguments["indices"].index(next(iter(operation.masks)))
        elif operation.name.startswith(_DATA_SIZED_PREFIXES):
            axis = 0
        else:
            return
        lengths = operation.results[0].shape[axis : axis + 1]
        if self[operation.results[0]] is not Rowless.CONSTANT:
            self._data_lengths.update(lengths)
            self.has_empty_selection |= 0 in lengths

    def _note_call_argument(self, step: CallArgument) -> None:
        kind = self[step.value]
        if step.call in self._alone and isinstance(kind, RowTensor):
            segments = (
                replace(
                    segment,
                    own=_AS_INPUT if segment.is_of_nodes and not segment.ends else Dependence(),
                    source=Dependence(),
                    target=Dependence(),
                )
                for segment in kind.segments
            )
            self._set(step.value, kind.with_segments(segments))

    def _note_call_result(self, step: CallResult) -> None:
        kind = self[step.value]
        self.call_results.append((step.call, kind))
        if step.call in self._kept and isinstance(kind, RowTensor) and not kind.is_index:
            segments = (
                replace(segment, own=_AS_INPUT) if segment.is_of_nodes else segment
                for segment in kind.segments
            )
            self._set(step.value, kind.with_segments(segments))

    def _apply(self, operation: Operation) -> None:
        for _, value in operation.operands():
            if value not in self._kinds:
                self._set(value, self._kind_of_external(value, operation))
        outcome = self._outcome_of(operation)
        if not self.hop_outside_propagate and self._is_hop_outside_propagate(operation, outcome):
            self.hop_outside_propagate = _finding(operation, "makes a hop")
        kinds = outcome if isinstance(outcome, list) else [outcome] * len(operation.results)
        for value, kind in zip(operation.results, kinds, strict=True):
            self._set(value, kind if _has_shape_of(kind, value) else _unknown(operation))
        self.results[operation] = [self[value] for value in operation.results]
        self._note_data_length(operation)
        self._note_sparse_views(operation)
        for value in operation.written:
            if value not in operation.results:
                self._set(value, _unknown(operation))
            self._spread_to_views(value, operation)

    def _note_sparse_views(self, operation: Operation) -> None:
        """Remember which dense tensors share their memory with a sparse matrix."""
        if operation.name in _SPARSE_VIEWS:
            self._views[operation.results[0].storage].append(operation.arguments["self"])
        elif operation.name.startswith("_sparse_coo_tensor"):
            for _, value in operation.operands():
                self._views[value.storage] += operation.results

    def _is_hop_outside_propagate(self, operation: Operation, result: Kind | list[Kind]) -> bool:
        if not isinstance(result, RowTensor) or operation.site.is_in_propagate:
            return False
        kinds = [self[value] for _, value in operation.operands()]
        before = [
            segment.own.features
            for kind in kinds
            if isinstance(kind, RowTensor)
            for segment in kind.segments
        ]
        return any(segment.own.features > max([0, *before]) for segment in result.segments)

    def _kind_of_external(self, value: Value, first_user: Operation) -> Kind:
        """Return the kind of a tensor that no recorded operation has made. Most are weights."""
        shares_memory_with_data = any(
            self[view] is not Rowless.CONSTANT for view in self._views[value.storage]
        )
        if shares_memory_with_data or value.graph_axes:
            return Unknown(_finding(first_user, "is given a tensor that was made outside torch"))
        return self._from_varying_number(first_user) if value.varies else Rowless.CONSTANT

    def _from_varying_number(self, operation: Operation) -> Kind:
        may_be_mispaired = self._program.departure is not None
        if self._has_python_seen_data or may_be_mispaired or self._may_be_bookkeeping(operation):
            return Unknown(_finding(operation, "computes with a number from Python"))
        return Global(_finding(operation, _USES_SIZE))

    def _outcome_of(self, operation: Operation) -> Kind | list[Kind]:
        is_maker = operation.name in MAKERS
        kinds = [] if is_maker else [self[value] for _, value in operation.operands()]
        for kind in kinds:
            if isinstance(kind, Global):
                return kind
        for kind in kinds:
            if isinstance(kind, Unknown):
                is_global = self._mixes_unknown_rows(operation)
                return Global(_finding(operation, MIXES_ROWS)) if is_global else kind
        if operation.varying & operation.non_integer_arguments and operation.name != "arange":
            return self._from_varying_number(operation)
        has_only_constants = all(kind is Rowless.CONSTANT for kind in kinds)
        if has_only_constants and not is_maker and operation.name not in BROADCASTERS:
            # For example, `table[len(x)]` picks another row on another graph.
            has_fixed_shape = not any(result.graph_axes for result in operation.results)
            if operation.varying and has_fixed_shape:
                return self._from_varying_number(operation)
            return Rowless.CONSTANT

        try:
            return rule_for(operation)(operation, self)
        except NotLocal as error:
            if self._may_be_bookkeeping(operation):
                return _unknown(operation)
            return Global(_finding(operation, str(error)))
        except (NoRule, LookupError, ValueError):
            # The other two errors mean that the operands have a form which the rule did not expect.
            return _unknown(operation)

    def _may_be_bookkeeping(self, operation: Operation) -> bool:
        """Return whether an operation that is not local may only be organising the work.

        For example, `HeteroLinear` sorts the rows by type, and later puts them back. No rule can
        see that the two steps cancel out, so the probe has to decide. A statistic of the features
        is never bookkeeping.
        """
        if operation.name in MAKERS:
            return False
        operands = [value for _, value in operation.operands()]
        rows = {value: kind for value in operands if isinstance(kind := self[value], RowTensor)}
        from_attributes = [value for value, kind in rows.items() if kind.reads_attributes]
        if operation.site.is_in_pyg_layer:
            return operation.name == "sort" or not any(value.is_float for value in from_attributes)
        # A mask that is made from the data may be all true on every graph that the probe tries.
        if any(value.is_mask for value in operands):
            return False
        # Elsewhere, only arithmetic on indices counts, as in `edge_index[1] + num_users`.
        if not all(value.is_integer for value in operation.results):
            return False
        if operation.site.pyg_lines:
            return not from_attributes or all(rows[value].is_index for value in from_attributes)
        return operation.is_pointwise and any(kind.is_index for kind in rows.values())

    def _mixes_unknown_rows(self, operation: Operation) -> bool:
        """Return whether the user's code reduces an unknown tensor over all nodes or all edges."""
        if not operation.site.is_users:
            return False
        for name, value in operation.operands():
            if not isinstance(self[value], Unknown) or not value.rank:
                continue
            with suppress(NoRule, LookupError):
                axis_map = rowwise.axis_map(operation, name, value)
                mixed = {axis for axis, becomes in enumerate(axis_map) if becomes is None}
                over_rows = [
                    axis
                    for axis in mixed & value.graph_axes
                    if self.store_of_size(value.shape[axis])
                ]
                if over_rows or len(mixed) == value.rank:
                    return True
        return False

    def _spread_to_views(self, written: Value, operation: Operation) -> None:
        """Update the kinds of the other tensors that share memory with one that was written to."""
        kind = self[written]
        for view in self._views[written.storage]:
            if view is written or kind is Rowless.CONSTANT or isinstance(self[view], Global):
                continue
            if isinstance(kind, Global | Unknown):
                self._set(view, kind)
            elif not isinstance(self[view], Unknown):
                self._set(view, self._after_write(view, written) or _unknown(operation))

    def _after_write(self, view: Value, written: Value) -> Kind | None:
        """Return a view's kind once rows have been written to its memory, or None if unknown."""
        rows = self[written]
        before = self[view]
        if not isinstance(rows, RowTensor) or not isinstance(before, RowTensor):
            return None
        # Rows are the same rows in both tensors if they are as many and as far apart in memory.
        if _row_spacing(rows, written) != _row_spacing(before, view):
            return None
        with suppress(NoRule, NotLocal):
            return combined([before, before.with_segments(rows.segments)])
        return None


def _row_spacing(rows: RowTensor, value: Value) -> tuple[int, int]:
    """Return the number of rows, and the distance in memory from one row to the next."""
    _, merged_after = rows.merged
    return rows.size, value.strides[rows.axis] * merged_after if rows.size > 1 else 0


def _has_shape_of(kind: Kind, value: Value) -> bool:
    """Return whether a tensor's shape agrees with the kind that a rule has given it."""
    if isinstance(kind, Rowless):
        return not value.graph_axes
    if not isinstance(kind, RowTensor):
        return True
    length = kind.size * math.prod(kind.merged)
    return value.shape[kind.axis : kind.axis + 1] == (length,) and value.graph_axes <= {kind.axis}


def _finding(operation: Operation, what: str) -> Finding:
    return Finding(operation.function, operation.site, what)


def _unknown(operation: Operation) -> Unknown:
    return Unknown(_finding(operation, _NO_RULE))
