"""What a request means by the proto's comments, worked out apart from the server's own decoders.

It is only asked about what the server has accepted, so any exception is a fault of the server's.
"""

import struct

import numpy as np
import torch

from gnnserve_client.wire import pb

_FORMATS = {pb.DATA_TYPE_FLOAT32: "<f", pb.DATA_TYPE_FLOAT64: "<d", pb.DATA_TYPE_INT64: "<q"}


def ids_of(message):
    raw = [id for [id] in struct.iter_unpack("<q", message.raw_integers)]
    [ids] = [list(each) for each in (message.integers, message.texts, raw) if each] or [[]]
    return ids


def array_of(tensor):
    assert not (tensor.raw and tensor.values)
    raw = tensor.raw and [each for [each] in struct.iter_unpack(_FORMATS[tensor.dtype], tensor.raw)]
    return np.array(list(raw or tensor.values), float).reshape(list(tensor.shape))


def edge_type_of(name, usable):
    given = name.source, name.relation, name.target
    [of] = (of for of in usable if all(a in ("", b) for a, b in zip(given, of, strict=True)))
    return of


def apply(mirror, change):
    """To a `Mirror` of a typed graph whose nodes have only an x, and whose edges have nothing."""
    for step in change.steps:
        kind = step.WhichOneof("kind")
        if kind == "erase_nodes":  # A random digest matches no node.
            continue
        (_edges if kind.endswith("edges") else _nodes)(mirror, kind, getattr(step, kind))


def _nodes(mirror, kind, step):
    name, ids = step.node_type, ids_of(step.ids)
    nodes = mirror.nodes[name]
    if kind == "remove_nodes":
        for id in set(ids):
            del nodes[id]
            for of, edges in mirror.edges.items():
                mirror.edges[of] = [
                    e for e in edges if (name, id) not in zip(of[::2], e, strict=False)
                ]
        return
    for at, id in enumerate(ids):
        if kind == "add_nodes" and step.exist_ok and id in nodes:
            continue
        assert (id in nodes) == (kind == "set_features")
        assert list(step.attributes) == ["x"]
        x = torch.tensor(array_of(step.attributes["x"])).float()
        assert len(x) == len(ids)
        assert x.isfinite().all()
        nodes[id] = {"x": x[at]}


def _edges(mirror, kind, step):
    of = edge_type_of(step.edge_type, mirror.edges)
    pairs = list(zip(ids_of(step.sources), ids_of(step.targets), strict=True))
    ways = [(of, pairs)]
    if step.undirected and pairs:
        [back] = (each for each in mirror.edges if each[::2] == of[::-2])
        ways.append((back, [(b, a) for a, b in pairs if back != of or a != b]))
    for each, some in ways:
        if kind == "add_edges":
            assert all(a in mirror.nodes[each[0]] and b in mirror.nodes[each[2]] for a, b in some)
            mirror.edges[each] += [(a, b, {}) for a, b in some]
        else:
            mirror.edges[each] = [edge for edge in mirror.edges[each] if edge[:2] not in some]
