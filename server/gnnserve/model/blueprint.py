"""A *blueprint* describes a link decoder in JSON, so that a bundle can make it again.

A decoder may be a module that is separate from the model, as OGB's `LinkPredictor` is. Nothing says
which arguments it was constructed with. So its blueprint lists its class, its fields, the shapes of
its tensors and its submodules, and it is put together again without a call of its constructor.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from gnnserve.errors import ModelError

_TORCH_FIELDS = frozenset(vars(Module()))
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple}


def draw(value: Any, capture: Callable[[Any], str], path: str = "links") -> Any:
    """Return a value's blueprint. `capture` gives the "module:name" of a class or a function.

    Raises:
        ModelError: The value holds something that a blueprint cannot describe.
    """

    def drawn(items: Any) -> dict[str, Any]:
        return {name: draw(item, capture, f"{path}.{name}") for name, item in items}

    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Module):
        fields = [item for item in vars(value).items() if item[0] not in _TORCH_FIELDS]
        for name in value._non_persistent_buffers_set:
            fields.append((name, value._buffers[name]))
        weights = value._parameters | value._buffers
        return {
            "module": capture(type(value)),
            "fields": drawn(fields),
            "modules": drawn(value._modules.items()),
            "weights": {
                name: None if it is None else [name in value._parameters, _dtype(it), [*it.shape]]
                for name, it in weights.items()
                if name not in value._non_persistent_buffers_set
            },
        }
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return {"tensor": value.tolist(), "dtype": _dtype(value)}
    if type(value) in _SEQUENCES.values():
        return {type(value).__name__: list(drawn(enumerate(value)).values())}
    if type(value) in (dict, OrderedDict):
        return {"dict": draw(list(value.items()), capture, path)}
    if callable(value) and hasattr(value, "__name__"):
        return {"function": _in_torch(value) or capture(value)}
    raise ModelError(
        f"{path} is a {type(value).__name__}, which a bundle cannot hold. Make the decoder a part"
        " of the model that build makes, and give its path as links="
    )


def build(blueprint: Any, resolve: Callable[[str], Any]) -> Any:
    """Return what a blueprint describes. A module's weights are zeros, and must be loaded."""
    if not isinstance(blueprint, dict):
        return blueprint
    if "module" in blueprint:
        return _build_module(blueprint, resolve)
    if "tensor" in blueprint:
        return torch.tensor(blueprint["tensor"], dtype=getattr(torch, blueprint["dtype"]))
    [(kind, content)] = blueprint.items()
    if kind == "function":
        return resolve(content)
    if kind == "dict":
        return dict(build(content, resolve))
    return _SEQUENCES[kind](build(item, resolve) for item in content)


def _build_module(blueprint: dict[str, Any], resolve: Callable[[str], Any]) -> Module:
    module: Module = object.__new__(resolve(blueprint["module"]))
    Module.__init__(module)
    for name, field in blueprint["fields"].items():
        vars(module)[name] = build(field, resolve)
    for name, child in blueprint["modules"].items():
        module._modules[name] = build(child, resolve)
    for name, weight in blueprint["weights"].items():
        if weight is None:
            module._parameters[name] = None
            continue
        is_parameter, dtype, shape = weight
        zeros = torch.zeros(shape, dtype=getattr(torch, dtype))
        if is_parameter:
            module._parameters[name] = Parameter(zeros, zeros.is_floating_point())
        else:
            module._buffers[name] = zeros
    return module


def _in_torch(function: Any) -> str | None:
    """Name one of torch's own functions. Many are built in, and have no module to be found in."""
    name = function.__name__
    for namespace in (torch, torch.nn.functional):
        if getattr(namespace, name, None) is function:
            return f"{namespace.__name__}:{name}"
    return None


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
