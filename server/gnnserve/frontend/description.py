"""This module answers `Describe`: it describes one model, and the graph that all models share."""

from collections.abc import Sequence

import gnnserve
from gnnserve.frontend.metadata import ModelMetadata
from gnnserve.graph.constraints import Constraints
from gnnserve.graph.overlay import Overlay
from gnnserve.graph.store import GRAPH, EdgeType, StoreKey
from gnnserve.model.link import Link
from gnnserve_client.wire import pb
from gnnserve_client.wire.changes import EDGE_KINDS, NODE_KINDS, Kind

_ID_KINDS = {"integer": pb.ID_KIND_INTEGER, "text": pb.ID_KIND_TEXT}

# These kinds of step are of no use to a type that has no attributes.
_NEED_ATTRIBUTES = (
    Kind.SET_FEATURES,
    Kind.ADD_TO_FEATURES,
    Kind.SET_EDGE_FEATURES,
    Kind.REMOVE_EDGES_BEFORE,
)


class Describer:
    def __init__(self, metadata: ModelMetadata, graph: Overlay, constraints: Constraints) -> None:
        """`constraints` are those of all the models together."""
        self._metadata = metadata
        self._model = metadata.model
        self._graph = graph
        self._constraints = constraints

    def describe(self, model_names: Sequence[str]) -> pb.DescribeResponse:
        model = self._model
        config = model.config
        plan = model.plan
        return pb.DescribeResponse(
            server_version=gnnserve.__version__,
            model=model.name,
            models=model_names,
            model_version=self._metadata.model_version,
            graph_version=self._graph.version,
            device=str(model.device),
            plan=plan.name,
            plan_reason=plan.reason,
            exactness=plan.exactness,
            compiled=plan.is_compiled,
            hops=plan.receptive_field.hops if plan.receptive_field else None,
            fanout=config.fanout,
            node_types=map(self._node_type, self._graph.nodes),
            edge_types=map(self._edge_type, self._graph.edges),
            link_types=map(self._link_type, model.score_shapes),
            graph_attributes=self._attributes(GRAPH),
            writable=config.writable,
            limits=pb.Limits(
                max_ids_per_call=self._metadata.id_limits[True].num_ids,
                max_message_bytes=config.max_message_size,
                max_queue_nodes=config.max_queue_nodes,
            ),
        )

    def _node_type(self, name: str) -> pb.NodeTypeSpec:
        nodes = self._graph.nodes[name]
        outputs = self._outputs(name)
        kinds = [kind for kind in NODE_KINDS if kind is not Kind.ERASE_NODES]
        return pb.NodeTypeSpec(
            name=name,
            num_nodes=nodes.num_alive,
            id_kind=_ID_KINDS[nodes.ids.kind],
            attributes=self._attributes(name),
            output=outputs[0] if outputs else None,
            outputs=outputs,
            accepts=self._accepted(kinds, name),
            transformed=name in self._constraints.transforms,
        )

    def _edge_type(self, edge_type: EdgeType) -> pb.EdgeTypeSpec:
        edges = self._graph.edges[edge_type]
        reverse = self._constraints.reverses.get(edge_type)
        return pb.EdgeTypeSpec(
            **edge_type._asdict(),
            num_edges=edges.num_alive,
            attributes=self._attributes(edge_type),
            outputs=self._outputs(edge_type),
            accepts=self._accepted(EDGE_KINDS, edge_type),
            key_kind=_ID_KINDS.get(edges.key_kind or ""),
            reverse=reverse._asdict() if reverse else None,
        )

    def _link_type(self, link: Link) -> pb.LinkTypeSpec:
        return pb.LinkTypeSpec(
            edge_type=link.edge_type._asdict(),
            decoder=link.decoder,
            shape=self._model.score_shapes[link],
            attributes=[
                pb.AttributeSpec(
                    name=it.name, dtype=it.dtype, shape=it.shape, optional=it.is_optional
                )
                for it in link.attributes
            ],
        )

    def _outputs(self, store_key: StoreKey) -> list[pb.OutputSpec]:
        return [self._metadata.output_specs[head] for head in self._model.heads.get(store_key, ())]

    def _attributes(self, store_key: StoreKey) -> list[pb.AttributeSpec]:
        defaults = {*self._graph.defaults, *self._constraints.defaults}
        return [
            pb.AttributeSpec(
                name=name,
                dtype=array.dtype.name,
                shape=array.shape[1:],
                optional=(store_key, name) in defaults,
            )
            for name, array in self._graph.attributes_of(store_key).items()
        ]

    def _accepted(self, kinds: Sequence[Kind], store_key: StoreKey) -> list[str]:
        if not self._graph.attributes_of(store_key):
            kinds = [kind for kind in kinds if kind not in _NEED_ATTRIBUTES]
        return [kind.value for kind in kinds if (kind, store_key) not in self._constraints.refusals]
