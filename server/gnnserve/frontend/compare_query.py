"""This query evaluates two models on every node of one view. `engine/comparing.py` keeps count."""

import asyncio
import time
from reprlib import repr as brief

import numpy as np

from gnnserve.engine.comparing import Tally, shared_columns
from gnnserve.engine.jobs import Read
from gnnserve.frontend.context import RequestContext
from gnnserve.frontend.metadata import ModelMetadata, Models
from gnnserve.frontend.queries import require_version
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.naming import choices, find_model, find_node_type, invalid
from gnnserve.graph.overlay import alive
from gnnserve.graph.view import GraphView
from gnnserve.model.heads import Head
from gnnserve_client.wire import pb
from gnnserve_client.wire.ids import encode_ids

_DEFAULT_TOP = 10
_MAX_TOP = 1000


async def compare(
    request: pb.CompareRequest, context: RequestContext, models: Models, view: GraphView
) -> pb.CompareResponse:
    """Answer a request, while the caller holds the version lock. Raise RequestError at a fault."""
    require_version(view, request.min_version)
    one, other = (find_model(models, name) for name in (request.model, request.other_model))
    if request.top > _MAX_TOP:
        raise invalid(f"top is {request.top:,}, and may be at most {_MAX_TOP:,}")
    read = Read(view, context.deadline, context.timings)
    tally = Tally(request.top or _DEFAULT_TOP)
    for head, other_head in _pairs_of_heads(request, view, one, other):
        readers = one.readers[head], other.readers[other_head]
        rows = alive(view.structure.nodes[head.node_type])
        span = min(one.page_limits(head, raw=True)[0], other.page_limits(other_head, raw=True)[0])
        for block in np.split(rows, range(span, len(rows), span)):
            outputs = await _outputs(one, read, head, block)
            other_outputs = await _outputs(other, read, other_head, block)
            tally.add(head.node_type, block, readers, (outputs, other_outputs))
            await asyncio.sleep(0)  # This lets other calls pass, even if every output is cached.
    context.nodes = tally.num_nodes

    response = pb.CompareResponse(
        num_nodes=tally.num_nodes,
        labels_changed=tally.labels_changed,
        max_difference=tally.max_difference,
        graph_version=view.version,
        model_version=one.model_version,
        other_model_version=other.model_version,
    )
    for difference, _, node_type, row, (label, other_label) in tally.moves:
        move = response.moved.add(
            node_type=node_type, difference=difference, label=label, other_label=other_label
        )
        ids = view.structure.nodes[node_type].ids.of(np.array([row]))
        encode_ids(ids, move.id, raw=request.raw_outputs)
    response.timing.total_seconds = time.perf_counter() - context.timings.started
    return response


async def _outputs(metadata: ModelMetadata, read: Read, head: Head, rows: Indices) -> Array:
    model = metadata.model
    lookup = model.executor.look_up(read.view, head.node_type, rows)
    if waiter := model.queue_stale(read, head.node_type, rows, lookup):
        await model.wait_for(read, waiter)
    return head.of(lookup.outputs)


def _pairs_of_heads(
    request: pb.CompareRequest, view: GraphView, one: ModelMetadata, other: ModelMetadata
) -> list[tuple[Head, Head]]:
    """Return the two models' outputs to compare, for each node type."""
    shared = [name for name in one.model.node_types if name in other.model.node_types]
    if not shared:
        raise invalid("the two models give outputs for no node type in common")
    if request.node_type:
        shared = [find_node_type(request.node_type, shared, view.structure)]

    pairs = []
    for node_type in shared:
        own, others = (metadata.model.heads[node_type] for metadata in (one, other))
        # An output that has no name stands for whichever output the other model is asked for.
        matches = [
            (head, other_head)
            for head in own
            for other_head in others
            if (names := {head.name, other_head.name} - {""}) == {request.output}
            or (not request.output and len(names) <= 1)
        ]
        if matches:
            pairs.append(max(matches, key=lambda pair: _likeness(one, other, *pair)))
    if not pairs:
        heads = [head for it in (one, other) for head in it.readers if head.name]
        theirs = {head.name: None for head in heads if not head.is_by_edge}
        wanted = (
            f"the output {brief(request.output)}" if request.output else "an output of one name"
        )
        raise invalid(
            f"the models do not both have {wanted} for nodes. Theirs are"
            f" {choices(list(theirs)) or 'unnamed'}"
        )
    for head, other_head in pairs:
        if not any(_likeness(one, other, head, other_head)):
            shapes = f"{list(head.shape)} and {list(other_head.shape)}"
            raise invalid(f"the outputs have the shapes {shapes}, and no class names to go by")
    # Figures for two different outputs must not be added up.
    outputs = [head.name or other_head.name for head, other_head in pairs]
    has_classes = [_likeness(one, other, *pair)[0] for pair in pairs]
    chosen = outputs[has_classes.index(max(has_classes))]
    return [pair for pair, name in zip(pairs, outputs, strict=True) if name == chosen]


def _likeness(one: ModelMetadata, other: ModelMetadata, head: Head, other_head: Head) -> list[bool]:
    """Return whether two outputs both have class names, and whether they share any column."""
    readers = one.readers[head], other.readers[other_head]
    return [all(reader.classes for reader in readers), bool(shared_columns(*readers))]
