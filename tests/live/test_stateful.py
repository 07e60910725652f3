"""Everything that can happen to a live server, in a random order, against plain PyG.

ROUNDS=20 tries that many seeds for each architecture.
"""

import os
import threading
from functools import cache

import numpy as np
import pytest
import torch

import gnnserve
from gnnserve_client import Change, InvalidRequestError, Links, Nodes
from tests.graphs import FEATURES, assert_exact
from tests.live.scenario import ARCHITECTURES, EVENTS, Scenario, play
from tests.servers import ServedBundle
from tests.waiting import until, wait_until

SEEDS = range(int(os.environ.get("ROUNDS", 1)))


@pytest.mark.slow_after_first
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_answer_equals_pyg_on_a_graph_built_anew(name, seed, device, tmp_path, log):
    scenario = Scenario(ARCHITECTURES[name], tmp_path, log, device, [seed, *name.encode()])
    play(scenario, EVENTS)
    assert (log.state / "graph").exists()  # so it has been compacted


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gcn", "gcn-subgraph", "graph-norm"])
def test_with_concurrent_writers_each_response_is_exact_for_its_version(name, tmp_path, log, pool):
    """Through compactions and a reload too. No call fails but the changes that are not valid."""
    case = ARCHITECTURES[name]
    data, ids = case.graph()
    ids, bundle = ids or list(range(data.num_nodes)), tmp_path / "model.bundle"
    models, written, finished = {}, {}, threading.Event()

    def pack(seed):
        model = case.trained(data, seed)
        gnnserve.pack(
            bundle, model=model, data=data, ids=ids, build=case.build, args=case.args, links="dot"
        )
        return model

    def make(seed):
        """A change that is valid in any order, and the same as a function of the data."""
        generator = torch.Generator().manual_seed(seed)
        index, x = (
            torch.randint(40, (2, 2), generator=generator),
            torch.randn(1, FEATURES, generator=generator),
        )
        weights = {case.attribute: torch.ones(2)} if case.attribute else {}
        a, b = ([ids[row] for row in rows] for rows in index)
        passing = [type(ids[0])(1000 + seed)]
        change = Change().add_nodes(passing, x).set_features(a[:1], x).add_edges(a, b, **weights)

        def apply(data):
            data.x[index[0, 0]] = x
            data.edge_index = torch.cat([data.edge_index, index], dim=1)
            data.update({k: torch.cat([data[k], v]) for k, v in weights.items()})

        return change.remove_nodes(passing), apply

    def write(first):
        for seed in range(first, first + 40):
            change, apply = make(seed)
            version = client.update(change)
            written[version] = apply
            assert client.predict(ids[:1], min_version=version).graph_version >= version
            with pytest.raises(InvalidRequestError, match="step 5"):
                client.update(change.add_nodes(ids[:1], data.x[:1]))

    def read(seed):
        rng, seen = np.random.default_rng(seed), []
        for _ in until(finished):
            rows, assumed = rng.integers(60, size=rng.choice([1, 4, 300])), None
            if seed == 0:
                assumed = make(int(rng.integers(5000, 6000)))
            asked = [Nodes([ids[row] for row in rows]), Links([(ids[rows[0]], ids[0])])]
            seen.append(
                (rows, assumed, *client.predict_many(asked, assuming=assumed and assumed[0]))
            )
        return seen

    first = pack(0)
    with ServedBundle(bundle, compact_after=15, **log.flags, **case.flags) as served:
        client = served.client
        models[client.describe().model_version], second = first, pack(1)
        readers = [pool.submit(read, seed) for seed in range(3)]
        try:
            writers = [pool.submit(write, 100 * number) for number in range(3)]
            wait_until(lambda: len(written) > 20 or writers[0].done())
            models[client.reload()] = second
            for writer in [*writers, pool.submit(write, 300)]:
                writer.result()
        finally:
            finished.set()
        seen = [each for reader in readers for each in reader.result()]

    assert sorted(written) == list(range(1, 161))
    graphs = [data]
    for version in sorted(written):
        graphs.append(graphs[-1].clone())
        written[version](graphs[-1])

    @cache
    def reference(graph_version, model_version, apply_assumed):
        graph = graphs[graph_version].clone()
        if apply_assumed:
            apply_assumed(graph)
        return case.outputs(models[model_version], graph)["node"].numpy()

    for rows, assumed, nodes, links in seen:
        z = reference(nodes.graph_version, nodes.model_version, assumed and assumed[1])
        assert_exact(nodes.outputs, z[rows])
        assert_exact(links.scores, z[rows[:1]] @ z[0])
    assert len({nodes.graph_version for _, _, nodes, _ in seen}) > 10
    assert {nodes.model_version for _, _, nodes, _ in seen} == set(models)
