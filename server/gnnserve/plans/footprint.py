"""This module estimates how much memory a forward pass needs, by measuring it on a probe graph."""

import math
import weakref
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from gnnserve.device import CPU
from gnnserve.errors import TooLargeError
from gnnserve.graph.features import Features
from gnnserve.graph.store import Edges, Graph
from gnnserve.model.optimisations import TrimmedModel
from gnnserve.model.trace import storage_of, tensors_in
from gnnserve.sampling.batch import gather
from gnnserve.sampling.sampler import Sampler
from gnnserve.sizes import format_size

# The sampler's arrays take this many bytes for each node and for each edge. They are not torch
# tensors, so measuring the model's tensors misses them.
_WALK_BYTES = 96
# To measure the memory that an edge needs, each edge of the probe graph is repeated this many
# times. The edges then account for most of the memory, and the nodes for little.
_EDGE_COPIES = 32


@dataclass(frozen=True)
class Footprint:
    """A `Footprint` gives an upper bound on the memory of a forward pass over a subgraph.

    The bound is generous for two reasons. First, it assumes that every node is a target. Second,
    `node_bytes` comes from dividing a whole pass's memory among the nodes alone, and `edge_bytes`
    from dividing a whole pass's memory among the edges alone. Their sum thus counts some memory
    twice.
    """

    node_bytes: float = _WALK_BYTES
    edge_bytes: float = _WALK_BYTES

    def of(self, num_nodes: float, num_edges: float) -> float:
        """Return the most bytes that a pass over this many nodes and edges needs."""
        return num_nodes * self.node_bytes + num_edges * self.edge_bytes

    def require(self, num_nodes: int, num_edges: int, limit_bytes: int) -> None:
        """Raise TooLargeError if a pass over this many nodes and edges may exceed `limit_bytes`."""
        needed = self.of(num_nodes, num_edges)
        if needed > limit_bytes:
            raise TooLargeError(
                f"its {num_nodes:,} nodes and {num_edges:,} edges need about {format_size(needed)}"
            )


@dataclass(frozen=True)
class FootprintMeter:
    """A `FootprintMeter` measures the footprints of one model, on two small graphs.

    Attributes:
        dense_graph: This graph has many edges for each node, if the model can run on such a graph.
        plain: This is the model's footprint without optimisations.
    """

    probe_graph: Graph
    dense_graph: Graph
    plain: Footprint

    @classmethod
    def for_model(cls, plain: TrimmedModel, probe_graph: Graph) -> "FootprintMeter":
        """Make the meter for a model that is on the CPU, and has no optimisations."""
        try:
            dense_graph = _with_repeated_edges(probe_graph)
            return cls(probe_graph, dense_graph, _measure(plain, probe_graph, dense_graph, CPU))
        except Exception:
            # For example, the dense graph's degrees lie past the end of the model's table. The
            # probe graph itself gives a bound too, only a more generous one.
            return cls(probe_graph, probe_graph, _measure(plain, probe_graph, probe_graph, CPU))

    def measure(self, trimmed: TrimmedModel, device: torch.device) -> Footprint:
        return _measure(trimmed, self.probe_graph, self.dense_graph, device)


def _measure(
    trimmed: TrimmedModel, probe_graph: Graph, dense_graph: Graph, device: torch.device
) -> Footprint:
    """Measure the memory that the model needs per node and per edge, in two forward passes."""
    # A pass's peak memory is divided by the count of the rarest node type or edge type, and not by
    # the total count. This assumes the worst: that one type needs all of that memory, and that a
    # real batch consists wholly of that type.
    num_nodes = min(nodes.count for nodes in probe_graph.nodes.values())
    num_edges = min((edges.count for edges in dense_graph.edges.values()), default=math.inf)
    return Footprint(
        node_bytes=_WALK_BYTES + _peak_bytes(trimmed, probe_graph, device) / num_nodes,
        edge_bytes=_WALK_BYTES + _peak_bytes(trimmed, dense_graph, device) / num_edges,
    )


def _with_repeated_edges(graph: Graph) -> Graph:
    """Return a graph with the same nodes, in which each edge occurs `_EDGE_COPIES` times."""
    repeated = {}
    for edge_type, edges in graph.edges.items():
        source, _, target = edge_type
        repeated[edge_type] = Edges.build(
            edges.edge_index().repeat(_EDGE_COPIES, axis=1),
            (graph.nodes[source].count, graph.nodes[target].count),
            {name: array.repeat(_EDGE_COPIES, axis=0) for name, array in edges.attributes.items()},
        )
    return replace(graph, edges=repeated)


def _peak_bytes(trimmed: TrimmedModel, graph: Graph, device: torch.device) -> int:
    """Run the model with every node as a target, and return the most memory that it held."""
    all_rows = {name: np.arange(nodes.count) for name, nodes in graph.nodes.items()}
    subgraph = Sampler(graph, trimmed.receptive_field).extract(all_rows)
    features = Features(graph, device)
    meter = _Meter()
    with meter:
        trimmed.run(gather(features, subgraph))
    # The meter misses the gathered attributes if NumPy made them, so their size is added.
    return meter.peak_bytes + graph.attribute_bytes


class _Meter(TorchFunctionMode):
    """A `_Meter` records the peak memory of the dense tensors that are made while it is active."""

    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes = 0
        self._held_bytes = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # A result that shares its storage with an argument, as a view does, takes no new memory.
        argument_storages = set(map(storage_of, tensors_in((args, kwargs))))
        for tensor in tensors_in(result):
            if tensor.layout == torch.strided and storage_of(tensor) not in argument_storages:
                storage = tensor.untyped_storage()
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, nbytes: int) -> None:
        self._held_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self._held_bytes)
