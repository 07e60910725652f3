"""Two different models on one graph, through everything that can happen, against plain PyG."""

import os
from collections import defaultdict, deque

import numpy as np
import pytest
import torch

import gnnserve
from gnnserve_client import Change
from tests.live.mirror import EDGE, NODE
from tests.live.scenario import ARCHITECTURES, EVENTS, Scenario, play
from tests.several.models import Candidate

SEEDS = range(int(os.environ.get("ROUNDS", 1)))


class TwoModels(Scenario):
    """The architecture's model is the default. A `Candidate` is served beside it as "v2"."""

    def add_attribute(self):
        """The candidate is retrained with one more attribute, while the graph moves on."""
        data, ids = gnnserve.load_graph(self.client.snapshot())
        of = [NODE, EDGE][sum(map(len, self.mirror.defaults.values())) % 2]
        name = f"{'age' if of == NODE else 'edge_trust'}_{self.version}"
        data[name] = torch.rand(data.num_nodes if of == NODE else data.num_edges)
        then = self.mirror.copy()
        default = torch.tensor(self.rng.random(), dtype=torch.float32)
        self.mirror.defaults[of][name] = default
        self._pack_candidate(data, ids, {name: default})
        self.update()
        self._bring(then, of, name, data[name])
        self.version += 1
        self.restart() if self.rng.random() < 0.3 else self.client.reload(model="v2")

    def set_added_attribute(self):
        for name in self.mirror.defaults[NODE]:
            id, value = next(iter(self.mirror.nodes[NODE])), torch.rand(())
            self.mirror.nodes[NODE][id] = self.mirror.nodes[NODE][id] | {name: value}
            self.version += 1
            assert self.client.update(Change().set_features([id], **{name: value})) == self.version

    def retrain_candidate(self):
        self._pack_candidate(*gnnserve.load_graph(self.client.snapshot(model="v2")))
        self.update()
        before = self.client.describe().model_version
        assert self.client.describe(model="v2").model_version != self.client.reload(model="v2")
        assert self.client.describe().model_version == before

    def compare(self):
        data = self.mirror.data()
        with torch.no_grad():
            one, (_, other) = self.case.outputs(self.model, data)[NODE], self.candidate(data)
        found = self.client.compare("default", "v2", output="class")
        assert (found.num_nodes, found.graph_version) == (data.num_nodes, self.version)
        assert found.max_difference == pytest.approx(float((one - other).abs().max()), 1e-3)

    def _start(self):
        if "models" not in self.flags:
            self.flags["models"] = {"v2": self.bundle.with_name("v2.bundle")}
            self._pack_candidate(*gnnserve.load_graph(self.bundle))
        super()._start()

    def _pack_candidate(self, data, ids, defaults=None):
        torch.manual_seed(int(self.rng.integers(1 << 30)))
        args = {
            "of_nodes": [*self.mirror.defaults[NODE]],
            "of_edges": [*self.mirror.defaults[EDGE]],
        }
        args["width"] = self.case.outputs(self.model, data)[NODE].size(1)
        self.candidate = Candidate(**args).eval()
        options = {"build": Candidate, "args": args, "outputs": {"embedding": 0, "class": 1}}
        options["keep"] = [name for name in ("edge_time", "edge_weight") if name in data]
        path = self.flags["models"]["v2"]
        gnnserve.pack(path, model=self.candidate, data=data, ids=ids, defaults=defaults, **options)

    def _bring(self, then, of, name, values):
        """Give the values of a snapshot to those of its nodes or edges that are still there."""
        if of == NODE:
            nodes = self.mirror.nodes[NODE]
            for id, value in zip(then.nodes[NODE], values, strict=True):
                if id in nodes:
                    nodes[id] = nodes[id] | {name: value}
            return

        def identity(source, target, row):
            row = self.mirror.defaults[EDGE] | row
            attributes = tuple(tuple(np.ravel(row[k])) for k in sorted(row) if k != name)
            return source, target, row.get("key", attributes)

        waiting = defaultdict(deque)
        for edge, value in zip(then.edges[EDGE], values, strict=True):
            waiting[identity(*edge)].append({name: value})
        self.mirror.edges[EDGE] = [
            (a, b, row | (waiting[identity(a, b, row)] or deque([{}])).popleft())
            for a, b, row in self.mirror.edges[EDGE]
        ]

    def _check(self, mirror, rng=None, **options):
        super()._check(mirror, rng, **options)
        with torch.no_grad():
            outputs = self.candidate(mirror.data())
        for output, rows in zip(("embedding", "class"), outputs, strict=True):
            mirror.assert_served(
                self.client, {NODE: rows}, rng, model="v2", output=output, **options
            )


@pytest.mark.slow_after_first
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", ["gcn", "gcn-subgraph", "graph-norm", "timed"])
def test_both_models_are_always_exact(name, seed, device, tmp_path, log):
    scenario = TwoModels(ARCHITECTURES[name], tmp_path, log, device, [seed, *name.encode()])
    more = {"add_attribute": 3, "set_added_attribute": 3, "retrain_candidate": 1, "compare": 3}
    play(scenario, EVENTS | more | {"read": 8, "update": 8})
    assert all(scenario.mirror.defaults.values())  # so both nodes and edges have gained attributes
