"""A damaged file gives the graph that it now holds, or a refusal that names the file."""

import csv
import io
from collections import Counter

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

import gnnserve
from tests.fuzzing.mutating import mutate_bytes, seeded
from tests.importing.forms import Graph, Parquet, Text

GRAPH = Graph(
    ["ann", "b,o", "007", "Zoë", "eve"],
    [[0.5, 12.0], [-3.25, 7.0], [1e-7, 1200.0], [4.0, 0.0], [1.5, 2.5]],
    [(0, 1, 0.25), (1, 2, 1.5), (1, 2, 2.0), (3, 3, 1.0), (2, 0, 8.0)],
)
TOML = """undirected = true
[nodes.person]
file = "nodes"
features = ["f0", 3]
[[edges]]
type = ["person", "knows", "person"]
file = "edges"
weight = -1
"""


def readings(folder, names, count, *graph, spared=0, **options):
    """Each time, one of the files is damaged, after its first `spared` bytes."""
    sound, outcomes = {name: (folder / name).read_bytes() for name in names}, Counter()
    for _seed, rng in seeded(count):
        name = rng.choice(names)
        (folder / name).write_bytes(sound[name][:spared] + mutate_bytes(sound[name][spared:], rng))
        try:
            reading = gnnserve.read_graph(*graph, quiet=True, **options)
        except (gnnserve.DataError, gnnserve.ConfigError) as error:
            assert str(folder) in str(error)
            assert len(str(error)) < 2000
            outcomes["refused"] += 1
        else:
            yield reading
            outcomes["read"] += 1
        (folder / name).write_bytes(sound[name])
    assert outcomes["refused"] > count / 10
    assert outcomes["read"]


def tables(folder):
    return {"nodes": folder / "nodes", "edges": folder / "edges", "weight": 3}


@pytest.mark.slow
def test_with_its_form_given_a_table_is_read_as_pythons_csv_module_reads_it(tmp_path):
    def rows(name):
        lines = io.StringIO((tmp_path / name).read_bytes().decode(), newline="")
        cells = ([cell.strip() for cell in row] for row in csv.reader(lines, skipinitialspace=True))
        return [row for row in cells if any(row)][1:]

    Text().write(GRAPH, tmp_path)
    form = {"delimiter": ",", "header": True, "skip_lines": 0, "encoding": "utf-8"}
    form |= {
        "comments": False,
        "decimal": ".",
        "id": 1,
        "features": [2, 3],
        "source": 1,
        "target": 2,
    }
    for data, ids in readings(
        tmp_path, ["nodes", "edges"], 600, spared=22, **tables(tmp_path), **form
    ):
        nodes, edges = rows("nodes"), rows("edges")
        assert list(map(str, ids)) == [row[0] for row in nodes]
        assert data.x.equal(torch.tensor([[float(cell) for cell in row[1:3]] for row in nodes]))
        assert [[ids[a], ids[b]] for a, b in data.edge_index.T.tolist()] == [e[:2] for e in edges]
        assert data.edge_weight.equal(torch.tensor([float(row[2]) for row in edges]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "form",
    [
        Text(title=True, comments=True, empty_rows=True),
        Text(";", "utf-16", "\r\n", "neptune", decimal_commas=True),
        Text(" ", "cp1252", headings=None),
        Text(gzipped=True),
        Parquet("any", dictionary=True),
    ],
    ids=["untidy", "utf-16", "spaces", "gzip", "parquet"],
)
def test_whatever_is_read_of_any_form_is_a_sound_graph(tmp_path, form):
    form.write(GRAPH, tmp_path)
    for data, ids in readings(tmp_path, ["nodes", "edges"], 250, **tables(tmp_path)):
        assert data.validate()
        assert len(set(ids)) == data.num_nodes
        assert all(each.isfinite().all() for key, each in data if key in ("x", "edge_weight"))


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ["graph.toml", "graph.npz", "graph.pt"])
def test_so_is_whatever_is_read_of_a_whole_graphs_file(tmp_path, name):
    Text().write(GRAPH, tmp_path)
    data, _ = gnnserve.read_graph(**tables(tmp_path), quiet=True)
    (tmp_path / "graph.toml").write_text(TOML)
    np.savez(tmp_path / "graph.npz", x=data.x, edge_index=data.edge_index)
    torch.save(Data(data.x, data.edge_index), tmp_path / "graph.pt")
    for data, _ in readings(tmp_path, [name], 250, tmp_path / name):
        assert data.validate()
