"""This module finds which fields a model reads from the `Data` that it is given."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from gnnserve.graph.convert import ADJ_T, EDGE_INDEX, AnyData, edge_stores, fields_of, has_rows
from gnnserve.model.loader_fields import NUM_NODES


def record_reads(data: AnyData, read: set[str]) -> AnyData:
    """Change `data` in place so that it records which of its fields are read.

    From then on, every name that is looked up in `data`, or in one of its node or edge stores, is
    added to the set `read`.

    A look-up such as `data.x_dict` also counts as a read of `x`.
    """

    def record(name: Any) -> None:
        if isinstance(name, str):
            read.update((name, name.removesuffix("_dict")))

    for container in (data, *data.stores):

        class Watched(type(container)):  # type: ignore[misc]
            def __getattr__(self, name: str) -> Any:
                record(name)
                return super().__getattr__(name)

            def __getitem__(self, name: Any) -> Any:
                record(name)
                return super().__getitem__(name)

            def to_dict(self) -> Any:
                record("to_dict")
                return super().to_dict()

        object.__setattr__(container, "__class__", Watched)
    return data


def unstorable_fields(data: AnyData) -> set[str]:
    """Return the names of the attributes that a `Graph` cannot store.

    An example is an `edge_label` that does not have a row for each edge. Such an attribute is an
    error only if the model reads it.
    """
    sizes: dict[Any, int] = {key: store.num_edges for key, store in edge_stores(data).items()}
    if isinstance(data, HeteroData):
        sizes |= {name: store.num_nodes for name, store in data.node_items()}

    def is_storable(owner: Any, value: Any) -> bool:
        is_dense = isinstance(value, Tensor) and value.layout == torch.strided
        if owner in sizes:
            return is_dense and has_rows(value, sizes[owner])
        return is_dense or isinstance(value, int | float | str)

    names = {name for owner, name, value in fields_of(data) if not is_storable(owner, value)}
    return names - {EDGE_INDEX, ADJ_T, NUM_NODES, "x"}
