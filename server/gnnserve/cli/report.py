"""This module writes the report that `gnnserve inspect` prints about a bundle."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from gnnserve.analysis.choose import choose_plan
from gnnserve.config import Config
from gnnserve.device import select_device
from gnnserve.graph.convert import TABLE_ROW
from gnnserve.graph.kernels import Array
from gnnserve.graph.store import EdgeType, Graph
from gnnserve.model.heads import Head
from gnnserve.model.labelling import Labelling
from gnnserve.model.loader_fields import DESCRIPTIONS
from gnnserve.model.servable import Servable
from gnnserve.model.signature import DATA, Signature
from gnnserve.plans.compiled_plans import CompiledSubgraphPlan, limits_for
from gnnserve.plans.hooked_layers import HookedLayeredPlan
from gnnserve.plans.plan import Plan
from gnnserve.sizes import format_size
from gnnserve.storage.bundle import load_bundle

_CLASSES_SHOWN = 10


def report(bundle: Path, config: Config) -> dict[str, list[str]]:
    """Return the report on a bundle, as a dict that maps each heading to its lines.

    This function loads the bundle and tests its model to choose a plan, as a server does when it
    starts. A heading that has no lines is left out.
    """
    device = select_device(config.device)
    servable = load_bundle(bundle)
    model = servable.bound.model
    graph = servable.bound.graph
    plan = choose_plan(servable, replace(config, state_dir=None, database=None), device)

    def about(name: str | EdgeType) -> str:
        """Return a prefix, such as "user: ", that says which node or edge type a line is about.

        For a homogeneous model, the prefix is "".
        """
        if not model.signature.typed:
            return ""
        if isinstance(name, str):
            return f"{name}: "
        return f"{', '.join(name)}: "

    sections: dict[str, list[str]] = {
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
            f"{about(head.store_key)}{_output(head)}, {_labels(labelling)}"
            for head, labelling in servable.labellings.items()
        ],
        "links": [
            f"{about(link.edge_type)}{link.decoder}{link.form or ''}"
            + "".join(f"; {it.name} {it.dtype}{list(it.shape)}" for it in link.attributes)
            for link in model.signature.links
        ],
        "reach": [str(plan.receptive_field or "the whole graph")],
        "plan": [f"{plan.name} on {device}: {plan.reason}"],
        "exactness": [plan.exactness],
        "compiled": ["yes" if plan.is_compiled else f"no, because {plan.why_not_compiled}"],
        "shortcuts": []
        if plan.is_compiled
        else str(plan.forward.trimmed.optimisations).split("; "),
        "memory": [
            f"{format_size(size):>10}  {use}"
            for use, size in _memory(servable, plan, config).items()
        ],
    }
    return {heading: lines for heading, lines in sections.items() if lines}


def _output(head: Head) -> str:
    return f"{head.name} {list(head.shape)} {'an edge' if head.is_by_edge else 'a node'}".strip()


def _labels(labelling: Labelling) -> str:
    """Describe how outputs become labels, for example as "softmax over north, south"."""
    kind = "probabilities" if labelling.probabilities else labelling.activation
    classes = ", ".join(labelling.classes[:_CLASSES_SHOWN])
    if len(labelling.classes) > _CLASSES_SHOWN:
        classes += ", ..."
    return f"{kind} over {classes}" if classes else kind


def _attributes(arrays: dict[str, Array]) -> str:
    """Describe each attribute's dtype and row shape, for example as "; x float32[128]"."""
    return "".join(
        f"; {name} {array.dtype}{list(array.shape[1:])}"
        for name, array in arrays.items()
        if name != TABLE_ROW
    )


def _inputs(signature: Signature) -> list[str]:
    """Describe which of the model's methods is called, and where each input comes from."""
    special_sources = {None: "None", TABLE_ROW: "each node's row", DATA: "data"} | DESCRIPTIONS
    inputs = {} if signature.form == "data" else dict(signature.inputs)
    inputs |= {f"data.{name}": attribute for name, attribute in signature.data_fields.items()}
    lines = [f"{signature.method}, given"]
    for name, attribute in inputs.items():
        source = special_sources.get(attribute, f"graph.{attribute}")
        lines.append(f"{name} = {source}")
    for name in signature.tables:
        lines.append(f"{name}, cut to each subgraph's rows")
    return lines


def _memory(servable: Servable, plan: Plan, config: Config) -> dict[str, float]:
    """Return the memory that a server would need, in bytes, for each use such as the weights.

    The dict's last item is the total.
    """
    graph = servable.bound.graph
    forward = plan.forward
    sizes: dict[str, float] = {
        "weights": servable.bound.model.nbytes,
        "structure and ids, in mapped files": sum(array.nbytes for array in graph.structure_arrays),
    }
    for name, share in forward.placement.shares.items():
        sizes[f"{name}, {share.tier}"] = share.nbytes
    if isinstance(plan, CompiledSubgraphPlan) and not config.fanout:
        sizes["cached loader, at most"] = config.cache_size if config.cached_loader else 0
    largest = f"largest pass, estimated (--batch-memory is {format_size(forward.memory_bytes)})"
    sizes[largest] = forward.footprint.of(*_largest_pass(graph, plan))
    if plan.is_compiled:  # A compiled model cuts a large pass into blocks.
        sizes[largest] = min(sizes[largest], limits_for(forward).block_bytes)
    budget = format_size(forward.placement.budget_bytes)
    return sizes | {f"in all, besides Python and torch (--memory is {budget})": sum(sizes.values())}


def _largest_pass(graph: Graph, plan: Plan) -> tuple[float, float]:
    """Estimate how many nodes and how many edges the plan's largest forward pass has."""
    if not plan.divisible:
        return float(graph.num_nodes), float(graph.num_edges)
    # A batch normally has a limited number of edges, but the subgraph around one requested node is
    # never split between batches. The subgraph of a node with very many neighbours may therefore be
    # larger than any ordinary batch.
    hub_edges = max(
        float(plan.costs(graph, name, np.arange(nodes.count)).max())
        for name, nodes in graph.nodes.items()
    )
    stretched_edges = plan.batch_edges * max(plan.max_stretch, 1)
    batch_edges = plan.block_edges if isinstance(plan, HookedLayeredPlan) else stretched_edges
    num_edges = min(float(graph.num_edges), max(batch_edges, hub_edges))
    return min(float(graph.num_nodes), num_edges + 1), num_edges
