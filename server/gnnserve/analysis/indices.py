"""Finds the attributes that a model uses as indices or as categories, by watching one run.

One bad index would fail every answer near its node for good, and on a GPU end the process. Trying
values is no way to find out, as some of torch's kernels trust their indices. A category that the
graph lacks may lead into code that the probe has never seen at work.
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

# Operations whose first argument is an index, and those whose later ones are.
_INDEX_FIRST = ("embedding", "one_hot", "bincount", "_convert_indices")
_INDEX_LATER = ("__getitem__", "__setitem__", "index_", "gather", "take", "scatter", "repeat_inter")
_CASTS = {"to", "type", "type_as", "long", "int"}
_KEEP_VALUES = _CASTS | {"clone", "contiguous", "reshape", "flatten", "__getitem__", "index_select"}
_BOUND = ("remainder", "__mod__", "fmod", "arg", "bucketize", "searchsorted")
_EQUALITIES = {"eq", "ne", "__eq__", "__ne__"}
# What a float may go through on its way to becoming an index.
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "rdiv", "floordiv", "floor_divide", "neg", "abs"}
_ARITHMETIC |= {"round", "floor", "ceil", "trunc", "log", "log2", "log10", "log1p", "sqrt"}
_ARITHMETIC |= {"clamp", "clip", "clamp_min", "clamp_max", "float", "double"}


class Use(NamedTuple):
    attribute: tuple[StoreKey, str]
    columns: frozenset[int]  # within a flattened row
    exact: bool = True  # whether the index is the attribute's own value
    table_rows: int | None = None  # if it is, and goes into an embedding
    compared_with: int | None = None  # if it is no index, but is tested for this value


def find_indices(model: Model, graph: Graph) -> set[Use]:
    batch = gather(Features(graph), whole(graph))
    stores: dict[Any, dict[str, Tensor]] = {**batch.nodes, **batch.edges}
    given = {
        (store_key, k): each for store_key, store in stores.items() for k, each in store.items()
    }
    feed = model.feed(batch)
    with _Watch({key: each for key, each in given.items() if each.numel()}) as watch:
        model.run(feed)
    return watch.uses  # type: ignore[no-any-return]


class _Watch(TorchFunctionMode):
    def __init__(self, attributes: dict[tuple[StoreKey, str], Tensor]) -> None:
        super().__init__()
        self._given = {storage_of(each): (key, each) for key, each in attributes.items()}
        # By storage. Each tensor is held, so that no other takes its place.
        self._derived: dict[int, tuple[set[Use], Tensor]] = {}
        self.uses: set[Use] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        carried: set[Use] = set()
        for at, argument in enumerate([*args, *kwargs.values()]):
            for tensor in tensors_in(argument):
                is_float = tensor.is_floating_point()
                if not is_float and name.startswith(_INDEX_LATER if at else _INDEX_FIRST):
                    rows = len(args[1]) if name == "embedding" and len(args) > 1 else None
                    self.uses |= {
                        each._replace(table_rows=rows if each.exact else None)
                        for each in self._sources(tensor)
                    }
                elif name in _EQUALITIES and not is_float and type(args[-1]) is int:
                    exact = (each for each in self._sources(tensor) if each.exact)
                    self.uses |= {each._replace(compared_with=args[-1]) for each in exact}
                elif _carries(name, is_float, [*args, *kwargs.values()]):
                    same = name in _KEEP_VALUES
                    carried |= {
                        each._replace(exact=each.exact and same and len(each.columns) == 1)
                        for each in self._sources(tensor)
                    }
        for tensor in tensors_in(result) if carried else ():
            known = (storage := storage_of(tensor)) in self._derived or storage in self._given
            if not known and tensor.dtype != torch.bool:
                self._derived[storage] = carried, tensor
        return result

    def _sources(self, tensor: Tensor) -> set[Use]:
        if (storage := storage_of(tensor)) not in self._given:
            return self._derived.get(storage, (set(), None))[0]
        key, attribute = self._given[storage]
        if tensor.numel() == attribute.numel():
            return {Use(key, frozenset(range(attribute[0].numel())))}
        columns = torch.arange(attribute[0].numel()).repeat(len(attribute))
        viewed = columns.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return {Use(key, frozenset(np.unique(viewed.numpy()).tolist()))}


def _carries(name: str, is_float: bool, arguments: list[Any]) -> bool:
    """Whether an operation's result can be as far out of range as its input is."""
    if name.startswith(("clamp", "clip")) and sum(each is not None for each in arguments) == 3:
        return False
    if is_float:
        return name in _KEEP_VALUES or name.strip("_") in _ARITHMETIC
    return not name.startswith(_BOUND)
