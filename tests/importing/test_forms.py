"""A graph in any form is read back unchanged, or the option that settles the form is named."""

import os
import re

import pytest
import torch
from hypothesis import assume, event, given, settings
from hypothesis import strategies as st

import gnnserve
from gnnserve.datasets.tables import text
from tests.importing.forms import HEADINGS, Graph, Parquet, Text
from tests.waiting import rounds

EXAMPLES = int(os.environ.get("ROUNDS", 1)) * 300

TRICKY = ["007", "7", "NA", "0E8", str(2**53 + 1), "null", "-0", "#tag", "=1+1", "true", "1,5"]
# In Windows-1252, é€€ happens to be valid UTF-8.
words = st.text("abcXYZ019éü€_-,;|'\" \t\n", min_size=1, max_size=12).filter(
    lambda word: word == word.strip() and re.search("[a-zA-Z]", word) and "€€" not in word
)
id_lists = st.one_of(
    st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(0, 30), min_size=1, unique=True),
    st.lists(words | st.sampled_from(TRICKY), min_size=1, unique=True).filter(
        lambda ids: not all(re.fullmatch(r"[1-9]\d*", each) for each in ids)
    ),
)
numbers = st.floats(allow_nan=False, allow_infinity=False, width=32) | st.sampled_from([0.5, 2.0])


@st.composite
def graphs(draw):
    ids, width = draw(id_lists), draw(st.integers(1, 4))
    x = [draw(st.lists(numbers, min_size=width, max_size=width)) for _ in ids]
    rows = st.integers(0, len(ids) - 1)
    return Graph(ids, x, draw(st.lists(st.tuples(rows, rows, numbers), min_size=1)))


texts = st.builds(
    Text,
    delimiter=st.sampled_from(",;\t| "),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    headings=st.sampled_from([None, *HEADINGS]),
    **dict.fromkeys(["decimal_commas", "quote_all", "title", "comments"], st.booleans()),
    **dict.fromkeys(["empty_rows", "spaced", "spare_delimiter", "gzipped"], st.booleans()),
)


def read_back(folder, **options):
    return gnnserve.read_graph(
        nodes=folder / "nodes", edges=folder / "edges", weight=3, quiet=True, **options
    )


def assert_same(read, graph):
    data, ids = read
    assert ids == graph.ids
    assert torch.equal(data.x, torch.tensor(graph.x))
    assert data.edge_index.T.tolist() == [[source, target] for source, target, _ in graph.edges]
    assert torch.equal(data.edge_weight, torch.tensor([weight for *_, weight in graph.edges]))


@pytest.mark.slow
@settings(max_examples=EXAMPLES)
@given(graphs(), texts)
def test_text_in_any_form(tmp_path_factory, graph, form):
    assume(form.can_hold(graph))
    form.write(graph, folder := tmp_path_factory.getbasetemp())
    truths = {
        "delimiter": form.delimiter,
        "header": bool(form.headings),
        "encoding": form.encoding,
        "decimal": "," if form.decimal_commas else ".",
    }
    options = {"id": 1} if "1,5" in graph.ids else {}  # which looks like a feature
    for _ in rounds():
        try:
            assert_same(read_back(folder, **options), graph)
            return
        except gnnserve.DataError as error:
            named = re.findall(rf"((?:nodes|edges)_({'|'.join(truths)}))=", str(error))
            asked = {option: truths[name] for option, name in named if option not in options}
            if not asked:
                raise
            event(f"asked for {named[0][1]}")
            options |= asked


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "form",
    [
        *(Text(delimiter=each) for each in ",\t |"),
        *(Text(encoding=each) for each in ("utf-8-sig", "utf-16", "utf-16-le", "cp1252")),
        *(Text(newline=each) for each in ("\r\n", "\r", "\r\r\n")),
        *(Text(headings=each) for each in (None, "untidy", "neptune", "neo4j")),
        *(Text(each, decimal_commas=True, headings=h) for each in ";\t " for h in ("plain", None)),
        *(Text(**{each: True}) for each in ("quote_all", "title", "comments", "empty_rows")),
        *(Text(**{each: True}) for each in ("spaced", "spare_delimiter", "gzipped")),
    ],
    ids=lambda form: str({k: v for k, v in vars(form).items() if v != getattr(Text, k)}),
)
@pytest.mark.parametrize("ids", [[5, 3, 8, 40], ["Zoë", "Bond, J", "007", "O'Neil; €"]])
def test_everyday_forms_need_no_option(tmp_path, form, ids):
    x = [[0.5, 12.0], [-3.25, 7.0], [1e-7, 1200.0], [4.0, 0.0]]
    graph = Graph(ids, x, [(0, 1, 0.25), (1, 2, 1.5), (1, 2, 2.0), (3, 3, 1.0)])
    form.write(graph, tmp_path)
    assert_same(read_back(tmp_path), graph)


@pytest.mark.slow
@settings(max_examples=EXAMPLES // 3)
@given(graphs(), texts, st.integers(1, 80))
def test_blocks_may_end_anywhere(tmp_path_factory, graph, form, size):
    assume(form.headings and form.encoding != "cp1252" and not form.comments)
    assume(form.can_hold(graph))
    form.write(graph, folder := tmp_path_factory.getbasetemp())
    mark = "," if form.decimal_commas else "."
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "BLOCK_SIZE", size)
        patch.setattr(text, "BLOCK_SIZE_A_COLUMN", 0)
        assert_same(read_back(folder, delimiter=form.delimiter, decimal=mark), graph)


@settings(max_examples=EXAMPLES // 5)
@given(graphs(), st.builds(Parquet, st.sampled_from([None, "fixed", "any"]), st.booleans()))
def test_parquet(tmp_path_factory, graph, form):
    form.write(graph, folder := tmp_path_factory.getbasetemp())
    assert_same(read_back(folder), graph)
