"""This module hands the changes of Update and UpdateMany to the writer.

`Writer._write_group` shows the rest of their path.
"""

import asyncio
import hashlib

from gnnserve.errors import RequestError
from gnnserve.frontend.context import Reporter, RequestContext
from gnnserve.frontend.many import fail
from gnnserve.frontend.queries import decoded_steps
from gnnserve.graph.naming import invalid
from gnnserve.live.background import BackgroundTasks
from gnnserve.live.writer import Update, Written
from gnnserve_client.wire import MAX_QUERIES, pb
from gnnserve_client.wire.changes import MAX_STEPS, Step
from gnnserve_client.wire.reasons import Reason

_MAX_REQUEST_ID = 256


class UpdateCall:
    """An `UpdateCall` is one update. As with a query, `start` queues it and `finish` waits for it.

    `finish` raises RequestError if the change is refused, or cannot be stored.
    """

    def __init__(self, request: pb.UpdateRequest, context: RequestContext) -> None:
        self.context = context
        self._request = request
        self._written: asyncio.Future[Written] = asyncio.get_running_loop().create_future()
        self._is_replicated = False

    def start(self, tasks: BackgroundTasks) -> None:
        request = self._request
        context = self.context
        self._is_replicated = tasks.is_replica
        try:
            if len(request.request_id) > _MAX_REQUEST_ID:
                raise invalid(f"request_id may have at most {_MAX_REQUEST_ID} characters")
            steps = decoded_steps(request.change)
            nbytes = context.request_bytes
            digest = _digest(steps)
            tasks.submit(
                Update(steps, request.request_id, digest, nbytes, context.deadline, self._written)
            )
        except RequestError as error:
            self._written.set_exception(error)

    async def finish(self, response: pb.UpdateResponse) -> None:
        response.graph_version, response.repeated = await self._written
        response.replicated = self._is_replicated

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
        context = rpc.for_one_call("Update", message.timeout_seconds, message.request_id)
        context.request_bytes = message.ByteSize()
        unfinished.append(UpdateCall(message.update, context))
    response = pb.UpdateManyResponse()
    try:
        for call in unfinished:
            call.start(tasks)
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


def _require_within_limits(request: pb.UpdateManyRequest) -> None:
    if len(request.calls) > MAX_QUERIES:
        excess = f"{len(request.calls):,} updates, and may have at most {MAX_QUERIES:,}"
    elif (num_steps := sum(len(call.update.change.steps) for call in request.calls)) > MAX_STEPS:
        excess = f"{num_steps:,} steps in all, and may have at most {MAX_STEPS:,}"
    else:
        return
    raise RequestError(f"the request has {excess}", Reason.OVER_LIMIT)


def _digest(steps: list[Step]) -> bytes:
    """Hash a change's steps, and not its protobuf bytes, which can vary for the same change."""
    digest = hashlib.sha256()
    for kind, store_key, id_lists, attributes, *flags in steps:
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
