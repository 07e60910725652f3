"""Finds which fields a model reads from the `Data` that it is given."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from gnnserve.graph.convert import ADJ_T, EDGE_INDEX, AnyData, edge_stores, fields_of, has_rows
from gnnserve.model.signature import NUM_NODES


def watch(data: AnyData, read: set[str]) -> AnyData:
    """From now on, the name of whatever is looked up in `data` or in its stores goes in `read`."""

    def note(name: Any) -> None:
        if isinstance(name, str):
            read.update((name, name.removesuffix("_dict")))

    for each in (data, *data.stores):

        class Watched(type(each)):  # type: ignore[misc]
            def __getattr__(self, name: str) -> Any:
                note(name)
                return super().__getattr__(name)

            def __getitem__(self, name: Any) -> Any:
                note(name)
                return super().__getitem__(name)

            def to_dict(self) -> Any:
                note("to_dict")
                return super().to_dict()

        object.__setattr__(each, "__class__", Watched)
    return data


def unstorable(data: AnyData) -> set[str]:
    """The attributes that are an error only if the model reads them."""
    sizes: dict[Any, int] = {key: store.num_edges for key, store in edge_stores(data).items()}
    if isinstance(data, HeteroData):
        sizes |= {name: store.num_nodes for name, store in data.node_items()}

    def fits(owner: Any, value: Any) -> bool:
        dense = isinstance(value, Tensor) and value.layout == torch.strided
        if owner in sizes:
            return dense and has_rows(value, sizes[owner])
        return dense or isinstance(value, int | float | str)

    unfit = {name for owner, name, value in fields_of(data) if not fits(owner, value)}
    return unfit - {EDGE_INDEX, ADJ_T, NUM_NODES, "x"}
