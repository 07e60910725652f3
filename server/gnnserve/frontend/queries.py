"""A query is one question about the graph. It takes a request, and fills in a response."""

import time
from abc import ABC, abstractmethod
from typing import Any

from gnnserve.engine.jobs import Read, StaleRows
from gnnserve.engine.output_cache import count_non_finite
from gnnserve.errors import RequestError
from gnnserve.frontend.context import RequestContext
from gnnserve.frontend.metadata import Models
from gnnserve.graph.kernels import Indices
from gnnserve.graph.naming import find_model, find_rows, invalid, unknown_ids
from gnnserve.graph.view import GraphView
from gnnserve.model.heads import Head
from gnnserve_client.wire import DEFAULT_MODEL, pb
from gnnserve_client.wire.changes import MAX_STEPS, Step, decode_steps
from gnnserve_client.wire.ids import NodeIds, count_ids, decode_ids
from gnnserve_client.wire.reasons import Reason
from gnnserve_client.wire.tensors import encode_tensor


def require_version(view: GraphView, min_version: int) -> None:
    if min_version > view.version:
        message = f"min_version is {min_version}, and the graph here is at version {view.version}"
        raise RequestError(message, Reason.BEHIND)


class Query(ABC):
    """A `Query` is answered in two steps, so that several can start before any of them waits.

    `start` and `finish` both raise RequestError for a fault of the caller's, or under overload.

    Attributes:
        needs_engine: This says whether `finish` will wait for the engine thread. `start` sets this.
    """

    needs_engine: bool

    def __init__(self, request: Any, context: RequestContext) -> None:
        self.request = request
        self.context = context
        self._waiters: list[StaleRows] = []

    @property
    def min_version(self) -> int:
        return int(self.request.min_version)

    @property
    def model_name(self) -> str:
        return self.request.model or DEFAULT_MODEL

    @abstractmethod
    def count_targets(self) -> float:
        """Count the outputs that the query needs, without decoding its ids."""

    def is_lookup(self, models: Models, view: GraphView) -> bool:
        """Return whether the query can be answered, or refused, without the engine thread."""
        try:
            self._bind(models, view)
            return not self.request.HasField("assuming") and self._is_cached()
        except RequestError:
            return True

    def start(self, models: Models, view: GraphView) -> None:
        """Check the request, look up what is cached, and queue the rest."""
        self._bind(models, view)
        require_version(view, self.request.min_version)
        self._start()

    async def finish(self, response: Any) -> None:
        """Wait for what was queued, and fill in the response."""
        timings = self.context.timings
        # Other queries of the same RPC may have run since this query's `start`. `skip` discards the
        # time that has passed, so that it is not counted towards any stage of this query.
        timings.skip()
        await self._fill(response)
        self._report_times(response.timing)
        response.graph_version = self._read.view.version
        response.model_version = self._metadata.model_version
        timings.lap("encode")
        self._model.metrics.record(timings)

    def abandon(self) -> None:
        """Take whatever `start` has queued out of the queue again."""
        for waiter in self._waiters:
            waiter.done.cancel()

    @abstractmethod
    def _is_cached(self) -> bool: ...

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    async def _fill(self, response: Any) -> None: ...

    def _bind(self, models: Models, view: GraphView) -> None:
        self._metadata = find_model(models, self.request.model)
        self._model = self._metadata.model
        self.context.model = self._model.name
        self._read = Read(view, self.context.deadline, self.context.timings)

    def _require_within_limit(self, num_ids: int) -> None:
        self.context.nodes = num_ids
        self._metadata.require_within_limit(num_ids, raw=self.request.raw_outputs)

    def _are_fresh(self, node_type: str, rows: Indices) -> bool:
        known_rows = rows[rows >= 0]
        return bool(self._model.executor.is_fresh(self._read.view, node_type, known_rows).all())

    def _report_times(self, timing: pb.Timing) -> None:
        timings = self.context.timings
        own = timings.seconds
        timing.lookup_seconds = own["lookup"]
        if self.needs_engine:
            shared = timings.shared_seconds
            timing.sample_seconds = shared["sample"]
            timing.gather_seconds = shared["gather"]
            timing.forward_seconds = shared["forward"]
            timing.score_seconds = shared["score"]
        if self.needs_engine or "queue" in own:  # Even a look-up may have waited for a write.
            timing.queue_seconds = own["queue"]
        if "score" in own:
            timing.score_seconds = own["score"]
        timing.total_seconds = time.perf_counter() - timings.started


class NodesQuery(Query):
    """A `NodesQuery` asks for the outputs of some nodes."""

    request: pb.PredictRequest

    def count_targets(self) -> float:
        return count_ids(self.request.ids)

    def _is_cached(self) -> bool:
        head, rows = self._find_rows(self._decode_ids())
        return self._are_fresh(head.store_key, rows)

    def _start(self) -> None:
        ids = self._decode_ids()
        self.context.timings.lap("decode")
        self._head, rows = self._find_rows(ids)
        node_type = self._head.store_key
        self._lookup = self._model.executor.look_up(self._read.view, node_type, rows)
        if len(self._lookup.missing) and not self.request.allow_missing:
            raise unknown_ids([ids], self._lookup.missing)
        if waiter := self._model.queue_stale(self._read, node_type, rows, self._lookup):
            self._waiters.append(waiter)
        self.needs_engine = bool(self._waiters)

    async def _fill(self, response: pb.PredictResponse) -> None:
        for waiter in self._waiters:
            await self._model.wait_for(self._read, waiter)
        rows, _, missing = self._lookup
        outputs = self._head.of(rows)
        encode_tensor(outputs, response.outputs, raw=self.request.raw_outputs)
        if len(missing):
            response.missing_positions.extend(missing.tolist())
        if self.request.known_model_version != self._metadata.model_version:
            response.output_spec.CopyFrom(self._metadata.output_specs[self._head])
        metrics = self._model.metrics
        metrics.nodes.inc(len(outputs))
        if self.context.method != "PredictAll":  # An export would swamp what callers ask about.
            self._metadata.distributions.of_heads[self._head].add(outputs)
        # An unknown id's row is filled with NaN too. Such rows are subtracted, so that the metric
        # counts only the model's own outputs.
        num_non_finite = count_non_finite(outputs) - len(missing)
        if num_non_finite > 0:
            metrics.non_finite_rows.inc(num_non_finite)

    def _decode_ids(self) -> NodeIds:
        self._require_within_limit(count_ids(self.request.ids))
        return decoded_ids(self.request.ids)

    def _find_rows(self, ids: NodeIds) -> tuple[Head, Indices]:
        view = self._read.view
        head = self._model.find_head(view, self.request.node_type, self.request.output)
        return head, find_rows(view.structure, head.store_key, ids)


def decoded_steps(change: pb.Change) -> list[Step]:
    """Return a change's steps. Raise RequestError if they are too many, or malformed."""
    if len(change.steps) > MAX_STEPS:
        raise RequestError(
            f"the change has {len(change.steps):,} steps, and may have at most {MAX_STEPS:,}."
            " One step can take any number of ids",
            Reason.OVER_LIMIT,
        )
    try:
        return decode_steps(change)
    except ValueError as error:
        raise invalid(str(error)) from None


def decoded_ids(message: pb.NodeIds) -> NodeIds:
    try:
        return decode_ids(message)
    except ValueError as error:
        raise invalid(str(error)) from None
