"""This module checks a request for an explanation, and encodes the result."""

import math
from functools import partial

import numpy as np

from gnnserve.engine.jobs import Slices
from gnnserve.explaining.explanation import Explanation, Question, explain
from gnnserve.explaining.subject import Reset, Subject
from gnnserve.frontend.graph_queries import one_row, write_edges
from gnnserve.frontend.link_queries import pair_attributes
from gnnserve.frontend.queries import Query
from gnnserve.graph.naming import invalid
from gnnserve.metrics import Timings
from gnnserve_client.wire import pb
from gnnserve_client.wire.ids import encode_ids

_DEFAULT_TOP = 10
_MAX_TOP = 1000

# The scheduler counts each slice of an explanation as this share of a batch.
_SLICE_SIZE = 1 / 4


class ExplainQuery(Query):
    request: pb.ExplainRequest
    needs_engine = True

    def count_targets(self) -> float:
        return 2

    def _is_cached(self) -> bool:
        return False

    def _start(self) -> None:
        request = self.request
        subject, shape = self._find_link() if request.HasField("target") else self._find_node()
        width = math.prod(shape)
        if request.column >= width:
            raise invalid(
                f"column is {request.column}, and the answer's columns are 0 to {width - 1}"
            )
        if request.top > _MAX_TOP:
            raise invalid(f"top is {request.top:,}, and may be at most {_MAX_TOP:,}")
        column = request.column if request.HasField("column") else None
        self._question = Question(subject, column, request.top or _DEFAULT_TOP, request.undirected)
        self.context.nodes = len(subject.nodes)

    async def _fill(self, response: pb.ExplainResponse) -> None:
        await self._model.run(self._read, partial(self._explain, response), _SLICE_SIZE)

    def _find_node(self) -> tuple[Subject, tuple[int, ...]]:
        if self.request.edge_type.ByteSize():
            raise invalid("edge_type names a link's type, so it needs the link's target too")
        if self.request.attributes:
            raise invalid("attributes are for a link's decoder, so they need the link's target too")
        view = self._read.view
        head = self._model.find_head(view, self.request.node_type, self.request.output)
        row = one_row(view, head.node_type, self.request.id, "id")
        return Subject(((head.node_type, row),), head=head), head.shape

    def _find_link(self) -> tuple[Subject, tuple[int, ...]]:
        view = self._read.view
        name = self.request.edge_type
        link = self._model.find_link((name.source, name.relation, name.target))
        source_type, _, target_type = link.edge_type
        if self.request.node_type not in ("", source_type):
            raise invalid(f"node_type must be the link's source type, {source_type!r}, if given")
        source = source_type, one_row(view, source_type, self.request.id, "id")
        target = target_type, one_row(view, target_type, self.request.target, "target", position=1)
        if self.request.output:
            raise invalid("output is for a node: a link is scored from the one that was packed")
        attributes = pair_attributes(link, self.request.attributes, 1)
        return Subject((source, target), link, attributes=attributes), self._model.score_shapes[
            link
        ]

    def _explain(self, response: pb.ExplainResponse, timings: Timings) -> Slices[None]:
        means = self._metadata.column_means
        found = yield from explain(self._model, means, self._read.view, self._question, timings)
        self._write(found, response)

    def _write(self, explanation: Explanation, response: pb.ExplainResponse) -> None:
        response.column = explanation.column
        response.output = explanation.output
        response.tried_every_edge = explanation.has_tried_every_edge
        response.tried_every_feature = explanation.has_tried_every_feature
        for removal, without in explanation.removals:
            edge_type, edge_id, source, target = removal.edges[0]
            edge = edge_type, np.array([edge_id]), np.array([[source], [target]])
            into = response.edges.add(without=without).edge
            write_edges(self._read.view, *edge, into, raw=self.request.raw_outputs)
        for reset, without in explanation.resets:
            self._write_reset(reset, response.features.add(without=without))

    def _write_reset(self, reset: Reset, into: pb.FeatureEffect) -> None:
        ids = self._read.view.structure.nodes[reset.node_type].ids.of(np.array([reset.row]))
        encode_ids(ids, into.id, raw=self.request.raw_outputs)
        into.node_type = reset.node_type
        into.attribute = reset.attribute
        into.column = reset.column
        into.value = reset.value
        into.mean = reset.mean
        names = self._model.servable.feature_names.get(reset.node_type)
        if names and reset.attribute == "x":
            into.name = names[reset.column]
