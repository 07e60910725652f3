"""This module goes through a program's steps, and lowers each tensor in turn."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

import torch

from gnnserve.analysis.lowering import hops, rowwise
from gnnserve.analysis.lowering.parts import Builder, CannotLower, Part, Rows, form_of
from gnnserve.analysis.proof.kinds import End, Finding, Kind, Rowless, RowTensor, Segment
from gnnserve.analysis.proof.program import CallResult, Operation, PythonRead, ReadKind, Value
from gnnserve.analysis.proof.verdict import Proof
from gnnserve.compiler.expressions import (
    ABSENT,
    Attribute,
    Constant,
    Expression,
    GraphValue,
    Uniform,
)
from gnnserve.errors import Unsuitable


@dataclass
class LoweredModel:
    """A `LoweredModel` holds the expressions for a model's outputs, and for those of its layers.

    Attributes:
        outputs: This holds the output for each node type.
        layer_outputs: This holds the first tensor that each layer returned, by the number of the
            layer's call, if that tensor could be lowered.
    """

    outputs: dict[str, Expression] = field(default_factory=dict)
    layer_outputs: dict[int, Expression] = field(default_factory=dict)


def lower(proof: Proof) -> LoweredModel:
    """Return the expressions of a program whose proof holds.

    Raises:
        Unsuitable: The outputs depend on an operation that cannot be lowered.
    """
    with torch.no_grad():
        return _Translation(proof).run()


class _Translation:
    def __init__(self, proof: Proof) -> None:
        self._proof = proof
        self._builder = Builder()
        # A tensor that cannot be lowered maps to the reason. That matters only if an output turns
        # out to depend on it.
        self._lowered: dict[Value, Rows | Uniform | Finding] = {}
        self._views: defaultdict[int, set[Value]] = defaultdict(set)

    def run(self) -> LoweredModel:
        program = self._proof.program
        if program.adjacencies:
            raise Unsuitable("it takes its edges as a sparse matrix")
        self._set_inputs()
        model = LoweredModel()
        for step in program.steps:
            if isinstance(step, Operation):
                self._lower(step)
            elif isinstance(step, PythonRead):
                self._refuse_check(step)
            elif isinstance(step, CallResult) and step.call.is_layer:
                with suppress(Unsuitable, CannotLower, ValueError):
                    model.layer_outputs.setdefault(step.call.number, self._by_node(step.value))
        for node_type, value in program.outputs.items():
            model.outputs[node_type] = self._by_node(value, node_type)
        return model

    def _refuse_check(self, read: PythonRead) -> None:
        """Raise Unsuitable if the user's code looks at the data, as an `assert` does.

        A compiled model runs none of that code, so it would answer where the model refuses to.
        """
        takes_data = read.kind in (ReadKind.NUMBER, ReadKind.EXPORT) and read.site.is_users
        lowered = self._lowered.get(read.value)
        is_constant = read.value.external is not None or isinstance(lowered, Constant)
        if takes_data and not is_constant:
            raise Unsuitable(str(Finding(read.function, read.site, "checks the data in Python")))

    def _by_node(self, value: Value, node_type: str | None = None) -> Expression:
        rows = self._get(value)
        if not isinstance(rows, Rows):
            raise CannotLower
        segment = Segment(rows.kind.size, node_type or rows.kind.segments[0].store_key)
        form = form_of(value, rows.kind, segment)
        if not segment.is_of_nodes or not form.is_storable:
            raise CannotLower
        return self._builder.with_rows(rows.whole(), form)

    def _set_inputs(self) -> None:
        program = self._proof.program
        for (store_key, name), value in program.attributes.items():
            segment = Segment(program.counts[store_key], store_key)
            kind = RowTensor(0, (segment,))
            attribute = Attribute(form_of(value, kind, segment), name=name)
            self._set(value, Rows(kind, [Part(segment, attribute)]))
        for name, value in program.graph_values.items():
            self._set(value, GraphValue(name=name))
        for edge_type, value in program.edge_indices.items():
            segment = Segment(program.counts[edge_type], edge_type, ends=(End.SOURCE, End.TARGET))
            self._set(value, Rows(RowTensor(1, (segment,)), [Part(segment, ABSENT)]))

    def _get(self, value: Value) -> Rows | Uniform:
        """Return what a tensor is now. Raise Unsuitable if it could not be lowered."""
        if value not in self._lowered:
            tensor = value.external if value.contents is None else value.contents
            assert tensor is not None
            # The model is on the CPU, but it may read a global tensor that is on a GPU.
            self._set(value, self._builder.constant(tensor.cpu()))
        lowered = self._lowered[value]
        if isinstance(lowered, Finding):
            raise _NotLowered(lowered)
        return lowered

    def _set(self, value: Value, lowered: Rows | Uniform | Finding) -> None:
        self._lowered[value] = lowered
        self._views[value.storage].add(value)

    def _lower(self, operation: Operation) -> None:
        kinds = self._proof.results[operation]
        results = [self._result(operation, number, kind) for number, kind in enumerate(kinds)]
        for written in operation.written:
            overwritten = Finding(operation.function, operation.site, "writes to a shared tensor")
            if written.external is not None and written.contents is None:
                raise _NotLowered(overwritten)
            for view in self._views[written.storage]:
                self._lowered[view] = overwritten
        for value, result in zip(operation.results, results, strict=True):
            self._set(value, result)

    def _result(self, operation: Operation, number: int, kind: Kind) -> Rows | Uniform | Finding:
        try:
            if kind is Rowless.CONSTANT:
                return rowwise.constant(operation, number, self._get, self._builder)
            if not isinstance(kind, RowTensor):
                for _, value in operation.operands():
                    self._get(value)  # If an operand has failed already, its reason says more.
                raise CannotLower
            parts = hops.lower(operation, kind, self._get, self._builder)
            parts = parts or rowwise.rows(operation, number, kind, self._get, self._builder)
            pairs = zip(parts, kind.segments, strict=True)
            return Rows(kind, [part._replace(segment=segment) for part, segment in pairs])
        except _NotLowered as earlier:
            return earlier.finding
        except (CannotLower, LookupError, ValueError, RuntimeError):
            # The other errors mean that the operands have a form which the code did not expect.
            return Finding(operation.function, operation.site, "cannot be run row by row")


class _NotLowered(Unsuitable):
    def __init__(self, finding: Finding) -> None:
        super().__init__(str(finding))
        self.finding = finding
