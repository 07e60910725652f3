"""This module holds what `compare` asks, and what it returns."""

from dataclasses import dataclass
from typing import Any

from gnnserve_client._arguments import checked_count, checked_name
from gnnserve_client._flows import Call
from gnnserve_client._result import Result
from gnnserve_client.wire import pb
from gnnserve_client.wire.ids import as_list, decode_ids


@dataclass(frozen=True)
class Move:
    """A `Move` says how one node's answer differs between two models.

    Attributes:
        difference: This is the largest absolute difference between the node's raw outputs.
        label, other_label: These are the node's labels as text, or "" if it has none.
    """

    id: Any
    node_type: str
    difference: float
    label: str
    other_label: str


class Comparison(Result):
    """A `Comparison` says how the answers of two models differ, at one version of the graph.

    Attributes:
        num_nodes: This many nodes were compared.
        labels_changed: This many of them have another label under the second model. It is None if
            the outputs are not class scores.
        max_difference: This is the largest absolute difference between two raw outputs. It is None
            if the models have no column in common.
        moved: These nodes moved most, with the largest difference first.
        ids: These are the ids of those nodes.
        other_model_version: This is the second model's version. `model_version` is the first's.
    """

    def __init__(self, request: pb.CompareRequest, reply: pb.CompareResponse, call: Call) -> None:
        super().__init__([reply], call)
        self.num_nodes: int = reply.num_nodes
        self.labels_changed = reply.labels_changed if reply.HasField("labels_changed") else None
        self.max_difference = reply.max_difference if reply.HasField("max_difference") else None
        self.ids: list[Any] = [as_list(decode_ids(move.id))[0] for move in reply.moved]
        self.moved = [
            Move(id, move.node_type, move.difference, move.label, move.other_label)
            for id, move in zip(self.ids, reply.moved, strict=True)
        ]
        self.other_model_version: str = reply.other_model_version

    def __repr__(self) -> str:
        names = "num_nodes", "labels_changed", "max_difference"
        return f"Comparison({', '.join(f'{name}={getattr(self, name)}' for name in names)})"


def compare_request(
    other: str, node_type: str | None, output: str | None, top: int
) -> pb.CompareRequest:
    return pb.CompareRequest(
        other_model=checked_name("other", other),
        node_type=checked_name("node_type", node_type),
        output=checked_name("output", output),
        top=checked_count("top", top, 1),
    )
