"""What an engine serves, as the messages of the contract."""

import math

import gnnserve
from gnnserve.engine.engine import Engine
from gnnserve.graph.convert import TABLE_ROW
from gnnserve.graph.kernels import Array
from gnnserve_client.wire import ENVELOPE_BYTES, pb
from gnnserve_client.wire.tensors import DATA_TYPES

_ID_KINDS = {"integer": pb.ID_KIND_INTEGER, "text": pb.ID_KIND_TEXT}
_ACTIVATIONS = {"softmax": pb.ACTIVATION_SOFTMAX, "sigmoid": pb.ACTIVATION_SIGMOID}
_MISSING_POSITION_BYTES = 5  # the longest varint


def output_spec(engine: Engine) -> pb.OutputSpec:
    labelling = engine.servable.labelling
    return pb.OutputSpec(
        shape=engine.table.shape,
        classes=labelling.classes,
        activation=_ACTIVATIONS[labelling.activation],
        dtype=DATA_TYPES[engine.table.dtype],
    )


def id_limit(engine: Engine, *, raw: bool) -> tuple[int, str]:
    """The most ids that one call may hold, and the setting that decides it."""
    config = engine.config
    row_bytes = engine.table.row_bytes if raw else 8 * math.prod(engine.table.shape)
    room = config.max_message_size - ENVELOPE_BYTES - output_spec(engine).ByteSize()
    return min(
        (config.max_ids_per_call, "--max-ids-per-call"),
        (config.max_queue_nodes, "--max-queue-nodes"),
        (max(room, 0) // (row_bytes + _MISSING_POSITION_BYTES), "--max-message-size"),
    )


def describe(engine: Engine) -> pb.DescribeResponse:
    config, graph, plan = engine.config, engine.graph, engine.plan
    return pb.DescribeResponse(
        server_version=gnnserve.__version__,
        model_version=engine.servable.model_version,
        graph_version=graph.version,
        device=str(engine.device),
        plan=plan.name,
        plan_reason=plan.reason,
        hops=plan.reach.hops if plan.reach else None,
        fanout=config.fanout,
        node_types=[
            pb.NodeTypeSpec(
                name=name,
                num_nodes=nodes.count,
                id_kind=_ID_KINDS[nodes.ids.kind],
                attributes=_attributes(nodes.attributes),
                output=output_spec(engine),
            )
            for name, nodes in graph.nodes.items()
        ],
        edge_types=[
            pb.EdgeTypeSpec(
                **edge_type._asdict(),
                num_edges=edges.count,
                attributes=_attributes(edges.attributes),
            )
            for edge_type, edges in graph.edges.items()
        ],
        limits=pb.Limits(
            max_ids_per_call=id_limit(engine, raw=True)[0],
            max_message_bytes=config.max_message_size,
            max_queue_nodes=config.max_queue_nodes,
        ),
    )


def _attributes(arrays: dict[str, Array]) -> list[pb.AttributeSpec]:
    return [
        pb.AttributeSpec(name=name, dtype=array.dtype.name, shape=array.shape[1:])
        for name, array in arrays.items()
        if name != TABLE_ROW
    ]
