"""The oracle for explanations: plain PyG on a mirror with one edge gone, or one value reset."""

import numpy as np
import torch

from tests.graphs import assert_exact


def without_edge(mirror, effect):
    """Of parallel edges, this removes the first that has the effect's key and attributes."""

    def matches(source, target, row):
        same_values = (np.array_equal(row[k], v) for k, v in effect.attributes.items())
        named = (source, target, row.get("key")) == (effect.source, effect.target, effect.key)
        return named and all(same_values)

    other = mirror.copy()
    edges = other.edges[effect.edge_type]
    del edges[next(place for place, edge in enumerate(edges) if matches(*edge))]
    return other


def with_mean(mirror, effect):
    other = mirror.copy()
    nodes = other.nodes[effect.node_type]
    column = torch.stack([row[effect.attribute].flatten()[effect.column] for row in nodes.values()])
    values = nodes[effect.id][effect.attribute].clone()
    assert effect.value == values.flatten()[effect.column]
    values.view(-1)[effect.column] = column.double().nanmean()
    nodes[effect.id] = nodes[effect.id] | {effect.attribute: values}
    return other


def assert_explained(explanation, mirror, answer_on):
    """Check every number of an explanation. `answer_on` takes a mirror, and runs plain PyG."""

    def number(edited):
        return np.asarray(answer_on(edited)).reshape(-1)[explanation.column]

    assert_exact(np.float64(explanation.output), number(mirror))
    for effects, edit in ((explanation.edges, without_edge), (explanation.features, with_mean)):
        for effect in effects:
            assert_exact(np.float64(effect.without), number(edit(mirror, effect)))
        sizes = [abs(effect.without - explanation.output) for effect in effects]
        assert sizes == sorted(sizes, reverse=True)


def of_node(outputs_on, id, node_type="node"):
    """Turn a function that gives every type's outputs on a mirror into an `answer_on`."""
    return lambda mirror: outputs_on(mirror)[node_type][list(mirror.nodes[node_type]).index(id)]
