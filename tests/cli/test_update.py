"""`gnnserve update`, and the columns that become keys and named attributes."""

import numpy as np
import pytest
import torch

import gnnserve
from gnnserve_client import Change
from tests import typed
from tests.servers import Served, cli
from tests.streams.summing import Summing, paid, payments
from tests.streams.timed import DecayingShop, timed_shop


@pytest.fixture
def served(tmp_path):
    with Served(Summing(), payments(), keep="time", state_dir=tmp_path / "state") as served:
        yield served


def update(served, folder, *flags, **tables):
    for name, text in tables.items():
        (folder / f"{name}.csv").write_text(text)
        flags += f"--{name}", folder / f"{name}.csv"
    return cli("update", "--address", served.address, *flags)


EDGES = "payment,to,from,time,amount\np1,7,0,40,16\np2,2,7,50,32\n"


def test_nodes_and_then_edges_are_added(served, tmp_path):
    done = update(served, tmp_path, "--edge-key", "payment", nodes="id,a,b\n7,3,0\n", edges=EDGES)
    assert done.stdout.splitlines() == [
        "Sent 1 node. The graph is at version 1",
        "Sent 2 edges. The graph is at version 2",
    ]
    assert served.predict([7, 2]).tolist() == [[3, 16], [0, 40]]
    assert paid(served, [7, 2], assuming=Change().remove_edges_by_key(["p2"])) == [16, 8]
    assert paid(served, [7, 2], assuming=Change().remove_edges_before("time", 45)) == [0, 32]


def test_a_second_run_goes_on_where_the_first_failed(served, tmp_path, monkeypatch):
    monkeypatch.setattr("gnnserve.cli.table_updates._BATCH_ROWS", 1)
    edges = "from,to,time,amount\n0,3,1,1\n0,3,1,1\n0,{},1,1\n"
    failed = update(served, tmp_path, edges=edges.format(99))
    assert failed.returncode == 1
    assert "failed after 2 edges" in failed.stderr
    assert "not in the graph: 99" in failed.stderr
    assert "Skipped 2" in update(served, tmp_path, edges=edges.format(3)).stdout
    assert paid(served, [3]) == [3]
    update(served, tmp_path, "--again", edges=edges.format(3))
    assert paid(served, [3]) == [6]


@pytest.mark.parametrize(("existing", "score"), [("fail", 0), ("skip", 0), ("replace", 5)])
def test_a_node_that_exists(served, tmp_path, existing, score):
    done = update(served, tmp_path, "--existing", existing, nodes="id,a,b\n1,5,0\n")
    assert done.returncode == (existing == "fail")
    assert served.predict([1])[0, 0] == score


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        (EDGES.replace("32", "lots"), "line 3, column 'amount'"),
        (EDGES.replace("p2", ""), "line 3, column 'payment': the key is empty"),
        (EDGES.replace("amount", "sum"), "asks for column 'amount'"),
        (EDGES.replace(",7,0", ",seven,0"), "'seven'"),
    ],
)
def test_a_fault_in_a_table_changes_nothing(served, tmp_path, edges, message):
    done = update(served, tmp_path, "--edge-key", "payment", nodes="id,a,b\n7,3,0\n", edges=edges)
    assert message in done.stderr
    assert served.client.describe().graph_version == 0


def test_a_type_with_a_reverse_needs_a_direction(tmp_path):
    edges = "user,item,edge_time\n1,2,99\n"
    data = timed_shop(typed.COUNTS)
    with Served(DecayingShop(), data, state_dir=tmp_path / "state") as served:
        assert "edge_type is needed" in update(served, tmp_path, edges=edges).stderr
        assert "--undirected" in update(served, tmp_path, "--edge-type", "buys", edges=edges).stderr
        update(served, tmp_path, "--edge-type", "buys", "--undirected", edges=edges)
        edge_types = served.client.describe().edge_types
    for name in (typed.BUYS, typed.BOUGHT):
        assert edge_types[name].num_edges == data[name].num_edges + 1


@pytest.mark.parametrize("keys", [[8, 9], ["007", "9"]])
def test_keys_and_times_come_from_a_table_and_are_packed(tmp_path, keys):
    (tmp_path / "nodes.csv").write_text("id,a,age\n5,1,30\n3,2,40\n4,3,50\n")
    rows = f"{keys[0]},5,3,1700000001,1\n{keys[1]},4,4,1700000002,2\n"
    (tmp_path / "edges.csv").write_text("ref,from,to,time,amount\n" + rows)
    data, ids = gnnserve.read_graph(
        nodes=tmp_path / "nodes.csv",
        edges=tmp_path / "edges.csv",
        node_attributes="age",
        edge_attributes="time,amount",
        edge_key="ref",
        undirected=True,
    )
    assert (ids, data.x.tolist(), data.age.tolist()) == ([5, 3, 4], [[1], [2], [3]], [30, 40, 50])
    assert data.edge_keys.tolist() == [*keys, keys[0]]
    assert data.time.equal(torch.from_numpy(np.array([1, 2, 1]) + 1.7e9))
    with Served(Summing(), data, ids=ids, keep="time") as served:
        assert paid(served, ids, assuming=Change().remove_edges_by_key(keys[:1])) == [0, 0, 2]
        assert paid(served, ids, assuming=Change().remove_edges_before("time", 1.7e9 + 2))[0] == 0


def test_times_in_nanoseconds_stay_whole_under_a_heading_in_any_case(served, tmp_path):
    done = update(served, tmp_path, edges="from,to,TIME,Amount\n3,4,1798791446123456789,1\n")
    assert done.returncode == 0, done.stderr
    assert served.client.get_edges(4)[0].attributes == {"time": 1798791446123456789, "amount": 1}
