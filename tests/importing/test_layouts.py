"""Where a table starts, what parts its cells, and which column is which."""

import gzip

import pytest

from gnnserve import ConfigError
from tests.importing.test_cells import ends, refusal


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "edges",
    [
        "1,2\n2,3",
        "  1   2\n  2\t3 \n",
        "1 2 {}\n2 3 {}\n",
        "sep=;\nfrom;to\n1;2\n2;3\n",
        "dst,src\n2,1\n3,2\n",
        "# About this graph\n# ToNodeId\tFromNodeId\n2\t1\n3\t2\n",
        "#target,source\n2,1\n3,2\n",
        "#made by hand\n1,2\n2,3\n",
        "% sym unweighted\n% 2 3 3\n1 2\n2 3\n",
        ",user,friend\n0,1,2\n1,2,3\n",
        ",0,1\n0,1,2\n1,2,3\n",
        "id,parent_id,weight\n1,2,5\n2,3,7\n",
        "transaction_id,sender,receiver\n8,1,2\n9,2,3\n",
        '"a" "b"\n"1" 1 2\n"2" 2 3\n',
        "1 2 {'weight': 2, 'color': 'r'}\n2 3 {}\n",
        "~id,~from,~to,~label\n8,1,2,x\n9,2,3,x\n",
        "_id,_start,_end,_type\n8,1,2,x\n9,2,3,x\n",
        "Friends,,\nExported,2024-01-02,\n,,\nuser,friend,since\n1,2,2020\n2,3,2021\n",
        "Friends, by year\n\nuser;friend;share\n1;2;0,5\n2;3;0,25\n",
        "source,target\n1,2,\n2,3,\n",
        "source,target,\n1,2\n2,3\n",
    ],
)
@pytest.mark.parametrize("nodes", [None, "id\n1\n2\n3\n"])
def test_edge_lists_as_tools_write_them(read, nodes, edges):
    assert ends(*read(nodes, edges)) == [(1, 2), (2, 3)]


@pytest.mark.parametrize(
    "nodes",
    [
        "id,0,1\na,0.5,1\nb,1.5,2\n",
        ",0,1\na,0.5,1\nb,1.5,2\n",
        ",id,p,q\n0,a,0.5,1\n1,b,1.5,2\n",
        "p,note,q,Node ID\n0.5,x,1,a\n1.5,y,2,b\n",
        "#,p,q\na,0.5,1\nb,1.5,2\n",
        "Who,Sizes,\nid,p,q\na,0.5,1\nb,1.5,2\n",
        'id,"p\n(cm)",q,unused\na,0.5,1,\nb,1.5,2,\n',
        "a 0.5 1\nb 1.5 2\n",
    ],
)
def test_node_tables_as_tools_write_them(read, nodes):
    data, ids = read(nodes)
    assert (ids, data.x.tolist()) == (["a", "b"], [[0.5, 1], [1.5, 2]])


def test_a_first_edge_from_0_to_1_is_no_header(read):
    for edges in ("0,1\n2,3\n", "0 1 {}\n2 3 {}\n", "0,1,likes\n2,3,likes\n"):
        assert ends(*read(None, edges)) == [(0, 1), (2, 3)]


def test_one_column_of_names_keeps_its_spaces(read):
    assert read("name\nWes Studi\nCCH Pounder\n")[1] == ["Wes Studi", "CCH Pounder"]


def test_ids_tell_a_header_from_a_row_of_text(read):
    people = "id\nann\nbob\n"
    for nodes, edges in ((people, "ann,bob\n"), (people, "who,whom\nann,bob\n")):
        assert ends(*read(nodes, edges)) == [("ann", "bob")]
    assert ends(*read(None, "ann,bob\nbob,cy\n")) == [("ann", "bob"), ("bob", "cy")]


@pytest.mark.parametrize(
    ("edges", "message", "option", "expected"),
    [
        ("a,b\nc,d\n", "line 1: 'a', 'b' could be a header...", {"header": True}, ["cd"]),
        ("who,what,0\na,b,2\nc,d,1\n", "could be a header", {"header": True}, ["ab", "cd"]),
        ("0,1,2\na,b,0.5\nb,c,0.7\n", "could be a header", {"header": True}, ["ab", "bc"]),
        ("Made,2024\na,b\n1,2\n2,3\n", "line 2: this looks", {"skip_lines": 1}, [(1, 2), (2, 3)]),
        (
            "n,a,b\n0,x,y\n1,y,x\n",
            "does not say which",
            {"source": "a", "target": "b"},
            ["xy", "yx"],
        ),
        (
            "1 0 3 2\n0 2 1 3\n",
            "an edge in each column",
            {"source": 1, "target": 2},
            [(1, 0), (0, 2)],
        ),
        ("a -> b\nb -> c\n", "source=1 and target=3", {"target": 3}, ["ab", "bc"]),
        (
            "1.00e+00 1e+05\n",
            "is not spelled as an integer",
            {"id_kind": "integer"},
            [(1, 100_000)],
        ),
        ("a,b\nc,d\n", "or edges_header=False", {"header": False}, ["ab", "cd"]),
        (
            "a;b,1\nc;a,2\n",
            'delimiter="semicolon" or',
            {"delimiter": ","},
            [("a;b", "1"), ("c;a", "2")],
        ),
        ("from,to\na,b\n#c,d\n", "line 3: '#c' could start a comment", {"comments": True}, ["ab"]),
        ("from,to\n#c,d\n", "edges_comments=False", {"comments": False}, [("#c", "d")]),
        (
            'from,to\n"a,b\nc,d\n',
            "line 2: a quote is not closed",
            {"quotes": False},
            [('"a', "b"), "cd"],
        ),
        ('from,to\n"a" x,b\n', "edges_quotes=False", {"quotes": False}, [('"a" x', "b")]),
        (
            "by,me\nfrom,to\na,b\n",
            "line 2: this looks like the header...skip_lines=1",
            {"skip_lines": 1},
            ["ab"],
        ),
        (
            "Title\n1,2\n2,3\n",
            "line 1: 'Title' has 1 cell...skip_lines=1",
            {"skip_lines": 1},
            [(1, 2), (2, 3)],
        ),
        (
            "from,to\na,b\nfrom,to\n",
            "line 3: it repeats the header",
            {"skip_lines": 1, "header": False},
            ["ab", ("from", "to")],
        ),
        (
            "src,dst,from,to\na,b,c,d\n",
            "several columns...source=COLUMN",
            {"source": 3, "target": 4},
            ["cd"],
        ),
        (
            "from,to\nЃ,b\n".encode("cp1251"),
            "line 2: it is not UTF-8...edges_encoding=NAME",
            {"encoding": "cp1251"},
            [("Ѓ", "b")],
        ),
    ],
)
def test_what_is_ambiguous_is_asked_about(read, edges, message, option, expected):
    with refusal(message):
        read(None, edges)
    assert ends(*read(None, edges, **option)) == list(map(tuple, expected))


@pytest.mark.parametrize(
    ("nodes", "message", "option", "expected"),
    [
        ("0.5,1.5\n2.5,3.5\n", "'2.5' looks like a feature", {"row_ids": True}, [0, 1]),
        ("id,a\nx,1\nTotal,1\n", "line 3...a row of totals", {"id_kind": "text"}, ["x", "Total"]),
        ("title,movie_id\nUp,4\n", "is unclear: 'title', 'movie_id'", {"id": "Movie_ID"}, [4]),
        (",paper,f\n0,7,0.5\n1,9,0.5\n", "is unclear: 1, 'paper'", {"id": "paper"}, [7, 9]),
        ("paper,0,1\n5,.1,.2\n6,.3,.4\n", "could be a header", {"nodes_header": True}, [5, 6]),
        ("word,0,1,2\nup,5,5,6\n", "could be a header", {"nodes_header": True}, ["up"]),
    ],
)
def test_doubtful_nodes_are_asked_about(read, nodes, message, option, expected):
    with refusal(message):
        read(nodes)
    assert read(nodes, **option)[1] == expected


def test_an_empty_row_keeps_its_number_when_rows_are_ids(read):
    data, _ = read("a,b\n1,2\n,\n3,4\n", row_ids=True, fill=0)
    assert data.x.tolist() == [[1, 2], [0, 0], [3, 4]]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("", "nodes.csv is empty"),
        ("id,a\n", "nodes.csv has no rows"),
        ("id,a\n1,2\n3\n4,5\n", "nodes.csv, line 3: '3' has 1 cell, but the table has 2"),
        ("id,a\n1,2\n3,4,5\n6,7\n8,9\n", "nodes.csv, line 3: '3,4,5' has 3 cells"),
        ("id,a\n1,2\n,4\n", "nodes.csv, line 3, column 'id': the id is empty"),
        ("\ufeffid,a\n1,2\n\ufeffid,a\n3,4\n", "nodes.csv, line 3: it repeats the header"),
        ("id,a\n,kg\n1,2\n2,3\n", "nodes.csv, line 2, column 'id'"),
        ("id\nÁ\n".encode() + "ü\n".encode("cp1252"), "nodes.csv, line 3: it is not UTF-8"),
        ("id\nx\n".encode("utf-16")[:-1], "nodes.csv...is not UTF-16"),
        (gzip.compress(b"id\n" + b"1\n" * 99, mtime=0)[:-12], "cannot read nodes.csv"),
        (b"PK\x03\x04 a workbook", "nodes.csv is a zip archive"),
        (b"PAR1\x15 cut short", "cannot read nodes.csv"),
        ('{"1": [2]}', "nodes.csv is JSON"),
    ],
)
def test_a_broken_table_is_refused(read, nodes, message):
    with refusal(message):
        read(nodes)


@pytest.mark.parametrize(
    ("options", "x"),
    [
        ({}, [1, 2, 3, 4]),
        ({"features": ["G ", "f_1"]}, [4, 1]),
        ({"features": "f_*"}, [1, 2, 3]),
        ({"features": "f_2..f_3,2"}, [2, 3, 1]),
        ({"features": "4..-2"}, [3, 4]),
        ({"ignore": "f_2", "label": "g"}, [1, 3]),
    ],
)
def test_columns_are_selected_by_name_number_range_or_pattern(read, options, x):
    assert read("id,f_1,f_2,f_3,g:int,note\n7,1,2,3,4,hi\n", **options)[0].x.tolist() == [x]


def test_a_column_that_is_not_there_is_refused(read):
    with refusal("features asks for column 'age' of nodes.csv, but its columns are 'id', 'a'"):
        read("id,a\n1,2\n", features="age")
    with refusal("its columns are 1 to 2"):
        read("id,a\n1,2\n", id=0)
    with refusal("columns 2 and 3 both have that name"):
        read("id,a,a\n1,2,3\n", features="a")


def test_the_account_lists_what_was_used_and_left_out(read, capsys):
    nodes = "People\nid;name;age\n1;Zoë;3,5\n# gone\n2;Al;4\n".encode("cp1252")
    read(nodes, "1 2 0.5\n", undirected=True)
    assert capsys.readouterr().err.splitlines() == [
        "2 nodes with integer ids",
        "  file         nodes.csv: semicolon-separated, Windows-1252, header on line 2,"
        " 1 title line passed over, 1 comment line passed over",
        "  ids          column 'id'",
        "  x            [2, 1] float32, from column 'age'",
        "  left out     column 'name'",
        "2 edges",
        "  file         edges.csv: space-separated, UTF-8, no header",
        "  ends         from column 1 to column 2",
        "  left out     column 3",
        "  mirrored     1 reverse edge added",
        "Warning: nodes.csv is not Unicode, and was read as Windows-1252. If 'Zoë' is misspelled,"
        " give nodes_encoding=NAME, such as cp1250 or cp1251",
    ]
    read(nodes, quiet=True)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wieght": "w"}, "unknown setting wieght: is it weight?"),
        ({"unknown_endpoints": "drop"}, "must be fail, add or skip"),
        ({"encoding": "hex"}, "must be an encoding"),
        ({"fill": float("nan")}, "must be a number"),
        ({"graph": "g.pt"}, "not both"),
        ({"edges": None}, "give edges=FILE"),
    ],
)
def test_a_bad_option_is_refused(read, options, message):
    with pytest.raises(ConfigError, match=message):
        read("id\n1\n", **options)


def test_quoted_cells_do_not_hide_the_delimiter(read):
    assert ends(*read(None, '"a,\nb";"a,\nb";0,5\n')) == [("a,\nb", "a,\nb")]
    assert ends(*read(None, '7,"a\tb",0.5\n')) == [("7", "a\tb")]
