"""This module explains why a model may still be random in eval mode."""

from torch.fx import GraphModule
from torch.nn import Module

FROZEN_DROPOUT_ADVICE = (
    "to_hetero, like any torch.fx trace, has fixed `training=self.training` as True, so eval mode"
    " does not turn the dropout off. Use a torch.nn.Dropout layer in place of F.dropout. The"
    " trained weights will still load"
)


def has_frozen_dropout(module: Module) -> bool:
    """Return whether a traced part of the model calls a function with `training=True`."""
    traced = (layer for layer in module.modules() if isinstance(layer, GraphModule))
    calls = (node for layer in traced for node in layer.graph.nodes)
    return any(call.kwargs.get("training") is True for call in calls)
