"""Keeps a model from remembering a graph. A layer that caches would pin the first one it sees."""

from typing import Any

from torch.nn import Module
from torch_geometric.nn import MessagePassing


class Caches:
    """Turns PyG's caches off, and undoes the ways that people write their own: an attribute that
    starts as None, one that starts as an empty container, and one that is not there at first."""

    def __init__(self, module: Module) -> None:
        self._layers: list[tuple[dict[str, Any], set[str], list[str]]] = []
        self._containers: list[Any] = []
        for layer in module.modules():
            fields = vars(layer)
            if isinstance(layer, MessagePassing) and fields.get("cached") is True:
                fields["cached"] = False
            # GCNConv reads a filled cache even with the flag off.
            fields.update({name: None for name in fields if name.startswith("_cached")})
            blanks = [k for k, v in fields.items() if v is None and k not in vars(_PLAIN_MODULE)]
            self._layers.append((fields, set(fields), blanks))
            self._containers += [
                value
                for name, value in fields.items()
                if type(value) in (dict, list) and not value and name not in vars(_PLAIN_MODULE)
            ]

    def clear(self) -> None:
        for fields, original, blanks in self._layers:
            if len(fields) > len(original):
                for name in fields.keys() - original:
                    del fields[name]
            for name in blanks:
                if fields.get(name) is not None:
                    fields[name] = None
        for container in filter(None, self._containers):
            container.clear()


_PLAIN_MODULE = Module()
