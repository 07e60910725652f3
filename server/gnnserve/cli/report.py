"""What `gnnserve inspect` says about a bundle."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from gnnserve.analysis.choose import choose_plan
from gnnserve.config import Config
from gnnserve.device import select_device
from gnnserve.graph.convert import TABLE_ROW
from gnnserve.graph.kernels import Array
from gnnserve.graph.store import EdgeType
from gnnserve.model.labelling import Labelling
from gnnserve.model.servable import Servable
from gnnserve.model.signature import Signature
from gnnserve.plans.layered_plan import LayeredPlan
from gnnserve.plans.plan import Plan
from gnnserve.sizes import format_size
from gnnserve.storage.bundle import load_bundle

_CLASSES_SHOWN = 10


def report(bundle: Path, config: Config) -> dict[str, list[str]]:
    """Lines of text, by heading."""
    device = select_device(config.device)
    servable = load_bundle(bundle)
    model, graph = servable.bound.model, servable.bound.graph
    plan = choose_plan(servable, replace(config, state_dir=None, database=None), device)

    def about(name: str | EdgeType) -> str:
        return f"{name if isinstance(name, str) else ', '.join(name)}: " * model.signature.typed

    lines = {
        "model": [f"{type(model.module).__name__}, version {servable.model_version}"],
        "nodes": [
            f"{about(name)}{nodes.count:,} with {nodes.ids.kind} ids{_attributes(nodes.attributes)}"
            for name, nodes in graph.nodes.items()
        ],
        "edges": [
            f"{about(name)}{edges.count:,}{_attributes(edges.attributes)}"
            for name, edges in graph.edges.items()
        ],
        "inputs": _inputs(model.signature),
        "output": [
            f"{about(name)}{list(answers.shape[1:])} a node, {_labels(servable.labellings[name])}"
            for name, answers in servable.bound.answers.items()
        ],
        "links": [
            f"{about(link.edge_type)}{link.decoder}{link.form or ''}"
            for link in model.signature.links
        ],
        "reach": [str(plan.receptive_field or "the whole graph")],
        "plan": [f"{plan.name} on {device}: {plan.reason}"],
        "shortcuts": str(plan.forward.trimmed.optimisations).split("; "),
        "memory": [
            f"{format_size(size):>10}  {use}"
            for use, size in _memory(servable, plan, config).items()
        ],
    }
    return {heading: some for heading, some in lines.items() if some}


def _labels(labelling: Labelling) -> str:
    classes = ", ".join(labelling.classes[:_CLASSES_SHOWN])
    classes += ", ..." * (len(labelling.classes) > _CLASSES_SHOWN)
    kind = "probabilities" if labelling.probabilities else labelling.activation
    return kind + (classes and f" over {classes}")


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
    graph, forward = servable.bound.graph, plan.forward
    sizes: dict[str, float] = {
        "weights": servable.bound.model.nbytes,
        "structure and ids, in mapped files": sum(array.nbytes for array in graph.structure_arrays),
        **{
            f"{name}, {share.tier}": share.nbytes
            for name, share in forward.placement.shares.items()
        },
    }
    nodes, edges = float(graph.num_nodes), float(graph.num_edges)
    if plan.divisible:
        sizes["cached loader, at most"] = config.cache_size * config.cached_loader
        hub = max(
            float(plan.costs(graph, name, np.arange(store.count)).max())
            for name, store in graph.nodes.items()
        )
        stretched = plan.batch_edges * max(plan.max_stretch, 1)
        most = plan.block_edges if isinstance(plan, LayeredPlan) else stretched
        edges = min(edges, max(most, hub))
        nodes = min(nodes, edges + 1)
    largest = f"largest pass, estimated (--batch-memory is {format_size(forward.memory_bytes)})"
    sizes[largest] = forward.footprint.of(nodes, edges)
    budget = format_size(forward.placement.budget_bytes)
    return sizes | {f"in all, besides Python and torch (--memory is {budget})": sum(sizes.values())}
