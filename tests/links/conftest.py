"""The fixtures that the tests of links share."""

import pytest
import torch

from tests import typed
from tests.links.recommender import (
    Recommender,
    serve,
)


@pytest.fixture(scope="module")
def shop():
    """A model, its graph, its outputs, and every (user, item) pair's score by each decoder."""
    torch.manual_seed(0)
    data = typed.shop_graph()
    model = Recommender(data.metadata()).eval()
    with torch.no_grad():
        z = model.encoder(data.x_dict, data.edge_index_dict)
        a, b = torch.broadcast_tensors(z["user"][:, None], z["item"][None])
        own = model.pairwise(a, b).squeeze(-1)
        scores = dict.fromkeys(["pairwise", "indexed", "stacked", "by_type"], own) | {
            "dot": (a * b).sum(dim=-1),
            "cosine": torch.cosine_similarity(a, b, dim=-1),
            "ratings": model.ratings(a, b),
        }
    return (
        model,
        data,
        {k: v.numpy() for k, v in z.items()},
        {k: v.numpy() for k, v in scores.items()},
    )


@pytest.fixture(scope="module")
def dot(shop):
    with serve(shop, "dot") as served:
        yield served
