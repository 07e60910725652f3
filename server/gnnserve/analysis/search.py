"""Finds the fastest shortcuts that leave a model's answers as they are."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from gnnserve.graph.store import Direction
from gnnserve.model.optimisations import (
    Inputs,
    Messages,
    Optimisations,
    TrimmedModel,
)
from gnnserve.sampling.sampler import ReceptiveField

Test = Callable[[Optimisations], bool]


def find_optimisations(
    plain: TrimmedModel, is_exact: Test, *, trim: bool, for_gpu: bool
) -> Optimisations:
    """Add one shortcut at a time, for each class of layer, keeping the first that stays exact.

    Without `trim`, every node is a target, and only sparse products can help.
    """
    best, receptive_field, trace = Optimisations(), plain.receptive_field, plain.trace

    def first_exact(candidates: Iterable[Optimisations]) -> Optimisations:
        return next(filter(is_exact, candidates), best)

    inputs = [
        *[Inputs.PAIR] * (receptive_field.direction_followed is Direction.IN),
        Inputs.PREFIX,
        *[Inputs.DEGREES] * bool(receptive_field.degrees),
    ]
    for kind in dict.fromkeys(
        type(layer_call.layer) for layer_call in trace.layer_calls if trim and layer_call.edges
    ):
        best = first_exact(replace(best, inputs={**best.inputs, kind: mode}) for mode in inputs)

    for kind in dict.fromkeys(
        type(call.layer) for call in trace.propagations if call.listed and call.rows
    ):
        sparse = any(call.product for call in trace.propagations if type(call.layer) is kind)
        modes = [Messages.NARROW, Messages.SPARSE] * sparse + [Messages.NEEDED] * trim
        best = first_exact(replace(best, messages={**best.messages, kind: mode}) for mode in modes)

    if trim and trace.layer_calls:
        best = first_exact([replace(best, shrink=True)])
        if (
            receptive_field == ReceptiveField(trace.depth)
            and trace.propagations
            and trace.propagations[0].product
        ):
            best = first_exact([replace(best, direct=True)])
    if for_gpu and best.messages:
        best = first_exact([replace(best, unfiltered=True)])
    return best


def fallbacks(optimisations: Optimisations) -> list[Optimisations]:
    """These shortcuts, and then the same without sparse products."""
    messages = dict.fromkeys(optimisations.messages, Messages.NEEDED)
    return [
        optimisations,
        replace(optimisations, messages=messages, direct=False, unfiltered=False),
    ]
