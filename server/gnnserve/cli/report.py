"""What `gnnserve inspect` says about a bundle."""

import math
from pathlib import Path

import numpy as np

from gnnserve.config import Config
from gnnserve.device import select_device
from gnnserve.graph.convert import TABLE_ROW
from gnnserve.graph.kernels import Array
from gnnserve.model.servable import Servable
from gnnserve.model.signature import Signature
from gnnserve.plans.choose import choose_plan
from gnnserve.plans.plan import Plan
from gnnserve.sizes import format_size
from gnnserve.storage.bundle import load_bundle

_CLASSES_SHOWN = 10


def report(bundle: Path, config: Config) -> dict[str, list[str]]:
    """Lines of text, by heading."""
    device = select_device(config.device)
    servable = load_bundle(bundle)
    model, graph, labelling = servable.fit.model, servable.fit.graph, servable.labelling
    plan = choose_plan(model, graph, config, device)
    classes = ", ".join(labelling.classes[:_CLASSES_SHOWN])
    classes += ", ..." * (len(labelling.classes) > _CLASSES_SHOWN)
    return {
        "model": [f"{type(model.module).__name__}, version {servable.model_version}"],
        "nodes": [
            f"{nodes.count:,} with {nodes.ids.kind} ids{_attributes(nodes.attributes)}"
            for nodes in graph.nodes.values()
        ],
        "edges": [
            f"{edges.count:,}{_attributes(edges.attributes)}" for edges in graph.edges.values()
        ],
        "inputs": _inputs(model.signature),
        "output": [
            f"{list(servable.fit.answers.shape[1:])} a node, {labelling.activation}"
            + (classes and f" over {classes}")
        ],
        "reach": [str(plan.reach or "the whole graph")],
        "plan": [f"{plan.name} on {device}: {plan.reason}"],
        "shortcuts": str(plan.forward.trimmed.shortcuts).split("; "),
        "memory": [
            f"{format_size(size):>10}  {use}"
            for use, size in _memory(servable, plan, config).items()
        ],
    }


def _attributes(arrays: dict[str, Array]) -> str:
    return "".join(
        f"; {name} {array.dtype}{list(array.shape[1:])}"
        for name, array in arrays.items()
        if name != TABLE_ROW
    )


def _inputs(signature: Signature) -> list[str]:
    sources = {None: "None", TABLE_ROW: "each node's row"}
    field = "data." * (signature.form == "data")
    return [
        f"{signature.method}, given",
        *(
            f"{field}{name} = {sources.get(to, f'graph.{to}')}"
            for name, to in signature.inputs.items()
        ),
        *(f"{name}, cut to each subgraph's rows" for name in signature.tables),
    ]


def _memory(servable: Servable, plan: Plan, config: Config) -> dict[str, float]:
    fit, forward = servable.fit, plan.forward
    graph, row_bytes = fit.graph, math.prod(fit.answers.shape[1:]) * forward.dtype.itemsize
    everything = forward.footprint.of(graph.num_nodes, graph.num_edges)
    sizes: dict[str, float] = {
        "weights": fit.model.nbytes,
        "structure and ids, mapped from the bundle": graph.structure_bytes,
        f"features, on {forward.features.home}": graph.attribute_bytes,
        "answer table, when full": graph.num_nodes * row_bytes * config.answer_cache,
    }
    if plan.divisible:
        sizes["cached loader, at most"] = config.cache_size * config.cached_loader
        edges = max(plan.batch_edges, float(plan.costs(np.arange(graph.num_nodes)).max()))
        largest = forward.footprint.of(int(min(edges + 1, 2**62)), edges)
        everything = min(largest, everything) if not config.fanout else largest
    sizes[f"largest pass, estimated (--batch-memory is {format_size(forward.memory_bytes)})"] = (
        everything
    )
    return sizes | {"in all, besides Python and torch": sum(sizes.values())}
