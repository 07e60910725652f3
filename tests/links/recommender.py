"""A model with decoders of every form, and how to serve it and check its rankings."""

import numpy as np
import torch
from torch import nn
from torch_geometric.nn import Linear as LazyLinear

from tests import typed
from tests.graphs import assert_exact
from tests.servers import Served
from tests.typed import BUYS, COUNTS

ITEMS = [f"item-{row}" for row in range(COUNTS["item"])]


class Recommender(nn.Module):
    """It has a decoder of each form, and some that cannot be served."""

    def __init__(self, metadata):
        super().__init__()
        self.encoder = typed.sage(metadata, out=4)
        self.hidden, self.out = LazyLinear(-1, 6), nn.Linear(6, 1)
        self.bias = nn.Parameter((torch.arange(COUNTS["user"]) == 200).float())

    def pairwise(self, z_src, z_dst):
        return self.out(self.hidden(torch.cat([z_src, z_dst], dim=-1)).tanh())

    def indexed(self, z_src, z_dst, index):
        return self.pairwise(z_src[index[0]], z_dst[index[1]]).squeeze()

    def stacked(self, z, index):
        return self.indexed(z, z, index)

    def by_type(self, z_dict, index):
        return self.indexed(z_dict["user"], z_dict["item"], index)

    def ratings(self, z_src, z_dst):
        return self.hidden(torch.cat([z_src, z_dst], dim=-1))

    def by_position(self, z_src, z_dst, index):
        return self.indexed(z_src, z_dst, index) + self.bias[index[0]]

    def dropping(self, z_src, z_dst):
        return self.pairwise(nn.functional.dropout(z_src), z_dst)

    def over_the_batch(self, z_src, z_dst):
        return self.pairwise(z_src, z_dst).softmax(dim=0)


def serve(shop, links, **options):
    return Served(*shop[:2], method="encoder", links=links, ids={"item": ITEMS}, **options)


def named(pairs):
    return [(user, ITEMS[item]) for user, item in pairs]


def assert_ranks(top, scores, k):
    """`scores` has a row for each source, with -inf for what is left out."""
    best = -np.sort(-scores)[:, :k]
    assert top.scores.shape[0] == len(top.ids) == len(scores)
    for ids, found, row, wanted in zip(top.ids, top.scores, scores, best, strict=True):
        wanted = wanted[wanted > -np.inf]
        assert len(set(ids)) == len(ids) == len(wanted)
        assert_exact(found[: len(ids)], wanted)
        assert_exact(row[[ITEMS.index(each) for each in ids]], wanted)
        assert np.isnan(found[len(ids) :]).all()


def without_purchases(shop, decoder):
    scores = shop[3][decoder].copy()
    scores[tuple(shop[1][BUYS].edge_index)] = -np.inf
    return scores
