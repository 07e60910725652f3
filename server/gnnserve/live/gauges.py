"""This module tells the gauges where to read their values when Prometheus scrapes them."""

from collections.abc import Callable, Collection
from functools import partial

from gnnserve.live.live_graph import LiveGraph
from gnnserve.live.slot import Slot
from gnnserve.metrics import Metrics


def connect_gauges(metrics: Metrics, graph: LiveGraph, slots: Collection[Slot]) -> None:
    def queue_nodes(slot: Slot) -> int:
        return slot.worker.scheduler.queue_nodes

    def stale_nodes(slot: Slot) -> int:
        return slot.model.num_stale_nodes

    def state_bytes(slot: Slot) -> int:
        return slot.model.state_bytes

    def output_bytes(slot: Slot) -> int:
        return sum(cache.nbytes for cache in slot.model.caches.values())

    def summed(read: Callable[[Slot], int]) -> Callable[[], int]:
        return lambda: sum(map(read, slots))

    for slot in slots:
        metrics.model_queue_nodes.labels(slot.name).set_function(partial(queue_nodes, slot))
        metrics.model_stale_nodes.labels(slot.name).set_function(partial(stale_nodes, slot))
        metrics.model_state_bytes.labels(slot.name).set_function(partial(state_bytes, slot))
    metrics.queue_nodes.set_function(summed(queue_nodes))
    metrics.stale_nodes.set_function(summed(stale_nodes))
    metrics.cache_bytes["answer"].set_function(summed(output_bytes))
    metrics.cache_bytes["subgraph"].set_function(summed(lambda slot: slot.model.plan.cache_bytes))
    metrics.graph_version.set_function(lambda: graph.version)
    metrics.uncompacted_changes.set_function(lambda: graph.version - graph.structure.base.version)
