"""These queries are about links: the scores of some pairs, and each source's best destinations."""

from collections.abc import Mapping
from reprlib import repr as brief

import numpy as np

from gnnserve.engine.ranking import Ranking, rank
from gnnserve.engine.scoring import Scoring
from gnnserve.errors import RequestError
from gnnserve.frontend.queries import Query, decoded_ids
from gnnserve.graph.constraints import require_shape
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.naming import choices, find_rows, invalid, unknown_ids
from gnnserve.model.link import Link, PairAttribute
from gnnserve_client.wire import ENVELOPE_BYTES, pb
from gnnserve_client.wire.ids import NodeIds, count_ids, encode_ids
from gnnserve_client.wire.reasons import Reason
from gnnserve_client.wire.tensors import decode_tensor, encode_tensor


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
        attributes = pair_attributes(link, self.request.attributes, len(sources))
        self._scoring = Scoring(self._model, self._read, link, attributes)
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
            link, source_ids, candidate_ids, allow_missing=request.allow_missing
        )
        structure = self._read.view.structure
        excluded = find_rows(structure, link.edge_type.target, decoded_ids(request.exclude))
        attributes = pair_attributes(link, request.attributes, len(sources))
        self._is_known = sources >= 0
        self.context.timings.lap("lookup")
        self._ranking = Ranking(
            link,
            sources[self._is_known],
            request.k,
            candidates[candidates >= 0] if has_candidates else None,
            exclude_existing=not request.include_existing,
            exclude_self=request.exclude_self,
            excluded=excluded[excluded >= 0],
            attributes={name: rows[self._is_known] for name, rows in attributes.items()},
        )

    async def _fill(self, response: pb.TopLinksResponse) -> None:
        rows, known_scores = await rank(self._model, self._read, self._ranking)
        is_used = rows >= 0
        counts = np.zeros(len(self._is_known), np.int64)
        counts[self._is_known] = is_used.sum(axis=1)
        scores = np.full((len(counts), rows.shape[1]), np.nan, known_scores.dtype)
        scores[self._is_known] = known_scores
        target_type = self._ranking.link.edge_type.target
        ids = self._read.view.structure.nodes[target_type].ids.of(rows[is_used])
        encode_ids(ids, response.ids, raw=self.request.raw_outputs)
        response.counts.extend(counts.tolist())
        response.missing_positions.extend(np.flatnonzero(~self._is_known).tolist())
        encode_tensor(scores, response.scores, raw=self.request.raw_outputs)
        if response.ByteSize() > self._model.config.max_message_size - ENVELOPE_BYTES:
            message = "the answer is over --max-message-size: ask about fewer ids at a time"
            raise RequestError(message, Reason.OVER_LIMIT)
        self._model.metrics.links.inc(len(ids))


def pair_attributes(link: Link, given: Mapping[str, pb.Tensor], count: int) -> dict[str, Array]:
    """Return `count` rows of each attribute for a link's decoder. Raise RequestError at a fault."""
    taken = {attribute.name: attribute for attribute in link.attributes}
    for name in given:
        if name not in taken:
            advice = f"only {choices(list(taken))}" if taken else "none"
            raise invalid(f"attributes has {brief(name)}, and the decoder takes {advice}")
    for name, attribute in taken.items():
        if name not in given and not attribute.is_optional and count:
            row = f"{attribute.dtype}{list(attribute.shape)}"
            raise invalid(f"the decoder needs {name}: give attributes with a row of {row} for each")
    return {name: _checked(taken[name], given[name], count) for name in given if count}


def _checked(attribute: PairAttribute, message: pb.Tensor, count: int) -> Array:
    name = attribute.name
    try:
        given = decode_tensor(message)
    except ValueError as error:
        raise invalid(f"{name}: {error}") from None
    require_shape(name, given, (count, *attribute.shape))
    with np.errstate(all="ignore"):
        values = given.astype(attribute.dtype)
    if values.dtype.kind != "f" and (values != given).any():
        raise invalid(f"{name} has a value that is no {values.dtype}, the dtype it was packed with")
    size = attribute.table_rows
    if size and (is_outside := (values < 0) | (values >= size)).any():
        found = values[is_outside][0]
        raise invalid(f"{name} has {found}, and the decoder's table has rows 0 to {size - 1}")
    return values
