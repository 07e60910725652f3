"""This module answers the calls that read the log: `Changes` and `Offsets`."""

import asyncio

from gnnserve.errors import RequestError, StateError
from gnnserve.frontend.context import RequestContext
from gnnserve.graph.naming import invalid
from gnnserve.live.runtime import Runtime, for_a_caller
from gnnserve.sizes import MIB
from gnnserve.storage.logs.log import Log
from gnnserve_client.wire import pb
from gnnserve_client.wire.changes import EDGE_KINDS, Kind, Step, encode_steps
from gnnserve_client.wire.reasons import Reason

_PAGE_CHANGES = 1024
_PAGE_BYTES = 1 * MIB

# A change that altered nothing is logged with no steps. It is sent with this step, which does
# nothing, so that it makes a version on another server too.
_NO_OP = Step(Kind.SET_GRAPH, None, (), {})


async def read_offsets(runtime: Runtime) -> pb.OffsetsResponse:
    log = runtime.require_state_store().log
    try:
        positions = await asyncio.to_thread(log.positions)
    except StateError as error:
        raise RequestError(for_a_caller(error), Reason.STORAGE_FAILED) from None
    return pb.OffsetsResponse(offsets={source: at.offset for source, at in positions.items()})


async def read_changes(
    request: pb.ChangesRequest, context: RequestContext, runtime: Runtime
) -> pb.ChangesResponse:
    log = runtime.require_state_store().log
    since = request.since
    graph = runtime.graph
    if since > graph.version:
        message = f"since is {since}, and the graph here is at version {graph.version}"
        raise RequestError(message, Reason.BEHIND) if log.shared else invalid(message)

    signal = runtime.write_signal
    until = context.end_of_wait(request.wait_seconds)
    runtime.log_readers.move(since, since)
    while graph.version == since and await context.idle(signal.wait(signal.count, until)):
        pass
    last = min(graph.version, since + _PAGE_CHANGES)
    try:
        response = await asyncio.to_thread(_page, log, since, last)
    except StateError as error:
        raise RequestError(for_a_caller(error), Reason.STORAGE_FAILED) from None
    runtime.log_readers.move(since, since + len(response.changes))
    return response


def _page(log: Log, since: int, last: int) -> pb.ChangesResponse:
    response = pb.ChangesResponse()
    nbytes = 0
    try:
        for _, steps in log.changes(since, last):
            change = response.changes.add()
            encode_steps([_spelled_out(step) for step in steps] or [_NO_OP], change)
            nbytes += change.ByteSize()
            if nbytes >= _PAGE_BYTES:
                break
    except StateError:
        if since >= (oldest := log.extent().trimmed):
            raise
        raise RequestError(
            f"the log has been trimmed past version {since}, and the oldest version that it can be"
            f" followed from is {oldest}. Start from a snapshot of that version or a later one",
            Reason.TRIMMED,
        ) from None
    return response


def _spelled_out(step: Step) -> Step:
    """Mark a logged step, so that a server makes it just as it is."""
    if step.kind in EDGE_KINDS:
        step = step._replace(undirected=False)
    return step._replace(from_log=step.kind in (Kind.ADD_NODES, Kind.SET_FEATURES, Kind.ADD_EDGES))
