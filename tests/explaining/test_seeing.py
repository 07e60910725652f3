"""`get_nodes` and `get_edges` show what the server holds."""

from functools import partial

import numpy as np
import pytest
import torch

from gnnserve_client import AuthError, Change, Client, InvalidRequestError, UnknownNodeError
from tests.graphs import assert_exact
from tests.live.mirror import KINDS, STREAM_KINDS, Mirror, accepted_by
from tests.servers import Served
from tests.streams.summing import Summing, payments
from tests.streams.timed import Decaying, DecayingShop, timed_graph, timed_shop
from tests.typed import COUNTS


def facts(edge_type, source, target, key, attributes):
    values = {name: np.asarray(value).tolist() for name, value in sorted(attributes.items())}
    return repr((tuple(edge_type), source, target, key, values))


def assert_shown(client, mirror, **options):
    described = client.describe()
    for node_type, nodes in mirror.nodes.items():
        ids = [*list(nodes)[:3], *list(nodes)[-3:]]
        records = client.get_nodes(ids, node_type, **options)
        assert set(records.attributes) == set(described.node_types[node_type].attributes)
        for name, rows in records.attributes.items():
            assert_exact(rows, torch.stack([nodes[id][name] for id in ids]).numpy())
        for id in ids:
            for direction, ends in (("in", [2]), ("out", [0]), ("both", [0, 2])):
                expected = []
                for of, edges in mirror.edges.items():
                    for a, b, row in edges:
                        if any((of[end], (a, None, b)[end]) == (node_type, id) for end in ends):
                            stored = {k: row[k] for k in described.edge_types[of].attributes}
                            expected.append(facts(of, a, b, row.get("key"), stored))
                listed = client.get_edges(id, node_type, direction=direction, **options)
                found = [
                    facts(e.edge_type, e.source, e.target, e.key, e.attributes) for e in listed
                ]
                assert sorted(found) == sorted(expected)
                assert listed.total == len(expected) and listed.next_page_token is None


@pytest.mark.parametrize("typed", [False, True])
def test_they_follow_every_kind_of_change(typed, device, tmp_path):
    model, data = (DecayingShop(), timed_shop(COUNTS)) if typed else (Decaying(), timed_graph())
    mirror, rng = Mirror(data), np.random.default_rng(0)
    options = {"keep": ["edge_time"], "compact_after": 2, "device": device}
    with Served(model, data, state_dir=tmp_path, **options) as served:
        for _ in range(3):
            kinds = rng.permutation(KINDS + STREAM_KINDS)
            change = mirror.random_change(rng, kinds, accepted_by(served.client) if typed else None)
            assert_shown(served.client, mirror, assuming=change)
            served.client.update(change)
            assert_shown(served.client, mirror)


def test_a_hubs_edges_come_in_pages_while_the_graph_changes(sage, tmp_path, connect):
    expected = sage[1].edge_index[0, sage[1].edge_index[1] == 0].tolist()
    with Served(*sage[:2], state_dir=tmp_path, compact_after=1) as served:
        client, sources, token = connect(served.address), [], None
        while token or not sources:
            page = client.get_edges(0, limit=30, page_token=token)
            assert len(page) == min(30, page.total - len(sources))
            sources += [edge.source for edge in page]
            if token := page.next_page_token:
                client.update(Change().add_edges([5], [0]))
                expected.append(5)
        assert sources == expected and len(sources) > 60

        token = client.get_edges(0, limit=30).next_page_token
        client.update(Change().remove_edges(expected[:1], [0]))
        with pytest.raises(InvalidRequestError, match="Start again"):
            client.get_edges(0, page_token=token)


@pytest.mark.parametrize("keys", [None, list("abcd")])
def test_no_parallel_edge_is_skipped_when_an_earlier_one_expires(keys, tmp_path):
    with Served(Summing(), payments(), keep=["time"], state_dir=tmp_path) as served:
        client = served.client
        client.update(Change().add_edges([0] * 4, [4] * 4, keys=keys, amount=1, time=[1, 2, 3, 4]))
        token = client.get_edges(4, limit=2).next_page_token
        assert [it.attributes["time"] for it in client.get_edges(4, page_token=token)] == [3, 4]
        client.update(Change().remove_edges_before("time", 2))
        with pytest.raises(InvalidRequestError, match="Start again"):
            client.get_edges(4, page_token=token)


def test_a_page_token_belongs_to_its_question(sage_server):
    others = [10, 11, 12]
    both_ways = Change().add_edges(others * 2, [398] * 3 + [399] * 3, undirected=True)
    ask = partial(sage_server.client.get_edges, limit=2, assuming=both_ways)
    token = ask(399, direction="out").next_page_token
    assert [edge.target for edge in ask(399, direction="out", page_token=token)] == [12]
    for id, direction in ((399, "in"), (398, "out")):
        with pytest.raises(InvalidRequestError, match="this id, direction and edge_type"):
            ask(id, direction=direction, page_token=token)


def test_answers_stay_within_a_message(sage):
    with Served(*sage[:2], max_message_size="2KiB") as served:
        page = served.client.get_edges(0)
        assert 0 < len(page) < page.total and page.next_page_token
        with pytest.raises(InvalidRequestError, match="--max-message-size"):
            served.client.get_nodes(range(80))


def test_large_integers_are_shown_whole():
    data = payments()
    data.time = data.time + 2**60
    with Served(Summing(), data, keep=["time"], edge_keys=[2**62, None, 3, None]) as served:
        edges = served.client.get_edges(1)
    assert [edge.key for edge in edges] == [2**62, None, 3]
    assert [edge.attributes["time"] - 2**60 for edge in edges] == [10, 30, 20]


def test_faulty_requests_are_refused(sage_server):
    client = sage_server.client
    with pytest.raises(UnknownNodeError) as raised:
        client.get_nodes([1, 900, 2, 901])
    assert raised.value.ids == [900, 901]
    for arguments, message in (
        ({"direction": "up"}, "direction must be"),
        ({"limit": 0}, "limit must be"),
        ({"edge_type": "buys"}, "edge_type 'buys' is not one"),
        ({"page_token": "7"}, "page_token is not valid"),
    ):
        with pytest.raises(InvalidRequestError, match=message):
            client.get_edges(0, **arguments)
    assert client.get_nodes([]).attributes["x"].shape == (0, 6)


@pytest.mark.parametrize("shared", [False, True])
def test_a_read_token_opens_them_only_with_share_graph(sage, shared):
    tokens = {"read_token": "reader", "write_token": "writer", "client": {"token": "writer"}}
    with (
        Served(*sage[:2], share_graph=shared, **tokens) as served,
        Client(served.address, token="reader") as reader,
    ):
        for method, argument in (("get_nodes", [0]), ("get_edges", 0), ("explain", 0)):
            assert getattr(served.client, method)(argument).graph_version == 0
            if shared:
                assert getattr(reader, method)(argument).graph_version == 0
            else:
                with pytest.raises(AuthError, match="--share-graph"):
                    getattr(reader, method)(argument)
