"""This module copies the caller's model, so that packing and serving never change the original."""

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


class _DetachingMode(TorchFunctionMode):
    """This mode makes `deepcopy` detach and clone the tensors that it might otherwise refuse.

    Two kinds of tensor need this: sparse tensors, and tensors that are not leaves of the autograd
    graph. An example of the second kind is an activation that a model has kept from training.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__:
            tensor = args[0]
            if not tensor.is_leaf or tensor.layout != torch.strided:
                return tensor.detach().clone()
        return func(*args, **(kwargs or {}))


def private_copy(module: Module) -> Module:
    """Return a deep copy of a model, without any torch.compile or data-parallel wrapper.

    A lazy layer, such as `Linear(-1, 16)`, has no trained weights if it has never run. Such a layer
    is copied too, but the copied layer raises ModelError if it is ever called.

    Raises:
        ModelError: `module` is not a torch module, or cannot be copied.
    """
    if not isinstance(module, Module):
        raise ModelError(f"model must be a torch module, not a {type(module).__name__}")
    try:
        with contained(module), torch.random.fork_rng(devices=[]), _DetachingMode():
            clone = copy.deepcopy(unwrap(module))
    except Exception as error:
        raise ModelError(f"the model cannot be copied: {summary(error)}") from error
    for layer in clone.modules():
        if any(map(is_lazy, layer.parameters(recurse=False))):
            layer.register_forward_pre_hook(_refuse_untrained, prepend=True)
    return clone


def _refuse_untrained(layer: Module, args: Any) -> None:
    raise ModelError(f"the lazy layer {layer} has never run, so it has no trained weights")
