"""The metrics count the labels and the scores that callers get."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

from tests.servers import Served


class Same(torch.nn.Module):
    def forward(self, x):
        return x * 1


def served_labels(served):
    samples = [it for it in served.samples() if it.name == "gnnserve_served_labels_total"]
    return {sample.labels["label"]: sample.value for sample in samples if sample.value}


def assert_histogram(served, name, values, bound):
    assert served.metric(f"{name}_bucket", le="+Inf") == len(values)
    assert served.metric(f"{name}_bucket", le=str(bound)) == (np.array(values) <= bound).sum()


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("width", "options"),
    [
        (3, {"classes": ["a", "b", "c"]}),
        (3, {"activation": "sigmoid"}),
        (1, {"activation": "sigmoid", "classes": ["no", "yes"]}),
        (3, {"probabilities": True}),
    ],
    ids=str,
)
def test_they_agree_with_the_sdk(width, options):
    x = torch.randn(300, width, generator=torch.Generator().manual_seed(0))
    x = x.softmax(1) if options.get("probabilities") else x
    with Served(Same(), Data(x=x), **options) as served:
        list(served.client.predict_all())  # An export is not counted, and nor is an unknown id.
        labels, ranked = [], []
        for first in range(0, 300, 3):
            prediction = served.client.predict([-1, *range(first, first + 3)], missing="nan")
            labels += [str(it) for label in prediction.labels[1:] for it in np.ravel(label)]
            ranked += prediction.top_k(2)[1:]
        assert served_labels(served) == Counter(labels)
        numbers = [dict(row)["yes"] if width == 1 else row[0][1] for row in ranked]
        assert_histogram(served, "gnnserve_served_probability", numbers, 0.6)
        assert served.metric("gnnserve_served_probability_sum") == pytest.approx(sum(numbers))


def test_a_large_call_counts_every_label_and_samples_the_probabilities():
    sure, unsure = [9.0, 0.0], [0.0, 0.1]
    with Served(Same(), Data(x=torch.tensor([sure] * 75 + [unsure] * 25))) as served:
        served.predict(range(100))
        assert served_labels(served) == {"0": 75, "1": 25}
        assert_histogram(served, "gnnserve_served_probability", [1.0] * 75 + [0.52] * 25, 0.6)


def test_the_labels_are_bounded():
    with Served(Same(), Data(x=torch.eye(100).repeat(3, 1)), probabilities=False) as served:
        served.predict(range(100))
        assert served_labels(served) == dict.fromkeys(map(str, range(64)), 1) | {"other": 36}


def test_raw_numbers_and_link_scores():
    x = torch.linspace(-3, 3, 300)[:, None]
    with Served(Same(), Data(x=x), links="dot") as served:
        scores = served.client.score_links([(0, 299), (5, 6)]).scores.tolist()
        assert_histogram(served, "gnnserve_served_score", scores, 0.0)
        outputs = served.predict([1, 200]).ravel().tolist()
        assert_histogram(served, "gnnserve_served_score", scores + outputs, 0.0)
        assert served.metric("gnnserve_served_score_bucket", le="+Inf", type="node,to,node") == 2
