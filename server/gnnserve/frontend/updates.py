"""This module hands the changes of Update, UpdateMany and Erase to the writer.

`Writer._write_group` shows the rest of their path.
"""

import asyncio
import hashlib
from typing import Any

import numpy as np

from gnnserve.errors import RequestError
from gnnserve.frontend.context import Reporter, RequestContext
from gnnserve.frontend.many import fail
from gnnserve.frontend.queries import decoded_ids, decoded_steps
from gnnserve.graph.ids import digests_of, identities_of
from gnnserve.graph.naming import find_node_type, find_rows, invalid
from gnnserve.live.background import BackgroundTasks
from gnnserve.live.update import Events, Update, Written
from gnnserve_client.wire import MAX_QUERIES, pb
from gnnserve_client.wire.changes import MAX_STEPS, Kind, Step, encode_steps
from gnnserve_client.wire.reasons import Reason

# A request id and a source may each have this many characters.
_MAX_NAME = 256


class UpdateCall:
    """An `UpdateCall` is one update. As with a query, `start` queues it and `finish` waits for it.

    `finish` raises RequestError if the change is refused, or cannot be stored.
    """

    def __init__(
        self, request: pb.UpdateRequest, context: RequestContext, tasks: BackgroundTasks
    ) -> None:
        self.context = context
        self._tasks = tasks
        self._request = request
        self._written: asyncio.Future[Written] = asyncio.get_running_loop().create_future()
        self._is_erasure = False

    def start(self) -> None:
        request = self._request
        context = self.context
        try:
            if max(len(request.request_id), len(request.source)) > _MAX_NAME:
                raise invalid(f"request_id and source may have at most {_MAX_NAME} characters")
            steps = decoded_steps(request.change)
            events = _events_of(request)
            self._is_erasure = bool(steps) and steps[0].kind is Kind.ERASE_NODES
            update = Update(
                steps,
                events,
                request.request_id,
                _digest(steps, events),
                context.request_bytes,
                context.deadline,
                context.timings,
                self._written,
            )
            self._tasks.submit(update)
        except RequestError as error:
            self._written.set_exception(error)

    async def finish(self, response: pb.UpdateResponse) -> None:
        response.graph_version, response.repeated = await self._written
        response.replicated = self._tasks.is_replica
        if self._is_erasure:
            await self._tasks.erase()

    def abandon(self) -> None:
        """Take the update out of the queue, unless the writer has begun on it."""
        if not self._written.cancel() and not self._written.cancelled():
            self._written.exception()  # Otherwise asyncio would log an error that nobody has read.


async def update_many(
    request: pb.UpdateManyRequest, rpc: RequestContext, tasks: BackgroundTasks, reporter: Reporter
) -> pb.UpdateManyResponse:
    """Make several updates. Each counts as a call of its own in the metrics and the log."""
    _require_within_limits(request)
    unfinished = []
    for message in request.calls:
        context = rpc.for_one_call("Update", message)
        context.request_bytes = message.ByteSize()
        unfinished.append(UpdateCall(message.update, context, tasks))
    response = pb.UpdateManyResponse()
    try:
        for call in unfinished:
            call.start()
        while unfinished:
            call = unfinished[0]
            outcome = response.outcomes.add()
            try:
                await call.finish(outcome.update)
                reporter.succeeded(call.context)
            except Exception as error:
                fail(reporter, call.context, error, outcome)
            del unfinished[0]
    finally:
        for call in unfinished:
            call.abandon()
            reporter.cancelled(call.context)
    return response


async def erase(
    request: pb.EraseRequest, context: RequestContext, tasks: BackgroundTasks
) -> pb.EraseResponse:
    """Erase nodes, by an update that names them only by the digests of their ids."""
    runtime = tasks.runtime
    store = runtime.require_state_store()
    ids = decoded_ids(request.ids)
    async with runtime.graph.read(lambda: True, context.timings) as view:
        node_type = find_node_type(request.node_type, view.structure.nodes, view.structure)
        find_rows(view.structure, node_type, ids)  # This refuses ids of the wrong kind.
    update = pb.UpdateRequest(request_id=request.request_id)
    digests = np.unique(digests_of(identities_of(ids)))
    encode_steps([Step(Kind.ERASE_NODES, node_type, (digests,), {})], update.change)
    call = UpdateCall(update, context, tasks)
    call.start()
    written = pb.UpdateResponse()
    await call.finish(written)

    paths = await asyncio.to_thread(store.snapshots_before, written.graph_version)
    bundles = [slot.model.servable.path for slot in runtime.slots.values()]
    paths = [*filter(None, bundles), *paths]
    return pb.EraseResponse(
        paths=list(dict.fromkeys(map(str, paths))),
        graph_version=written.graph_version,
        replicated=written.replicated,
    )


def _events_of(request: pb.UpdateRequest) -> Events | None:
    has_offset = request.HasField("offset")
    has_first = request.HasField("first_offset")
    if not (request.source or has_offset or has_first):
        return None
    if not (request.source and has_offset):
        raise invalid("source and offset must be given together")
    first = request.first_offset if has_first else request.offset
    if not 0 <= first <= request.offset:
        raise invalid(f"the offsets must be 0 or more and in order: {first} to {request.offset}")
    return Events(request.source, first, request.offset)


def _require_within_limits(request: pb.UpdateManyRequest) -> None:
    if len(request.calls) > MAX_QUERIES:
        excess = f"{len(request.calls):,} updates, and may have at most {MAX_QUERIES:,}"
    elif (num_steps := sum(len(call.update.change.steps) for call in request.calls)) > MAX_STEPS:
        excess = f"{num_steps:,} steps in all, and may have at most {MAX_STEPS:,}"
    else:
        return
    raise RequestError(f"the request has {excess}", Reason.OVER_LIMIT)


def _digest(steps: list[Step], events: Events | None) -> bytes:
    """Hash a change's steps, and not its protobuf bytes, which can vary for the same change.

    Logs store these hashes. So a field that is unset must add nothing, or a change from before that
    field existed would get another hash.
    """
    digest = hashlib.sha256(ascii(tuple(events)).encode() if events else b"")
    for (
        kind,
        store_key,
        id_lists,
        attributes,
        undirected,
        lenient,
        keys,
        from_log,
        declared,
    ) in steps:
        flags: list[Any] = [undirected, lenient, True] if from_log else [undirected, lenient]
        if declared:
            flags += [
                declared.dtype,
                None if declared.default is None else declared.default.tolist(),
            ]
        if keys is not None:
            id_lists = (*id_lists, keys)
        names = sorted(attributes)
        # Each step is hashed as a text header, followed by its arrays. Text ids are part of the
        # header. For integer ids the header has only a count, and the ids follow as bytes.
        texts = [ids if isinstance(ids, list) else len(ids) for ids in id_lists]
        shapes = [(attributes[name].dtype.str, attributes[name].shape) for name in names]
        digest.update(ascii((kind.value, store_key, texts, names, shapes, flags)).encode())
        for ids in id_lists:
            if not isinstance(ids, list):
                digest.update(ids.tobytes())
        for name in names:
            digest.update(attributes[name].tobytes())
    return digest.digest()[:16]
