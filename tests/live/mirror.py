"""The oracle for a graph that changes: plain Python lists, from which PyG's data is built anew."""

import copy

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData

from gnnserve_client import Change
from tests.graphs import assert_exact

NODE, EDGE = "node", ("node", "to", "node")
KINDS = ("add_nodes", "set_features", "remove_nodes", "add_edges", "remove_edges")
STREAM_KINDS = ("add_keyed_edges", "add_keyed_edges", "remove_edges_by_key", "set_edge_features")
STREAM_KINDS += ("remove_edges_before", "add_to_features", "set_graph")


def _rows(store, count):
    tensors = {k: v for k, v in store.items() if k in ("x", "node_id") or k.startswith("edge_")}
    tensors = {k: v for k, v in tensors.items() if "index" not in k and k != "edge_keys"}
    tensors = {k: v for k, v in tensors.items() if len(v) == count}
    return [{k: v[at] for k, v in tensors.items()} for at in range(count)]


class Mirror:
    """`nodes[type][id]` is a dict of attributes, and `edges[type]` a list of (src, dst, dict).

    An edge's dict has its key, if it has one, as "key". `defaults[type]` has the attributes that
    a model has brought since. The random changes know nothing of those.
    """

    def __init__(self, data, ids=None):
        self.typed = isinstance(data, HeteroData)
        stores = dict(data.node_items()) if self.typed else {NODE: data}
        given = (ids or {}) if self.typed else {NODE: ids}
        self.packed_ids = {k: list(given.get(k) or range(v.num_nodes)) for k, v in stores.items()}
        self.nodes = {
            name: dict(zip(self.packed_ids[name], _rows(store, store.num_nodes), strict=True))
            for name, store in (
                (k, v if self.typed else Data(x=v.x, num_nodes=v.num_nodes))
                for k, v in stores.items()
            )
        }
        self.edges, self.as_matrix = {}, False
        for of, store in (dict(data.edge_items()) if self.typed else {EDGE: data}).items():
            if "adj_t" in store:
                self.as_matrix, index = True, store.adj_t.to_sparse_coo().indices().flip(0)
                rows = [{"adj_t": value} for value in store.adj_t.values()]
            else:
                index = store.edge_index
                rows = _rows({k: v for k, v in store.items() if k != "x"}, index.size(1))
            sources, targets = self.packed_ids[of[0]], self.packed_ids[of[2]]
            pairs = zip(index.T.tolist(), rows, strict=True)
            self.edges[of] = [(sources[a], targets[b], row) for (a, b), row in pairs]
        # What new attributes are drawn from, so that a category stays one that exists.
        self._examples = {name: list(nodes.values()) for name, nodes in self.nodes.items()}
        self._examples |= {of: [row for *_, row in edges] for of, edges in self.edges.items()}
        for of, store in (dict(data.edge_items()) if self.typed else {EDGE: data}).items():
            for at, key in enumerate(store["edge_keys"].tolist() if "edge_keys" in store else ()):
                source, target, row = self.edges[of][at]
                self.edges[of][at] = source, target, row | {"key": key}
        self.defaults = {of: {} for of in self._examples}
        self.now = getattr(data, "now", None)
        self._gone, self._serial = {name: [] for name in self.nodes}, 10_000

    def copy(self):
        other = copy.copy(self)
        other.nodes = {name: dict(nodes) for name, nodes in self.nodes.items()}
        other.edges = {of: list(edges) for of, edges in self.edges.items()}
        other._gone = copy.deepcopy(self._gone)
        return other

    def data(self):
        def stacked(of, rows):
            like = self._examples[of][0] | self.defaults[of]
            rows = [self.defaults[of] | row for row in rows]
            return {k: torch.stack([like[k], *(row[k] for row in rows)])[1:] for k in like}

        data = HeteroData() if self.typed else Data()
        places = {k: {id: at for at, id in enumerate(nodes)} for k, nodes in self.nodes.items()}
        for name, nodes in self.nodes.items():
            store = data[name] if self.typed else data
            store.update(stacked(name, list(nodes.values())) | {"num_nodes": len(nodes)})
        for of, edges in self.edges.items():
            store, sources, targets = data[of] if self.typed else data, places[of[0]], places[of[2]]
            index = torch.tensor([[sources[a], targets[b]] for a, b, _ in edges], dtype=torch.int64)
            values, index = stacked(of, [row for *_, row in edges]), index.reshape(-1, 2).T
            if self.as_matrix:
                shape = len(targets), len(sources)
                matrix = torch.sparse_coo_tensor(index.flip(0), values["adj_t"], shape)
                store.adj_t = matrix.coalesce().to_sparse_csr()
            else:
                store.update(values | {"edge_index": index.contiguous()})
        if self.now is not None:
            data.now = self.now
        return data

    def packed_rows(self, name=NODE):
        return torch.tensor([self.packed_ids[name].index(id) for id in self.nodes[name]])

    def assert_served(self, client, reference, rng=None, **options):
        """`reference` has each type's outputs. With `rng`, only a few nodes are asked for."""
        for name, outputs in reference.items():
            ids = list(self.nodes[name])
            rows = np.arange(len(ids))
            if rng:
                rows = np.append(rng.integers(len(ids), size=rng.integers(6)), len(ids) - 1)
            found = client.predict([ids[row] for row in rows], name, **options).outputs
            assert_exact(found, np.asarray(outputs)[rows])

    def random_change(self, rng, kinds, accepted=None):
        """Makes a step of each kind here, and returns them. `accepted` is by `describe`."""
        change = Change()
        for kind in kinds:
            types = self.edges if "edge" in kind else self.nodes
            types = [of for of in types if not accepted or kind in accepted[of].accepts]
            if types:
                getattr(self, f"_{kind}")(change, types[rng.integers(len(types))], rng)
        return change

    def _some(self, name, rng, count):
        """Often the first nodes, which are hubs, and the last, which are new."""
        ids = list(self.nodes[name])
        pool = ids[:2] + ids[-4:] if rng.random() < 0.4 else ids
        return [pool[at] for at in rng.integers(len(pool), size=count)]

    def _draw(self, of, rng, count):
        def varied(name, value):
            noisy = value.is_floating_point() and name != "adj_t"
            return value * float(rng.uniform(0.5, 2)) if noisy else value

        examples = [
            self._examples[of][at] for at in rng.integers(len(self._examples[of]), size=count)
        ]
        rows = [{name: varied(name, value) for name, value in row.items()} for row in examples]
        return rows, {name: torch.stack([row[name] for row in rows]) for name in rows[0]}

    def _add_nodes(self, change, name, rng):
        self._serial += 3
        spell = type(self.packed_ids[name][0])
        ids = [spell(self._serial + at) for at in range(rng.integers(1, 4))]
        if self._gone[name] and rng.random() < 0.5:  # an id may come back
            ids.append(self._gone[name].pop())
        known = self._some(name, rng, rng.integers(2))
        rows, attributes = self._draw(name, rng, len(known + ids))
        change.add_nodes(known + ids, exist_ok=bool(known), node_type=name, **attributes)
        self.nodes[name].update(zip(ids, rows[len(known) :], strict=True))

    def _set_features(self, change, name, rng):
        ids = list(dict.fromkeys(self._some(name, rng, 3)))
        rows, attributes = self._draw(name, rng, len(ids))
        change.set_features(ids, node_type=name, **attributes)
        for id, row in zip(ids, rows, strict=True):
            self.nodes[name][id] = self.nodes[name][id] | row

    def _remove_nodes(self, change, name, rng):
        ids = set(self._some(name, rng, 2 * (len(self.nodes[name]) > 4)))
        change.remove_nodes(sorted(ids), node_type=name)
        self._gone[name] += sorted(ids)
        self.nodes[name] = {id: row for id, row in self.nodes[name].items() if id not in ids}
        for of, edges in self.edges.items():
            self.edges[of] = [
                edge
                for edge in edges
                if not (of[0] == name and edge[0] in ids) and not (of[2] == name and edge[1] in ids)
            ]

    def _way_back(self, of, rng):
        source, relation, target = of
        other = relation.removeprefix("rev_") if relation.startswith("rev_") else f"rev_{relation}"
        back = of if source == target else (target, other, source)
        return back if back in self.edges and rng.random() < 0.5 else None

    def _add_edges(self, change, of, rng, keys=None):
        pairs = list(zip(*(self._some(name, rng, 4) for name in of[::2]), strict=True))
        back = self._way_back(of, rng)
        if self.as_matrix:  # which would merge repeated edges
            taken, back = {edge[:2] for edge in self.edges[of]}, None
            if not (pairs := [pair for pair in dict.fromkeys(pairs) if pair not in taken]):
                return
        rows, attributes = self._draw(of, rng, len(pairs))
        named = {"edge_type": of, "keys": keys} | attributes
        change.add_edges(*zip(*pairs, strict=True), bool(back), **named)
        if keys:
            rows = [row | {"key": key} for row, key in zip(rows, keys, strict=True)]
        added = [(*pair, row) for pair, row in zip(pairs, rows, strict=True)]
        self.edges[of] += added
        if back:
            self.edges[back] += [(b, a, row) for a, b, row in added if back != of or a != b]

    def _remove_edges(self, change, of, rng):
        edges, back = self.edges[of], self._way_back(of, rng)
        if not edges:
            return
        pairs = {edges[at][:2] for at in (-1, *rng.integers(len(edges), size=3))}
        change.remove_edges(*zip(*sorted(pairs), strict=True), bool(back), bool(back), edge_type=of)
        self.edges[of] = [edge for edge in edges if edge[:2] not in pairs]
        if back:
            self.edges[back] = [edge for edge in self.edges[back] if edge[1::-1] not in pairs]

    def _add_keyed_edges(self, change, of, rng):
        self._serial += 4
        spell = type(next(iter(self.packed_ids.values()))[0])
        self._add_edges(change, of, rng, [spell(self._serial + at) for at in range(4)])

    def _with_reverse(self, of):
        source, relation, target = of
        other = relation.removeprefix("rev_") if relation.startswith("rev_") else f"rev_{relation}"
        return [each for each in (of, (target, other, source)) if each in self.edges]

    def _some_keys(self, of, rng):
        keys = [row["key"] for *_, row in self.edges[of] if "key" in row]
        return list({keys[at]: 0 for at in (-1, *rng.integers(len(keys), size=2))} if keys else ())

    def _remove_edges_by_key(self, change, of, rng):
        keys = self._some_keys(of, rng)
        change.remove_edges_by_key(keys, of)
        for each in self._with_reverse(of):
            self.edges[each] = [edge for edge in self.edges[each] if edge[2].get("key") not in keys]

    def _set_edge_features(self, change, of, rng):
        keys = self._some_keys(of, rng)
        if not keys or not self._examples[of][0]:
            change.set_edge_features([], of)
            return
        rows, attributes = self._draw(of, rng, len(keys))
        change.set_edge_features(keys, of, **attributes)
        new = dict(zip(keys, rows, strict=True))
        for each in self._with_reverse(of):
            edges = self.edges[each]
            self.edges[each] = [(a, b, row | new.get(row.get("key"), {})) for a, b, row in edges]

    def _remove_edges_before(self, change, of, rng):
        name = min({"edge_time", "edge_weight"} & set(self._examples[of][0]), default=None)
        if not name or len(self.edges[of]) < 20:
            change.remove_edges_by_key([], of)
            return
        threshold = sorted(float(row[name]) for *_, row in self.edges[of])[rng.integers(8)]
        change.remove_edges_before(name, threshold, of)
        for each in self._with_reverse(of):
            self.edges[each] = [edge for edge in self.edges[each] if edge[2][name] >= threshold]

    def _add_to_features(self, change, name, rng):
        ids = self._some(name, rng, 4)
        _, attributes = self._draw(name, rng, len(ids))
        change.add_to_features(ids, attributes["x"], name)
        for id, term in zip(ids, attributes["x"], strict=True):
            self.nodes[name][id] = self.nodes[name][id] | {"x": self.nodes[name][id]["x"] + term}

    def _set_graph(self, change, name, rng):
        if self.now is not None:
            self.now = self.now + float(rng.uniform(1, 10))
        change.set_graph(**{} if self.now is None else {"now": self.now})


def accepted_by(client):
    description = client.describe()
    return description.node_types | description.edge_types


def assert_follows_changes(served, data, outputs_on, seed=0):
    """What-ifs and updates of each kind, alone and together. `outputs_on` takes a mirror."""
    mirror, client, rng = Mirror(data), served.client, np.random.default_rng(seed)
    accepted = accepted_by(client)
    for kinds in [*([kind] for kind in KINDS), KINDS * 2]:
        change = mirror.random_change(rng, kinds, accepted)
        reference = outputs_on(mirror)
        for options in ({"assuming": change}, {}):
            if not options:
                client.update(change)
            mirror.assert_served(client, reference, rng, **options)
            mirror.assert_served(client, reference, **options)
