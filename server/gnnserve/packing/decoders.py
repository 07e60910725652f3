"""This module works out how to call the link decoders that the `links` option of `pack` names.

A link decoder scores a pair of nodes from their outputs, which are called z, as in PyG. Trial runs
show which edge types a decoder can score, and its *form*: the arguments that it takes, such as
(z_src, z_dst) or (z, index).
"""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gnnserve.errors import ModelError, summary
from gnnserve.graph.convert import AnyData
from gnnserve.graph.store import EdgeType, Graph
from gnnserve.model.accuracy import TOLERANCE, Outputs, deviation
from gnnserve.model.bound import BoundModel
from gnnserve.model.link import Link
from gnnserve.model.links import (
    SAMPLE_PAIRS,
    find_decoder,
    link_rows,
    sample_attributes,
    sample_pairs,
    score,
)
from gnnserve.model.runner import Model
from gnnserve.model.signature import parameters_of
from gnnserve.packing.decoder_inputs import Examples, calls_to_try, with_table_sizes

_BUILT_IN = ("dot", "cosine")

# A decoder is tried on output rows from a probe graph. For each node type, it gets no more rows
# than the real graph has nodes, unless that count is below this minimum. Without the minimum, a
# tiny real graph would give too few rows to make sample pairs that differ from each other.
_MIN_ROWS = 12


class LinkOptions(NamedTuple):
    """These are the options of `pack` that say how to score links.

    Attributes:
        wanted: If this names a single decoder, that decoder is used for every edge type that it can
            score. If it is a dict from edge types to decoders, each must work for its type.
        separate: This holds the decoders that are not part of the model, by their names.
        output, attributes: These are the `link_output` and `link_attributes` options.
    """

    wanted: Any
    separate: dict[str, Any]
    output: Any
    attributes: Any


def bind_links(bound: BoundModel, data: AnyData, options: LinkOptions) -> None:
    """Record in the model's signature how each edge type is scored.

    Raises:
        ModelError: The options name one decoder that can score no edge type at all, or they hold a
            dict in which some decoder cannot score its edge type.
    """
    model = bound.model
    if options.wanted is None:
        if options.output is not None or options.attributes is not None:
            raise ModelError("link_output and link_attributes need links=")
        return
    names = list(model.signature.outputs)
    if options.output is not None and options.output not in names:
        raise ModelError(f"link_output is {options.output!r}, but the named outputs are {names}")
    for name, decoder in options.separate.items():
        model.add_decoder(name, decoder)
    model.signature = replace(model.signature, link_output=options.output or "")
    links = _find_links(bound, options.wanted, Examples(data, options.attributes))
    model.signature = replace(model.signature, links=links)


def _find_links(bound: BoundModel, wanted: Any, examples: Examples) -> tuple[Link, ...]:
    graph = bound.graph
    if isinstance(wanted, Mapping) and wanted:
        return tuple(
            _bind_decoder(bound, _parse_edge_type(key, graph), decoder, examples)
            for key, decoder in wanted.items()
        )
    links = []
    faults = []
    for edge_type in graph.edges:
        if _is_reverse(edge_type, graph) and wanted not in _BUILT_IN:
            # The model's own decoder is assumed to be trained on the original edge type. On the
            # `rev_` type it would get the sources and the targets swapped, so that type is skipped.
            continue
        try:
            links.append(_bind_decoder(bound, edge_type, wanted, examples))
        except ModelError as fault:
            faults.append(fault)
    if links:
        return tuple(links)
    if faults:
        raise faults[0]
    raise ModelError("links must name its edge types: data has none")


def _is_reverse(edge_type: EdgeType, graph: Graph) -> bool:
    """Return whether an edge type is the `rev_*` counterpart of another type in the graph."""
    source, relation, target = edge_type
    original = (target, relation.removeprefix("rev_"), source)
    return relation.startswith("rev_") and original in graph.edges


def _parse_edge_type(key: Any, graph: Graph) -> EdgeType:
    """Turn a key of the `links` dict into an edge type, or raise ModelError if it is not one.

    The key's source and target must be node types of the graph, but the graph need not have the
    edge type itself. For example, a model may score (user, rates, item) pairs although it passes no
    messages along such edges.
    """
    match key:
        case (str(source), str(), str(target)) if {source, target} <= graph.nodes.keys():
            return EdgeType(*key)
    raise ModelError(
        f"links has {key!r}, but its keys must be (source, relation, target), between the node"
        f" types {list(graph.nodes)}"
    )


def _bind_decoder(bound: BoundModel, edge_type: EdgeType, decoder: Any, examples: Examples) -> Link:
    """Find how a decoder scores one edge type, or raise ModelError if it cannot."""
    model = bound.model
    if not isinstance(decoder, str):
        raise ModelError(
            "links must be 'dot', 'cosine', a path on the model, a function or a module, not"
            f" {decoder!r}"
        )
    cannot = f"links={decoder!r} cannot score"
    if model.signature.typed:
        cannot += f" {tuple(edge_type)}"
    z = {
        name: link_rows(model, name, rows)
        for name, rows in bound.answers.items()
        if not model.signature.heads or model.signature.link_head(name)
    }
    source, _, target = edge_type
    if not {source, target} <= z.keys():
        given = f"outputs only for {list(z)}" if z else "no output for nodes"
        raise ModelError(f"{cannot}: the model gives {given}")
    if decoder in _BUILT_IN:
        source_shape = list(z[source].shape[1:])
        target_shape = list(z[target].shape[1:])
        if source_shape != target_shape:
            raise ModelError(
                f"{cannot}: its ends have outputs of shape {source_shape} and {target_shape}"
            )
        return Link(edge_type, decoder, None)

    # The decoder is looked up first, so that a wrong path to it is reported once, and not again for
    # each form of arguments that is tried.
    parameters = parameters_of(find_decoder(model, decoder))
    widths = z[source][0].numel(), z[target][0].numel()
    faults: dict[str | None, object] = {}
    for link in calls_to_try(model, Link(edge_type, decoder, None), parameters, examples, widths):
        try:
            # A decoder may emit warnings when it is tried with the arguments of the wrong form.
            with warnings.catch_warnings(action="ignore"):
                link = with_table_sizes(model, link, bound.answers)
                _require_pairwise(model, bound.graph, link, bound.answers)
            return link
        except Exception as error:
            faults.setdefault(link.form, error if isinstance(error, ModelError) else summary(error))
    listed = "".join(f"\n  {form}: {cause}" for form, cause in faults.items())
    raise ModelError(
        f"{cannot} in any of these forms:{listed}\nIf it also takes values of each pair, give an"
        " example of each in link_attributes="
    )


def _require_pairwise(model: Model, graph: Graph, link: Link, z: Outputs) -> None:
    """Raise an error if a pair's score is seen to depend on more than its two nodes' outputs.

    The score must not depend on which rows the nodes have, or on the other pairs in the batch.
    """
    source, _, target = link.edge_type
    counts = {name: graph.nodes[name].count for name in (source, target)}
    # Collect the lengths that suggest that one of the model's tensors has a row for each node.
    # These are the node counts of the whole graph, of the link's node types together, and of each
    # type. Each count may also be larger by one, for a padding row.
    sizes = [graph.num_nodes, sum(counts.values())]
    sizes += [nodes.count for nodes in graph.nodes.values()]
    per_node_lengths = {size + padding for size in sizes for padding in (0, 1)}
    generator = torch.Generator().manual_seed(0)

    def scrambled(tensor: Tensor) -> Tensor:
        """Randomise one of the model's tensors if it may have a row for each node.

        The aim is to expose a decoder that reads such a tensor, such as a bias for each node. If
        the sample nodes all had the same bias, their scores would not show that the decoder reads
        it.
        """
        is_dense = tensor.layout == torch.strided
        if not is_dense or not tensor.dim() or len(tensor) not in per_node_lengths:
            return tensor
        if tensor.is_floating_point():
            return tensor + torch.rand(tensor.shape, generator=generator).to(tensor.dtype)
        return tensor[torch.randperm(len(tensor), generator=generator)]

    real_z = {name: z[name][: max(count, _MIN_ROWS)] for name, count in counts.items()}
    # The decoder is tested twice. The first test uses the model's real outputs, which can hide a
    # fault: they may all be alike, or so large that a sigmoid gives every pair the same score. The
    # second test therefore uses random outputs, each with a norm of about 1.
    random_z = {}
    for name, outputs in real_z.items():
        noise = torch.randn(outputs.shape, generator=generator).to(outputs.dtype)
        random_z[name] = noise / outputs[0].numel() ** 0.5
    _require_same_scores_apart(model, link, real_z)
    with model.altered(scrambled):
        _require_same_scores_apart(model, link, random_z)


def _require_same_scores_apart(model: Model, link: Link, z: Outputs) -> None:
    """Check that a pair's score does not depend on its batch or on its nodes' row numbers.

    The sample pairs are scored in one batch, and again in small batches with renumbered nodes.

    Raises:
        ModelError: The scores have the wrong shape, are random, or change when the pairs are scored
            in small batches.
    """
    z_src, z_dst, index = sample_pairs(link.edge_type, z)
    attributes = sample_attributes(link, z_src.device)
    together = score(model, link, z_src, z_dst, index, attributes)
    if together.dim() not in (1, 2) or len(together) != SAMPLE_PAIRS:
        raise ModelError(f"it gave shape {list(together.shape)} for {SAMPLE_PAIRS} pairs")
    if deviation(score(model, link, z_src, z_dst, index, attributes), together) > TOLERANCE:
        raise ModelError("it is random, as F.dropout is without training=self.training")
    for group in (slice(0, 1), slice(1, 4), slice(4, _MIN_ROWS)):
        sources, targets = index[:, group]
        positions = torch.arange(len(sources))
        moved_index = torch.stack([positions, positions.flip(0)])
        own = {name: values[group] for name, values in attributes.items()}
        apart = score(model, link, z_src[sources], z_dst[targets.flip(0)], moved_index, own)
        if deviation(apart, together[group]) > TOLERANCE:
            raise ModelError(
                "a pair's score depends on more than the outputs of its two ends, as with a bias"
                " for each node. Make that a column of the outputs"
            )
