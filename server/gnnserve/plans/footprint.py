"""How much memory a forward pass needs, as measured on a specimen."""

import math
import weakref
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from gnnserve.errors import TooLargeError
from gnnserve.graph.features import Features
from gnnserve.graph.store import Edges, Graph
from gnnserve.model.optimisations import TrimmedModel
from gnnserve.model.trace import storage_of, tensors_in
from gnnserve.sampling.sampler import Sampler
from gnnserve.sizes import format_size

_WALK_BYTES = 96  # for each node and each edge: the sampler's arrays, which torch does not see
_EDGE_COPIES = 32  # enough for the edges to outweigh the nodes


@dataclass(frozen=True)
class Footprint:
    """An upper bound: it takes every node for a target, and counts nodes and edges apart."""

    node_bytes: float = _WALK_BYTES
    edge_bytes: float = _WALK_BYTES

    def of(self, num_nodes: float, num_edges: float) -> float:
        return num_nodes * self.node_bytes + num_edges * self.edge_bytes

    def require(self, num_nodes: int, num_edges: int, limit_bytes: int) -> None:
        if (needed := self.of(num_nodes, num_edges)) > limit_bytes:
            raise TooLargeError(
                f"its {num_nodes:,} nodes and {num_edges:,} edges need about {format_size(needed)}"
            )


def measure_footprint(trimmed: TrimmedModel, probe_graph: Graph, device: torch.device) -> Footprint:
    counts = {name: nodes.count for name, nodes in probe_graph.nodes.items()}
    dense = {
        edge_type: Edges.build(
            edges.edge_index().repeat(_EDGE_COPIES, axis=1),
            (counts[edge_type.source], counts[edge_type.target]),
            {name: array.repeat(_EDGE_COPIES, axis=0) for name, array in edges.attributes.items()},
        )
        for edge_type, edges in probe_graph.edges.items()
    }

    def peak_bytes(graph: Graph) -> int:
        everyone = {name: np.arange(count) for name, count in counts.items()}
        subgraph = Sampler(graph, trimmed.receptive_field).extract(everyone)
        features, meter = Features(graph, device), _Meter()
        with meter:
            trimmed.run(trimmed.gather(features, subgraph))
        # The gathered arrays, if NumPy made them, were not metered.
        return meter.peak_bytes + graph.attribute_bytes

    # Over one type's count, since a real batch may be all of the dearest type.
    num_edges = min((edges.count for edges in dense.values()), default=math.inf)
    return Footprint(
        _WALK_BYTES + peak_bytes(probe_graph) / min(counts.values()),
        _WALK_BYTES + peak_bytes(replace(probe_graph, edges=dense)) / num_edges,
    )


class _Meter(TorchFunctionMode):
    """Follows the bytes held by the dense tensors that are made while it is active."""

    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes = 0
        self._held_bytes = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = set(map(storage_of, tensors_in((args, kwargs))))
        for tensor in tensors_in(result):
            if tensor.layout == torch.strided and storage_of(tensor) not in given:
                storage = tensor.untyped_storage()
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, nbytes: int) -> None:
        self._held_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self._held_bytes)
