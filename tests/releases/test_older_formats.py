"""Bundles and a state folder in the formats that no recorded release has."""

import shutil
from pathlib import Path

import numpy as np

from gnnserve_client import Change
from tests.graphs import assert_exact
from tests.servers import ServedBundle

OLDER = Path(__file__).with_name("older")


def test_a_bundle_of_version_1_still_serves():
    with ServedBundle(OLDER / "bundle-1") as served:
        prediction = served.client.predict(["c", "f"])
    assert_exact(prediction.outputs, np.array([[-0.014099, -0.055068], [0.934800, -0.390378]]))
    assert prediction.labels == ["no", "no"]


def test_a_bundle_of_version_2_still_serves_and_takes_changes():
    purchase = Change().add_edges(["cy"], [20], edge_type="buys", undirected=True)
    with ServedBundle(OLDER / "bundle-2") as served:
        assert_exact(served.client.score_links([("cy", 20)], "buys").scores, np.array([0.4212]))
        outputs = served.predict(["cy"], node_type="user", assuming=purchase)
    assert_exact(outputs, np.array([[0.489137, 0.385661]]))


def test_a_state_folder_of_version_1_still_opens(tmp_path):
    state = shutil.copytree(OLDER / "state-1", tmp_path / "state")
    purchase = Change().add_edges(["cy"], [20], edge_type="buys", undirected=True)
    with ServedBundle(OLDER / "bundle-2", state_dir=state) as served:
        assert served.client.ids("user") == ["bo", "cy", "di"]
        assert served.client.update(purchase, "purchase") == 3
        assert_exact(served.predict(["cy"], node_type="user"), np.array([[0.489137, 0.385661]]))




def test_a_bundle_of_version_4_still_serves_and_takes_keys(tmp_path):
    with ServedBundle(OLDER / "bundle-4", state_dir=tmp_path) as served:
        served.client.update(Change().add_edges(["a", "a"], ["d", "d"], keys=[1, 2]))
        served.client.update(Change().remove_edges_by_key([1]))
        assert_exact(served.predict(["d"]), np.array([[-0.0322, -0.0935]]))
