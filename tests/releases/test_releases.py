"""What was written against a release, or stored with it, still works. `record.py` made each."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import gnnserve
from gnnserve_client import Change
from tests.graphs import assert_exact
from tests.postgres import execute
from tests.releases.surface import surface
from tests.servers import ServedBundle

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/surface.txt"))
TWO_MODELS = sorted(Path(__file__).parent.glob("*/two-models"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def assert_answers(served, release, which):
    for name, pairs in json.loads((release / "answers.json").read_text())[which].items():
        ids, outputs = map(list, zip(*pairs, strict=True))
        assert served.client.ids(name) == ids
        assert_exact(served.predict(ids, node_type=name), np.array(outputs))


def assert_goes_on(served, release):
    assert_answers(served, release, "changed")
    assert served.client.update(Change().add_nodes(["new"], [[1, 2]], node_type="user")) == 7
    # The log has been migrated, so it can store an offset and can be rewritten.
    assert served.client.update(Change(), source="queue", offset=5) == 8
    assert served.client.offsets() == {"queue": 5}
    served.client.erase(["new"], "user")
    assert_answers(served, release, "changed")


def test_this_version_has_been_recorded():
    assert gnnserve.__version__ in [folder.name for folder in RELEASES]


def test_no_public_name_has_gone(release):
    assert not set((release / "surface.txt").read_text().splitlines()) - set(surface())


def test_its_bundle_serves(release):
    with ServedBundle(release / "bundle") as served:
        assert_answers(served, release, "packed")


def test_its_state_folder_opens(release, tmp_path):
    state = shutil.copytree(release / "state", tmp_path / "state")
    with ServedBundle(release / "bundle", state_dir=state) as served:
        assert served.metric("gnnserve_uncompacted_changes") == 2
        assert_goes_on(served, release)


def test_its_log_in_postgresql_opens(release, database):
    execute(database, (release / "log.sql").read_text())
    with ServedBundle(release / "bundle", database=database) as served:
        assert_goes_on(served, release)


@pytest.mark.parametrize("folder", TWO_MODELS, ids=lambda folder: folder.parent.name)
def test_its_two_models_open(folder, tmp_path):
    answers = json.loads((folder / "answers.json").read_text())
    state = shutil.copytree(folder / "state", tmp_path / "state")
    with ServedBundle(folder / "default", models={"v2": folder / "v2"}, state_dir=state) as served:
        client = served.client
        assert client.offsets() == {"queue": 5}
        found = {
            "class": client.predict(range(10), model="v2", output="class").outputs,
            "edge": client.predict_edges(["new"], model="v2").outputs,
            "link": client.score_links([(9, 0)], attributes={"amount": 2}, model="v2").scores,
        }
    for name, rows in answers.items():
        assert_exact(found[name], np.array(rows))
