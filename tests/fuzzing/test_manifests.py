"""A damaged manifest is refused, or the bundle still gives the same outputs."""

import hashlib
import json
import shutil
from collections import Counter

import numpy as np
import pytest

import gnnserve
from gnnserve.storage.bundle import load_bundle
from tests import typed
from tests.fuzzing.mutating import mutate_bytes, mutate_json, seeded
from tests.graphs import assert_exact


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    data = typed.shop_graph()
    model = typed.sage(data.metadata()).eval()
    outputs = {k: v.detach().numpy() for k, v in model(data.x_dict, data.edge_index_dict).items()}
    ids = {"item": [f"item-{row}" for row in range(170)], "shop": range(10, 18)}
    path = tmp_path_factory.mktemp("packed") / "bundle"
    return gnnserve.pack(
        path, model=model, data=data, build=typed.sage, ids=ids, links="dot"
    ), outputs


def damaged_bytes(manifest, rng):
    return mutate_bytes(json.dumps(manifest, indent=2).encode(), rng)


def damaged_and_sealed_again(manifest, rng):
    """As by a program that edits bundles, or a fault before the checksum was taken."""
    changed = mutate_json({k: v for k, v in manifest.items() if k != "sha256"}, rng)
    seal = hashlib.sha256(json.dumps(changed).encode()).hexdigest()
    return json.dumps(changed | {"sha256": seal}).encode()


@pytest.mark.slow
@pytest.mark.parametrize("damage", [damaged_bytes, damaged_and_sealed_again])
def test_every_outcome_is_right_or_a_refusal(packed, tmp_path, damage):
    file = shutil.copytree(packed[0], tmp_path / "bundle") / "manifest.json"
    manifest, outcomes = json.loads(file.read_text()), Counter()
    for _seed, rng in seeded(250):
        file.write_bytes(damage(manifest, rng))
        try:
            fit = load_bundle(file.parent).bound
        except gnnserve.BundleError as error:
            assert str(file.parent) in str(error)
            outcomes["refused"] += 1
            continue
        for name, outputs in fit.model.run_on(fit.graph).items():
            assert_exact(outputs.numpy(), packed[1][name])
        for nodes in fit.graph.nodes.values():
            rows = np.arange(nodes.count)
            assert nodes.ids.rows(nodes.ids.of(rows)).tolist() == rows.tolist()
        outcomes["loaded"] += 1
    assert outcomes["refused"] > 100
    assert outcomes["loaded"]
