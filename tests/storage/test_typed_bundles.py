import pytest
import torch

import gnnserve
from tests import typed
from tests.graphs import assert_exact
from tests.servers import ServedBundle


def assert_serves(bundle, reference):
    with ServedBundle(bundle) as served:
        assert served.client.describe().plan == "layered"
        for name, outputs in reference.items():
            assert_exact(served.predict(range(len(outputs)), node_type=name), outputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["to-hetero", "hetero-conv-one-type", "hgt", "tables"])
@pytest.mark.parametrize("from_checkpoint", [False, True])
def test_a_typed_model_is_rebuilt_from_its_graphs_metadata(name, from_checkpoint, tmp_path):
    case = typed.TYPED[name]
    model, data, reference = case.make()
    if from_checkpoint:
        torch.save(model.state_dict(), model := tmp_path / "weights.pt")
    options = {"build": case.build, "args": case.args, "expect": reference}
    assert_serves(gnnserve.pack(tmp_path / "bundle", model=model, data=data, **options), reference)


@pytest.mark.slow
def test_hgts_relations_keep_their_training_order(tmp_path):
    """It binds weights to relations by position, and strict loading notices no reordering."""
    model, data, reference = typed.TYPED["hgt"].make()
    nodes, edges = trained_with = data.metadata()
    assert edges != sorted(edges)
    options = {"model": model, "data": data, "build": typed.hgt}
    with pytest.raises(gnnserve.ModelError, match="rebuilt model's answers differ"):
        gnnserve.pack(tmp_path / "bundle", args={"metadata": (nodes, sorted(edges))}, **options)
    bundle = gnnserve.pack(tmp_path / "bundle", args={"metadata": trained_with}, **options)
    assert_serves(bundle, reference)
