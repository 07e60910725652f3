"""Copies the caller's model, so that nothing we do can change theirs."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from gnnserve.errors import ModelError, summary
from gnnserve.model.recipe import unwrap
from gnnserve.model.sequential import contained


class _Detaching(TorchFunctionMode):
    """Lets deepcopy pass the activations that a trained model may still hold."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and (not args[0].is_leaf or args[0].layout != torch.strided):
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def private_copy(module: Module) -> Module:
    """Raises ModelError. The copy raises it too, if it calls a lazy layer that was never built."""
    if not isinstance(module, Module):
        raise ModelError(f"model must be a torch module, not a {type(module).__name__}")
    try:
        with contained(module), torch.random.fork_rng(devices=[]), _Detaching():
            clone = copy.deepcopy(unwrap(module))
    except Exception as error:
        raise ModelError(f"the model cannot be copied: {summary(error)}") from error
    for layer in clone.modules():
        if any(map(is_lazy, layer.parameters(recurse=False))):
            layer.register_forward_pre_hook(_refuse_untrained, prepend=True)
    return clone


def _refuse_untrained(layer: Module, args: Any) -> None:
    raise ModelError(f"the lazy layer {layer} has never run, so it has no trained weights")
