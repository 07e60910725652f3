"""This module scores pairs of nodes from the nodes' outputs, which are called `z`, as in PyG."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import normalize

from gnnserve.graph.kernels import Array
from gnnserve.graph.store import EdgeType
from gnnserve.model.accuracy import Outputs
from gnnserve.model.dot_products import dot_products
from gnnserve.model.heads import Rows
from gnnserve.model.link import Link
from gnnserve.model.runner import Model
from gnnserve.model.signature import find_method, parameters_of

# A cosine divides each output by its norm. A norm below this value is raised to it, to avoid a
# division by zero, as in torch's `cosine_similarity`.
COSINE_EPSILON = 1e-8
SAMPLE_PAIRS = 23


def _dict_and_index(
    edge_type: EdgeType, z_src: Tensor, z_dst: Tensor, index: Tensor
) -> tuple[Outputs, Tensor]:
    if edge_type.source != edge_type.target:
        return {edge_type.source: z_src.clone(), edge_type.target: z_dst.clone()}, index.clone()
    z, index = _stacked_and_index(edge_type, z_src, z_dst, index)
    return {edge_type.source: z}, index


def _stacked_and_index(
    edge_type: EdgeType, z_src: Tensor, z_dst: Tensor, index: Tensor
) -> tuple[Tensor, Tensor]:
    return torch.cat([z_src, z_dst]), torch.stack([index[0], index[1] + len(z_src)])


def _ends_and_index(
    edge_type: EdgeType, z_src: Tensor, z_dst: Tensor, index: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return z_src.clone(), z_dst.clone(), index.clone()


def _gathered_ends(
    edge_type: EdgeType, z_src: Tensor, z_dst: Tensor, index: Tensor
) -> tuple[Tensor, Tensor]:
    return z_src[index[0]], z_dst[index[1]]


# A model's own link decoder may take its arguments in any of these *forms*. Each form maps to the
# function that makes the arguments for it. The arguments are copies, so a decoder that changes them
# in place does no harm.
FORMS: dict[str, Callable[[EdgeType, Tensor, Tensor, Tensor], tuple[Any, ...]]] = {
    "(z_dict, index)": _dict_and_index,
    "(z, index)": _stacked_and_index,
    "(z_src, z_dst, index)": _ends_and_index,
    "(z_src, z_dst)": _gathered_ends,
}


def link_rows(model: Model, node_type: str, rows: Rows) -> Rows:
    """Return the part of some nodes' outputs that links are scored from."""
    head = model.signature.link_head(node_type)
    return head.of(rows) if head else rows


def as_tensors(
    attributes: Mapping[str, Array], rows: Any, device: torch.device
) -> dict[str, Tensor]:
    """Return some rows of each of a caller's attributes, for `score` or `score_all`."""
    return {name: torch.from_numpy(values[rows]).to(device) for name, values in attributes.items()}


def find_decoder(model: Model, name: str) -> Callable[..., Any]:
    """Return the decoder that a `Link` names. A function may take the model before all else."""
    owner, _, method = name.partition(".")
    decoder = model.decoders.get(owner)
    if decoder is None:
        return find_method(model.module, name, "links")
    if isinstance(decoder, Module):
        return find_method(decoder, method or "forward", "links")
    takes_model = list(parameters_of(decoder))[:1] == ["model"]
    return partial(decoder, model.module) if takes_model else decoder


def score(
    model: Model,
    link: Link,
    z_src: Tensor,
    z_dst: Tensor,
    index: Tensor,
    attributes: Mapping[str, Tensor],
) -> Tensor:
    """Return a row of scores for each pair of `z_src[index[0]]` and `z_dst[index[1]]`.

    Each attribute has a row for each pair. If the decoder gives one score for each pair, the result
    has one dimension.
    """
    z_src, z_dst = _ends(model, link, z_src, z_dst)
    if link.form is None:
        return (_scaled(link, z_src)[index[0]] * _scaled(link, z_dst)[index[1]]).sum(dim=1)
    decoder = find_decoder(model, link.decoder)
    with model.evaluating(link.decoder):
        arguments = FORMS[link.form](link.edge_type, z_src, z_dst, index)
        if link.parameters:
            keywords = dict(zip(link.parameters, arguments, strict=True))
            keywords |= {name: values.clone() for name, values in attributes.items()}
            keywords.update([link.relation] if link.relation else [])
            scores: Tensor = decoder(**keywords)
        else:
            scores = decoder(*arguments)
    # A decoder that ends in `squeeze()` drops the dimension of the pairs if there is only one pair.
    if index.size(1) == 1 and scores.dim() < 2:
        scores = scores.reshape(1, -1)
    if scores.dim() == 2:
        scores = scores.squeeze(1)
    return scores.to(z_src)


def score_all(
    model: Model, link: Link, z_src: Tensor, z_dst: Tensor, attributes: Mapping[str, Tensor]
) -> Tensor:
    """Return the score of every source with every destination, as [destinations, sources].

    Each attribute has a row for each source.
    """
    if link.form is None:
        z_src, z_dst = _ends(model, link, z_src, z_dst)
        return dot_products(_scaled(link, z_dst), _scaled(link, z_src))
    sources = torch.arange(len(z_src), device=z_src.device)
    targets = torch.arange(len(z_dst), device=z_dst.device)
    index = torch.stack([sources.repeat(len(targets)), targets.repeat_interleave(len(sources))])
    by_pair = {name: values[index[0]] for name, values in attributes.items()}
    return score(model, link, z_src, z_dst, index, by_pair).reshape(len(targets), len(sources))


def sample_scores(model: Model, z: Outputs) -> dict[int, Tensor]:
    """Return each link's scores for its `sample_pairs`, by the link's position in the signature."""
    scores = {}
    for position, link in enumerate(model.signature.links):
        z_src, z_dst, index = sample_pairs(link.edge_type, z)
        attributes = sample_attributes(link, z_src.device)
        scores[position] = score(model, link, z_src, z_dst, index, attributes)
    return scores


def sample_attributes(link: Link, device: torch.device) -> dict[str, Tensor]:
    return {it.name: torch.from_numpy(it.sample(SAMPLE_PAIRS)).to(device) for it in link.attributes}


def sample_pairs(edge_type: EdgeType, z: Outputs) -> tuple[Tensor, Tensor, Tensor]:
    """Return `z_src`, `z_dst` and `index` for a few pairs that are the same each time.

    A bundle stores the scores of these pairs, to check its rebuilt model against. Choosing other
    pairs would therefore make existing bundles fail that check.
    """
    z_src = z[edge_type.source]
    z_dst = z[edge_type.target]
    steps = torch.arange(SAMPLE_PAIRS, device=z_src.device)
    sources = (3 * steps + 1) % len(z_src)
    targets = (7 * steps + 2) % len(z_dst)
    return z_src, z_dst, torch.stack([sources, targets])


def _ends(model: Model, link: Link, z_src: Tensor, z_dst: Tensor) -> tuple[Tensor, Tensor]:
    source, _, target = link.edge_type
    return link_rows(model, source, z_src), link_rows(model, target, z_dst)


def _scaled(link: Link, z: Tensor) -> Tensor:
    """Flatten each node's output, and scale it to unit length if the decoder is "cosine"."""
    z = z.reshape(len(z), -1)
    return normalize(z, eps=COSINE_EPSILON) if link.decoder == "cosine" else z
