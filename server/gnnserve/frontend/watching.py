"""This module answers one call of `Watch`. `engine/watches.py` finds the crossings."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from gnnserve.engine.jobs import Read
from gnnserve.engine.paging import as_many_as_fit
from gnnserve.engine.watches import SLICE_SIZE, Crossings, Threshold, Watch, watch_lost
from gnnserve.frontend.context import RequestContext
from gnnserve.frontend.metadata import ModelMetadata, Models
from gnnserve.frontend.queries import decoded_ids, require_version
from gnnserve.graph.kernels import NOTHING
from gnnserve.graph.naming import find_model, invalid
from gnnserve.graph.view import GraphView
from gnnserve.live.runtime import Runtime
from gnnserve_client.wire import pb
from gnnserve_client.wire.ids import as_list, as_node_ids, encode_ids
from gnnserve_client.wire.tensors import encode_tensor


class WatchCall:
    """A `WatchCall` opens or resumes a watch, waits for crossings, and parks the watch again."""

    def __init__(
        self,
        request: pb.WatchRequest,
        context: RequestContext,
        runtime: Runtime,
        current_models: Callable[[], Models],
    ) -> None:
        self._request = request
        self._context = context
        self._runtime = runtime
        self._current_models = current_models
        self._metadata = self._current_metadata()
        self._model = self._metadata.model
        self._watch: Watch | None = None

    async def answer(self) -> pb.WatchResponse:
        try:
            return self._first_page(await self._wait_for_crossings())
        except BaseException:
            # The watch may have moved on without its reader, so the reader must open another.
            if self._watch:
                self._model.watches.remove(self._watch)
            raise

    def _current_metadata(self) -> ModelMetadata:
        return find_model(self._current_models(), self._request.model)

    async def _wait_for_crossings(self) -> Crossings:
        signal = self._runtime.write_signal
        until = self._context.end_of_wait(self._request.wait_seconds)
        while True:
            async with self._runtime.graph.read(lambda: False, self._context.timings) as view:
                require_version(view, self._request.min_version)
                num_writes = signal.count
                watch = self._watch or self._open_or_resume(view)
                if self._metadata is not self._current_metadata() or watch.is_outdated:
                    raise watch_lost()
                crossings = watch.unsent or await self._find_crossings(watch, view)
            if len(crossings.ids) or not await self._context.idle(signal.wait(num_writes, until)):
                return crossings

    def _open_or_resume(self, view: GraphView) -> Watch:
        request = self._request
        self._metadata = self._current_metadata()
        model = self._model = self._metadata.model
        self._context.model = model.name
        head = model.find_head(view, request.node_type, request.output)
        width = head.width
        if request.column >= width:
            raise invalid(f"column is {request.column}, and a node's columns are 0 to {width - 1}")
        if math.isnan(request.above):
            raise invalid("above is NaN")
        threshold = Threshold(head, request.column, request.above)
        if request.token:
            self._watch = model.watches.resume(request.token, threshold)
        else:
            self._watch = Watch(model.executor, view, threshold, decoded_ids(request.known_above))
            model.watches.add(self._watch)
        return self._watch

    async def _find_crossings(self, watch: Watch, view: GraphView) -> Crossings:
        node_type = watch.threshold.node_type
        cache = self._model.caches[node_type]
        pending, removed_ids = watch.take(view)
        parts = [
            (NOTHING, np.full((len(removed_ids), *watch.threshold.head.shape), np.nan, cache.dtype))
        ]
        if len(pending):
            # A watch is never refused, because alerts matter most when a server is busy.
            read = Read(view, self._context.deadline, self._context.timings)
            work = partial(watch.crossed, view, pending)
            parts += await self._model.run(read, work, SLICE_SIZE, may_refuse=False)
        rows, outputs = map(np.concatenate, zip(*parts, strict=True))
        watch.commit(rows)
        ids = view.structure.nodes[node_type].ids.of(rows)
        if removed_ids:
            ids = as_node_ids(removed_ids + as_list(ids))
        return Crossings(ids, outputs, len(removed_ids), view.version)

    def _first_page(self, crossings: Crossings) -> pb.WatchResponse:
        """Return as many crossings as fit in a response, and leave the rest with the watch."""
        watch = self._watch
        assert watch
        raw = self._request.raw_outputs
        head = watch.threshold.head
        ids, outputs, num_removed, version = crossings
        max_count, max_id_bytes = self._metadata.page_limits(head, raw=raw)
        count = len(as_many_as_fit(ids[:max_count], max_id_bytes))
        watch.unsent = None
        if count < len(ids):
            rest = ids[count:], outputs[count:], max(num_removed - count, 0), version
            watch.unsent = Crossings(*rest)

        response = pb.WatchResponse(
            has_more=count < len(ids), replicated=bool(self._runtime.config.database)
        )
        encode_ids(ids[:count], response.ids, raw=raw)
        nodes = response.nodes
        encode_tensor(outputs[:count], nodes.outputs, raw=raw)
        nodes.missing_positions.extend(range(min(num_removed, count)))
        nodes.graph_version = version
        nodes.model_version = self._metadata.model_version
        nodes.output_spec.CopyFrom(self._metadata.output_specs[head])
        response.token = self._model.watches.park(watch)
        return response
