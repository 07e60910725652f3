"""Every architecture is exact, alone or in a batch. Only those that are not local get `whole`."""

import copy

import numpy as np
import pytest
import torch

from tests.graphs import assert_exact
from tests.servers import Served
from tests.zoo import NODES, ZOO


def whole_graph_outputs(case, model, data):
    with torch.no_grad():
        return case.call(copy.deepcopy(model).eval(), data).numpy()


def expected_plan(name):
    return "whole" if ZOO[name].hops is None else "subgraph" if name == "by-hand" else "layered"


@pytest.mark.parametrize(
    ("name", "plan"),
    [(name, "auto") for name in ZOO]
    + [(name, "subgraph") for name in ZOO if expected_plan(name) == "layered"],
)
def test_answers_equal_the_whole_graphs(name, plan, device):
    case = ZOO[name]
    model, data = case.make()
    reference = whole_graph_outputs(case, model, data)
    rng = np.random.default_rng(0)
    singles = [[0], [1], [NODES - 1], *rng.integers(NODES, size=(12, 1))]
    # Drawn from few nodes, so that later batches mix cached neighbourhoods with new ones.
    batches = [rng.integers(60, size=size) for size in (2, 9, 30, 30, 30)]

    with Served(
        model, data, method=case.method, plan=plan, device=device, answer_cache=False
    ) as served:
        description = served.client.describe()
        assert description.hops == case.hops, description.plan_reason
        assert description.plan == (expected_plan(name) if plan == "auto" else plan)
        for ids in [*singles, *batches, np.arange(NODES)]:
            assert_exact(served.predict(ids), reference[ids])
