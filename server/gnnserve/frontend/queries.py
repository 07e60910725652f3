"""A query is one question about nodes or links. It takes a request, and fills in a response."""

import time
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from gnnserve.engine.jobs import Read, StaleRows
from gnnserve.engine.output_cache import count_non_finite
from gnnserve.engine.ranking import Ranking, rank
from gnnserve.engine.scoring import Scoring
from gnnserve.errors import RequestError
from gnnserve.frontend.context import RequestContext
from gnnserve.frontend.metadata import ModelMetadata
from gnnserve.graph.kernels import Indices
from gnnserve.graph.naming import find_rows, invalid, unknown_ids
from gnnserve.graph.view import GraphView
from gnnserve.model.signature import Link
from gnnserve_client.wire import ENVELOPE_BYTES, pb
from gnnserve_client.wire.changes import MAX_STEPS, Step, decode_steps
from gnnserve_client.wire.ids import NodeIds, count_ids, decode_ids, encode_ids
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

    @abstractmethod
    def count_targets(self) -> float:
        """Count the outputs that the query needs, without decoding its ids."""

    def is_lookup(self, metadata: ModelMetadata, view: GraphView) -> bool:
        """Return whether the query can be answered, or refused, without the engine thread."""
        self._bind(metadata, view)
        try:
            return not self.request.HasField("assuming") and self._is_cached()
        except RequestError:
            return True

    def start(self, metadata: ModelMetadata, view: GraphView) -> None:
        """Check the request, look up what is cached, and queue the rest."""
        self._bind(metadata, view)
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

    def _bind(self, metadata: ModelMetadata, view: GraphView) -> None:
        self._metadata = metadata
        self._model = metadata.model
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
        node_type, rows = self._find_rows(self._decode_ids())
        return self._are_fresh(node_type, rows)

    def _start(self) -> None:
        ids = self._decode_ids()
        self.context.timings.lap("decode")
        self._node_type, rows = self._find_rows(ids)
        self._lookup = self._model.executor.look_up(self._read.view, self._node_type, rows)
        if len(self._lookup.missing) and not self.request.allow_missing:
            raise unknown_ids([ids], self._lookup.missing)
        if waiter := self._model.queue_stale(self._read, self._node_type, rows, self._lookup):
            self._waiters.append(waiter)
        self.needs_engine = bool(self._waiters)

    async def _fill(self, response: pb.PredictResponse) -> None:
        for waiter in self._waiters:
            await self._model.wait_for(self._read, waiter)
        outputs, _, missing = self._lookup
        encode_tensor(outputs, response.outputs, raw=self.request.raw_outputs)
        if len(missing):
            response.missing_positions.extend(missing.tolist())
        if self.request.known_model_version != self._metadata.model_version:
            response.output_spec.CopyFrom(self._metadata.output_specs[self._node_type])
        metrics = self._model.metrics
        metrics.nodes.inc(len(outputs))
        if self.context.method != "PredictAll":  # An export would swamp what callers ask about.
            self._metadata.distributions.of_nodes[self._node_type].add(outputs)
        # An unknown id's row is filled with NaN too. Such rows are subtracted, so that the metric
        # counts only the model's own outputs.
        num_non_finite = count_non_finite(outputs) - len(missing)
        if num_non_finite > 0:
            metrics.non_finite_rows.inc(num_non_finite)

    def _decode_ids(self) -> NodeIds:
        self._require_within_limit(count_ids(self.request.ids))
        return decoded_ids(self.request.ids)

    def _find_rows(self, ids: NodeIds) -> tuple[str, Indices]:
        view = self._read.view
        node_type = self._model.find_node_type(view, self.request.node_type)
        return node_type, find_rows(view.structure, node_type, ids)


class _PairsQuery(Query):
    """This base class finds the link and the rows of a query that has sources and targets."""

    def _find_link(self) -> Link:
        name = self.request.edge_type
        return self._model.find_link((name.source, name.relation, name.target))

    def _find_rows(
        self, link: Link, source_ids: NodeIds, target_ids: NodeIds, *, allow_missing: bool
    ) -> tuple[Indices, Indices, Indices]:
        """Return the sources' rows, the targets' rows, and the positions of the unknown ids.

        The positions count through the source ids first, and then through the target ids.
        """
        structure = self._read.view.structure
        sources = find_rows(structure, link.edge_type.source, source_ids)
        targets = find_rows(structure, link.edge_type.target, target_ids)
        missing = np.flatnonzero(np.concatenate([sources, targets]) < 0)
        if len(missing) and not allow_missing:
            raise unknown_ids([source_ids, target_ids], missing)
        return sources, targets, missing


class LinksQuery(_PairsQuery):
    """A `LinksQuery` asks for the scores of some pairs."""

    request: pb.ScoreLinksRequest

    def count_targets(self) -> float:
        return 2 * count_ids(self.request.sources)

    def _is_cached(self) -> bool:
        ends = self._decode_ids()
        link = self._find_link()
        if link.form:  # The model's own decoder runs on the engine thread.
            return False
        sources, targets, _ = self._find_rows(link, *ends, allow_missing=True)
        source_type, _, target_type = link.edge_type
        return self._are_fresh(source_type, sources) and self._are_fresh(target_type, targets)

    def _start(self) -> None:
        ends = self._decode_ids()
        self.context.timings.lap("decode")
        link = self._find_link()
        sources, targets, self._missing = self._find_rows(
            link, *ends, allow_missing=self.request.allow_missing
        )
        self._link = link
        self._scoring = Scoring(self._model, self._read, link)
        self._scoring.start(sources, targets)
        self._waiters = self._scoring.waiters
        self.needs_engine = self._scoring.needs_engine

    async def _fill(self, response: pb.ScoreLinksResponse) -> None:
        scores = await self._scoring.scores()
        encode_tensor(scores, response.scores, raw=self.request.raw_outputs)
        response.missing_positions.extend(self._missing.tolist())
        self._model.metrics.links.inc(len(scores))
        self._metadata.distributions.of_links[self._link.edge_type].add(scores)

    def _decode_ids(self) -> tuple[NodeIds, NodeIds]:
        request = self.request
        self._require_within_limit(count_ids(request.sources) + count_ids(request.targets))
        sources = decoded_ids(request.sources)
        targets = decoded_ids(request.targets)
        if len(sources) != len(targets):
            counts = f"{len(sources):,} sources and {len(targets):,} targets"
            raise invalid(f"there are {counts}, which do not pair up")
        return sources, targets


class TopQuery(_PairsQuery):
    """A `TopQuery` asks for each source's best destinations."""

    request: pb.TopLinksRequest
    needs_engine = True

    def count_targets(self) -> float:
        return float("inf")

    def _is_cached(self) -> bool:
        return False

    def _start(self) -> None:
        request = self.request
        self._require_within_limit(count_ids(request.sources))
        source_ids = decoded_ids(request.sources)
        candidate_ids = decoded_ids(request.candidates)
        self.context.timings.lap("decode")
        link = self._find_link()
        if not request.k:
            raise invalid("k must be at least 1")
        if shape := self._model.score_shapes[link]:
            raise invalid(f"a pair has scores of shape {list(shape)}, and ranking needs one number")

        has_candidates = request.HasField("candidates")
        if has_candidates:
            num_candidates = len(candidate_ids)
        else:
            num_candidates = self._read.view.structure.nodes[link.edge_type.target].num_alive
        num_results = len(source_ids) * max(min(request.k, num_candidates), 1)
        self._metadata.require_within_limit(
            num_results, raw=request.raw_outputs, what="destinations to return"
        )
        sources, candidates, _ = self._find_rows(
            link, source_ids, candidate_ids, allow_missing=False
        )
        self.context.timings.lap("lookup")
        self._ranking = Ranking(
            link,
            sources,
            request.k,
            candidates if has_candidates else None,
            exclude_existing=not request.include_existing,
            exclude_self=request.exclude_self,
        )

    async def _fill(self, response: pb.TopLinksResponse) -> None:
        rows, scores = await rank(self._model, self._read, self._ranking)
        is_used = rows >= 0
        target_type = self._ranking.link.edge_type.target
        ids = self._read.view.structure.nodes[target_type].ids.of(rows[is_used])
        encode_ids(ids, response.ids, raw=self.request.raw_outputs)
        response.counts.extend(is_used.sum(axis=1).tolist())
        encode_tensor(scores, response.scores, raw=self.request.raw_outputs)
        if response.ByteSize() > self._model.config.max_message_size - ENVELOPE_BYTES:
            message = "the answer is over --max-message-size: ask about fewer ids at a time"
            raise RequestError(message, Reason.OVER_LIMIT)
        self._model.metrics.links.inc(len(ids))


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
