"""The questions that a call can ask. Making one decodes it and starts the engine on it."""

import time
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from gnnserve.engine.engine import Engine
from gnnserve.engine.output_cache import count_non_finite
from gnnserve.engine.ranking import Ranking, rank
from gnnserve.engine.scoring import Scoring
from gnnserve.errors import RequestError
from gnnserve.frontend.context import RequestContext
from gnnserve.frontend.metadata import Served
from gnnserve.graph.kernels import Indices
from gnnserve.graph.naming import find_rows, invalid, unknown_ids
from gnnserve.model.signature import Link
from gnnserve_client.wire import ENVELOPE_BYTES, pb
from gnnserve_client.wire.changes import MAX_STEPS, Step, decode_steps
from gnnserve_client.wire.ids import NodeIds, count_ids, decode_ids, encode_ids
from gnnserve_client.wire.reasons import Reason
from gnnserve_client.wire.tensors import encode_tensor


class BehindError(RequestError):
    def __init__(self, min_version: int, version: int) -> None:
        message = f"min_version is {min_version}, and the graph here is at version {version}"
        super().__init__(message, Reason.BEHIND)
        self.min_version = min_version


def require_version(served: Served, min_version: int) -> None:
    if min_version > (version := served.engine.graph.version):
        raise BehindError(min_version, version)


class Query(ABC):
    """Its construction and `finish` raise RequestError."""

    pending: bool  # whether `finish` will have to wait
    graph_version: int

    def __init__(self, served: Served, min_version: int, exchange: RequestContext) -> None:
        self._served, self._engine, self.exchange = served, served.engine, exchange
        require_version(served, min_version)

    async def finish(self, response: Any) -> None:
        timings = self.exchange.timings
        timings.skip()  # other queries of its RPC may have begun meanwhile
        await self._fill(response)
        timing, spent = response.timing, timings.seconds
        timing.lookup_seconds = spent["lookup"]
        if self.pending:
            shared = timings.shared_seconds
            timing.queue_seconds, timing.sample_seconds = spent["queue"], shared["sample"]
            timing.gather_seconds, timing.forward_seconds = shared["gather"], shared["forward"]
            timing.score_seconds = shared["score"]
        elif "queue" in spent:  # behind a change
            timing.queue_seconds = spent["queue"]
        if "score" in spent:
            timing.score_seconds = spent["score"]
        timing.total_seconds = time.perf_counter() - timings.started
        response.graph_version = self.graph_version
        response.model_version = self._served.model_version
        timings.lap("encode")
        self._engine.metrics.record(timings)

    @abstractmethod
    async def _fill(self, response: Any) -> None: ...


class NodesQuery(Query):
    def __init__(
        self, served: Served, request: pb.PredictRequest, exchange: RequestContext
    ) -> None:
        super().__init__(served, request.min_version, exchange)
        exchange.nodes = count_ids(request.ids)
        served.require_within_limit(exchange.nodes, raw=request.raw_outputs)
        engine, ids, self._request = served.engine, _decoded(request.ids), request
        exchange.timings.lap("decode")
        self._node_type = node_type = engine.find_node_type(request.node_type)
        rows = find_rows(engine.graph, node_type, ids)
        self._answer = answer = engine.begin(
            node_type,
            rows,
            exchange.deadline,
            exchange.timings,
            None if request.allow_missing else lambda missing: unknown_ids([ids], missing),
        )
        self.pending, self.graph_version = bool(answer.pending), answer.graph_version

    async def _fill(self, response: pb.PredictResponse) -> None:
        answer, request = self._answer, self._request
        if answer.pending:
            await self._engine.finish(answer.pending, self.exchange.timings)
        encode_tensor(answer.outputs, response.outputs, raw=request.raw_outputs)
        if len(answer.missing):
            response.missing_positions.extend(answer.missing.tolist())
        if request.known_model_version != self._served.model_version:
            response.output_spec.CopyFrom(self._served.output_specs[self._node_type])
        metrics = self._engine.metrics
        metrics.nodes.inc(len(answer.outputs))
        # An unknown id has a row of NaN too, which the model did not give.
        if (non_finite := count_non_finite(answer.outputs) - len(answer.missing)) > 0:
            metrics.non_finite_rows.inc(non_finite)


class LinksQuery(Query):
    def __init__(
        self, served: Served, request: pb.ScoreLinksRequest, exchange: RequestContext
    ) -> None:
        super().__init__(served, request.min_version, exchange)
        sources, targets = count_ids(request.sources), count_ids(request.targets)
        exchange.nodes, self._raw = sources + targets, request.raw_outputs
        served.require_within_limit(exchange.nodes, raw=request.raw_outputs)
        ends = _decoded(request.sources), _decoded(request.targets)
        if sources != targets:
            counts = f"{sources:,} sources and {targets:,} targets"
            raise invalid(f"there are {counts}, which do not pair up")
        exchange.timings.lap("decode")
        link = _link(served.engine, request.edge_type)
        rows, self._missing = _rows(served.engine, link, ends, request.allow_missing)
        self._scoring = scoring = Scoring(
            served.engine, link, rows, exchange.deadline, exchange.timings
        )
        self.pending, self.graph_version = scoring.pending, scoring.graph_version

    async def _fill(self, response: pb.ScoreLinksResponse) -> None:
        scores = await self._scoring.scores()
        encode_tensor(scores, response.scores, raw=self._raw)
        response.missing_positions.extend(self._missing.tolist())
        self._engine.metrics.links.inc(len(scores))


class TopQuery(Query):
    pending = True

    def __init__(
        self, served: Served, request: pb.TopLinksRequest, exchange: RequestContext
    ) -> None:
        super().__init__(served, request.min_version, exchange)
        engine, self._raw = served.engine, request.raw_outputs
        exchange.nodes = count_ids(request.sources)
        served.require_within_limit(exchange.nodes, raw=self._raw)
        ends = _decoded(request.sources), _decoded(request.candidates)
        exchange.timings.lap("decode")
        link = _link(engine, request.edge_type)
        if not request.k:
            raise invalid("k must be at least 1")
        if shape := engine.score_shapes[link]:
            message = f"a pair has scores of shape {list(shape)}, and ranking needs one number"
            raise invalid(message)
        chosen = request.HasField("candidates")
        most = len(ends[1]) if chosen else engine.graph.nodes[link.edge_type.target].num_alive
        answers = len(ends[0]) * max(min(request.k, most), 1)
        served.require_within_limit(answers, raw=self._raw, what="destinations to return")
        (sources, candidates), _ = _rows(engine, link, ends, allow_missing=False)
        exchange.timings.lap("lookup")
        self._ranking = Ranking(
            link,
            sources,
            request.k,
            candidates if chosen else None,
            not request.include_existing,
            request.exclude_self,
        )
        self.graph_version = engine.graph.version

    async def _fill(self, response: pb.TopLinksResponse) -> None:
        engine, exchange = self._engine, self.exchange
        rows, scores = await rank(engine, self._ranking, exchange.deadline, exchange.timings)
        ids = engine.graph.nodes[self._ranking.link.edge_type.target].ids.of(rows[rows >= 0])
        encode_ids(ids, response.ids, raw=self._raw)
        response.counts.extend((rows >= 0).sum(axis=1).tolist())
        encode_tensor(scores, response.scores, raw=self._raw)
        if response.ByteSize() > engine.config.max_message_size - ENVELOPE_BYTES:
            message = "the answer is over --max-message-size: ask about fewer ids at a time"
            raise RequestError(message, Reason.OVER_LIMIT)
        engine.metrics.links.inc(len(ids))


def decoded_steps(change: pb.Change) -> list[Step]:
    if len(change.steps) > MAX_STEPS:
        raise RequestError(
            f"the change has {len(change.steps):,} steps, and at most {MAX_STEPS:,} may be."
            " One step can take any number of ids",
            Reason.OVER_LIMIT,
        )
    try:
        return decode_steps(change)
    except ValueError as error:
        raise invalid(str(error)) from None


def _decoded(message: pb.NodeIds) -> NodeIds:
    try:
        return decode_ids(message)
    except ValueError as error:
        raise invalid(str(error)) from None


def _link(engine: Engine, name: pb.EdgeTypeName) -> Link:
    return engine.find_link((name.source, name.relation, name.target))


def _rows(
    engine: Engine, link: Link, ends: tuple[NodeIds, NodeIds], allow_missing: bool
) -> tuple[tuple[Indices, Indices], Indices]:
    """The rows of both ends, and the positions of the unknown ids with both laid end to end."""
    sources = find_rows(engine.graph, link.edge_type.source, ends[0])
    targets = find_rows(engine.graph, link.edge_type.target, ends[1])
    missing = np.flatnonzero(np.concatenate([sources, targets]) < 0)
    if len(missing) and not allow_missing:
        raise unknown_ids(ends, missing)
    return (sources, targets), missing
