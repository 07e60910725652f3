"""A PredictMany carries several queries, which are answered on one view and share batches.

Each query succeeds or fails by itself, and counts as a call of its own in the metrics and the log.
"""

import asyncio
from contextlib import ExitStack

from gnnserve.errors import RequestError
from gnnserve.frontend.context import Reporter, RequestContext
from gnnserve.frontend.link_queries import LinksQuery
from gnnserve.frontend.metadata import Models
from gnnserve.frontend.queries import NodesQuery, Query
from gnnserve.graph.naming import invalid
from gnnserve.graph.view import GraphView
from gnnserve_client.wire import DEFAULT_MODEL, MAX_QUERIES, pb
from gnnserve_client.wire.reasons import Reason


class ManyQueries:
    """`ManyQueries` holds the queries of one PredictMany.

    Use it like a single `Query`: call `start`, and then await `finish`.
    """

    def __init__(
        self, request: pb.PredictManyRequest, context: RequestContext, reporter: Reporter
    ) -> None:
        """Wrap each of a request's queries. Raise RequestError if they are too many."""
        if len(request.queries) > MAX_QUERIES:
            raise RequestError(
                f"there are {len(request.queries):,} queries, and a request may have at most"
                f" {MAX_QUERIES:,}",
                Reason.OVER_LIMIT,
            )
        self.request = request
        self.context = context
        self._reporter = reporter
        self._queries = [_query_of(message, context) for message in request.queries]
        self._start_errors: dict[Query, Exception] = {}

    @property
    def min_version(self) -> int:
        return max((query.min_version for query in self._queries), default=0)

    def count_targets(self) -> float:
        return sum(query.count_targets() for query in self._queries)

    @property
    def model_name(self) -> str:
        """Return the one model that drafts a what-if. Raise RequestError if there are several."""
        names = {query.model_name for query in self._queries} or {DEFAULT_MODEL}
        if len(names) > 1:
            raise invalid("with assuming, the queries must all name the same model")
        return names.pop()

    def require_room(self, models: Models) -> None:
        """Raise RequestError unless all the answers fit in one message together."""
        default = models[DEFAULT_MODEL]
        share = 0.0
        for query in self._queries:
            metadata = models.get(query.model_name, default)
            limit = metadata.id_limits[query.request.raw_outputs]
            share += metadata.envelope_bytes / default.model.config.max_message_size
            share += query.count_targets() / max(limit.num_ids, 1)
        if share > 1:
            raise RequestError(f"together, the queries are over {limit.setting}", Reason.OVER_LIMIT)

    def is_lookup(self, models: Models, view: GraphView) -> bool:
        if self.request.HasField("assuming"):
            return False
        return all(query.is_lookup(models, view) for query in self._queries)

    def start(self, models: Models, view: GraphView) -> None:
        with ExitStack() as one_batch:
            for metadata in models.values():
                one_batch.enter_context(metadata.model.in_one_batch())
            for message, query in zip(self.request.queries, self._queries, strict=True):
                try:
                    _require_plain_query(message, query)
                    # `skip` discards the time spent on the earlier queries, so that it is not
                    # counted towards any stage of this query.
                    query.context.timings.skip()
                    query.start(models, view)
                except Exception as error:
                    self._start_errors[query] = error

    async def finish(self, response: pb.PredictManyResponse) -> None:
        waiting = []
        for query in self._queries:
            outcome = response.outcomes.add()
            if error := self._start_errors.pop(query, None):
                fail(self._reporter, query.context, error, outcome)
            elif query.needs_engine:
                waiting.append(self._finish_one(query, outcome))
            else:
                # A query that is answered from the cache finishes without suspending.
                await self._finish_one(query, outcome)
        if not waiting:
            return
        try:
            await asyncio.gather(*waiting)
        except asyncio.CancelledError:
            # A query's asyncio task may be cancelled before it has started, and then it cannot take
            # its own rows out of the queue. They are taken out here. This call is about to release
            # the version lock, after which a write could change what those rows mean.
            for query in self._queries:
                query.abandon()
            raise

    async def _finish_one(self, query: Query, outcome: pb.Outcome) -> None:
        try:
            await query.finish(outcome.links if isinstance(query, LinksQuery) else outcome.nodes)
        except asyncio.CancelledError:
            self._reporter.cancelled(query.context)
            raise
        except Exception as error:
            fail(self._reporter, query.context, error, outcome)
        else:
            self._reporter.succeeded(query.context)


def fail(reporter: Reporter, context: RequestContext, error: Exception, into: pb.Outcome) -> None:
    """Report that one of an RPC's calls has failed, and give its caller the error."""
    code, told = reporter.failed(context, error)
    number, _ = code.value
    failure = pb.Failure(code=number, message=str(told), reason=told.reason, details=told.trailers)
    into.failure.CopyFrom(failure)


def _query_of(message: pb.Query, rpc: RequestContext) -> Query:
    is_links = message.HasField("links")
    method = "ScoreLinks" if is_links else "Predict"
    context = rpc.for_one_call(method, message)
    return LinksQuery(message.links, context) if is_links else NodesQuery(message.nodes, context)


def _require_plain_query(message: pb.Query, query: Query) -> None:
    if not message.WhichOneof("kind"):
        raise invalid("a query must set nodes or links")
    if query.request.HasField("assuming"):
        raise invalid("a query may not have an assuming of its own: set the PredictManyRequest's")
