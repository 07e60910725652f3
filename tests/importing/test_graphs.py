"""What is made of tables once read: mirrors, labels, types, and features from elsewhere."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.transforms import ToUndirected

import gnnserve
from tests.importing.test_cells import ends, refusal


@pytest.mark.slow
@given(st.lists(st.tuples(*[st.integers(0, 3)] * 2, st.sampled_from("pq")), min_size=1))
def test_mirroring_adds_only_the_reverses_that_are_lacking(tmp_path_factory, edges):
    path = tmp_path_factory.getbasetemp() / "mirrored.csv"
    path.write_text(
        "from,to,r,w\n" + "".join(f"{s},{t},{r},{w}\n" for w, (s, t, r) in enumerate(edges))
    )
    data, ids = gnnserve.read_graph(edges=path, edge_type_column="r", weight="w", undirected=True)
    found = [(*p, data.relations[r]) for p, r in zip(ends(data, ids), data.edge_type, strict=True)]
    assert found[: len(edges)] == edges
    assert Counter(found) == Counter(edges) | Counter((t, s, r) for s, t, r in edges)
    for (source, target, relation), weight in list(zip(found, data.edge_weight, strict=True))[
        len(edges) :
    ]:
        assert edges[int(weight)] == (target, source, relation)

    plain, _ = gnnserve.read_graph(edges=path, weight="w")
    merged, _ = gnnserve.read_graph(edges=path, weight="w", undirected=True, merge_edges=True)
    expected = ToUndirected()(plain)
    assert torch.equal(merged.edge_index, expected.edge_index)
    assert torch.equal(merged.edge_weight, expected.edge_weight)


def test_nothing_is_mirrored_or_merged_unasked(read):
    data, ids = read(None, "to,from,a,b\n2,10,1,2\n2,10,3,4\n2,2,5,6\n", edge_features="b,a")
    assert (ids, ends(data, ids)) == ([2, 10], [(10, 2), (10, 2), (2, 2)])
    assert data.edge_attr.tolist() == [[2, 1], [4, 3], [6, 5]]


@pytest.mark.parametrize(
    ("cells", "y", "classes"),
    [
        (["dog", "", "cat"], [1, -1, 0], ["cat", "dog"]),
        (["5", "", "2.0"], [5, -1, 2], None),
        (["0.5", "1", "2"], [0.5, 1, 2], None),
    ],
)
def test_a_label_makes_y(read, cells, y, classes):
    data, _ = read("id,kind\n" + "".join(f"{i},{c}\n" for i, c in enumerate(cells)), label="kind")
    assert (data.y.tolist(), data.get("classes"), data.x) == (y, classes, None)


@pytest.mark.parametrize(
    ("saved", "dtype"),
    [(np.float64, torch.float32), (np.int32, torch.int64), (np.bool_, torch.float32)],
)
def test_a_matrix_adds_features_and_integers_stay_integers(read, saved, dtype):
    np.save("x.npy", np.asfortranarray(np.eye(3, 2, dtype=saved)))
    data, ids = read(None, "0,1\n", feature_matrix="x.npy")
    assert (ids, data.x.dtype, data.x.tolist()) == ([0, 1, 2], dtype, np.eye(3, 2).tolist())
    data, _ = read("id,a\nx,5\ny,6\nz,7\n", feature_matrix="x.npy", features="a")
    assert data.x.tolist() == [[5, 1, 0], [6, 0, 1], [7, 0, 0]]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (np.ones((3, 2)), "x.npy has 3 rows, but nodes.csv has 2"),
        (np.array([[1, 2], [np.nan, 4]]), "x.npy, row 1, column 0...nodes_fill="),
        (np.array([{}, {}]), "x.npy is not a whole .npy array of numbers"),
        (np.array(["a", "b"]), "not numbers"),
        (np.ones((2, 2, 2)), "not the shape [2, 2, 2]"),
    ],
)
def test_a_bad_matrix_is_refused(read, saved, message):
    np.save("x.npy", saved)
    with refusal(message):
        read("id\n1\n2\n", feature_matrix="x.npy")


def test_entries_make_a_dense_matrix(read, tmp_path):
    (tmp_path / "entries").write_text("count,who,word\n5,b,2\n1,b,2\n3,c,0\n")
    expected = [[0, 0, 0], [0, 0, 6], [3, 0, 0]]
    for nodes in ("id\na\nb\nc\n", None):
        data, ids = read(nodes, "from,to\nc,a\n", feature_entries="entries")
        assert (ids, data.x.tolist()) == (["a", "b", "c"], expected)
    with refusal("entries, line 4, column 'who': 'c' is not a node"):
        read("id\na\nb\n", feature_entries="entries")
    for number, message in ((-1, "line 1, column 2: -1 is not a feature's"), (2**31 - 1, "need")):
        (tmp_path / "entries").write_text(f"0,{number}\n")
        with refusal(message):
            read("\n".join(map(str, range(999))), feature_entries="entries")


def test_columns_split_a_graph_into_types(read):
    nodes = "~id,~label,age:int,price:double\n1,user,30,\n2,item,,9.5\n3,user,40,\n4,tag,,\n"
    edges = "~from,~to,~label,stars:int\n3,2,buys,5\n2,4,has,\n1,3,knows,\n1,2,buys,4\n"
    options = {"node_type_column": "~label", "edge_type_column": "~label", "weight": "stars"}
    data, ids = read(nodes, edges, **options)
    assert ids == {"item": [2], "tag": [4], "user": [1, 3]}
    assert {k: v.tolist() for k, v in data.x_dict.items()} == {
        "item": [[9.5]],
        "user": [[30], [40]],
    }
    assert {k: v.tolist() for k, v in data.edge_index_dict.items()} == {
        ("item", "has", "tag"): [[0], [0]],
        ("user", "buys", "item"): [[1, 0], [0, 0]],
        ("user", "knows", "user"): [[0], [1]],
    }
    assert [each.tolist() for each in data.edge_weight_dict.values()] == [[5, 4]]
    with refusal("nodes.csv, line 4, column 'age:int': a number is missing"):
        read(nodes.replace("40", ""), edges, **options)


SHOP = """
undirected = true

[nodes.user]
file = "tables/users.csv"
[nodes.item]

[[edges]]
type = ["user", "buys", "item"]
file = "tables/buys.tsv"
weight = "stars"

[[edges]]
type = ["user", "knows", "user"]
file = "tables/knows.csv"
undirected = false
"""


@pytest.fixture
def shop(tmp_path):
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables/users.csv").write_text("id,age\n2,30\n1,40\n")
    (tmp_path / "tables/buys.tsv").write_text("item_id\tuser\tstars\n9\t1\t5\n1\t2\t3\n")
    (tmp_path / "tables/knows.csv").write_text("1,2\n")

    def read(described, **options):
        (tmp_path / "shop.toml").write_text(described)
        return gnnserve.read_graph(tmp_path / "shop.toml", **options)

    return read


def test_a_toml_file_describes_a_typed_graph(shop, capsys):
    data, ids = shop(SHOP)
    assert "user, buys, item: 2 edges" in capsys.readouterr().err
    assert ids == {"user": [2, 1], "item": [1, 9]}
    assert (data["user"].x.tolist(), data["item"].num_nodes) == ([[30], [40]], 2)
    assert [(k, v.tolist()) for k, v in data.edge_index_dict.items()] == [
        (("user", "buys", "item"), [[1, 0], [1, 0]]),
        (("user", "knows", "user"), [[1], [0]]),
        (("item", "rev_buys", "user"), [[1, 0], [1, 0]]),
    ]
    assert data["rev_buys"].edge_weight.tolist() == [5, 3]
    assert len(shop(SHOP, undirected=False)[0].edge_types) == 2


def test_a_toml_file_can_hold_the_options_of_a_plain_graph(shop):
    data, ids = shop('nodes = "tables/users.csv"\nedges = "tables/knows.csv"\nundirected = true')
    assert ends(data, ids) == [(1, 2), (2, 1)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("weight =", "wieght =", r"wieght under \[\[edges\]\] number 1 in .*: is it weight"),
        ("[nodes.item]", "", r"there is no \[nodes.item\]"),
        ('"knows", "user"', '"buys", "item"', "number 2 in .* repeats an earlier type"),
        ('"user", "buys", "item"', '"buys"', "needs type = "),
        ("= true", "= maybe", r"not valid TOML: .*line 2"),
        ("buys.tsv", "gone.tsv", "cannot read .*gone.tsv: No such file"),
        (
            '"knows", "user"]',
            '"knows", "user"]\nsource = 7',
            r"source under \[\[edges\]\] number 2",
        ),
        (SHOP, "", r"needs a \[nodes.NAME\] table"),
    ],
)
def test_a_bad_description_is_refused(shop, old, new, message):
    with pytest.raises(gnnserve.GnnServeError, match=message):
        shop(SHOP.replace(old, new))
