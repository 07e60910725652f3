"""This module gives a name to each decoder in the `links` option of `pack`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.nn import Module

from gnnserve.model.recipe import unwrap
from gnnserve.packing.copying import private_copy


class Decoders(NamedTuple):
    """`Decoders` holds the `links` option, with each decoder as the text for `Link.decoder`.

    Attributes:
        separate: These decoders are not part of the model. Each is a copy of the user's module, a
            function, or the "file.py:name" of a function.
    """

    links: Any
    separate: dict[str, Any]


def name_decoders(links: Any, model: Any) -> Decoders:
    """Name each decoder. Raise ModelError if a separate module cannot be copied."""
    paths = {}
    if isinstance(model, Module):
        paths = {id(layer): path for path, layer in unwrap(model).named_modules()}
    separate: dict[str, Any] = {}
    names: dict[int, str] = {}

    def name_of(decoder: Any) -> Any:
        if not callable(decoder) and not (isinstance(decoder, str) and ":" in decoder):
            return decoder
        # A bound method is named by the path of its owner, and then by its own name.
        owner = getattr(decoder, "__self__", None)
        owner, method = (owner, decoder.__name__) if isinstance(owner, Module) else (decoder, "")
        if id(owner) in paths:
            return f"{paths[id(owner)]}.{method}".strip(".") or "forward"
        if id(owner) not in names:
            name = f"<{_title_of(owner)}>"
            names[id(owner)] = name if name not in separate else f"{name}{len(separate)}"
            separate[names[id(owner)]] = private_copy(owner) if isinstance(owner, Module) else owner
        return f"{names[id(owner)]}.{method}".strip(".")

    if isinstance(links, Mapping):
        return Decoders({key: name_of(decoder) for key, decoder in links.items()}, separate)
    return Decoders(name_of(links), separate)


def _title_of(decoder: Any) -> str:
    if isinstance(decoder, str):
        return decoder.rpartition(":")[2].replace(".", " ")
    return str(getattr(decoder, "__name__", type(decoder).__name__)).strip("<>")
