"""Folders of parts, sparse matrices, encodings, and the formats that are named but not read."""

import gzip
import json
import random
import warnings
from pathlib import Path

import networkx as nx
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import scipy.io
import scipy.sparse

import gnnserve
from tests.importing.test_cells import ends, refusal

MATRIX = np.array([[0, 2.5, 0, 0], [0, 0, 7, 0], [1, 0, 0, 0], [0, 0, 0, 0]])


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("parts").mkdir()


def write_part(name, columns, index=None):
    metadata = index and {"pandas": json.dumps({"index_columns": [index]})}
    Path("parts", name).parent.mkdir(exist_ok=True)
    pa.parquet.write_table(pa.table(columns, metadata=metadata), f"parts/{name}")


def range_index(start, stop):
    return {"kind": "range", "name": "id", "start": start, "stop": stop, "step": 1}


@pytest.mark.parametrize("form", ["parquet", "headers", "one header", "no header", "gzip"])
def test_parts_are_read_in_natural_order(form):
    for part in range(12):
        header = "src,dst\n" * {"one header": part == 0, "no header": False}.get(form, True)
        text = f"{header}{part + 5},{part + 6}\n".encode()
        if form == "parquet":
            write_part(f"part.{part}", {"src": [part + 5], "dst": [part + 6]})
        else:
            Path(f"parts/part.{part}").write_bytes(gzip.compress(text) if form == "gzip" else text)
    Path("parts/_SUCCESS").write_text("{}")
    Path("parts/.part.0.crc").write_bytes(b"crc\0")
    Path("parts/part.12").touch()
    assert ends(*gnnserve.read_graph(edges="parts")) == [(n, n + 1) for n in range(5, 17)]


def test_each_text_part_has_its_own_header_and_lines(read):
    Path("parts/0.csv").write_text("id,age\n")
    Path("parts/1.csv").write_text("id,age\n1,30\n")
    Path("parts/2.csv").write_text("age,id\n40,2\n", "utf-16")
    Path("edges.csv").write_text("1,2\n")
    data, ids = gnnserve.read_graph(nodes="parts", edges="edges.csv")
    assert (ids, data.x.tolist()) == ([1, 2], [[30], [40]])
    for text, message in (
        ("id,age\n3,5\n2,6\n", "3.csv, line 3...also on parts/2.csv, line 2"),
        ("src,dst\n3,5\n", "not parts of one table...parts/3.csv has 'src', 'dst'"),
    ):
        Path("parts/3.csv").write_text(text)
        with refusal(message):
            gnnserve.read_graph(nodes="parts", edges="edges.csv")


@pytest.mark.parametrize(
    ("ranges", "ids"),
    [([(10, 12), (50, 52)], [10, 11, 50, 51]), ([(10, 14), (10, 14)], [10, 11, 12, 13])],
)
def test_each_parquet_part_has_its_own_pandas_index(ranges, ids):
    Path("edges.csv").write_text("src,dst\n10,11\n")
    for part, bounds in enumerate(ranges):
        write_part(f"{part}.parquet", {"age": [1.0, 2.0]}, range_index(*bounds))
    assert gnnserve.read_graph(nodes="parts", edges="edges.csv")[1] == ids
    write_part("2.parquet", {"age": [1.0]}, range_index(0, 99))
    with refusal("but a pandas index 'id' of...reset_index"):
        gnnserve.read_graph(nodes="parts", edges="edges.csv")


def test_a_partitions_key_is_a_column():
    for year in (9, 10):
        write_part(f"year={year}/0.parquet", {"src": [year], "dst": [1]})
    assert gnnserve.read_graph(edges="parts", weight="year")[0].edge_weight.tolist() == [9, 10]


@pytest.mark.parametrize(
    ("parts", "options"),
    [
        ([":START_ID,:END_ID\n", "a,b\n", "c,d\n"], {}),
        (["src,dst\na,b\n", "c,d\n"], {}),
        (["who,whom\na,b\n", "whom,who\nd,c\n"], {"header": True}),
        (["Made today\n0,1\na,b\n", "c,d\n"], {"header": True, "skip_lines": 1}),
    ],
)
def test_the_first_text_part_gives_the_header(parts, options):
    for number, text in enumerate(parts):
        Path(f"parts/{number}").write_text(text)
    assert ends(*gnnserve.read_graph(edges="parts", **options)) == [("a", "b"), ("c", "d")]


def test_a_header_in_a_later_part_is_never_an_edge():
    Path("parts/a").write_text("1,2\n3,4\n")
    Path("parts/b").write_text("src,dst\n5,6\n")
    with refusal("not parts of one table"):
        gnnserve.read_graph(edges="parts")


def test_a_parquet_column_takes_a_type_that_holds_every_part():
    weights = [pa.array([None]), pa.array([3]), pa.array([0.5], "float32"), [1_700_000_001.0]]
    for part, weight in enumerate(weights):
        write_part(f"{part}.parquet", {"src": [1], "dst": [2], "w": weight})
    data, _ = gnnserve.read_graph(edges="parts", weight="w", fill=9, dtype="float64")
    assert data.edge_weight.tolist() == [9, 3, 0.5, 1_700_000_001]
    write_part("4.parquet", {"src": ["001"], "dst": [2], "w": [1.0]})
    with refusal("cannot read parts...src has incompatible types"):
        gnnserve.read_graph(edges="parts")


@pytest.mark.parametrize("form", ["parquet", "text"])
def test_sources_in_the_names_of_folders_are_warned_of(form):
    for user, item in (("007", "x"), ("008", "007")):
        write_part(f"user={user}/part", {"item": [item], "stars": [4.5]})
        if form == "text":
            Path(f"parts/user={user}/part").write_text(f"item,stars\n{item},4.5\n")
    with pytest.warns(UserWarning, match="split into folders by 'user'"):
        gnnserve.read_graph(edges="parts", weight="stars")
    graph = gnnserve.read_graph(edges="parts", source="user", target="item")
    assert ends(*graph) == [("007", "x"), ("008", "007")]


def test_a_delta_table_is_named():
    write_part("0.parquet", {"src": [1], "dst": [2]})
    Path("parts/_delta_log").mkdir()
    with refusal("parts is a Delta table...to_parquet"):
        gnnserve.read_graph(edges="parts")


@pytest.mark.parametrize("argument", ["graph", "edges"])
@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "mtx", "mtx.gz"])
def test_a_sparse_matrix_keeps_its_weights_and_isolated_nodes(form, argument):
    matrix = scipy.sparse.coo_array(MATRIX)
    is_npz = "mtx" not in form
    if form == "bsr":
        matrix = matrix.tobsr((2, 2))
    with Path("matrix").open("wb") as file:
        if is_npz:
            scipy.sparse.save_npz(file, matrix.asformat(form))
        else:
            scipy.io.mmwrite(file, matrix)
    if form == "mtx.gz":
        Path("matrix").write_bytes(gzip.compress(Path("matrix").read_bytes()))
    data, ids = gnnserve.read_graph(**{argument: "matrix"})
    assert ids == ([0, 1, 2, 3] if is_npz else [1, 2, 3, 4])
    found = scipy.sparse.coo_array((data.edge_weight, data.edge_index), (4, 4))
    assert found.toarray().tolist() == MATRIX.tolist()


def test_a_symmetric_matrix_has_both_directions_and_its_rows_are_the_nodes(read):
    matrix = "%%MatrixMarket matrix coordinate pattern symmetric\n% note\n3 3 1\n3 1\n"
    data, ids = read("id\nc\nb\na\n", matrix)
    assert (sorted(ends(data, ids)), data.edge_weight) == ([("a", "c"), ("c", "a")], None)
    with refusal("a Matrix Market matrix of shape [3, 3], but 2 nodes are listed"):
        read("id\nc\nb\n", matrix)
    with pytest.warns(UserWarning, match="sort that table by id"):
        read("id\n3\n1\n2\n", matrix)
    with refusal("cannot read the sparse matrix in edges.csv"):
        read(None, matrix.replace("3 1\n3 1", "3 1\n9 1"))


def test_the_size_line_of_a_matrix_market_file_is_never_an_edge(read):
    matrix = "%MatrixMarket matrix coordinate real general\n% note\n3 3 1\n3 1 0.5\n"
    with refusal("is Matrix Market...Add the second %"):
        read(None, matrix)
    for skip_lines in range(4):
        assert ends(*read(None, "%" + matrix, edges_skip_lines=skip_lines)) == [(3, 1)]


def test_a_matrix_that_is_not_square_joins_two_types_or_holds_features(read):
    scipy.sparse.save_npz("matrix.npz", scipy.sparse.csr_array(MATRIX[:2]))
    with refusal("shape [2, 4]...TOML"):
        gnnserve.read_graph("matrix.npz")
    Path("graph.toml").write_text(
        '[nodes.user]\n[nodes.item]\n[[edges]]\ntype = ["user", "buys", "item"]\n'
        'file = "matrix.npz"\n'
    )
    data, ids = gnnserve.read_graph("graph.toml")
    assert ids == {"user": [0, 1], "item": [0, 1, 2, 3]}
    assert data["buys"].edge_index.tolist() == [[0, 1], [1, 2]]
    data, _ = read(None, "src,dst\n0,1\n", feature_matrix="matrix.npz")
    assert data.x.tolist() == MATRIX[:2].tolist()


@pytest.mark.parametrize("argument", ["graph", "edges"])
@pytest.mark.parametrize(
    ("write", "name"),
    [
        (nx.write_gml, "GML...read_gml"),
        (nx.write_graphml, "GraphML...read_graphml"),
        (nx.write_pajek, "a Pajek file...read_pajek"),
        (lambda _, path: Path(path).write_text(json.dumps({"links": []}, indent=2)), "JSON"),
        (lambda _, path: Path(path).write_text("[[1, 2], [2, 3]]"), "JSON"),
        (lambda _, path: Path(path).write_text("version https://git-lfs\nsize 1"), "a Git LFS"),
        (lambda _, path: scipy.io.savemat(path, {"a": MATRIX}, False), "a MATLAB file...loadmat"),
    ],
)
def test_other_formats_are_named_with_their_conversion(write, name, argument):
    write(nx.path_graph(3), "file")
    with refusal(f"file is {name}"):
        gnnserve.read_graph(**{argument: "file"})


def test_the_advice_for_networkx_gives_the_graph(read):
    graph = nx.DiGraph([(1, 2, {"weight": 4}), (1, 3, {"weight": 5}), (3, 2, {"weight": 6})])
    nx.write_edgelist(graph, "file")
    with refusal("NetworkX...nx.write_edgelist(G, path, data=['weight'])"):
        gnnserve.read_graph(edges="file", weight=3)
    nx.write_edgelist(graph, "file", data=["weight"])
    assert gnnserve.read_graph(edges="file", weight=3)[0].edge_weight.tolist() == [4, 5, 6]
    nx.write_edgelist(graph, "file", data=False)
    assert ends(*gnnserve.read_graph(edges="file")) == list(graph.edges)


def test_one_file_of_nodes_and_edges_is_named(read):
    with refusal("line 3, column '_id'...APOC"):
        read("_id,_labels,_start,_end\n0,:P,,\n,,0,0\n")


def test_two_colons_part_cells_but_not_ids(read):
    movies = "1::Toy Story, The (1995)::Animation|Comedy\n2::Heat (1995)::Action\n"
    data, ids = read(movies, "1::2::5\n2::1::3\n", weight=3)
    assert (ends(data, ids), data.edge_weight.tolist()) == ([(1, 2), (2, 1)], [5, 3])
    genes = read("id\nGene::1\nGene::2\n", "Gene::1,Gene::2\n")
    assert ends(*genes) == [("Gene::1", "Gene::2")]


@pytest.mark.parametrize("rows_above", [0, 3000])
def test_text_that_is_not_unicode_is_shown_in_a_warning(read, rows_above):
    nodes = "id\n" + "".join(f"town{row}\n" for row in range(rows_above)) + "Łódź\n"
    with pytest.warns(UserWarning, match="not Unicode.*'£ódŸ'.*nodes_encoding=NAME.*cp1250"):
        assert read(nodes.encode("cp1250"))[1][-1] == "£ódŸ"
    with warnings.catch_warnings(action="error"):
        assert read(nodes.encode("cp1250"), nodes_encoding="cp1250")[1][-1] == "Łódź"
        assert read(nodes)[1][-1] == "Łódź"


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_short_and_odd_text_keeps_its_spelling(read, encoding):
    words = ["Zoë", "é", "£5", "½", "“x”", "ÄÖÜ", "ß", "©®", "a", "$%^", "x_y", "Alice"]
    if encoding != "cp1252":
        words += ["Łódź", "東京", "Люди", "😀"]
    for seed in range(40):
        rng = random.Random(seed)
        ids = rng.sample(words, rng.randint(1, 4))
        with warnings.catch_warnings(action="ignore"):
            assert read("\n".join(["id", *ids]).encode(encoding))[1] == ids


def test_a_stray_zero_byte_does_not_make_a_file_utf_16(read):
    assert read("id,note\n1,a\0b\n2,cd\n")[1] == [1, 2]


def test_many_comment_lines_may_stand_above_a_table_or_above_gml(read):
    comments = "# A note\r\n" * 100
    assert ends(*read(None, f"{comments}1 2\r\n".encode())) == [(1, 2)]
    with refusal("is GML"):
        read(None, f'{comments}Creator "igraph"\r\nVersion 1\r\ngraph\r\n[\r\n]\r\n'.encode())
