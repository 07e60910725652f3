"""Ids and numbers: what is read as it stands, what is refused, and the option that settles it."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

import gnnserve
from gnnserve import DataError

NODES = "id,age\n1,30\n2,40\n7,50\n"


def ends(data, ids):
    return [(ids[source], ids[target]) for source, target in data.edge_index.T.tolist()]


def refusal(message):
    return pytest.raises(DataError, match=".*".join(map(re.escape, message.split("..."))))


@pytest.mark.parametrize("with_nodes", [True, False])
def test_ids_that_look_alike_stay_distinct(read, with_nodes):
    spelled = ["007", "7", "NA", "0E8", "0E0", str(2**53 + 1), str(2**53)]
    pairs = list(zip(spelled, spelled[1:] + spelled[:1], strict=True))
    edges = "source,target\n" + "".join(f"{source},{target}\n" for source, target in pairs)
    data, ids = read("\n".join(["id", *spelled]) if with_nodes else None, edges)
    assert ids == (spelled if with_nodes else sorted(spelled))
    assert ends(data, ids) == pairs


@pytest.mark.parametrize(
    ("spelled", "expected"),
    [
        (f"{2**53 + 1} {2**53} -4", [2**53 + 1, 2**53, -4]),
        (f"{2**63 - 1} {-(2**63)}", [2**63 - 1, -(2**63)]),
        *((f"1 2 {odd}", ["1", "2", odd]) for odd in (str(2**63), "03", "+3", "-0", "0x3", "3e0")),
    ],
)
def test_ids_are_integers_only_if_all_are_spelled_so(read, spelled, expected):
    assert read("id\n" + spelled.replace(" ", "\n"))[1] == expected


def test_the_account_says_which_id_made_them_text(read, capsys):
    read(None, "source,target\n1,2\n2,3\n3,4a\n")
    assert "edges.csv, line 4, column 'target': '4a' is not spelled as" in capsys.readouterr().err


def test_a_gap_among_integer_ends_is_asked_about(read):
    with refusal("edges.csv, line 2, column 'user': '-' is not spelled as an integer"):
        read(None, "user,friend\n-,-\n1,2\n2,3\n3,NA\n")
    assert read("id\n1\nNA\n", "1,NA\n")[1] == ["1", "NA"]


def test_id_kind_overrides_the_spelling(read):
    assert read("id\n1\n2\n", id_kind="text")[1] == ["1", "2"]
    data, ids = read("id\n007\n+8\n-09.0\n", "source,target\n7,08\n", id_kind="integer")
    assert (ids, ends(data, ids)) == ([7, 8, -9], [(7, 8)])
    with refusal("nodes.csv, line 3, column 'id': 'x' is not a 64-bit integer"):
        read("id\n1\nx\n", id_kind="integer")


def test_an_end_spelled_as_a_float_resolves_or_fails_by_line(read):
    assert ends(*read(NODES, "source,target\n1,7.0\n2.00,1\n")) == [(1, 7), (2, 1)]
    with refusal("edges.csv, line 2, column 'target': '7.0' is not an id...which has '7'"):
        read("id\nx\n7\n", "source,target\nx,7.0\n")
    with refusal("line 2, column 'source'...is not an id"):  # a float this large has lost digits
        read(f"id\n{2**53}\n", f"source,target\n{2**53}.0,{2**53}\n")
    with refusal(
        "edges.csv, line 3, column 'target': '7.0' is not spelled as an integer...id_kind="
    ):
        read(None, "source,target\n1,7\n1,7.0\n")
    assert read(None, "source,target\n1,7\n1,7.0\n", id_kind="integer")[1] == [1, 7]
    assert read(None, "source,target\n1,7\n1,7.0\n", id_kind="text")[1] == ["1", "7", "7.0"]


def test_an_unknown_end_fails_or_is_added_or_skipped(read, capsys):
    edges = "source,target,w\n1,2,0.5\n\n# note\n2,9,1.5\n8,7,2.5\n7,1,3.5\n"
    with refusal("edges.csv, line 5, column 'target': '9' is not an id in nodes.csv...\"skip\""):
        read(NODES, edges)

    data, ids = read(NODES, edges, weight="w", unknown_endpoints="skip")
    assert (ends(data, ids), data.edge_weight.tolist()) == ([(1, 2), (7, 1)], [0.5, 3.5])
    assert "2 edges with an unknown end" in capsys.readouterr().err

    with refusal("edges add 2 nodes with no features. Give nodes_fill=NUMBER"):
        read(NODES, edges, unknown_endpoints="add")
    data, ids = read(NODES, edges, unknown_endpoints="add", fill=-1)
    assert (ids, data.x.ravel().tolist()) == ([1, 2, 7, 8, 9], [30, 40, 50, -1, -1])
    assert ends(data, ids) == [(1, 2), (2, 9), (8, 7), (7, 1)]


def test_an_unknown_end_is_shown_beside_its_look_alike(read):
    with refusal(r"'Zoe\u0308' is not an id in nodes.csv...which has 'Zo\xeb'"):
        read("id\nZo\u00eb\n", "source,target\nZoe\u0308,Zo\u00eb\n")


@pytest.mark.parametrize("policy", ["fail", "add"])
def test_an_empty_end_is_no_node(read, policy):
    with refusal("edges.csv, line 3, column 'target': the target is empty"):
        read(NODES, "source,target\n1,2\n2,\n", unknown_endpoints=policy)


def test_a_repeated_id_fails_or_one_row_is_kept(read, tmp_path):
    nodes = "id,age,kind\na,1,x\nb,2,y\na,3,z\n"
    with refusal("nodes.csv, line 4, column 'id': the id 'a' is also on line 2...repeated_ids="):
        read(nodes)
    np.save(tmp_path / "more.npy", [10.0, 20.0, 30.0])
    for keep, x, y in (("first", [1, 10], 0), ("last", [3, 30], 2)):
        options = {"features": "age", "feature_matrix": "more.npy", "label": "kind"}
        data, ids = read(nodes, repeated_ids=keep, **options)
        assert (ids, data.x.tolist(), data.y.tolist()) == (["a", "b"], [x, [2, 20]], [y, 1])


@pytest.mark.parametrize("cell", ["", "n/a", "NaN", "inf", "#DIV/0!", "unknown"])
def test_a_gap_in_features_fails_or_is_filled(read, capsys, cell):
    nodes = f"id,a,b\n1,1,1\n2,2,{cell}\n3,3,3\n"
    with refusal("nodes.csv, line 3, column 'b': ...nodes_fill=NUMBER"):
        read(nodes)
    assert read(nodes, fill=-1)[0].x.tolist() == [[1, 1], [2, -1], [3, 3]]
    assert "1 cell, with -1" in capsys.readouterr().err


@pytest.mark.parametrize("cell", ["(3)", "3-", "\u22123", "3%", "about 3", "$3", "1,234.5", "1e39"])
def test_a_number_that_cannot_be_read_is_never_filled(read, cell):
    with refusal("nodes.csv, line 2, column 'b'"):
        read(f'id,b\n1,"{cell}"\n2,4\n', fill=0)


@pytest.mark.parametrize(
    ("nodes", "if_comma", "if_point"),
    [("id;a\n1;1,234\n", 1.234, 1234), ("id;a\n1;1.250\n", 1250, 1.25)],
)
def test_a_mark_before_three_digits_is_asked_about(read, nodes, if_comma, if_point):
    with refusal("nodes.csv, line 2, column 'a'...a thousands mark. Give nodes_decimal="):
        read(nodes)
    assert read(nodes, decimal=",")[0].x.item() == pytest.approx(if_comma)
    assert read(nodes, decimal=".")[0].x.item() == if_point


def test_a_table_has_one_decimal_mark(read):
    assert read("id;a\n1;1,250\n2;0,5\n")[0].x.tolist() == [[1.25], [0.5]]
    with refusal("line 3, column 'a': '1.200' cannot be read"):
        read("id;a\n1;0,5\n2;1.200\n")
    assert read("id;a\n1;1 234,5\n2;1.200\n", decimal=",")[0].x.tolist() == [[1234.5], [1200]]


def test_lists_and_booleans_are_features(read):
    neo4j = "n:ID,v:float[],ok:boolean,:LABEL\na,1;2.5,true,P\nb,3;4,FALSE,P\n"
    pandas = 'id,v,ok\na,"[1, 2.5]",True\nb,[3. 4.],False\n'
    for nodes in (neo4j, pandas):
        assert read(nodes)[0].x.tolist() == [[1, 2.5, 1], [3, 4, 0]]
    with refusal("line 3, column 'v': this list has 1 numbers, and those before it have 2"):
        read('id,v\na,"[1, 2]"\nb,[3]\n')
    assert read('id,v\na,\nb,"[3, 4]"\nc,[5 6]', fill=0)[0].x.tolist() == [[0, 0], [3, 4], [5, 6]]


def test_features_take_the_type_that_is_asked_for(read):
    nodes = f"id,a\n1,{2**24 + 1}\n"
    assert read(nodes)[0].x.dtype == torch.float32
    for name in ("int64", "float64"):
        x = read(nodes, dtype=name)[0].x
        assert (x.dtype, x.item()) == (getattr(torch, name), 2**24 + 1)
    with refusal("line 2, column 'a': int64 cannot hold '1.5'"):
        read("id,a\n1,1.5\n", dtype="int64")


@pytest.mark.slow
def test_a_fault_far_down_is_found_by_its_line(read):
    rows = [f'{row},"{row % 7}"' for row in range(200_000)]
    rows[3] = '3,"\n4"'
    rows[190_000] = "190000,oops"
    with refusal("nodes.csv, line 190003, column 'a': 'oops'"):
        read("id,a\n" + "\n".join(rows))


def test_parquet_keeps_its_types_and_names_the_row(tmp_path):
    def read(nodes, source=(), **options):
        pa.parquet.write_table(pa.table(nodes), tmp_path / "n")
        ends = pa.array(source, pa.float64())
        pa.parquet.write_table(pa.table({"src": ends, "dst": ends}), tmp_path / "e")
        return gnnserve.read_graph(nodes=tmp_path / "n", edges=tmp_path / "e", **options)

    assert read({"id": ["1", " 2"]})[1] == ["1", " 2"]
    assert ends(*read({"id": [5, 7]}, [7.0])) == [(7, 7)]
    for source, message in (([5.0, 7.5], "not an exact integer"), ([5.0, None], "is empty")):
        with refusal(f"e, row 2, column 'src': ...{message}"):
            read({"id": [5, 7]}, source)
    with refusal("n, row 2, column 'v': a number is missing"):
        read({"id": [5, 7], "v": [[1.0, 2.0], [3.0, None]]})
    with refusal("n, row 1, column 'v': it holds list"):
        read({"id": [5], "v": [[[1.0]]]}, features="v")


def test_a_pandas_index_in_parquet_is_the_first_column(tmp_path):
    (tmp_path / "e").write_text("from,to\n")
    ranged = {"kind": "range", "name": "person", "start": 101, "stop": 103, "step": 1}
    for index, stored in ((ranged, {}), ("person", {"person": [101, 102]})):
        metadata = {"pandas": json.dumps({"index_columns": [index]})}
        pa.parquet.write_table(
            pa.table({"age": [7, 3], **stored}, metadata=metadata), tmp_path / "n"
        )
        data, ids = gnnserve.read_graph(nodes=tmp_path / "n", edges=tmp_path / "e")
        assert (ids, data.x.tolist()) == ([101, 102], [[7], [3]])


def test_a_label_is_read_as_other_numbers_are(read):
    nodes = 'id,y\na,950\nb,"1,200"\n'
    with refusal("nodes.csv, line 3, column 'y'...a thousands mark"):
        read(nodes, label="y")
    assert read(nodes, label="y", decimal=".")[0].y.tolist() == [950, 1200]
    with refusal("line 3, column 'y': '2.5x' cannot be read"):
        read("id,y\na,1.5\nb,2.5x\nc,3\n", label="y")


@pytest.mark.parametrize(
    ("nodes", "x"),
    [
        ('id,v\n1,"0.5, -0.25, 1"\n2,"2, 0.75, 3"\n', [[0.5, -0.25, 1], [2, 0.75, 3]]),
        ("id\tv\n1\t0,1,0\n2\t1,0,0\n", [[0, 1, 0], [1, 0, 0]]),
        ('id,v\n1,"0.5,2"\n2,"1,5"\n', [[0.5, 2], [1, 5]]),
    ],
)
def test_lists_may_be_written_with_commas(read, nodes, x):
    assert read(nodes)[0].x.tolist() == x


def test_two_integers_with_a_comma_are_a_number_or_a_list(read):
    one_hot = 'id,v\n1,"1,0"\n2,"0,1"\n'
    with refusal('could be a number with a decimal comma, or a list of two...nodes_lists="v"'):
        read(one_hot)
    assert read(one_hot, nodes_lists="v")[0].x.tolist() == [[1, 0], [0, 1]]
    with pytest.warns(UserWarning, match="or a list of two"):
        assert read('id,v\n1,"1,5"\n2,"3,25"\n')[0].x.tolist() == [[1.5], [3.25]]


@pytest.mark.parametrize(
    ("nodes", "options", "attribute"),
    [
        ("id,t\n1,1500000001\n", {}, "x"),
        ('id,t\n1,"[1500000001]"\n', {}, "x"),
        ("id,t\n1,1500000001.5\n", {"label": "t"}, "y"),
        ("id\n1\n", {"feature_matrix": "times.npy"}, "x"),
        ("id\n1\n", {"feature_entries": "times.csv"}, "x"),
    ],
)
def test_a_time_is_never_rounded_in_silence(read, capsys, tmp_path, nodes, options, attribute):
    np.save("times.npy", [1500000001.0])
    (tmp_path / "times.csv").write_text("1,0,1500000001\n")
    with pytest.warns(UserWarning, match=r'float32 rounds 1500000001.*dtype="float64"'):
        read(nodes, **options)
    assert "float32 rounds" in capsys.readouterr().err
    assert int(read(nodes, dtype="float64", **options)[0][attribute].item()) == 1500000001


def test_a_last_row_of_sums_is_warned_of(read):
    with pytest.warns(UserWarning, match="line 5, column 'id': 'Summe' looks like a row of totals"):
        read("id,a,b\nx,1,0.5\ny,2,4\nz,4,1\nSumme,7,5.5\n")


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["1,0", "0,1"], {"label": "a"}, "could be a number with a decimal comma, or a list"),
        (["1,0,0", "0,1,0"], {"label": "a"}, "a label must be one name or number"),
        (["1,20,000", "2,50,500"], {}, "cannot be read as a number"),
        ([str(2**53 + 1), "1"], {"dtype": "int64"}, "cannot hold"),
    ],
)
def test_a_cell_is_never_read_as_another_number(read, cells, options, message):
    with refusal(message):
        read("id\ta\n" + "".join(f"{row}\t{cell}\n" for row, cell in enumerate(cells)), **options)


def test_lists_of_one_or_two_integers_are_warned_of(read):
    with pytest.warns(UserWarning, match="or a list of two"):
        assert read("id\ta\n0\t12,5\n1\t7\n")[0].x.tolist() == [[12.5], [7]]
