"""This module finds how a model uses its graph-level values, such as `data.now`.

A change may replace such a value. The program shows what is computed from it, as long as it stays
in a tensor. A value that Python code holds is *opaque*: anything may depend on it, even which
operations the model runs.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from gnnserve.analysis.proof.capture import capture
from gnnserve.analysis.proof.kinds import Rowless
from gnnserve.analysis.proof.program import (
    CallId,
    CallResult,
    Operation,
    Program,
    PythonRead,
    ReadKind,
    Value,
)
from gnnserve.analysis.proof.verdict import Proof
from gnnserve.device import require_working
from gnnserve.graph.features import Features, ShadowedFeatures
from gnnserve.graph.store import GRAPH, Graph
from gnnserve.model.divergence import OtherProgram
from gnnserve.model.runner import Model
from gnnserve.sampling.affected import ValueDepths

_REMEMBERED_CHECKS = 16


@dataclass(frozen=True)
class ValueUses:
    """`ValueUses` says which graph-level values each result of a program is computed from.

    Attributes:
        followed: The program shows every use of these values.
        opaque: Python code holds these values.
    """

    followed: frozenset[str]
    opaque: frozenset[str]
    by_call: Mapping[CallId, frozenset[str]]
    by_output: Mapping[str, frozenset[str]]

    def depths(self, results: Iterable[tuple[str, int, Iterable[str]]]) -> ValueDepths:
        """Return how deep the results of each node type must be to depend on each value.

        `results` holds the node type, the depth and the values of each result that a plan keeps.
        """
        depths: dict[str, dict[str, int]] = {name: {} for name in self.followed}
        for node_type, depth, names in results:
            for name in self.followed.intersection(names):
                depths[name][node_type] = min(depth, depths[name].get(node_type, depth))
        return depths


def find_value_uses(proof: Proof, model: Model, graph: Graph) -> ValueUses:
    program = proof.program
    settable = set(graph.attributes_of(GRAPH))
    opaque = settable.intersection(model.signature.sources) - set(program.graph_values)
    # Views of one tensor share its storage, so a write through one reaches the others.
    by_storage: defaultdict[int, frozenset[str]] = defaultdict(frozenset)
    for name, value in program.graph_values.items():
        by_storage[value.storage] |= {name}
    by_call: defaultdict[CallId, frozenset[str]] = defaultdict(frozenset)
    rowless: set[Value] = set(program.graph_values.values())
    for step in program.steps:
        if isinstance(step, Operation):
            names = frozenset().union(*(by_storage[value.storage] for _, value in step.operands()))
            for value in (*step.results, *step.written):
                by_storage[value.storage] |= names
            if proof.results.get(step, [Rowless.CONSTANT])[:1] == [Rowless.CONSTANT]:
                rowless.update(step.results)
                if step.masks or step.name.startswith(("_unique", "unique", "repeat_interleave")):
                    opaque |= names  # The value decides the length of a tensor.
        elif isinstance(step, CallResult):
            by_call[step.call] |= by_storage[step.value.storage]
        elif isinstance(step, PythonRead) and step.kind in (ReadKind.NUMBER, ReadKind.EXPORT):
            # The proof has judged what Python does with the rows of nodes and edges.
            is_judged = proof.holds and step.value not in rowless
            if not is_judged:
                opaque |= by_storage[step.value.storage]
    followed = settable - opaque if program.outputs else set()
    by_output = {name: by_storage[value.storage] for name, value in program.outputs.items()}
    return ValueUses(frozenset(followed), frozenset(opaque), by_call, by_output)


class ProgramGuard:
    """A `ProgramGuard` checks that new opaque values leave the model's operations as they were.

    What was found out about the model at start-up then still holds. Only the engine thread may use
    a guard.
    """

    def __init__(self, model: Model, probe_graph: Graph, opaque: frozenset[str]) -> None:
        self._model = model
        self._graph = probe_graph
        self._opaque = sorted(opaque)
        self._passed: dict[Hashable, None] = {}

    def __call__(self, constants: dict[str, Any]) -> None:
        """Raise OtherProgram if the model runs other operations with these graph-level values."""
        key = self._key_of(constants)
        if key in self._passed:
            return
        if key != self._key_of(self._features.constants):
            operations = self._operations_with(constants)
            if operations and operations != self._original_operations:
                raise OtherProgram(", ".join(self._opaque))
        if len(self._passed) == _REMEMBERED_CHECKS:
            del self._passed[next(iter(self._passed))]
        self._passed[key] = None

    @cached_property
    def _features(self) -> Features:
        return Features(self._graph, self._model.device)

    @cached_property
    def _original_operations(self) -> list[Hashable]:
        return self._operations_with(self._features.constants)

    def _key_of(self, constants: dict[str, Any]) -> Hashable:
        values = (constants[name] for name in self._opaque)
        return repr([value.tolist() if torch.is_tensor(value) else value for value in values])

    def _operations_with(self, constants: dict[str, Any]) -> list[Hashable]:
        """Return the outline of a run, or nothing if it fails. Callers then get that error."""
        features = ShadowedFeatures(self._features)
        features.constants = constants
        try:
            program = capture(self._model, self._graph, features)
        except Exception:
            require_working(self._model.device)
            return []
        return _outline(program)


def _outline(program: Program) -> list[Hashable]:
    """Describe which operations a program runs on which tensors, and which tensors it returns.

    The outline leaves out the numbers that are only computed with, such as the `now` in `now - t`.
    It keeps every other argument, such as an axis or a list of indices.
    """
    numbers: dict[Value, int] = {}

    def described(argument: Any) -> Hashable:
        if isinstance(argument, list):
            return tuple(map(described, argument))
        if not isinstance(argument, Value):
            return repr(argument)
        is_listed = argument.contents is not None and argument.rank and not argument.is_float
        contents = repr(argument.contents.tolist()) if is_listed else None  # type: ignore[union-attr]
        return numbers.setdefault(argument, len(numbers)), contents

    inputs = program.attributes, program.graph_values, program.edge_indices, program.adjacencies
    outline: list[Hashable] = [described(list(values.values())) for values in inputs]
    for operation in program.operations:
        arguments = [
            argument
            for name, argument in operation.arguments.items()
            if not (name in operation.non_integer_arguments and isinstance(argument, int | float))
        ]
        outline.append((operation.name, operation.site, described([arguments, operation.results])))
    return [*outline, described(list(program.outputs.values()))]
