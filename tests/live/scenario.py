"""Everything that can happen to a live server, each checked against plain PyG."""

from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from torch_geometric.nn import GAT, GCN, GraphSAGE

import gnnserve
from gnnserve_client import Change, Links, Nodes, UnknownNodeError
from tests import typed
from tests.graphs import EDGE_FEATURES, FEATURES, assert_exact, directed_graph, with_edge_data
from tests.live.mirror import KINDS, STREAM_KINDS, Mirror
from tests.servers import ServedBundle
from tests.streams import timed
from tests.streams.watcher import Watcher
from tests.waiting import free_ports, wait_until

COUNTS = {"user": 50, "item": 40, "shop": 6}


@dataclass(frozen=True)
class Architecture:
    build: object
    args: dict = field(default_factory=dict)
    attribute: str | None = None
    flags: dict = field(default_factory=dict)
    text_ids: bool = False
    has_python_clock: bool = False

    @property
    def is_timed(self):
        return self.build in (timed.Decaying, timed.DecayingShop)

    def graph(self):
        if self.build is timed.DecayingShop:
            return timed.timed_shop(COUNTS), None
        if self.is_timed:
            data = timed.timed_graph(spell=str if self.text_ids else int)
            if self.has_python_clock:
                data.now = 100.0
            return data, [f"n{row}" for row in range(120)] if self.text_ids else None
        if self.build is typed.sage:
            return typed.shop_graph(counts=COUNTS), {"item": [f"é{n}" for n in range(40)]}
        data = with_edge_data(directed_graph(120, 200), *filter(None, [self.attribute]))
        return data, [f"n{row}" for row in range(120)] if self.text_ids else None

    def trained(self, data, seed):
        torch.manual_seed(seed)
        model = self.build(data.metadata()) if self.build is typed.sage else self.build(**self.args)
        self.outputs(model, data)  # builds the lazy layers
        return model.eval()

    @torch.no_grad()
    def outputs(self, model, data):
        if self.is_timed:
            return timed.outputs_of(model, data)
        if self.build is typed.sage:
            return model(data.x_dict, data.edge_index_dict)
        attributes = {self.attribute: data[self.attribute]} if self.attribute else {}
        return {"node": model(data.x, data.edge_index, **attributes)}


def basic(layers, **more):
    return {"in_channels": FEATURES, "hidden_channels": 8, "num_layers": layers} | more


ARCHITECTURES = {
    "gcn": Architecture(GCN, basic(2), "edge_weight", text_ids=True),
    "gcn-subgraph": Architecture(GCN, basic(2), flags={"plan": "subgraph"}),
    "sage-mapped": Architecture(GraphSAGE, basic(3, jk="cat"), flags={"memory": 1}),
    "sage-uncached": Architecture(
        GraphSAGE, basic(2), flags={"plan": "subgraph", "answer_cache": False}
    ),
    "gat": Architecture(GAT, basic(2, v2=True, edge_dim=EDGE_FEATURES), "edge_attr"),
    "graph-norm": Architecture(GraphSAGE, basic(2, norm="graph_norm"), text_ids=True),
    "typed": Architecture(typed.sage),
    "timed": Architecture(timed.Decaying, text_ids=True),
    "timed-python": Architecture(timed.Decaying, has_python_clock=True),
    "timed-subgraph": Architecture(timed.Decaying, flags={"plan": "subgraph"}),
    "timed-typed": Architecture(timed.DecayingShop),
}


class Scenario:
    """Each public method is something that may happen, and checks its own outcome."""

    def __init__(self, architecture, folder, log, device, seed):
        self.case, self.rng = architecture, np.random.default_rng(seed)
        self.bundle, data, ids = folder / "model.bundle", *architecture.graph()
        self.flags = log.flags | {"compact_after": 4, "device": device, "port": free_ports(1)[0]}
        self.mirror, self.version = Mirror(data, ids), 0
        self._pack(data, ids)
        self._start()
        self.offsets = {}
        self.watched = next(iter(self.mirror.nodes))
        median = self.case.outputs(self.model, data)[self.watched][:, 1].median()
        self.watcher = Watcher(self.served.address, float(median) + 0.01, 1, self.watched)

    def close(self):
        try:
            self.watcher.close()
        finally:
            self.served.close()

    def update(self):
        self.version += 1
        assert self.client.update(self._change(self.mirror)) == self.version

    def event(self):
        """An update from a queue, which is then delivered again."""
        source, change = str(self.rng.choice(["a", "b"])), self._change(self.mirror)
        self.offsets[source] = offset = self.offsets.get(source, 0) + 3
        self.version += 1
        for _ in range(2):
            assert self.client.update(change, source=source, offset=offset) == self.version

    def erase(self):
        name = str(self.rng.choice(list(self.mirror.nodes)))
        before = set(self.mirror.nodes[name])
        self.mirror._remove_nodes(Change(), name, self.rng)
        self.client.erase(sorted(before - set(self.mirror.nodes[name])), name)
        self.version += 1

    def alerts(self):
        outputs = self.case.outputs(self.model, self.mirror.data())[self.watched]
        self.watcher.wait_for(list(self.mirror.nodes[self.watched]), outputs)

    def bulk_update(self):
        """More nodes than any table has room for."""
        for _ in range(2):
            change = self.mirror.random_change(self.rng, ["add_nodes"] * 100 + ["add_edges"] * 20)
            self.version += 1
            assert self.client.update(change) == self.version

    def refused_update(self):
        change, name = self._change(self.mirror.copy()), next(iter(self.mirror.nodes))
        stranger = type(self.mirror.packed_ids[name][0])(-1)
        with pytest.raises(UnknownNodeError):
            self.client.update(change.remove_nodes([stranger], node_type=name))

    def read(self):
        self._check(self.mirror, self.rng)

    def read_all(self):
        self._check(self.mirror)
        described = self.client.describe()
        assert described.graph_version == self.version
        assert self.client.offsets() == self.offsets
        for name, nodes in self.mirror.nodes.items():
            assert described.node_types[name].num_nodes == len(nodes)
            assert not described.node_types[name].output or self.client.ids(name) == list(nodes)
        for of, edges in self.mirror.edges.items():
            assert described.edge_types[of].num_edges == len(edges)

    def what_if(self):
        change = self._change(other := self.mirror.copy())
        self._check(other, self.rng, assuming=change)
        self._check(other, assuming=change)
        self._rank(other, assuming=change)

    def rank(self):
        self._rank(self.mirror)

    def idle(self):
        wait_until(lambda: not self.served.metric("gnnserve_stale_nodes"))
        wait_until(lambda: self.served.metric("gnnserve_uncompacted_changes") < 4)

    def retrain(self):
        data, ids = gnnserve.load_graph(self.client.snapshot())
        self._pack(data, ids)
        self.update()  # which the new model has to catch up on
        assert self.client.describe().model_version != self.client.reload()

    def restart(self):
        self.served.close()
        self._start()

    def _pack(self, data, ids):
        self.model = self.case.trained(data, int(self.rng.integers(1 << 30)))
        options = {"build": self.case.build, "args": self.case.args, "links": "dot"}
        options["keep"] = ["x", "edge_time"] if self.case.is_timed else []
        options["keep"] += [name for names in self.mirror.defaults.values() for name in names]
        if self.case.build is GCN and not self.case.attribute:
            options["inputs"] = {"edge_weight": None}
        gnnserve.pack(self.bundle, model=self.model, data=data, ids=ids, **options)

    def _start(self):
        self.served = ServedBundle(self.bundle, **self.flags, **self.case.flags)
        self.client = self.served.client

    def _change(self, mirror):
        kinds = self.rng.choice(KINDS + STREAM_KINDS, self.rng.integers(1, 8))
        return mirror.random_change(self.rng, kinds)

    def _check(self, mirror, rng=None, **options):
        mirror.assert_served(
            self.client, self.case.outputs(self.model, mirror.data()), rng, **options
        )

    def _rank(self, mirror, **options):
        of, z = next(iter(mirror.edges)), self.case.outputs(self.model, mirror.data())
        source, targets = list(mirror.nodes[of[0]])[-1], list(mirror.nodes[of[2]])
        scores = dict(zip(targets, (z[of[2]] @ z[of[0]][-1]).tolist(), strict=True))
        asked = [Links([(source, targets[0])], of), Nodes([source], of[0])]
        links, nodes = self.client.predict_many(asked, **options)
        assert_exact(links.scores, np.array([scores[targets[0]]]))
        assert_exact(nodes.outputs, z[of[0]][-1:].numpy())
        for a, b, _ in mirror.edges[of]:
            scores.pop(b if a == source else None, None)
        top = self.client.top_links([source], 5, of, **options)
        assert_exact(
            np.array([scores[id] for id in top.ids[0]]), np.sort([*scores.values()])[:-6:-1]
        )


EVENTS = {"update": 13, "read": 14, "what_if": 6, "read_all": 5, "refused_update": 3, "rank": 2}
EVENTS |= {
    "idle": 3,
    "retrain": 2,
    "restart": 2,
    "bulk_update": 1,
    "event": 5,
    "erase": 2,
    "alerts": 4,
}


def play(scenario, events):
    """Play each event as often as `events` says, in a random order."""
    deck = [event for event, count in events.items() for _ in range(count)]
    try:
        for event in [*scenario.rng.permutation(deck), "idle", "read_all", "alerts"]:
            print(event)
            getattr(scenario, event)()
    finally:
        scenario.close()
