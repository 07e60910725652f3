"""This module searches greedily for optimisations that leave a model's answers unchanged."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from gnnserve.graph.store import Direction
from gnnserve.model.optimisations import Inputs, Messages, Optimisations, TrimmedModel
from gnnserve.model.trace import Trace
from gnnserve.sampling.sampler import ReceptiveField


def find_optimisations(
    plain: TrimmedModel,
    is_exact: Callable[[Optimisations], bool],
    *,
    trim: bool,
    drop_rows: bool,
    for_gpu: bool,
) -> Optimisations:
    """Add one optimisation at a time, and keep each one with which the model stays exact.

    Each class of layer gets the cheapest mode that is exact for it. Pass `trim=False` for a pass
    over the whole graph. Every node's output is then needed, so no rows or edges can be left out,
    and only sparse aggregation can help. Pass `drop_rows=False` if the code between the layers must
    see a row for every node.
    """
    trace = plain.trace
    best = Optimisations()

    def first_exact(candidates: Iterable[Optimisations]) -> Optimisations:
        """Return the first candidate that is exact, or else the best optimisations so far."""
        return next(filter(is_exact, candidates), best)

    if trim:
        with_edges = [type(call.layer) for call in trace.layer_calls if call.edges]
        for layer_class in dict.fromkeys(with_edges):
            best = first_exact(
                replace(best, inputs={**best.inputs, layer_class: mode})
                for mode in _input_modes(plain.receptive_field)
            )

    with_edge_index = [
        type(call.layer) for call in trace.propagations if call.has_edge_index and call.rows
    ]
    for layer_class in dict.fromkeys(with_edge_index):
        best = first_exact(
            replace(best, messages={**best.messages, layer_class: mode})
            for mode in _message_modes(trace, layer_class, trim)
        )

    if trim and drop_rows and trace.layer_calls:
        best = first_exact([replace(best, shrink=True)])
        if _may_read_in_place(trace, plain.receptive_field):
            best = first_exact([replace(best, read_in_place=True)])
    if for_gpu and best.messages:
        best = first_exact([replace(best, unfiltered=True)])
    return best


def _input_modes(receptive_field: ReceptiveField) -> list[Inputs]:
    """Return the ways to trim a layer's arguments that are worth trying, cheapest first."""
    modes = []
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


def _may_read_in_place(trace: Trace, receptive_field: ReceptiveField) -> bool:
    """Return whether the first propagation might read the outermost features from the store.

    The first propagation must be a sparse aggregation, because nothing else can read from the
    store. The model must also make all of its hops through `propagate`, follow only in-edges, and
    need no degrees.
    """
    if receptive_field != ReceptiveField(trace.depth) or not trace.propagations:
        return False
    return trace.propagations[0].aggregation is not None


def fallbacks(optimisations: Optimisations) -> list[Optimisations]:
    """Return the given optimisations, followed by a safer set that has no sparse aggregation."""
    messages = dict.fromkeys(optimisations.messages, Messages.NEEDED)
    return [
        optimisations,
        replace(optimisations, messages=messages, read_in_place=False, unfiltered=False),
    ]
