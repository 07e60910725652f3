"""This module watches one run to find the attributes that a model uses as indices or categories.

Changes to such attributes must be checked before they are stored. A stored index that is out of
range would keep failing every answer near its node, and on a GPU it would end the process. A
category that the graph has never had, such as a new `edge_type`, may lead into model code that was
not tested at start-up.

We cannot find the valid values by trying bad ones, because some of torch's kernels do not check
their indices, and could crash.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gnnserve.graph.features import Features
from gnnserve.graph.store import Graph, StoreKey
from gnnserve.model.runner import Model
from gnnserve.model.trace import storage_of, tensors_in
from gnnserve.sampling.batch import gather
from gnnserve.sampling.subgraph import whole

# An operation whose name starts with one of these takes an index as its first argument.
_INDEX_FIRST = ("embedding", "one_hot", "bincount", "_convert_indices")
# An operation whose name starts with one of these takes indices in the arguments after its first,
# as in `x.index_select(0, index)`.
_INDEX_LATER = ("__getitem__", "__setitem__", "index_", "gather", "take", "scatter", "repeat_inter")
_CASTS = {"to", "type", "type_as", "long", "int"}
# These operations cast, copy or rearrange values without computing new ones.
_KEEP_VALUES = _CASTS | {"clone", "contiguous", "reshape", "flatten", "__getitem__", "index_select"}
# An operation whose name starts with one of these has a bounded result, whatever its input is. For
# example, `x % 10` is below 10, so `x` needs no limit if only that result is used as an index.
_BOUNDED = ("remainder", "__mod__", "fmod", "arg", "bucketize", "searchsorted")
_EQUALITIES = {"eq", "ne", "__eq__", "__ne__"}
# A float attribute may pass through these operations on its way to becoming an index, as in `(x /
# 10).floor().long()`. The watcher therefore keeps following the attribute through them.
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "rdiv", "floordiv", "floor_divide", "neg", "abs"}
_ARITHMETIC |= {"round", "floor", "ceil", "trunc", "log", "log2", "log10", "log1p", "sqrt"}
_ARITHMETIC |= {"clamp", "clip", "clamp_min", "clamp_max", "float", "double"}


class AttributeUse(NamedTuple):
    """An `AttributeUse` records that the model uses an attribute as an index or as a category.

    Attributes:
        attribute: This is the attribute's node type or edge type, and its name.
        columns: These positions within a flattened row of the attribute are used.
        exact: This is True if the index is the attribute's own value, and not computed from it.
        table_rows: If the attribute's own value is looked up in an embedding, this is the number of
            rows in that embedding.
        compared_with: If the attribute is used as a category, the model compares it with this
            value. For example, it is 2 for `edge_type == 2`.
    """

    attribute: tuple[StoreKey, str]
    columns: frozenset[int]
    exact: bool = True
    table_rows: int | None = None
    compared_with: int | None = None


def find_indices(model: Model, graph: Graph) -> set[AttributeUse]:
    """Run the model on a graph, and return each use of an attribute as an index or a category."""
    batch = gather(Features(graph), whole(graph))
    stores: dict[Any, dict[str, Tensor]] = {**batch.nodes, **batch.edges}
    attributes = {}
    for store_key, store in stores.items():
        for name, tensor in store.items():
            if tensor.numel():
                attributes[store_key, name] = tensor
    feed = model.feed(batch)
    watcher = _Watcher(attributes)
    with watcher:
        model.run(feed)
    return watcher.uses


class _Watcher(TorchFunctionMode):
    """A `_Watcher` follows the graph's attributes through the torch operations of one run.

    If an attribute, or a tensor computed from it, is used as an index, that is recorded in `uses`.
    So is a comparison of an attribute with an integer.
    """

    def __init__(self, attributes: dict[tuple[StoreKey, str], Tensor]) -> None:
        super().__init__()
        self._attributes = {storage_of(tensor): (key, tensor) for key, tensor in attributes.items()}
        # For each tensor that was computed from attributes, this dict holds its *origins*, which
        # are the attribute columns that it came from. The key is the tensor's address, from
        # `storage_of`. The tensor is held too, so that no later tensor can reuse the address.
        self._derived: dict[int, tuple[set[AttributeUse], Tensor]] = {}
        self.uses: set[AttributeUse] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        arguments = [*args, *kwargs.values()]
        carried: set[AttributeUse] = set()
        for position, argument in enumerate(arguments):
            indexing_operations = _INDEX_FIRST if position == 0 else _INDEX_LATER
            for tensor in tensors_in(argument):
                is_float = tensor.is_floating_point()
                if not is_float and name.startswith(indexing_operations):
                    table_rows = len(args[1]) if name == "embedding" and len(args) > 1 else None
                    self._record_index(tensor, table_rows)
                elif not is_float and name in _EQUALITIES and type(args[-1]) is int:
                    self._record_comparison(tensor, args[-1])
                elif _carries(name, is_float, arguments):
                    carried |= self._origins_after(name, tensor)
        if carried:
            self._record_derived(result, carried)
        return result

    def _record_index(self, index: Tensor, table_rows: int | None) -> None:
        for origin in self._origins(index):
            self.uses.add(origin._replace(table_rows=table_rows if origin.exact else None))

    def _record_comparison(self, tensor: Tensor, value: int) -> None:
        for origin in self._origins(tensor):
            if origin.exact:
                self.uses.add(origin._replace(compared_with=value))

    def _record_derived(self, result: Any, origins: set[AttributeUse]) -> None:
        for tensor in tensors_in(result):
            storage = storage_of(tensor)
            is_known = storage in self._derived or storage in self._attributes
            if not is_known and tensor.dtype != torch.bool:
                self._derived[storage] = origins, tensor

    def _origins_after(self, operation: str, tensor: Tensor) -> set[AttributeUse]:
        """Return the origins that an operation's result inherits from one of its inputs."""
        origins = set()
        for origin in self._origins(tensor):
            exact = origin.exact and operation in _KEEP_VALUES and len(origin.columns) == 1
            origins.add(origin._replace(exact=exact))
        return origins

    def _origins(self, tensor: Tensor) -> set[AttributeUse]:
        """Return a tensor's *origins*: the attribute columns that it views or was computed from."""
        storage = storage_of(tensor)
        if storage in self._attributes:
            key, attribute = self._attributes[storage]
            return {AttributeUse(key, _columns_viewed(tensor, attribute))}
        if storage in self._derived:
            origins, _ = self._derived[storage]
            return origins
        return set()


def _columns_viewed(view: Tensor, attribute: Tensor) -> frozenset[int]:
    """Return which columns of `attribute` the tensor `view` covers.

    For example, the view `x[:, 2:4]` covers columns 2 and 3. If a row has several dimensions, its
    columns are numbered as if it were flattened.
    """
    width = attribute[0].numel()
    if view.numel() == attribute.numel():
        return frozenset(range(width))
    # We build a tensor of the attribute's size in which each element holds its column's number.
    # Taking the same view of that tensor then shows which columns the view covers.
    columns = torch.arange(width).repeat(len(attribute))
    viewed = columns.as_strided(view.shape, view.stride(), view.storage_offset())
    return frozenset(np.unique(viewed.numpy()).tolist())


def _carries(name: str, is_float: bool, arguments: list[Any]) -> bool:
    """Return whether an out-of-range input can give this operation an out-of-range result.

    For example, `x + 1` can, and `x.clamp(0, 9)` cannot.
    """
    if name.startswith(("clamp", "clip")):
        given = [argument for argument in arguments if argument is not None]
        if len(given) == 3:
            return False  # The tensor is clamped at both ends.
    if is_float:
        return name in _KEEP_VALUES or name.strip("_") in _ARITHMETIC
    return not name.startswith(_BOUNDED)
