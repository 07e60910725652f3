"""Finds the model's tensors that have a row for each node, and that it uses whole.

On a subgraph such a table must be cut to the subgraph's rows, and one that the model indexes for
itself must not be. A shape cannot tell them apart, or from a weight that happens to be as long.
"""

from contextlib import suppress
from itertools import islice, product

import numpy as np
from torch.nn import Embedding, Module, ParameterDict, ParameterList
from torch.nn.parameter import is_lazy

from gnnserve.graph.features import Features
from gnnserve.graph.store import Graph
from gnnserve.model.accuracy import TOLERANCE, worst_deviation
from gnnserve.model.runner import Model
from gnnserve.sampling.batch import gather
from gnnserve.sampling.probe_graph import make_probe_graph
from gnnserve.sampling.sampler import ReceptiveField, Sampler

_MAX_CHOICES = 256


def table_choices(module: Module, graph: Graph) -> list[dict[str, str]]:
    """Each way to give tables a node type, likeliest first."""
    weights: dict[str, list[str | None]] = {}
    tables: dict[str, list[str | None]] = {}
    for path, tensor in (*module.named_parameters(), *module.named_buffers()):
        rows = None if is_lazy(tensor) else tensor.shape[:1]
        if types := [name for name, nodes in graph.nodes.items() if rows == (nodes.count,)]:
            owner = module.get_submodule(path.rpartition(".")[0])
            stock = type(owner).__module__.startswith(("torch.nn.", "torch_geometric.nn."))
            if stock and not isinstance(owner, Embedding | ParameterDict | ParameterList):
                weights[path] = [None, *types]
            else:
                tables[path] = [*sorted(types, key=lambda name: name not in path), None]
    options = weights | tables  # the last vary first
    choices = [
        {path: name for path, name in zip(options, names, strict=True) if name is not None}
        for names in islice(product(*options.values()), _MAX_CHOICES)
    ]
    return choices if {} in choices else [*choices, {}]


def follows_its_nodes(model: Model, probe_graph: Graph) -> bool:
    """Whether shuffling the nodes only shuffles the answers, as it does if the tables are right."""
    rng = np.random.default_rng(0)
    order = {name: rng.permutation(nodes.count) for name, nodes in probe_graph.nodes.items()}
    shuffled = gather(Features(probe_graph), Sampler(probe_graph, ReceptiveField(1)).extract(order))
    wanted = {name: answers[order[name]] for name, answers in model.run_on(probe_graph).items()}
    return worst_deviation(model.run(model.feed(shuffled)), wanted) <= TOLERANCE


def why_fixed(model: Model, graph: Graph) -> str | None:
    """If the model is tied to the structure that it was trained on, why. To follow "because"."""
    advice = ". Are some of its edges outside data.edge_index, in a global or another attribute?"
    try:
        model.run_on(probe_graph := make_probe_graph(graph, seed=1, radius=20).graph)
    except Exception:
        return "the model runs only on a graph of the packed one's size" + advice
    with suppress(Exception):  # it may need its edges in another order
        if not follows_its_nodes(model, probe_graph):
            return "the model knows nodes by their place in the packed graph" + advice
    return None
