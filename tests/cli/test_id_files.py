import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from tests.graphs import assert_exact
from tests.servers import GNNSERVE, Served, cli
from tests.waiting import run

FORMULAS = ["=1+1", "+x", "-2+3", "@SUM(A1)", "\t=1", "'=1+1", "\uff1d1"]
MARKUP = ["[bold]x[/bold]", "[/oops]", ":smile:", "\x1b[2Jgone"]
IDS = [*FORMULAS, *MARKUP, "007", "7", "NA", "Zoë Müller", *(f"n{row}" for row in range(385))]


@pytest.fixture(scope="module")
def named(sage):
    with Served(*sage[:2], ids=IDS, classes=["=a", "=b", "=c"]) as served:
        yield served


def predict(served, *arguments, **options):
    return cli("predict", *arguments, "--address", served.address, **options)


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ("007\nZoë Müller\n\nNA\n007\n".encode(), []),
        ("n;ID\r\n1;007\r\n2;Zoë Müller\r\n3;NA\r\n4;007\r\n".encode("utf-16"), []),
        ("a,who\nx,007\nx,Zoë Müller\nx,NA\nx,007".encode("cp1252"), ["--id", "who"]),
    ],
)
def test_ids_are_read_as_pack_reads_them(sage, named, tmp_path, content, flags):
    (tmp_path / "ids").write_bytes(content)
    answer = json.loads(predict(named, "--ids-from", tmp_path / "ids", "--json", *flags).stdout)
    assert answer["ids"] == ["007", "Zoë Müller", "NA", "007"]
    assert_exact(np.array(answer["outputs"]), sage[2][[IDS.index(each) for each in answer["ids"]]])


@pytest.mark.slow
def test_integer_ids_come_from_parquet_or_a_pipe(sage_server, tmp_path):
    pa.parquet.write_table(pa.table({"user": [7.0, 3.0]}), tmp_path / "ids")
    command = *GNNSERVE, "predict", "--address", sage_server.address, "--json", "--ids-from"
    for path in (tmp_path / "ids", "/dev/stdin"):
        finished = run(*command, path, input="user\n7\n3.0\n")
        assert json.loads(finished.stdout)["ids"] == [7, 3]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id\n7\n\n400\n", "ids, line 4, column 'id': 1 id is not in the graph: 400"),
        ("id\n7\n007\n", "ids, line 3, column 'id': this graph has integer ids, and '007' is not"),
        ("id\n", "ids has no ids"),
    ],
)
def test_a_bad_id_is_found_by_its_line(sage_server, tmp_path, content, message):
    (tmp_path / "ids").write_text(content)
    assert message in predict(sage_server, "--ids-from", tmp_path / "ids").stderr


def test_a_csv_holds_no_formula_and_gives_its_ids_back(named, tmp_path):
    predict(named, "--all", "--output", tmp_path / "all.csv")
    with (tmp_path / "all.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["id"] for row in rows] == [f"'{each}" for each in FORMULAS] + IDS[len(FORMULAS) :]
    assert {row["label"] for row in rows} <= {"'=a", "'=b", "'=c"}
    assert any(float(row["output_0"]) < 0 for row in rows)

    predict(named, "--ids-from", tmp_path / "all.csv", "--output", tmp_path / "again.parquet")
    assert pa.parquet.read_table(tmp_path / "again.parquet")["id"].to_pylist() == IDS


def test_ids_are_not_markup_in_a_terminal(named, tmp_path):
    (tmp_path / "ids").write_text("\n".join(["id", *MARKUP]))
    shown = predict(named, "--ids-from", tmp_path / "ids").stdout
    assert [line.split()[0] for line in shown.splitlines()[1:]] == [*MARKUP[:3], repr(MARKUP[3])]
    (tmp_path / "ids").write_text("id,\x1b[31m\n[/x]\x1b[2J,1\n")
    for flags in ([], ["--id", "3"], ["--id", "nope"]):
        refused = predict(named, "--ids-from", tmp_path / "ids", *flags).stderr
        assert "error: " in refused
        assert "\x1b" not in refused
