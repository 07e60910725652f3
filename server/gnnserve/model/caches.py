"""This module keeps a model from remembering a graph between runs.

Every batch is a different subgraph. A layer that caches, such as `GCNConv(cached=True)`, would keep
using the edges of the first batch for all later ones.
"""

from typing import Any, NamedTuple

from torch.nn import Module
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.models.rev_gnn import InvertibleModule

# Every torch module has these attributes, so they are never the user's caches.
_TORCH_FIELDS = set(vars(Module()))


class _LayerFields(NamedTuple):
    """This record holds a layer's live `__dict__`, and what was in it before the first run."""

    fields: dict[str, Any]
    original_names: set[str]
    originally_none: list[str]


class Caches:
    """This class turns PyG's caches off, and clears the caches that users write themselves.

    Three kinds of attribute are treated as a user's cache: one that starts as None, one that starts
    as an empty dict or list, and one that the model adds while it runs.
    """

    def __init__(self, module: Module) -> None:
        self._layers: list[_LayerFields] = []
        self._containers: list[Any] = []
        for layer in module.modules():
            _turn_off_pyg_cache(layer)
            _keep_inputs(layer)
            fields = vars(layer)
            originally_none = []
            for name, value in fields.items():
                if name in _TORCH_FIELDS:
                    continue
                if value is None:
                    originally_none.append(name)
                elif type(value) in (dict, list) and not value:
                    self._containers.append(value)
            self._layers.append(_LayerFields(fields, set(fields), originally_none))

    def clear(self) -> None:
        """Reset the attributes that count as caches to how they were when this object was made."""
        for fields, original_names, originally_none in self._layers:
            if len(fields) > len(original_names):
                for name in fields.keys() - original_names:
                    del fields[name]
            for name in originally_none:
                if fields.get(name) is not None:
                    fields[name] = None
        for container in self._containers:
            if container:
                container.clear()


def _turn_off_pyg_cache(layer: Module) -> None:
    fields = vars(layer)
    if isinstance(layer, MessagePassing) and fields.get("cached") is True:
        fields["cached"] = False
    # The cache must be emptied too, because GCNConv reads a filled one even when `cached` is False.
    fields.update({name: None for name in fields if name.startswith("_cached")})


def _keep_inputs(layer: Module) -> None:
    """Stop a reversible layer, such as `GroupAddRev`, from freeing the memory of its input.

    Freeing it saves memory only in training. Reading such a tensor again would end the process.
    """
    if isinstance(layer, InvertibleModule):
        layer.disable = True
