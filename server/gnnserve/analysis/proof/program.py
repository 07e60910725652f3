"""A *program* is the record of one run of a model: its tensor operations, in order."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gnnserve.analysis.proof.source_lines import CallSite
from gnnserve.graph.store import EdgeType, StoreKey

# In a program, a slice such as `x[:5]` has this start, and `x[5:]` has an end of at least OPEN_END.
OPEN_START = -(1 << 60)
OPEN_END = 1 << 62


@dataclass(eq=False)
class Value:
    """A `Value` stands for one tensor of a program.

    Attributes:
        storage: This identifies the tensor's memory, which its views share.
        contents: This is a copy of a small tensor that no recorded operation has made, such as
            `torch.tensor([1, 0])`. For any other tensor it is None.
        external: This is the tensor itself, if no recorded operation has made it, as for a weight.
        graph_axes: The lengths of these axes are different on another graph.
        varies: This is True if `contents` are different on another graph.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    storage: int
    dtype: torch.dtype
    contents: Tensor | None = None
    external: Tensor | None = None
    graph_axes: frozenset[int] = frozenset()
    varies: bool = False

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def is_mask(self) -> bool:
        return self.dtype == torch.bool

    @property
    def is_integer(self) -> bool:
        return not self.is_float and not self.is_mask


class Invocation(NamedTuple):
    """An `Invocation` holds an operator with its arguments, as torch passed them."""

    operator: Any
    args: list[Any]
    kwargs: dict[str, Any]


@dataclass(eq=False)
class Operation:
    """An `Operation` is one call of a torch kernel, which torch calls an ATen operator.

    Attributes:
        name: This is the operator's name, such as "add" for both `add` and `add_`. The name of an
            operator from an extension has its library in front, as in "torch_sparse::spmm_sum".
        function: The model called this torch function, which may run several operators.
        arguments: These are all arguments by name, with a `Value` in place of each tensor.
        invocation: With this, the call can be made again. It too has a `Value` for each tensor.
        written: The operator writes to these arguments in place.
        masks: These are copies of the boolean arguments that select rows.
        non_integer_arguments: These arguments cannot be sizes or axes.
        varying: These arguments, which are not tensors, are different on another graph.
    """

    name: str
    function: str
    arguments: dict[str, Any]
    invocation: Invocation
    results: list[Value]
    written: list[Value]
    masks: dict[Value, Tensor]
    non_integer_arguments: frozenset[str]
    is_pointwise: bool
    site: CallSite
    varying: frozenset[str] = frozenset()

    def operands(self) -> Iterator[tuple[str, Value]]:
        """Yield each tensor that the operator is given, with the name of its argument."""
        for name, argument in self.arguments.items():
            for item in argument if isinstance(argument, list) else [argument]:
                if isinstance(item, Value):
                    yield name, item


class ReadKind(Enum):
    """This enum lists the ways in which Python code can look at a tensor."""

    NUMBER = auto()  # The code takes a number or a truth value, as `if mask.any()` does.
    EXPORT = auto()  # The data leaves torch, as with `x.numpy()`.
    SIZE = auto()  # The code takes a length, as `len(x)` does.
    LOOP = auto()  # The code goes through an axis, as `for row in x` does.


class PythonRead(NamedTuple):
    """A `PythonRead` records that Python code has looked at a tensor.

    Attributes:
        number: If a number was read, this is it.
        axis: If one axis was measured or gone through, this is that axis.
    """

    kind: ReadKind
    value: Value
    function: str
    site: CallSite
    number: Any = None
    axis: int | None = None


class CallId(NamedTuple):
    """A `CallId` names a call of a layer, or of `propagate`, by its position in the trace."""

    is_layer: bool
    number: int


class CallResult(NamedTuple):
    """A `CallResult` marks the moment at which a layer or `propagate` returns a tensor."""

    call: CallId
    value: Value


class CallArgument(NamedTuple):
    """A `CallArgument` marks the moment at which a layer or `propagate` is given a tensor."""

    call: CallId
    value: Value


Step: TypeAlias = Operation | PythonRead | CallArgument | CallResult


@dataclass
class Program:
    """A `Program` holds the steps of one run, with its inputs and its outputs.

    Attributes:
        counts: This is the number of nodes or edges of each type in the graph of the run.
        attributes: This holds the input for each node type or edge type and attribute name.
        graph_values: This holds the input for each graph-level value that is a tensor.
        edge_indices: This holds each edge type's `edge_index`.
        adjacencies: This holds the sparse `adj_t` of each edge type that has one.
        calls_extension: This is True if the model calls a compiled extension of torch.
        departure: If a run on another graph made other operations, this is the first one to differ.
    """

    counts: dict[StoreKey, int]
    attributes: dict[tuple[StoreKey, str], Value] = field(default_factory=dict)
    graph_values: dict[str, Value] = field(default_factory=dict)
    edge_indices: dict[EdgeType, Value] = field(default_factory=dict)
    adjacencies: dict[EdgeType, Value] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    outputs: dict[str, Value] = field(default_factory=dict)
    calls_extension: bool = False
    departure: Operation | None = None

    @property
    def operations(self) -> list[Operation]:
        return [step for step in self.steps if isinstance(step, Operation)]

    def compare_with(self, other: "Program") -> None:
        """Note what is different in `other`, a run of the same model on a graph of another size.

        A size is a plain Python number, so a single run cannot show where one came from. For
        example, `x / len(x)` looks like a division by a constant. Two runs tell the two apart.
        """
        ours = self.operations
        theirs = other.operations
        for position in range(max(len(ours), len(theirs))):
            pair = ours[position : position + 1] + theirs[position : position + 1]
            if len(pair) == 1 or _identity(pair[0]) != _identity(pair[1]):
                self.departure = pair[0]
                break

        # Operations are paired by where they were called, so that the pairs stay right after a
        # loop that one run made more often than the other.
        unpaired: defaultdict[Any, deque[Operation]] = defaultdict(deque)
        for operation in theirs:
            unpaired[_identity(operation)].append(operation)
        for operation in ours:
            if counterparts := unpaired[_identity(operation)]:
                _note_differences(operation, counterparts.popleft())


def _identity(operation: Operation) -> tuple[str, CallSite]:
    return operation.name, operation.site


def _note_differences(operation: Operation, other: Operation) -> None:
    values = [value for _, value in operation.operands()] + operation.results
    other_values = [value for _, value in other.operands()] + other.results
    for value, other_value in zip(values, other_values, strict=False):
        lengths = enumerate(zip(value.shape, other_value.shape, strict=False))
        value.graph_axes = frozenset(axis for axis, (one, another) in lengths if one != another)
        if value.contents is not None and other_value.contents is not None:
            # The contents are compared as text, so that a NaN equals a NaN.
            value.varies = str(value.contents.tolist()) != str(other_value.contents.tolist())

    tensor_names = {name for name, _ in operation.operands()}
    operation.varying = frozenset(
        name
        for name, argument in operation.arguments.items()
        if name not in tensor_names and str(argument) != str(other.arguments.get(name))
    )
