"""This module describes the model in service and its limits, as protobuf messages."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import gnnserve
from gnnserve.engine.served_model import ServedModel
from gnnserve.errors import RequestError
from gnnserve.explaining.means import ColumnMeans
from gnnserve.frontend.drift import Distributions
from gnnserve.graph.convert import TABLE_ROW
from gnnserve.graph.kernels import Array
from gnnserve.graph.overlay import ChangedEdges, ChangedNodes
from gnnserve.graph.store import GRAPH, EdgeType, StoreKey
from gnnserve.graph.view import GraphView
from gnnserve.sizes import MIB
from gnnserve_client.wire import ENVELOPE_BYTES, pb
from gnnserve_client.wire.changes import EDGE_KINDS, NODE_KINDS, Kind
from gnnserve_client.wire.labels import ClassReader
from gnnserve_client.wire.reasons import Reason
from gnnserve_client.wire.tensors import DATA_TYPES

_ID_KINDS = {"integer": pb.ID_KIND_INTEGER, "text": pb.ID_KIND_TEXT}
_ACTIVATIONS = {"softmax": pb.ACTIVATION_SOFTMAX, "sigmoid": pb.ACTIVATION_SIGMOID}

# A response lists the position of each id that was not found. One such position takes at most this
# many bytes.
_MISSING_POSITION_BYTES = 5

_PAGE_NODES = 8192
_PAGE_BYTES = 2 * MIB

# These kinds of step are of no use to a type that has no attributes.
_NEED_ATTRIBUTES = (
    Kind.SET_FEATURES,
    Kind.ADD_TO_FEATURES,
    Kind.SET_EDGE_FEATURES,
    Kind.REMOVE_EDGES_BEFORE,
)


class IdLimit(NamedTuple):
    """An `IdLimit` holds the most ids that one call may have, and the flag that sets that limit."""

    num_ids: int
    setting: str


class ModelMetadata:
    """`ModelMetadata` holds a served model, with its output descriptions and its limits.

    These are worked out once for each model, so that no call has to do so.

    Attributes:
        envelope_bytes: This is the most bytes that a response needs besides its outputs.
        id_limits: This holds the limit on the ids in one call. The key is True for a call whose
            outputs are sent as raw bytes, and False for any other.
    """

    def __init__(self, model: ServedModel) -> None:
        self.model = model
        self.model_version = model.servable.model_version
        self.column_means = ColumnMeans()
        self.output_specs = {
            name: pb.OutputSpec(
                shape=model.caches[name].shape,
                classes=labelling.classes,
                activation=_ACTIVATIONS[labelling.activation],
                probabilities=bool(labelling.probabilities),
                dtype=DATA_TYPES[model.caches[name].dtype],
            )
            for name, labelling in model.servable.labellings.items()
        }
        self.distributions = Distributions(
            {name: ClassReader.of(spec) for name, spec in self.output_specs.items()},
            {link.edge_type: shape for link, shape in model.score_shapes.items()},
        )
        largest_spec_bytes = max(spec.ByteSize() for spec in self.output_specs.values())
        self.envelope_bytes = ENVELOPE_BYTES + largest_spec_bytes
        self.id_limits = {raw: self._id_limit(raw) for raw in (True, False)}

    def require_within_limit(self, count: int, *, raw: bool, what: str = "ids") -> None:
        limit, setting = self.id_limits[raw]
        if count > limit:
            message = f"the request has {count:,} {what}, and {setting} allows {limit:,} a call"
            raise RequestError(message, Reason.OVER_LIMIT)

    def page_limits(self, node_type: str, *, raw: bool) -> tuple[int, int]:
        """Return the most nodes that a page may have, and the most bytes that their ids may take.

        A page must fit in one message. The outputs may use half of the limit on a call, and the
        ids may use half of --max-message-size.
        """
        max_outputs = self.id_limits[raw].num_ids // 2
        row_bytes = max(self.model.caches[node_type].row_bytes, 1)
        count = max(1, min(max_outputs, _PAGE_NODES, _PAGE_BYTES // row_bytes))
        return count, self.model.config.max_message_size // 2 - ENVELOPE_BYTES

    def describe(self, view: GraphView) -> pb.DescribeResponse:
        model = self.model
        config = model.config
        plan = model.plan
        structure = view.structure
        return pb.DescribeResponse(
            server_version=gnnserve.__version__,
            model_version=self.model_version,
            graph_version=view.version,
            device=str(model.device),
            plan=plan.name,
            plan_reason=plan.reason,
            exactness=plan.exactness,
            compiled=plan.is_compiled,
            hops=plan.receptive_field.hops if plan.receptive_field else None,
            fanout=config.fanout,
            node_types=[self._node_type(name, nodes) for name, nodes in structure.nodes.items()],
            edge_types=[self._edge_type(name, edges) for name, edges in structure.edges.items()],
            link_types=[
                pb.LinkTypeSpec(
                    edge_type=link.edge_type._asdict(), decoder=link.decoder, shape=shape
                )
                for link, shape in model.score_shapes.items()
            ],
            graph_attributes=_attribute_specs(structure.base.attributes_of(GRAPH)),
            writable=config.writable,
            limits=pb.Limits(
                max_ids_per_call=self.id_limits[True].num_ids,
                max_message_bytes=config.max_message_size,
                max_queue_nodes=config.max_queue_nodes,
            ),
        )

    def _node_type(self, name: str, nodes: ChangedNodes) -> pb.NodeTypeSpec:
        attributes = _attribute_specs(nodes.attributes)
        kinds = [kind for kind in NODE_KINDS if kind is not Kind.ERASE_NODES]
        return pb.NodeTypeSpec(
            name=name,
            num_nodes=nodes.num_alive,
            id_kind=_ID_KINDS[nodes.ids.kind],
            attributes=attributes,
            output=self.output_specs.get(name),
            accepts=self._accepted(kinds, name, bool(attributes)),
            transformed=name in self.model.constraints.transforms,
        )

    def _edge_type(self, edge_type: EdgeType, edges: ChangedEdges) -> pb.EdgeTypeSpec:
        reverse = self.model.constraints.reverses.get(edge_type)
        return pb.EdgeTypeSpec(
            **edge_type._asdict(),
            num_edges=edges.num_alive,
            attributes=_attribute_specs(edges.attributes),
            accepts=self._accepted(EDGE_KINDS, edge_type, bool(edges.attributes)),
            key_kind=_ID_KINDS.get(edges.key_kind or ""),
            reverse=reverse._asdict() if reverse else None,
        )

    def _accepted(
        self, kinds: Sequence[Kind], store_key: StoreKey, has_attributes: bool
    ) -> list[str]:
        refusals = self.model.constraints.refusals
        kinds = [kind for kind in kinds if has_attributes or kind not in _NEED_ATTRIBUTES]
        return [kind.value for kind in kinds if (kind, store_key) not in refusals]

    def _id_limit(self, raw: bool) -> IdLimit:
        """Work out the most ids that one call may have.

        The same limit applies to all node types and links, so it allows for the widest output that
        any of them has.
        """
        config = self.model.config
        caches = list(self.model.caches.values())
        shapes = [*(cache.shape for cache in caches), *self.model.score_shapes.values()]
        value_bytes = caches[0].dtype.itemsize if raw else 8
        row_bytes = value_bytes * max(map(math.prod, shapes)) + _MISSING_POSITION_BYTES
        room = max(config.max_message_size - self.envelope_bytes, 0)
        return min(
            IdLimit(config.max_ids_per_call, "--max-ids-per-call"),
            IdLimit(config.max_queue_nodes, "--max-queue-nodes"),
            IdLimit(room // row_bytes, "--max-message-size"),
        )


def _attribute_specs(arrays: dict[str, Array]) -> list[pb.AttributeSpec]:
    return [
        pb.AttributeSpec(name=name, dtype=array.dtype.name, shape=array.shape[1:])
        for name, array in arrays.items()
        if name != TABLE_ROW
    ]
