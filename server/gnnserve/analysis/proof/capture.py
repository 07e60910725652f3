"""This module runs a model once, and records the run as a `Program`."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric.nn import MessagePassing

from gnnserve.analysis.proof.program import (
    OPEN_START,
    CallArgument,
    CallId,
    CallResult,
    Invocation,
    Operation,
    Program,
    PythonRead,
    ReadKind,
    Value,
)
from gnnserve.analysis.proof.source_lines import CallSite, current_call_site, user_lines
from gnnserve.graph.features import Features
from gnnserve.graph.store import Graph
from gnnserve.model.hooks import Arguments, Hooks, PropagateArguments
from gnnserve.model.runner import Model
from gnnserve.model.trace import message_passing_layers, tensors_in
from gnnserve.sampling.batch import gather
from gnnserve.sampling.subgraph import whole

# These operators hand a number or a truth value to Python.
_READING_OPERATORS = {"_local_scalar_dense", "item", "equal", "allclose", "is_nonzero"}
# These torch functions let data leave torch.
_EXPORTING_FUNCTIONS = {"numpy", "tolist", "__array__", "__dlpack__", "data_ptr"}
# These torch functions copy numbers out of any tensors that they find in a list.
_LIST_COPYING_FUNCTIONS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_SIZE_FUNCTIONS = {"__len__", "size", "shape", "numel", "nelement"}
_MAX_COPIED_ELEMENTS = 16


def capture(model: Model, graph: Graph, features: Features | None = None) -> Program:
    """Run a model on a whole graph, by default on the CPU, and return its program.

    Every tensor of the run is held until the run ends, so the graph should be small. The model's
    own exceptions pass through.
    """
    feed = model.feed(gather(features or Features(graph), whole(graph)))
    program = Program({key: store.count for key, store in graph.stores.items()})
    module_names = {
        id(module): f"{path or 'forward'} ({type(module).__name__})"
        for path, module in model.module.named_modules()
    }
    program.calls_extension = not all(isinstance(it, Tensor) for it in feed.edges.values())
    recorder = _Recorder(program, module_names)
    stores: dict[Any, dict[str, Tensor]] = {**feed.batch.nodes, **feed.batch.edges}
    for store_key, attributes in stores.items():
        for name, tensor in attributes.items():
            program.attributes[store_key, name] = recorder.result(tensor)
    for name, constant in feed.batch.constants.items():
        if isinstance(constant, Tensor):
            program.graph_values[name] = recorder.operand(constant)
    for edge_type, edge_index in feed.batch.edge_index.items():
        program.edge_indices[edge_type] = recorder.result(edge_index)
        matrix = feed.edges[edge_type]
        if matrix is not edge_index and isinstance(matrix, Tensor):
            program.adjacencies[edge_type] = recorder.result(matrix)

    layers = message_passing_layers(model)
    with _CallMarker(recorder).attached(layers), _FunctionMode(recorder), _OperatorMode(recorder):
        outputs = model.run(feed)
    program.outputs = {name: recorder.operand(output) for name, output in outputs.items()}
    return program


class _Recorder:
    """A `_Recorder` builds a program, and finds the `Value` of each tensor.

    Attributes:
        function: The model is now inside this torch function.
        is_checking_range: This is True inside a torch function that reads numbers only to check
            that they are in range.
    """

    def __init__(self, program: Program, module_names: dict[int, str]) -> None:
        self.program = program
        self._module_names = module_names
        self.function = ""
        self.is_checking_range = False
        # A tensor is looked up by its identity together with its place in memory, because either
        # can change without the other. For example, `x.data` is a new object at the same place.
        self._by_identity: dict[tuple[int, Hashable], Value] = {}
        self._by_place: dict[Hashable, Value] = {}
        # Holding the tensors and their memory keeps later ones from reusing their addresses.
        self._held: list[Any] = []

    def operand(self, tensor: Tensor) -> Value:
        """Return the value of a tensor that is being read."""
        with torch._C.DisableTorchFunction():
            place = _place_of(tensor)
            known = self._by_identity.get((id(tensor), place)) or self._by_place.get(place)
            if known:
                return known
            value = self._add(tensor, place)
            with torch._C._DisableTorchDispatch():
                value.external = tensor.detach()
            if tensor.layout == torch.strided and tensor.numel() <= _MAX_COPIED_ELEMENTS:
                value.contents = _copy_of(tensor)
            return value

    def result(self, tensor: Tensor) -> Value:
        """Return the value of a tensor that has just been made, or written in place."""
        with torch._C.DisableTorchFunction():
            place = _place_of(tensor)
            return self._by_identity.get((id(tensor), place)) or self._add(tensor, place)

    def call_site(self) -> CallSite:
        return current_call_site(capture.__code__, self._module_names)

    def note_read(
        self, kind: ReadKind, tensor: Tensor, number: Any = None, axis: int | None = None
    ) -> None:
        site = self.call_site()
        if kind is ReadKind.NUMBER:
            site = replace(site, outer_lines=user_lines(capture.__code__))
        if kind in (ReadKind.NUMBER, ReadKind.EXPORT) or site.is_users:
            read = PythonRead(
                kind, self.operand(tensor), self.function or "TorchScript", site, number, axis
            )
            self.program.steps.append(read)

    def _add(self, tensor: Tensor, place: "_Place") -> Value:
        value = Value(*place, tensor.dtype)
        self._by_identity[id(tensor), place] = value
        self._by_place[place] = value
        self._held.append((tensor, tensor.untyped_storage() if place.strides else None))
        return value


class _Place(NamedTuple):
    """A `_Place` says where a tensor's elements lie in memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    storage: int


def _place_of(tensor: Tensor) -> _Place:
    shape = tuple(tensor.shape)
    if tensor.layout != torch.strided:
        return _Place(shape, (), 0, id(tensor))
    # The address of the data would not do, because every empty tensor has the same one.
    storage = tensor.untyped_storage()._cdata
    return _Place(shape, tensor.stride(), int(tensor.storage_offset()), storage)


def _copy_of(tensor: Tensor) -> Tensor:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return tensor.detach().clone()


class _Schema(NamedTuple):
    """A `_Schema` holds what the recorder needs to know about one operator.

    Attributes:
        defaults: This holds the default of each argument, in the operator's order.
    """

    name: str
    defaults: dict[str, Any]
    written: frozenset[str]
    non_integer_arguments: frozenset[str]
    is_pointwise: bool


@cache
def _schema_of(operator: Any) -> _Schema:
    name = operator._schema.name.removeprefix("aten::")
    arguments = operator._schema.arguments
    written = {each.name for each in arguments if each.alias_info and each.alias_info.is_write}
    if torch.Tag.inplace_view in operator.tags:
        written = set()  # An operator such as `unsqueeze_` changes a shape, and no element.
    return _Schema(
        name if name.endswith("__") else name.removesuffix("_"),
        {each.name: each.default_value for each in arguments},
        frozenset(written),
        frozenset(each.name for each in arguments if "int" not in str(each.type)),
        torch.Tag.pointwise in operator.tags,
    )


def _masks_among(schema: _Schema, arguments: dict[str, Any]) -> list[Tensor]:
    """Return the arguments that decide which rows an operator touches."""
    if schema.name == "nonzero":
        return [arguments["self"]]
    if schema.name == "masked_select":
        return [arguments["mask"]]
    indices = tensors_in(arguments.get("indices"))
    return [index for index in indices if index.dtype == torch.bool]


class _OperatorMode(TorchDispatchMode):
    """This mode sees each operator that torch runs, and records it."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder = self._recorder
        kwargs = kwargs or {}
        schema = _schema_of(func)
        given = schema.defaults | dict(zip(schema.defaults, args, strict=False)) | kwargs
        if schema.name in _READING_OPERATORS:
            number = func(*args, **kwargs)
            if not recorder.is_checking_range:
                for tensor in tensors_in(args):
                    recorder.note_read(ReadKind.NUMBER, tensor, number)
            return number

        if schema.name == "unbind":
            recorder.note_read(ReadKind.LOOP, given["self"], axis=given["dim"])

        # The arguments are described first, because the operator may change them.
        arguments = {name: self._described(argument) for name, argument in given.items()}
        keywords = {name: arguments[name] for name in kwargs}
        invocation = Invocation(func, list(arguments.values())[: len(args)], keywords)
        written = [
            recorder.operand(tensor)
            for name in schema.written
            for tensor in tensors_in(given[name])
        ]
        masks = {}
        is_in_torch_script = not recorder.function
        for mask in _masks_among(schema, given):
            copy = masks[recorder.operand(mask)] = _copy_of(mask)
            if is_in_torch_script and not any(copy.flatten().tolist()):
                # TorchScript may go on to test whether any row was picked, and leave no record.
                recorder.note_read(ReadKind.NUMBER, mask)
        # An `out` argument only receives the result, so it is no operand.
        arguments.pop("out", None)

        result = func(*args, **kwargs)
        operation = Operation(
            name=schema.name,
            function=recorder.function or schema.name,
            arguments=arguments,
            invocation=invocation,
            results=[recorder.result(tensor) for tensor in tensors_in(result)],
            written=written,
            masks=masks,
            non_integer_arguments=schema.non_integer_arguments,
            is_pointwise=schema.is_pointwise,
            site=recorder.call_site(),
        )
        recorder.program.steps.append(operation)
        return result

    def _described(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self._described(item) for item in argument]
        return self._recorder.operand(argument) if isinstance(argument, Tensor) else argument


class _FunctionMode(TorchFunctionMode):
    """This mode sees each torch function that the model calls.

    It records the reads that run no operator, such as `x.numpy()` and `len(x)`.
    """

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder = self._recorder
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__":  # The model reads a property, such as `x.shape`.
            name = getattr(func.__self__, "__name__", "")
        options = [*args[1:], *kwargs.values()]
        recorder.function = name
        recorder.is_checking_range = name == "one_hot" and bool(options) and options[-1] != -1
        try:
            if _is_extension(func):
                # An extension's kernel can read and write memory without running any operator.
                recorder.program.calls_extension = True
                for tensor in tensors_in((args, kwargs)):
                    recorder.note_read(ReadKind.EXPORT, tensor)
            elif name in _EXPORTING_FUNCTIONS:
                recorder.note_read(ReadKind.EXPORT, args[0])
            elif name in _LIST_COPYING_FUNCTIONS:
                for tensor in tensors_in([each for each in args if not isinstance(each, Tensor)]):
                    recorder.note_read(ReadKind.NUMBER, tensor)
            elif name in ("__getitem__", "__setitem__"):
                args = (args[0], _with_every_slice_shown(args[1]), *args[2:])
            elif name in _SIZE_FUNCTIONS and args:
                named_axis = options[0] if options else None
                recorder.note_read(
                    ReadKind.SIZE, args[0], axis=0 if name == "__len__" else named_axis
                )
            return func(*args, **kwargs)
        finally:
            recorder.function = ""
            recorder.is_checking_range = False


def _with_every_slice_shown(index: Any) -> Any:
    """Return an index that picks the same elements, but for which torch runs every slice.

    torch skips a slice such as `x[:1000]` if x is no longer than that, as it is on a small graph.
    It does not skip one that starts before the beginning.
    """
    if isinstance(index, tuple):
        return tuple(map(_with_every_slice_shown, index))
    if isinstance(index, slice) and index.stop is not None and index.start in (None, 0):
        return slice(OPEN_START, index.stop, index.step)
    return index


def _is_extension(function: Any) -> bool:
    """Return whether a function is an operator of an extension, such as `torch_sparse`."""
    module = getattr(function, "__module__", None) or ""
    return module.startswith("torch._ops.") and module != "torch._ops.aten"


class _CallMarker(Hooks):
    """A `_CallMarker` marks the arguments and results of layers and of `propagate`."""

    def __init__(self, recorder: _Recorder) -> None:
        self._recorder = recorder
        self._num_layer_calls = 0
        self._num_propagations = 0

    def call_layer(
        self, layer: MessagePassing, forward: Callable[[Arguments], Any], arguments: Arguments
    ) -> Any:
        call = CallId(is_layer=True, number=self._num_layer_calls)
        self._num_layer_calls += 1
        self._mark(CallArgument, call, arguments)
        result = forward(arguments)
        self._mark(CallResult, call, result)
        return result

    def propagate(
        self, layer: MessagePassing, propagate: Callable[..., Any], arguments: PropagateArguments
    ) -> Any:
        edge_index, size, kwargs = arguments
        call = CallId(is_layer=False, number=self._num_propagations)
        self._num_propagations += 1
        self._mark(CallArgument, call, arguments)
        result = propagate(edge_index, size=size, **kwargs)
        self._mark(CallResult, call, result)
        return result

    def _mark(self, step: type[CallArgument | CallResult], call: CallId, tensors: Any) -> None:
        for tensor in tensors_in(tensors):
            self._recorder.program.steps.append(step(call, self._recorder.operand(tensor)))
