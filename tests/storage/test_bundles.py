import copy
import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch_geometric.nn import GCN, GMMConv, GraphSAGE

import gnnserve
from tests.graphs import FEATURES, assert_exact, directed_graph, oracle, with_edge_data
from tests.servers import ServedBundle
from tests.zoo import NODES, ZOO, EdgeFeatured

ZOO_FILE = Path(__file__).parents[1] / "zoo.py"
ARGS = {"in_channels": FEATURES, "hidden_channels": 8, "num_layers": 2, "out_channels": 3}


def pack(path, sage, **options):
    return gnnserve.pack(
        path, **{"model": sage[0], "data": sage[1], "build": GraphSAGE, "args": ARGS, **options}
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def from_the_zoo(name):
    return ZOO[name].build()


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "name",
    [
        "sage-batchnorm-jk",
        "sage-lazy",
        "gcn-3-layers-cached",
        "gcn-on-data",
        "gcn-on-matrix",
        "rgcn",
        "sequential",
        "integer-features",
        "table-by-n-id",
        "lightgcn",
        "edge-parameter",
    ],
)
def test_a_bundle_serves_the_trained_models_answers(name, tmp_path):
    case = ZOO[name]
    model, data = case.make()
    expect = case.call(copy.deepcopy(model).eval(), data).detach()
    options = {
        "build": from_the_zoo,
        "args": {"name": name},
        "method": case.method,
        "expect": expect,
    }
    bundle = gnnserve.pack(
        tmp_path / "bundle", model=model, data=data, include=[ZOO_FILE], **options
    )
    before = contents(bundle)
    with ServedBundle(bundle) as served:
        assert served.client.describe().hops == case.hops
        assert_exact(served.predict(range(NODES)), expect.numpy())
    assert contents(bundle) == before


def test_pack_leaves_the_model_the_data_and_the_generator_as_they_were(tmp_path):
    args = {**ARGS, "norm": "batch_norm", "dropout": 0.5, "cached": True}
    model, data = GCN(**args), directed_graph().update({"y": torch.zeros(400)})
    model.last_output = model(data.x, data.edge_index)  # part of an autograd graph
    data.x = data.x.double()
    state, fields, generator = (
        copy.deepcopy(model.state_dict()),
        data.clone(),
        torch.get_rng_state(),
    )
    cache = model.convs[0]._cached_edge_index

    gnnserve.pack(tmp_path / "bundle", model=model, data=data, build=GCN, args=args)

    assert all(layer.training for layer in model.modules())
    assert model.convs[0].cached
    assert model.convs[0]._cached_edge_index is cache
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    torch.testing.assert_close(data.to_dict(), fields.to_dict(), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"args": ARGS | {"act": "tanh"}}, "answers differ from the trained model's"),
        ({"args": ARGS | {"hidden_channels": 9}}, r"wrong shape: convs.0.lin_l.weight is \[8, 6\]"),
        ({"args": {}}, "failed with args {}: TypeError"),
        ({"args": ARGS | {"act": torch.relu}}, "args must be JSON"),
        ({"expect": torch.zeros(400, 3)}, "differ from expect"),
        ({"expect": torch.zeros(3)}, r"expect has shape \[3\]"),
        ({"build": nn.Linear(1, 1)}, "got an instance of Linear"),
        ({"build": "GraphSAGE"}, "must be 'file.py:name'"),
        ({"build": "nowhere.py:Net"}, "there is no file"),
        ({"build": "torch_geometric.nn:Nothing"}, "cannot import"),
    ],
)
def test_a_failed_pack_says_why_and_changes_nothing(sage, sage_bundle, tmp_path, options, message):
    shutil.copytree(sage_bundle, tmp_path / "old")
    before = contents(tmp_path), set(tmp_path.rglob("*"))
    for name in ("old", "new"):
        with pytest.raises(gnnserve.ModelError, match=message):
            pack(tmp_path / name, sage, **options)
    assert (contents(tmp_path), set(tmp_path.rglob("*"))) == before


def test_a_repack_replaces_the_bundle_under_a_running_server(sage, tmp_path):
    other = GraphSAGE(**ARGS)
    with ServedBundle(pack(tmp_path / "bundle", sage), plan="subgraph") as old:
        files = len(contents(tmp_path))
        with ServedBundle(pack(tmp_path / "bundle", sage, model=other)) as new:
            assert_exact(new.predict(range(400)), oracle(other, sage[1].x, sage[1].edge_index))
            assert new.client.describe().model_version != old.client.describe().model_version
        assert_exact(old.predict(range(400)), sage[2])
    assert len(contents(tmp_path)) == files


def test_the_model_version_is_a_hash_of_content(sage, tmp_path):
    manifests = [
        json.loads((pack(tmp_path / name, sage) / "manifest.json").read_text()) for name in "ab"
    ]
    assert manifests[0]["model"]["version"] == manifests[1]["model"]["version"]


def test_pack_replaces_nothing_but_a_bundle(sage, tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    for path in (tmp_path, tmp_path / "manifest.json"):
        with pytest.raises(gnnserve.BundleError, match="is not a bundle"):
            pack(path, sage)
    assert contents(tmp_path) == {tmp_path / "manifest.json": b"{}"}


def flip_a_bit(path):
    changed = bytearray(path.read_bytes())
    changed[-20] ^= 1
    path.write_bytes(changed)


@pytest.mark.parametrize(
    "damage",
    [flip_a_bit, lambda path: path.write_bytes(path.read_bytes()[:-9]), lambda path: path.unlink()],
    ids=["flipped", "truncated", "removed"],
)
def test_damage_to_any_file_is_refused_by_name(sage, tmp_path, damage):
    bundle = pack(
        tmp_path / "bundle",
        sage,
        build=lambda: GraphSAGE(**ARGS),
        args=None,
        ids=list(map(str, range(400))),
    )
    assert {path.suffix for path in contents(bundle)} == {".json", ".npy", ".py", ".safetensors"}
    for path, original in contents(bundle).items():
        damage(path)
        with pytest.raises(gnnserve.BundleError, match=str(path)):
            ServedBundle(bundle)
        path.write_bytes(original)


def test_a_newer_format_is_refused(sage_bundle, tmp_path):
    manifest = shutil.copytree(sage_bundle, tmp_path / "bundle") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 9}))
    with pytest.raises(gnnserve.BundleError, match=r"manifest.json has format version 9.*Upgrade"):
        ServedBundle(manifest.parent)


def test_loading_notices_that_a_library_has_changed(sage_bundle, monkeypatch):
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x.abs())
    with pytest.raises(gnnserve.BundleError, match="answers differ from the trained model's"):
        ServedBundle(sage_bundle)


BESIDE_WEIGHTS = {
    "optimizer": {"state": {0: {"step": torch.ones(1)}}, "param_groups": [{"lr": 0.1}]},
    "best": np.float64(0.8),
    "losses": np.ones(3, np.float32),
    "folder": Path("runs"),
    "nothing": {},
}


class Holder(nn.Module):
    """Its submodule is really called `model`, as Lightning's prefix is."""

    def __init__(self):
        super().__init__()
        self.model = GraphSAGE(**ARGS)

    def forward(self, x, edge_index):
        return self.model(x, edge_index)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        safetensors.torch.save_file,
        lambda state, path: torch.save({"epoch": 3, "model_state_dict": state}, path),
        lambda state, path: torch.save(
            {"state_dict": {f"model.{k}": v for k, v in state.items()}}, path
        ),
        lambda state, path: torch.save({f"module.{k}": v for k, v in state.items()}, path),
        lambda state, path: torch.save(
            {k.replace("convs", "_orig_mod.convs"): v for k, v in state.items()}, path
        ),
        lambda state, path: torch.save({"run": {"gnn": state}, **BESIDE_WEIGHTS}, path),
    ],
    ids=["plain", "safetensors", "wrapped", "lightning", "ddp", "compiled-in-mid-key", "nested"],
)
def test_a_checkpoint_can_stand_for_the_model(sage, tmp_path, save):
    save(
        {f"model.{key}": value for key, value in sage[0].state_dict().items()}, tmp_path / "weights"
    )
    bundle = pack(tmp_path / "bundle", sage, model=tmp_path / "weights", build=Holder, args=None)
    with ServedBundle(bundle) as served:
        assert_exact(served.predict(range(400)), sage[2])


def test_a_key_picks_among_several_sets_of_weights(sage, tmp_path):
    state = sage[0].state_dict()
    teacher = {key: value + 1 for key, value in state.items()}
    lightning = {"loss.weight": torch.ones(3), **{f"net.{k}": v for k, v in state.items()}}
    for saved, key in (
        ({"teacher": teacher, "student": state}, "student"),
        ({"state_dict": lightning, "epoch": 1}, "state_dict.net"),
    ):
        torch.save(saved, weights := tmp_path / "weights")
        with pytest.raises(gnnserve.ModelError, match=r"(?s)unexpected: .*weights_key"):
            pack(tmp_path / "bundle", sage, model=weights)
        with pytest.raises(gnnserve.ModelError, match=f"only under .*'{key}"):
            pack(tmp_path / "bundle", sage, model=weights, weights_key="pupil")
        pack(tmp_path / "bundle", sage, model=weights, weights_key=key, expect=sage[2])


def lazy_gmm():
    return EdgeFeatured(GMMConv(-1, 4, dim=3, kernel_size=2))


def test_building_a_lazy_layer_does_not_reset_its_weights(tmp_path):
    model, data = lazy_gmm(), with_edge_data(directed_graph(), "edge_attr")
    reference = model(data.x, data.edge_index, data.edge_attr).detach().numpy()
    torch.save(model.state_dict(), tmp_path / "weights")
    bundle = gnnserve.pack(
        tmp_path / "bundle", model=tmp_path / "weights", data=data, build=lazy_gmm
    )
    with ServedBundle(bundle) as served:
        assert_exact(served.predict(range(400)), reference)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (
            lambda model: {
                k.replace("lin_r", "lin_root"): v for k, v in model.state_dict().items()
            },
            r"missing: convs.0.lin_r.weight.*\n.*unexpected: convs.0.lin_root",
        ),
        (lambda model: nn.Linear(1, 1), "pickled torch.nn.modules.linear.Linear"),
        (lambda model: [1, 2], "holds no state dict"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(sage, tmp_path, saved, message):
    torch.save(saved(sage[0]), tmp_path / "weights")
    with pytest.raises(gnnserve.ModelError, match=message):
        pack(tmp_path / "bundle", sage, model=tmp_path / "weights")


def test_a_repack_that_fails_at_any_sync_leaves_a_bundle(sage, tmp_path, monkeypatch):
    def fsync(descriptor):
        if os.path.samestat(os.fstat(descriptor), bundle.stat()) and next(syncs):
            raise OSError(errno.EIO, "the disk has failed")

    bundle = pack(tmp_path / "bundle", sage)
    monkeypatch.setattr(os, "fsync", fsync)
    for fails in ([True], [False, True]):  # before the manifest is replaced, and after
        syncs = iter(fails)
        with pytest.raises(gnnserve.BundleError, match="the disk has failed"):
            pack(bundle, sage)
        assert torch.equal(gnnserve.load_graph(bundle)[0].x, sage[1].x)
