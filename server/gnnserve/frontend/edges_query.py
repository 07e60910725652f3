"""This query asks for the outputs of some edges, which it names by their keys."""

import numpy as np

from gnnserve.engine.edge_reading import read_edges
from gnnserve.engine.output_cache import count_non_finite
from gnnserve.frontend.queries import Query, decoded_ids
from gnnserve.graph.edge_search import find_by_key, require_key_kind
from gnnserve.graph.naming import unknown_ids
from gnnserve_client.wire import pb
from gnnserve_client.wire.ids import count_ids
from gnnserve_client.wire.tensors import encode_tensor


class EdgesQuery(Query):
    request: pb.PredictEdgesRequest

    def count_targets(self) -> float:
        return 0  # No cached output is of use, so a what-if need not find the affected nodes.

    def _is_cached(self) -> bool:
        return False

    def _start(self) -> None:
        request = self.request
        self._require_within_limit(count_ids(request.keys))
        keys = decoded_ids(request.keys)
        self.context.timings.lap("decode")
        name = request.edge_type
        asked = name.source, name.relation, name.target
        self._head = self._model.find_edge_head(asked, request.output)
        edges = self._read.view.structure.edges[self._head.store_key]
        self._edge_ids = np.full(len(keys), -1)
        if edges.key_kind and len(keys):
            require_key_kind(edges, keys)
            positions, edge_ids = find_by_key(edges, keys)
            # The ids are ascending, so an edge comes before the way back that shares its key.
            positions, first = np.unique(positions, return_index=True)
            self._edge_ids[positions] = edge_ids[first]
        self._missing = np.flatnonzero(self._edge_ids < 0)
        if len(self._missing) and not request.allow_missing:
            advice = "" if edges.key_kind else ". No edge has a key: pack with edge_keys="
            raise unknown_ids([keys], self._missing, noun="key", advice=advice)
        self.needs_engine = len(self._missing) < len(keys)
        self.context.timings.lap("lookup")

    async def _fill(self, response: pb.PredictEdgesResponse) -> None:
        head = self._head
        dtype = self._model.caches[head.node_type].dtype
        outputs = np.full((len(self._edge_ids), *head.shape), np.nan, dtype)
        if self.needs_engine:
            is_found = self._edge_ids >= 0
            distinct, places = np.unique(self._edge_ids[is_found], return_inverse=True)
            outputs[is_found] = (await read_edges(self._model, self._read, head, distinct))[places]
        encode_tensor(outputs, response.outputs, raw=self.request.raw_outputs)
        response.missing_positions.extend(self._missing.tolist())
        response.output_spec.CopyFrom(self._metadata.output_specs[head])
        metrics = self._model.metrics
        metrics.links.inc(len(outputs))
        metrics.non_finite_rows.inc(max(count_non_finite(outputs) - len(self._missing), 0))
        self._metadata.distributions.of_heads[head].add(outputs)
