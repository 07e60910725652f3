"""This module finds a model's *readers*: the functions that read its graph from a global.

`model/graph_global.py` gives such a function the current batch in place of the global. That is
right only if the global holds the graph that is being packed. A function that reads only plain
values from it, such as `data.num_features`, is not a reader, and those values stay constants.
"""

import inspect
from collections.abc import Callable, Mapping
from types import CodeType, TracebackType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.data import Data, HeteroData

from gnnserve.graph.convert import AnyData, fields_of
from gnnserve.model.global_reads import GRAPH_FIELDS, Chain, global_reads
from gnnserve.model.graph_global import Readers, outer_variables, reader_name, users_functions
from gnnserve.model.source import PACKAGE_PREFIX
from gnnserve.packing.source_capture import literals
from gnnserve.packing.source_capture.script import Definition, Import, Script


def find_readers(
    module: Module, function: Callable[..., Any] | None, data: AnyData, captured: Readers
) -> Readers:
    """Return the readers among the functions that a run of the module may call.

    `captured` holds the readers that were seen in the model's source. A module that was built from
    that source has no graph in its globals, so its readers cannot be recognised by their values.
    """
    readers = {}
    for candidate in users_functions(module, function):
        code = candidate.__code__
        variables = outer_variables(candidate)
        chains = global_reads(code, code.co_freevars)
        names = {chain[0] for chain in chains if _reads_tensors_of(data, chain, variables)}
        names.update(captured.get(reader_name(code), ()))
        if names:
            readers[reader_name(code)] = sorted(names)
    return dict(sorted(readers.items()))


class SourceReaders:
    """This class finds the functions in captured source that read the graph from a global.

    Attributes:
        found: This maps each function that `graph_names` has found so far to those globals.
    """

    def __init__(self, data: AnyData) -> None:
        self._data = data
        self.found: Readers = {}

    def graph_names(self, code: CodeType, script: Script) -> list[str]:
        """Return the globals that hold the graph for a function, and that cannot be captured."""
        is_function = code.co_flags & inspect.CO_OPTIMIZED and code.co_name.isidentifier()
        if not is_function or code.co_name.startswith("__"):
            return []
        chains = [chain for chain in global_reads(code) if self._is_graph(chain, script)]
        if chains:
            self.found[reader_name(code)] = sorted({chain[0] for chain in chains})
        # A small graph's `x_dict` can be captured, and the function may need it to build the model.
        return [chain[0] for chain in chains if not _is_plain(chain, script.values)]

    def explain(self, error: BaseException) -> str | None:
        """Explain an error if its cause is that a reader was called without the graph."""
        while error.__cause__:
            error = error.__cause__
        if not isinstance(error, NameError | AttributeError) or not error.__traceback__:
            return None
        frame = _innermost(error.__traceback__).tb_frame
        reader = reader_name(frame.f_code)
        if not frame.f_code.co_filename.startswith(PACKAGE_PREFIX):
            return None
        for name in self.found.get(reader, ()):
            if not isinstance(frame.f_globals.get(name), Data | HeteroData):
                return (
                    f"{reader} reads the graph from the global `{name}`, which cannot be packed."
                    " gnnserve replaces such a global only during the model's forward pass, and"
                    " only in plain methods and the functions that they call by name. Have"
                    f" {reader} take what it needs from `{name}` as a parameter"
                )
        return None

    def _is_graph(self, chain: Chain, script: Script) -> bool:
        name = chain[0]
        if name in script.values:
            return _reads_tensors_of(self._data, chain, script.values)
        # This process has not run the script, so only names can show that a global is the graph.
        nodes = [binding.node for binding in script.bindings(name)]
        is_variable = bool(nodes) and not any(isinstance(it, Definition | Import) for it in nodes)
        if name == "data":
            return is_variable
        is_loaded = is_variable and not all(map(literals.is_harmless, nodes))
        return is_loaded and not GRAPH_FIELDS.isdisjoint(chain[1:])


def _reads_tensors_of(data: AnyData, chain: Chain, variables: Mapping[str, Any]) -> bool:
    """Return whether a read takes more than plain values from a graph that agrees with `data`."""
    graph = variables.get(chain[0])
    steps = chain[1:]
    if not isinstance(graph, Data | HeteroData):
        return False
    if _is_plain(chain, variables) and not _reads_tensors_by_type(chain):
        return False
    if graph is data:
        return True
    if not isinstance(data, Data | HeteroData):
        return False
    packed = {(owner, name): value for owner, name, value in fields_of(data)}
    tensors = {
        (owner, name): value for owner, name, value in fields_of(graph) if isinstance(value, Tensor)
    }
    named = {step.strip("[']").removesuffix("_dict") for step in steps}
    # A read that names no tensor, such as a call of `f(data)`, may use any of them.
    read = [(owner, name) for owner, name in tensors if name in named] or tensors
    return all(_are_equal(tensors[key], packed.get(key)) for key in read)


def _is_plain(chain: Chain, variables: Mapping[str, Any]) -> bool:
    """Return whether the result of a read can be written as source."""
    name = chain[0]
    return name in variables and bool(literals.stand_in(variables[name], {chain[1:]}))


def _reads_tensors_by_type(chain: Chain) -> bool:
    """Return whether a read takes a dict such as `data.x_dict`, whose tensors may be small."""
    return len(chain) > 1 and chain[1].endswith("_dict") and not chain[1].startswith("num_")


def _are_equal(tensor: Tensor, other: Any) -> bool:
    if tensor is other:
        return True
    if not isinstance(other, Tensor) or {tensor.layout, other.layout} != {torch.strided}:
        return False
    if (tensor.shape, tensor.dtype) != (other.shape, other.dtype):
        return False
    return torch.allclose(tensor.cpu(), other.cpu(), rtol=0, atol=0, equal_nan=True)


def _innermost(traceback: TracebackType) -> TracebackType:
    while traceback.tb_next:
        traceback = traceback.tb_next
    return traceback
