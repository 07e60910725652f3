"""This module searches greedily for optimisations that leave a model's answers unchanged."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

from gnnserve.analysis.proof.verdict import Proof
from gnnserve.graph.store import Direction
from gnnserve.model.optimisations import Inputs, Messages, Optimisations, TrimmedModel
from gnnserve.model.trace import Trace
from gnnserve.sampling.sampler import ReceptiveField


class Allowed(NamedTuple):
    """`Allowed` says which optimisations may be tried at all.

    Attributes:
        trim: If this is False, every node's output is needed, so no rows or edges can be left out.
        drop_rows: If this is False, the code between the layers must see a row for every node.
        needing_degrees: These classes of layer must be given the edges of their outermost nodes.
        needing_all_messages: These classes count edges inside `propagate`, so it may drop none.
    """

    trim: bool
    drop_rows: bool = False
    needing_degrees: Collection[type] = ()
    needing_all_messages: Collection[type] = ()


def allowed_by(proof: Proof, plain: TrimmedModel, *, is_whole_graph: bool) -> Allowed | None:
    """Return the optimisations that the proof allows, or None if it allows none.

    A trial cannot see code that does nothing on the probe graphs, such as a hop along flagged edges
    when no edge is flagged. The proof can, and so it rules out what such code would break.
    """
    if proof.has_branch or (is_whole_graph and proof.doubt):
        return None  # An optimisation relies on every run making the calls of the trace.
    if is_whole_graph:
        return Allowed(trim=False)
    field = plain.receptive_field
    hops_of_layer_outputs, hops_of_features = proof.count_hops_outside_propagate()
    has_hops_outside_propagate = bool(hops_of_layer_outputs or hops_of_features)
    # Trimming leaves room for only as many hops between the layers as the field has to spare.
    lacks_room = hops_of_layer_outputs > field.hops - plain.trace.depth
    if (
        lacks_room
        or field.has_every_type
        or (has_hops_outside_propagate and proof.has_empty_selection)
    ):
        return None
    trace = plain.trace
    return Allowed(
        trim=True,
        drop_rows=not has_hops_outside_propagate and not proof.has_empty_selection,
        needing_degrees={
            type(trace.layer_calls[number].layer)
            for number in proof.calls_that_read_degrees(of_layers=True)
        },
        needing_all_messages={
            type(trace.propagations[number].layer)
            for number in proof.calls_that_read_degrees(of_layers=False)
        },
    )


def find_optimisations(
    plain: TrimmedModel,
    is_exact: Callable[[Optimisations], bool],
    allowed: Allowed,
    *,
    for_gpu: bool,
) -> Optimisations:
    """Return the cheapest optimisations with which the model stays exact.

    Most models take the cheapest of everything, so that is tried first. Otherwise one optimisation
    is added at a time, and each class of layer gets the cheapest mode that is exact for it.
    """
    cheapest = _add_in_turn(plain, lambda optimisations: True, allowed, for_gpu)
    return cheapest if is_exact(cheapest) else _add_in_turn(plain, is_exact, allowed, for_gpu)


def _add_in_turn(
    plain: TrimmedModel, is_exact: Callable[[Optimisations], bool], allowed: Allowed, for_gpu: bool
) -> Optimisations:
    trace = plain.trace
    best = Optimisations()

    def first_exact(candidates: Iterable[Optimisations]) -> Optimisations:
        """Return the first candidate that is exact, or else the best optimisations so far."""
        return next(filter(is_exact, candidates), best)

    if allowed.trim:
        with_edges = [type(call.layer) for call in trace.layer_calls if call.edges]
        for layer_class in dict.fromkeys(with_edges):
            best = first_exact(
                replace(best, inputs={**best.inputs, layer_class: mode})
                for mode in _input_modes(
                    plain.receptive_field, layer_class in allowed.needing_degrees
                )
            )

    with_edge_index = [
        type(call.layer) for call in trace.propagations if call.has_edge_index and call.rows
    ]
    for layer_class in dict.fromkeys(with_edge_index):
        if layer_class in allowed.needing_all_messages:
            continue
        best = first_exact(
            replace(best, messages={**best.messages, layer_class: mode})
            for mode in _message_modes(trace, layer_class, allowed.trim)
        )

    if allowed.drop_rows and trace.layer_calls:
        best = first_exact([replace(best, shrink=True)])
    if for_gpu and best.messages:
        best = first_exact([replace(best, unfiltered=True)])
    return best


def _input_modes(receptive_field: ReceptiveField, needs_degrees: bool) -> list[Inputs]:
    """Return the ways to trim a layer's arguments that are worth trying, cheapest first."""
    modes = []
    if not needs_degrees:
        if receptive_field.direction_followed is Direction.IN:
            modes.append(Inputs.PAIR)
        modes.append(Inputs.PREFIX)
    if receptive_field.degrees:
        modes.append(Inputs.DEGREES)
    return modes


def _message_modes(trace: Trace, layer_class: type, trim: bool) -> list[Messages]:
    """Return the ways to run a layer class's `propagate` that are worth trying, cheapest first."""
    modes = []
    if any(call.aggregation for call in trace.propagations if type(call.layer) is layer_class):
        modes += [Messages.NARROW, Messages.SPARSE]
    if trim:
        modes.append(Messages.NEEDED)
    return modes


def with_fallback(optimisations: Optimisations) -> list[Optimisations]:
    """Return the given optimisations, followed by a safer set that has no sparse aggregation."""
    messages = dict.fromkeys(optimisations.messages, Messages.NEEDED)
    return [optimisations, replace(optimisations, messages=messages, unfiltered=False)]
