"""What an engine serves and within which limits, as the messages of the contract."""

import math
from collections.abc import Sequence

import gnnserve
from gnnserve.engine.engine import Engine
from gnnserve.errors import RequestError
from gnnserve.graph.convert import TABLE_ROW
from gnnserve.graph.kernels import Array
from gnnserve.graph.store import StoreKey
from gnnserve_client.wire import ENVELOPE_BYTES, pb
from gnnserve_client.wire.changes import EDGE_KINDS, NODE_KINDS, Kind
from gnnserve_client.wire.reasons import Reason
from gnnserve_client.wire.tensors import DATA_TYPES

_ID_KINDS = {"integer": pb.ID_KIND_INTEGER, "text": pb.ID_KIND_TEXT}
_ACTIVATIONS = {"softmax": pb.ACTIVATION_SOFTMAX, "sigmoid": pb.ACTIVATION_SIGMOID}
_MISSING_POSITION_BYTES = 5  # the longest varint


class Served:
    """A warm engine, with what calls need to know of it worked out once."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.model_version = engine, engine.servable.model_version
        self.output_specs = {
            name: pb.OutputSpec(
                shape=engine.tables[name].shape,
                classes=labelling.classes,
                activation=_ACTIVATIONS[labelling.activation],
                probabilities=bool(labelling.probabilities),
                dtype=DATA_TYPES[engine.tables[name].dtype],
            )
            for name, labelling in engine.servable.labellings.items()
        }
        self.envelope_bytes = ENVELOPE_BYTES + max(s.ByteSize() for s in self.output_specs.values())
        # By whether outputs are raw: the most ids in one call, and the setting that decides it.
        self.id_limits = {raw: self._id_limit(raw) for raw in (True, False)}

    def require_within_limit(self, count: int, *, raw: bool, what: str = "ids") -> None:
        limit, setting = self.id_limits[raw]
        if count > limit:
            message = f"the request has {count:,} {what}, and {setting} allows {limit:,} a call"
            raise RequestError(message, Reason.OVER_LIMIT)

    def describe(self) -> pb.DescribeResponse:
        engine = self.engine
        config, graph, plan, constraints = (
            engine.config,
            engine.graph,
            engine.plan,
            engine.constraints,
        )

        def accepted(
            kinds: Sequence[Kind], store_key: StoreKey, attributes: dict[str, Array]
        ) -> list[str]:
            idle = () if _attributes(attributes) else (Kind.SET_FEATURES,)
            return [
                k.value
                for k in kinds
                if (k, store_key) not in constraints.refusals and k not in idle
            ]

        return pb.DescribeResponse(
            server_version=gnnserve.__version__,
            model_version=self.model_version,
            graph_version=graph.version,
            device=str(engine.device),
            plan=plan.name,
            plan_reason=plan.reason,
            hops=plan.receptive_field.hops if plan.receptive_field else None,
            fanout=config.fanout,
            node_types=[
                pb.NodeTypeSpec(
                    name=name,
                    num_nodes=nodes.num_alive,
                    id_kind=_ID_KINDS[nodes.ids.kind],
                    attributes=_attributes(nodes.attributes),
                    output=self.output_specs.get(name),
                    accepts=accepted(NODE_KINDS, name, nodes.attributes),
                    transformed=name in constraints.transforms,
                )
                for name, nodes in graph.nodes.items()
            ],
            edge_types=[
                pb.EdgeTypeSpec(
                    **edge_type._asdict(),
                    num_edges=edges.num_alive,
                    attributes=_attributes(edges.attributes),
                    accepts=accepted(EDGE_KINDS, edge_type, edges.attributes),
                    reverse=back._asdict()
                    if (back := constraints.reverses.get(edge_type))
                    else None,
                )
                for edge_type, edges in graph.edges.items()
            ],
            link_types=[
                pb.LinkTypeSpec(
                    edge_type=link.edge_type._asdict(), decoder=link.decoder, shape=shape
                )
                for link, shape in engine.score_shapes.items()
            ],
            writable=config.writable,
            limits=pb.Limits(
                max_ids_per_call=self.id_limits[True][0],
                max_message_bytes=config.max_message_size,
                max_queue_nodes=config.max_queue_nodes,
            ),
        )

    def _id_limit(self, raw: bool) -> tuple[int, str]:
        """One for all types, by the widest."""
        config, tables = self.engine.config, self.engine.tables.values()
        shapes = [*(table.shape for table in tables), *self.engine.score_shapes.values()]
        value_bytes = next(iter(tables)).dtype.itemsize if raw else 8
        row_bytes = value_bytes * max(map(math.prod, shapes)) + _MISSING_POSITION_BYTES
        room = max(config.max_message_size - self.envelope_bytes, 0)
        return min(
            (config.max_ids_per_call, "--max-ids-per-call"),
            (config.max_queue_nodes, "--max-queue-nodes"),
            (room // row_bytes, "--max-message-size"),
        )


def _attributes(arrays: dict[str, Array]) -> list[pb.AttributeSpec]:
    return [
        pb.AttributeSpec(name=name, dtype=array.dtype.name, shape=array.shape[1:])
        for name, array in arrays.items()
        if name != TABLE_ROW
    ]
