"""The service answers every call, whatever protocol it came by.

Each handler takes a request message and returns a response message, or raises RequestError.
"""

from collections.abc import Iterator
from typing import TypeVar

from google.protobuf.message import Message
from prometheus_client import Metric

from gnnserve.engine.jobs import Read
from gnnserve.engine.served_model import ServedModel
from gnnserve.frontend import drift
from gnnserve.frontend.compare_query import compare
from gnnserve.frontend.context import Reporter, RequestContext
from gnnserve.frontend.description import Describer
from gnnserve.frontend.edges_query import EdgesQuery
from gnnserve.frontend.explain_query import ExplainQuery
from gnnserve.frontend.graph_queries import GetEdgesQuery, GetNodesQuery
from gnnserve.frontend.link_queries import LinksQuery, TopQuery
from gnnserve.frontend.log_reading import read_changes, read_offsets
from gnnserve.frontend.many import ManyQueries
from gnnserve.frontend.metadata import ModelMetadata, Models
from gnnserve.frontend.queries import (
    NodesQuery,
    Query,
    decoded_steps,
    require_version,
)
from gnnserve.frontend.updates import UpdateCall, erase, update_many
from gnnserve.frontend.watching import WatchCall
from gnnserve.graph.naming import find_model
from gnnserve.graph.overlay import Overlay
from gnnserve.graph.view import GraphView
from gnnserve.live.background import BackgroundTasks
from gnnserve.model.heads import Head
from gnnserve_client.wire import pb
from gnnserve_client.wire.ids import encode_ids

Response = TypeVar("Response", bound=Message)


class Service:
    """A `Service` has a handler for each RPC. Only the event loop may use it.

    Attributes:
        models: These are the models in service, with their limits. A reload replaces this dict,
            so a read must fetch it once and use that same object throughout.
    """

    def __init__(self, tasks: BackgroundTasks, reporter: Reporter) -> None:
        runtime = tasks.runtime
        self._tasks = tasks
        self._reporter = reporter
        self._graph = runtime.graph
        self._pages = runtime.pages
        self._runtime = runtime
        self.models: Models = {name: ModelMetadata(it.model) for name, it in runtime.slots.items()}
        runtime.metrics.collect_distributions = self._collect_distributions
        runtime.on_new_model = self._use_model

    @property
    def structure(self) -> Overlay:
        """Return the graph, of which only the types may be read without the version lock."""
        return self._graph.structure

    async def _read(self, query: Query | ManyQueries, response: Response) -> Response:
        """Answer a query from one view of the graph. This is the whole path of a read."""
        context = query.context
        await self._wait_for_version(query.min_version, context)

        def is_lookup() -> bool:
            return query.is_lookup(self.models, self._graph.view)

        async with self._graph.read(is_lookup, context.timings) as view:
            models = self.models
            if query.request.HasField("assuming"):
                view = await _what_if(find_model(models, query.model_name).model, view, query)
            query.start(models, view)  # This copies the fresh outputs, and queues the stale ones.
            await query.finish(response)  # type: ignore[arg-type]
        return response

    async def predict(
        self, request: pb.PredictRequest, context: RequestContext
    ) -> pb.PredictResponse:
        return await self._read(NodesQuery(request, context), pb.PredictResponse())

    async def predict_each(
        self, requests: list[pb.PredictRequest], context: RequestContext
    ) -> list[pb.PredictResponse]:
        """Answer plain requests from one view, such as those for several outputs of some nodes."""
        if len(requests) == 1:
            return [await self.predict(requests[0], context)]
        responses = [pb.PredictResponse() for _ in requests]
        async with self._graph.read(lambda: False, context.timings) as view:
            models = self.models
            for request, response in zip(requests, responses, strict=True):
                query = NodesQuery(request, context)
                query.start(models, view)
                await query.finish(response)
        return responses

    async def predict_edges(
        self, request: pb.PredictEdgesRequest, context: RequestContext
    ) -> pb.PredictEdgesResponse:
        return await self._read(EdgesQuery(request, context), pb.PredictEdgesResponse())

    async def compare(
        self, request: pb.CompareRequest, context: RequestContext
    ) -> pb.CompareResponse:
        await self._wait_for_version(request.min_version, context)
        async with self._graph.read(lambda: False, context.timings) as view:
            return await compare(request, context, self.models, view)

    async def score_links(
        self, request: pb.ScoreLinksRequest, context: RequestContext
    ) -> pb.ScoreLinksResponse:
        return await self._read(LinksQuery(request, context), pb.ScoreLinksResponse())

    async def top_links(
        self, request: pb.TopLinksRequest, context: RequestContext
    ) -> pb.TopLinksResponse:
        return await self._read(TopQuery(request, context), pb.TopLinksResponse())

    async def predict_many(
        self, request: pb.PredictManyRequest, context: RequestContext
    ) -> pb.PredictManyResponse:
        queries = ManyQueries(request, context, self._reporter)
        queries.require_room(self.models)
        return await self._read(queries, pb.PredictManyResponse())

    async def predict_all(
        self, request: pb.PredictAllRequest, context: RequestContext
    ) -> pb.PredictAllResponse:
        await self._wait_for_version(request.min_version, context)
        async with self._graph.read(lambda: request.ids_only, context.timings) as view:
            require_version(view, request.min_version)
            metadata = find_model(self.models, request.model)
            head = metadata.model.find_head(view, request.node_type, request.output)
            response = self._page_of_ids(view, metadata, head, request)
            if not request.ids_only:
                page = pb.PredictRequest(
                    ids=response.ids,
                    node_type=head.node_type,
                    raw_outputs=request.raw_outputs,
                    model=request.model,
                    output=head.name,
                )
                query = NodesQuery(page, context)
                query.start(self.models, view)
                await query.finish(response.nodes)
        return response

    async def get_nodes(
        self, request: pb.GetNodesRequest, context: RequestContext
    ) -> pb.GetNodesResponse:
        return await self._read(GetNodesQuery(request, context), pb.GetNodesResponse())

    async def get_edges(
        self, request: pb.GetEdgesRequest, context: RequestContext
    ) -> pb.GetEdgesResponse:
        return await self._read(GetEdgesQuery(request, context), pb.GetEdgesResponse())

    async def explain(
        self, request: pb.ExplainRequest, context: RequestContext
    ) -> pb.ExplainResponse:
        return await self._read(ExplainQuery(request, context), pb.ExplainResponse())

    async def describe(
        self, request: pb.DescribeRequest, context: RequestContext
    ) -> pb.DescribeResponse:
        await self._wait_for_version(request.min_version, context)
        async with self._graph.read(lambda: True, context.timings) as view:
            require_version(view, request.min_version)
            metadata = find_model(self.models, request.model)
            describer = Describer(metadata, view.structure, self._runtime.constraints)
            return describer.describe(list(self.models))

    async def update(self, request: pb.UpdateRequest, context: RequestContext) -> pb.UpdateResponse:
        call = UpdateCall(request, context, self._tasks)
        call.start()
        response = pb.UpdateResponse()
        await call.finish(response)
        return response

    async def update_many(
        self, request: pb.UpdateManyRequest, context: RequestContext
    ) -> pb.UpdateManyResponse:
        return await update_many(request, context, self._tasks, self._reporter)

    async def erase(self, request: pb.EraseRequest, context: RequestContext) -> pb.EraseResponse:
        return await erase(request, context, self._tasks)

    async def offsets(
        self, request: pb.OffsetsRequest, context: RequestContext
    ) -> pb.OffsetsResponse:
        return await read_offsets(self._runtime)

    async def changes(
        self, request: pb.ChangesRequest, context: RequestContext
    ) -> pb.ChangesResponse:
        # A caller who will not wait takes an empty answer for the end of the log. A replica must
        # therefore look for the next version first.
        wanted = request.since if request.wait_seconds else request.since + 1
        await self._wait_for_version(wanted, context)
        return await read_changes(request, context, self._runtime)

    async def watch(self, request: pb.WatchRequest, context: RequestContext) -> pb.WatchResponse:
        await self._wait_for_version(request.min_version, context)
        return await WatchCall(request, context, self._runtime, lambda: self.models).answer()

    async def snapshot(
        self, request: pb.SnapshotRequest, context: RequestContext
    ) -> pb.SnapshotResponse:
        path, versions = await self._tasks.snapshot(request.model)
        return pb.SnapshotResponse(
            path=str(path), graph_version=versions.graph, model_version=versions.model
        )

    async def reload(self, request: pb.ReloadRequest, context: RequestContext) -> pb.ReloadResponse:
        versions = await self._tasks.reload(request.model)
        return pb.ReloadResponse(graph_version=versions.graph, model_version=versions.model)

    def stop_waiting(self) -> None:
        """Have every call that waits for news return at once, because the server is stopping."""
        self._runtime.write_signal.close()

    def _use_model(self, model: ServedModel) -> None:
        self.models = {**self.models, model.name: ModelMetadata(model)}

    def _collect_distributions(self) -> Iterator[Metric]:
        return drift.collect({name: it.distributions for name, it in self.models.items()})

    async def _wait_for_version(self, min_version: int, context: RequestContext) -> None:
        """Give a replica that is behind a moment to catch up. If it does not, the read fails."""
        if min_version > self._graph.version:
            await self._tasks.wait_for_version(min_version, context.deadline)
            context.timings.lap("queue")

    def _page_of_ids(
        self, view: GraphView, metadata: ModelMetadata, head: Head, request: pb.PredictAllRequest
    ) -> pb.PredictAllResponse:
        node_type = head.node_type
        count, max_id_bytes = metadata.page_limits(head, raw=request.raw_outputs)
        ids, token = self._pages.page(
            view.structure, node_type, request.page_token, count, max_id_bytes
        )
        response = pb.PredictAllResponse(
            num_nodes=view.structure.nodes[node_type].num_alive,
            next_page_token=token,
            graph_version=view.version,
        )
        encode_ids(ids, response.ids, raw=request.raw_outputs)
        return response


async def _what_if(model: ServedModel, view: GraphView, query: Query | ManyQueries) -> GraphView:
    """Return the view with the change that a query assumes on top of it."""
    # `min_version` is checked before the assumed change is. A graph that is behind might refuse a
    # valid change, for example because it lacks a node that was added since.
    require_version(view, query.min_version)
    context = query.context
    steps = decoded_steps(query.request.assuming)
    context.timings.lap("decode")
    read = Read(view, context.deadline, context.timings)
    return await model.what_if(read, steps, query.count_targets())
