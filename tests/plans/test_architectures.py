"""Every architecture is exact: alone, in a batch, and as its graph changes."""

import copy
import itertools
from functools import partial

import numpy as np
import pytest
import torch

from tests.graphs import assert_exact
from tests.live.mirror import assert_follows_changes
from tests.servers import Served
from tests.zoo import NODES, ZOO, sorted_by_target


def whole_graph_outputs(case, model, data):
    with torch.no_grad():
        return case.call(copy.deepcopy(model).eval(), data).numpy()


def outputs_after_changes(case, model, mirror):
    model, data = copy.deepcopy(model).eval(), mirror.data()
    for layer in model.modules():
        vars(layer).update({name: None for name in vars(layer) if name.startswith("_cached")})
        if getattr(layer, "num_embeddings", 0) == NODES:
            layer.weight.data = layer.weight.data[mirror.packed_rows()]
    with torch.no_grad():
        return {
            "node": case.call(
                model, case.prepare(data) if case.prepare is sorted_by_target else data
            )
        }


def expected_plan(name, set_up):
    if ZOO[name].hops is None:
        return "whole"
    needs_compiling = name == "by-hand" and set_up == "not-compiled"
    return "subgraph" if needs_compiling else SET_UPS[set_up].get("plan", "layered")


NOT_COMPILED = {"gcn-on-matrix", "sage-on-matrix", "cheb", "symmetrised", "gcn-by-tutorial"}

# With the output cache, a change must find all that it touches. Without, every batch is computed.
SET_UPS = {
    "default": {},
    "uncached": {"answer_cache": False},
    "subgraph": {"plan": "subgraph"},
    "not-compiled": {"compile": False},
    "subgraph-not-compiled": {"plan": "subgraph", "compile": False},
}
QUICK = {"gcn", "by-hand", "graph-norm"}  # These get one plan each, and run in `make test`.


def cases():
    for name, set_up, device in itertools.product(ZOO, SET_UPS, ("cpu", "cuda")):
        if set_up not in ("default", "uncached") and ZOO[name].hops is None:
            continue
        if set_up in ("uncached", "subgraph-not-compiled") and device == "cuda" and name != "gcn":
            continue
        is_variation = set_up != "default" and (device == "cuda" or set_up == "uncached")
        if is_variation and name not in QUICK and list(ZOO).index(name) % 3:
            continue  # Every third architecture is enough for these, and keeps CI short.
        marks = [pytest.mark.gpu] if device == "cuda" else []
        if name not in QUICK or ("not-compiled" in set_up and device == "cuda"):
            marks.append(pytest.mark.slow)
        yield pytest.param(name, set_up, device, marks=marks)


@pytest.mark.parametrize(("name", "set_up", "device"), list(cases()))
def test_answers_equal_the_whole_graphs(name, set_up, device, tmp_path):
    case = ZOO[name]
    model, data = case.make()
    reference = whole_graph_outputs(case, model, data)
    rng = np.random.default_rng(0)
    singles = [[0], [1], [NODES - 1], *rng.integers(NODES, size=(12, 1))]
    # Drawn from few nodes, so that later batches mix cached neighbourhoods with new ones.
    batches = [rng.integers(60, size=size) for size in (2, 9, 30, 30, 30)]

    options = {"method": case.method, "device": device, "state_dir": tmp_path}
    with Served(model, data, **options, **SET_UPS[set_up]) as served:
        description = served.client.describe()
        assert description.hops == case.hops, description.plan_reason
        assert description.plan == expected_plan(name, set_up)
        can_compile = case.hops is not None and name not in NOT_COMPILED
        assert description.compiled == (can_compile and "not-compiled" not in set_up)
        for ids in [*singles, *batches, np.arange(NODES)]:
            assert_exact(served.predict(ids), reference[ids])
        assert_follows_changes(served, data, partial(outputs_after_changes, case, model))
