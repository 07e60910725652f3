"""Fits `pack`'s links to a model: which edge types a decoder can score, and in which form."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gnnserve.errors import ModelError, summary
from gnnserve.graph.store import EdgeType, Graph
from gnnserve.model.accuracy import TOLERANCE, Outputs, deviation
from gnnserve.model.links import FORMS, SAMPLE_PAIRS, sample_pairs, score
from gnnserve.model.runner import Model
from gnnserve.model.signature import Link, find_method

_BUILT_IN = ("dot", "cosine")
_LEAST_ROWS = 12  # of each end, so that pairs can be told apart on the smallest of graphs


def find_links(model: Model, graph: Graph, z: Outputs, wanted: Any) -> tuple[Link, ...]:
    """From `pack`'s links, and the model's outputs on a witness. Raises ModelError.

    One decoder is for every edge type that it can score. A dict must work for each that it names.
    """
    if wanted is None:
        return ()
    if isinstance(wanted, Mapping) and wanted:
        return tuple(
            _fit(model, graph, _named(key, graph), each, z) for key, each in wanted.items()
        )
    links, faults = [], []
    for edge_type in graph.edges:
        source, relation, target = edge_type
        mirror = relation.startswith("rev_") and (target, relation[4:], source) in graph.edges
        if mirror and wanted not in _BUILT_IN:
            continue  # the model's own decoder would get each end in the other's place
        try:
            links.append(_fit(model, graph, edge_type, wanted, z))
        except ModelError as fault:
            faults.append(fault)
    if not links:
        raise faults[0] if faults else ModelError("links must name its edge types: data has none")
    return tuple(links)


def _named(key: Any, graph: Graph) -> EdgeType:
    """It need not be in the graph, as when the labelled pairs carry no messages."""
    match key:
        case (str(source), str(), str(target)) if {source, target} <= graph.nodes.keys():
            return EdgeType(*key)
    raise ModelError(
        f"links has {key!r}, but its keys must be (source, relation, target), between the node"
        f" types {list(graph.nodes)}"
    )


def _fit(model: Model, graph: Graph, edge_type: EdgeType, decoder: Any, z: Outputs) -> Link:
    if not isinstance(decoder, str):
        raise ModelError(f"links must be 'dot', 'cosine' or a path on the model, not {decoder!r}")
    cannot = f"links={decoder!r} cannot score" + f" {tuple(edge_type)}" * model.signature.typed
    if not {edge_type.source, edge_type.target} <= z.keys():
        raise ModelError(f"{cannot}: the model gives outputs only for {list(z)}")
    if decoder in _BUILT_IN:
        source, target = (list(z[name].shape[1:]) for name in edge_type[::2])
        if source != target:
            raise ModelError(f"{cannot}: its ends have outputs of shape {source} and {target}")
        return Link(edge_type, decoder, None)

    find_method(model.module, decoder, "links")
    faults = ""
    for form in FORMS:
        try:
            with warnings.catch_warnings(action="ignore"):  # of arguments in the wrong form
                _require_pairwise(model, graph, link := Link(edge_type, decoder, form), z)
            return link
        except Exception as error:
            faults += f"\n  {form}: {error if isinstance(error, ModelError) else summary(error)}"
    raise ModelError(f"{cannot} in any of these forms:{faults}")


def _require_pairwise(model: Model, graph: Graph, link: Link, z: Outputs) -> None:
    """A score must follow from its two ends' outputs, wherever they lie and in any company."""
    counts = {name: graph.nodes[name].count for name in link.edge_type[::2]}
    sizes = [graph.num_nodes, sum(counts.values()), *(each.count for each in graph.nodes.values())]
    lengths = {size + padding for size in sizes for padding in (0, 1)}
    noise = torch.Generator().manual_seed(0)

    def scrambled(tensor: Tensor) -> Tensor:
        """If it may have a row for each node. Those that the sample meets may all be alike."""
        if tensor.layout != torch.strided or not tensor.dim() or len(tensor) not in lengths:
            return tensor
        if tensor.is_floating_point():
            return tensor + torch.rand(tensor.shape, generator=noise).to(tensor.dtype)
        return tensor[torch.randperm(len(tensor), generator=noise)]

    real = {name: z[name][: max(count, _LEAST_ROWS)] for name, count in counts.items()}
    # Real outputs may be alike too, or so large that a sigmoid hides all else.
    mild = {
        name: torch.randn(each.shape, generator=noise).to(each.dtype) / each[0].numel() ** 0.5
        for name, each in real.items()
    }
    _compare_apart(model, link, real)
    with model.altered(scrambled):
        _compare_apart(model, link, mild)


def _compare_apart(model: Model, link: Link, z: Outputs) -> None:
    z_src, z_dst, index = sample_pairs(link.edge_type, z)
    together = score(model, link, z_src, z_dst, index)
    if together.dim() not in (1, 2) or len(together) != SAMPLE_PAIRS:
        raise ModelError(f"it gave shape {list(together.shape)} for {SAMPLE_PAIRS} pairs")
    if deviation(score(model, link, z_src, z_dst, index), together) > TOLERANCE:
        raise ModelError("it is random, as F.dropout is without training=self.training")
    for part in (slice(0, 1), slice(1, 4), slice(4, _LEAST_ROWS)):
        sources, targets = index[:, part]
        places = torch.arange(len(sources))
        moved = torch.stack([places, places.flip(0)])
        apart = score(model, link, z_src[sources], z_dst[targets.flip(0)], moved)
        if deviation(apart, together[part]) > TOLERANCE:
            raise ModelError(
                "a pair's score depends on more than the outputs of its two ends, as with a bias"
                " for each node. Make that a column of the outputs"
            )
