import asyncio

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest

from gnnserve_client import AsyncClient
from tests.gate import GatedServer
from tests.graphs import assert_exact
from tests.servers import Served, cli

IDS = [f'{row}, "é"' * (1 + row % 9) for row in range(400)]


@pytest.fixture(scope="module")
def paging(sage):
    with Served(*sage[:2], ids=IDS, classes=list("abc"), max_message_size="4KiB") as served:
        yield served


def export(served, path, *which):
    return cli("predict", *(which or ["--all"]), "--output", path, "--address", served.address)


def test_every_node_goes_to_parquet(sage, paging, tmp_path):
    assert "Wrote 400 nodes" in export(paging, tmp_path / "all.parquet").stdout
    assert pyarrow.parquet.ParquetFile(tmp_path / "all.parquet").num_row_groups > 5  # page by page
    table = pyarrow.parquet.read_table(tmp_path / "all.parquet").to_pydict()
    assert table["id"] == IDS
    assert table["label"] == ["abc"[best] for best in sage[2].argmax(axis=1)]
    assert_exact(np.array(table["outputs"]), sage[2])


@pytest.mark.parametrize(("which", "rows"), [([], slice(None)), (IDS[3:5], slice(3, 5))])
def test_a_csv_has_a_column_for_each_output(sage, paging, tmp_path, which, rows):
    export(paging, tmp_path / "some.csv", *which)
    table = pyarrow.csv.read_csv(tmp_path / "some.csv").to_pydict()
    assert table["id"] == IDS[rows]
    assert_exact(np.array([table[f"output_{at}"] for at in range(3)]).T, sage[2][rows])


@pytest.mark.parametrize(
    ("name", "message"), [("all.txt", ".parquet or .csv"), ("no/all.csv", "cannot write")]
)
def test_a_bad_output_path_is_refused(paging, tmp_path, name, message):
    assert message in export(paging, tmp_path / name).stderr


def test_an_export_that_fails_leaves_the_old_file(tmp_path):
    (tmp_path / "all.csv").write_text("yesterday's")
    with GatedServer(max_ids_per_call=8) as served:  # a later page holds the node that fails
        served.gate.released.set()
        assert export(served, tmp_path / "all.csv").returncode == 1
    assert [path.read_text() for path in tmp_path.iterdir()] == ["yesterday's"]


@pytest.mark.parametrize("ids", [None, list(range(1000, 600, -1))])
def test_the_async_client_pages_through_integer_ids(sage, ids):
    async def pages(address):
        async with AsyncClient(address) as client:
            return [page async for page in client.predict_all()]

    with Served(*sage[:2], ids=ids, max_ids_per_call=64) as served:
        found = asyncio.run(pages(served.address))
    assert [node for page in found for node in page.ids] == (ids or list(range(400)))
    assert_exact(np.concatenate([page.outputs for page in found]), sage[2])
