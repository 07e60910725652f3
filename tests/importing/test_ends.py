"""The default ends are checked against the cells, and each message's advice gives the graph."""

import ast
import random
import re
import warnings

import numpy as np
import pytest
import scipy.sparse

import gnnserve
from gnnserve import DataError
from tests.importing.test_cells import ends, refusal

# These few edges join 40 nodes, so their two columns share most of their ids.
EDGES = [tuple(random.Random(seed).sample(range(100, 140), 2)) for seed in range(120)]


def rows(cells, header="", delimiter=","):
    lines = [delimiter.join(map(str, row)) for row in cells]
    return "\n".join([header, *lines] if header else lines) + "\n"


def advised(message, *names):
    """Return the first value that a message gives to each of the named options."""
    pattern = r'\b{}=("[^"]*"|\w+)'
    return {name: ast.literal_eval(re.search(pattern.format(name), message)[1]) for name in names}


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("payment_id,from_account,to_account,amount", lambda n, s, t: (n, s, t, 9.5)),
        ("day,senderAccount,receiverAccount", lambda n, s, t: (n % 7, s, t)),
        ("account_to,account_from,amount", lambda n, s, t: (t, s, n)),
        ("payer,payee,stars", lambda n, s, t: (s, t, n % 5)),
        ("", lambda n, s, t: (s, t, n % 5, 1_500_000_000 + n)),
    ],
)
def test_ends_that_headings_or_cells_confirm_are_read_without_a_warning(read, header, row):
    with warnings.catch_warnings(action="error"):
        graph = read(None, rows((row(n, *edge) for n, edge in enumerate(EDGES)), header))
    assert ends(*graph) == EDGES


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("offer_id,job,candidate,score", lambda n, s, t: (n, s, t, 0.5)),
        ("", lambda n, s, t: (n, s, t)),
        ("", lambda n, s, t: (1000 + n // 3 * 20, s, t)),
        ("", lambda n, s, t: (s, n % 4, t)),
        ("", lambda n, s, t: (f"2024-01-{1 + n % 28:02}", s, t)),
        ("", lambda n, s, t: (n / 7, s, t)),
        ("key,step,to_bank,from_bank", lambda n, s, t: (n, n // 50, t, s)),
    ],
)
def test_a_contradicted_default_is_refused_with_the_right_ends(read, header, row):
    table = rows((row(n, *edge) for n, edge in enumerate(EDGES)), header)
    with pytest.raises(DataError, match="does not say which columns hold the ends") as refused:
        read(None, table)
    assert ends(*read(None, table, **advised(str(refused.value), "source", "target"))) == EDGES


@pytest.mark.parametrize("header", ["order_id,customer_id,product_id", "n,party1,party2"])
def test_headings_of_one_kind_contradict_the_default(read, header):
    orders = [(n, 100 + n % 7, 200 + n % 5) for n in range(30)]
    with pytest.raises(DataError, match="does not say which columns hold the ends") as refused:
        read(None, rows(orders, header))
    graph = read(None, rows(orders, header), **advised(str(refused.value), "source", "target"))
    assert ends(*graph) == [order[1:] for order in orders]


@pytest.mark.parametrize(
    "header", ["", "user_id,item_id,item_rating", "user,item,rating", "customer,product,quantity"]
)
@pytest.mark.parametrize("users", [3, 6, 50])
def test_a_doubtful_default_is_kept_with_a_warning(read, capsys, header, users):
    rng = random.Random(users)
    ratings = [(rng.randint(1, users), rng.randint(101, 130), rng.randint(1, 5)) for _ in range(60)]
    with pytest.warns(UserWarning, match="leaves doubt which columns hold the ends"):
        assert ends(*read(None, rows(ratings, header))) == [rating[:2] for rating in ratings]
    assert "Warning: edges.csv leaves doubt" in capsys.readouterr().err
    with warnings.catch_warnings(action="error"):
        read(None, rows(ratings, header), source=1, target=2)


def test_the_header_that_pandas_gives_two_unnamed_columns_is_warned_of(read):
    with pytest.warns(UserWarning, match="line 1 was read as a row.*edges_header=True"):
        assert ends(*read(None, "0,1\n5,6\n")) == [(0, 1), (5, 6)]
    assert ends(*read(None, "0,1\n5,6\n", edges_header=True)) == [(5, 6)]


@pytest.mark.parametrize("header", ["", "h\tr\tt"])
@pytest.mark.parametrize("name", ["entity{}".format, int])
def test_triples_are_edges_with_relations(read, header, name):
    triples = [(name(s), ["is_a", "near"][s % 2], name(t)) for s, t in EDGES]
    data, ids = read(None, rows(triples, header, "\t"), edges_header=bool(header))
    relations = [data.relations[number] for number in data.edge_type]
    assert [(s, r, t) for (s, t), r in zip(ends(data, ids), relations, strict=True)] == triples


@pytest.mark.parametrize("size", [3, 6, 300])
@pytest.mark.parametrize("form", ["binary", "dense", "symmetric", "labelled"])
def test_an_adjacency_matrix_is_refused_and_can_be_converted(read, size, form):
    matrix = np.roll(np.eye(size, dtype=int), 1, axis=1)
    if form == "dense":
        matrix = np.random.default_rng(0).integers(1, 99, (size, size)) * (1 - np.eye(size))
    if form == "symmetric":
        matrix = 7 * (matrix + matrix.T)
    table = rows(matrix.tolist())
    if form == "labelled":
        names = [f"n{node}" for node in range(size)]
        table = rows(zip(names, *matrix.T, strict=True), ",".join(["name", *names]))
    with refusal("looks like an adjacency matrix...save_npz"):
        read(None, table)
    scipy.sparse.save_npz("matrix.npz", scipy.sparse.coo_array(matrix))
    data, _ = gnnserve.read_graph(edges="matrix.npz")
    assert data.edge_index.tolist() == np.stack(matrix.nonzero()).tolist()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (rows([n, (n + 1) % 6, (n + 2) % 6, (n + 3) % 6] for n in range(6)), "adjacency list"),
        (rows((range(n, 2 * n + 2) for n in range(9)), delimiter=" "), "adjacency list"),
        ("1 2\n2 3\n3 1 2\n4 1\n5 1\n", "adjacency list"),
        ("1\t2,3\n2\t1,3\n3\t1,2\n", "adjacency list"),
        ('id,friends\n1,"[2, 3]"\n2,[3]\n', "adjacency list"),
        ("src,dst\na,b;c\nb,a;c\nc,a\n", "adjacency list"),
        ("0: 1\n1: 2\n2: 0\n", "adjacency list"),
        ("src,dst\n1,2 # first\n2,3\n", "'2 # first' does not look like an id"),
        ('src\tdst\n"Heroes\tb\nc\td\nAlbum"\te\n', "does not look like an id"),
        (",0,1,2,3,4\n0,5,6,7,8,9\n1,6,7,8,9,5\n", "an edge in each column"),
    ],
)
def test_other_shapes_are_named(read, table, message):
    with refusal(message):
        read(None, table)


def test_a_small_square_table_of_edges_is_no_matrix(read):
    assert ends(*read(None, "1 2 3\n2 3 1\n3 1 2\n")) == [(1, 2), (2, 3), (3, 1)]


def test_ends_that_count_from_1_get_advice_that_keeps_the_features_in_place(read):
    features = "0.5,1.5\n2.5,3.5\n4.5,5.5\n"
    with pytest.raises(DataError, match="If the edges count from 1") as refused:
        read(features, "1,2\n2,3\n", row_ids=True)
    assert "unknown_endpoints" not in str(refused.value)
    advice = advised(str(refused.value), "first_id")
    data, ids = read(features, "1,2\n2,3\n", row_ids=True, **advice)
    assert (ids, data.edge_index.tolist()) == ([1, 2, 3], [[0, 1], [1, 2]])
    with pytest.warns(UserWarning, match="no edge names node 0.*first_id=1"):
        assert read(features, "1,2\n", row_ids=True)[1] == [0, 1, 2]


def test_id_spaces_are_node_types(read, tmp_path):
    cooks = "key:ID(Cook),age:int\n1,30\n2,40\n"
    makes = ":START_ID(Cook),:END_ID(Dish)\n1,1\n2,1\n2,7\n"
    with refusal("column ':END_ID(Dish)'...among those of 'Cook'...node type...TOML"):
        read(cooks, makes)
    (tmp_path / "graph.toml").write_text(
        '[nodes.Cook]\nfile = "nodes.csv"\n[nodes.Dish]\n'
        '[[edges]]\ntype = ["Cook", "to", "Dish"]\nfile = "edges.csv"\n'
    )
    for data, ids in (gnnserve.read_graph("graph.toml"), read(None, makes)):
        assert ids == {"Cook": [1, 2], "Dish": [1, 7]}
        assert data["Cook", "to", "Dish"].edge_index.tolist() == [[0, 1, 1], [0, 0, 1]]
    data, ids = read(None, makes, source=2, target=1)
    assert (ids, data.edge_types) == ({"Dish": [1, 7], "Cook": [1, 2]}, [("Dish", "to", "Cook")])
