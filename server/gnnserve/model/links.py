"""Scores pairs of nodes from their outputs, which are here called z, as in PyG."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from gnnserve.graph.store import EdgeType
from gnnserve.model.accuracy import Outputs
from gnnserve.model.runner import Model
from gnnserve.model.signature import Link, find_method

COSINE_EPSILON = 1e-8  # the least that a norm counts as, as in torch's cosine_similarity
SAMPLE_PAIRS = 23


def _stacked(z_src: Tensor, z_dst: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    return torch.cat([z_src, z_dst]), torch.stack([index[0], index[1] + len(z_src)])


def _by_type(
    store_key: EdgeType, z_src: Tensor, z_dst: Tensor, index: Tensor
) -> tuple[Outputs, Tensor]:
    if store_key.source != store_key.target:
        return {store_key.source: z_src, store_key.target: z_dst}, index.clone()
    z, index = _stacked(z_src, z_dst, index)
    return {store_key.source: z}, index


# The arguments of each form of decoder. They are copies, so it may write to them.
FORMS: dict[str, Callable[[EdgeType, Tensor, Tensor, Tensor], tuple[Any, ...]]] = {
    "(z_dict, index)": lambda store_key, a, b, index: _by_type(
        store_key, a.clone(), b.clone(), index
    ),
    "(z, index)": lambda store_key, a, b, index: _stacked(a, b, index),
    "(z_src, z_dst, index)": lambda store_key, a, b, index: (a.clone(), b.clone(), index.clone()),
    "(z_src, z_dst)": lambda store_key, a, b, index: (a[index[0]], b[index[1]]),
}


def score(model: Model, link: Link, z_src: Tensor, z_dst: Tensor, index: Tensor) -> Tensor:
    """A row for each pair of z_src[index[0]] and z_dst[index[1]]. One column comes back flat."""
    if link.form is None:
        return (_scaled(link, z_src)[index[0]] * _scaled(link, z_dst)[index[1]]).sum(dim=1)
    decoder = find_method(model.module, link.decoder, "links")
    with model.evaluating(link.decoder):
        scores: Tensor = decoder(*FORMS[link.form](link.edge_type, z_src, z_dst, index))
    # A decoder that ends in squeeze() gives a lone pair no dimension of its own.
    scores = scores.reshape(1, -1) if index.size(1) == 1 and scores.dim() < 2 else scores
    return (scores.squeeze(1) if scores.dim() == 2 else scores).to(z_src)


def score_all(model: Model, link: Link, z_src: Tensor, z_dst: Tensor) -> Tensor:
    """Every pair's score: [sources, destinations]."""
    if link.form is None:
        return _scaled(link, z_src) @ _scaled(link, z_dst).T
    rows, columns = (torch.arange(len(z), device=z.device) for z in (z_src, z_dst))
    index = torch.stack([rows.repeat_interleave(len(columns)), columns.repeat(len(rows))])
    return score(model, link, z_src, z_dst, index).reshape(len(rows), len(columns))


def sample_scores(model: Model, z: Outputs) -> dict[int, Tensor]:
    """The scores of the same few pairs each time, by the link's position."""
    links = enumerate(model.signature.links)
    return {at: score(model, link, *sample_pairs(link.edge_type, z)) for at, link in links}


def sample_pairs(edge_type: EdgeType, z: Outputs) -> tuple[Tensor, Tensor, Tensor]:
    """Bundles store these pairs' scores, so which they are is part of the format."""
    ends = z[edge_type.source], z[edge_type.target]
    steps = torch.arange(SAMPLE_PAIRS, device=ends[0].device)
    return *ends, torch.stack([(3 * steps + 1) % len(ends[0]), (7 * steps + 2) % len(ends[1])])


def _scaled(link: Link, z: Tensor) -> Tensor:
    z = z.reshape(len(z), -1)
    return normalize(z, eps=COSINE_EPSILON) if link.decoder == "cosine" else z
