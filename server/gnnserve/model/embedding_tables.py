"""This module finds a model's embedding tables: tensors with a row for each node, used whole.

A model uses a table whole if it reads all rows at once, as in `conv(self.emb.weight, edge_index)`.
On a subgraph, such a table must be cut down to the rows of the subgraph's nodes. A table that the
model indexes for itself, as in `self.emb(n_id)`, must not be cut. Nor must an ordinary weight whose
length happens to equal the number of nodes. All three have the same length, so each choice of
tables is tried by running the model.
"""

from contextlib import suppress
from itertools import islice, product

import numpy as np
import torch
from torch import Tensor
from torch.nn import Embedding, Module, ParameterDict, ParameterList
from torch.nn.parameter import is_lazy

from gnnserve.graph.features import Features
from gnnserve.graph.store import Graph
from gnnserve.model.accuracy import TOLERANCE, worst_deviation
from gnnserve.model.runner import Model
from gnnserve.sampling.batch import gather
from gnnserve.sampling.probe_graph import make_ring_graph
from gnnserve.sampling.sampler import ReceptiveField, Sampler

_MAX_CHOICES = 256


def table_choices(module: Module, graph: Graph) -> list[dict[str, str]]:
    """Return the possible choices of embedding tables, with the likeliest first.

    A *choice* is one guess at which tensors are tables. It maps the dotted path of each such tensor
    to its node type, as in {"user_emb.weight": "user"}. The list always includes the empty choice,
    which means that the model has no tables.
    """
    # Both dicts map a tensor's path to the guesses for that tensor, with the likeliest first. A
    # guess is the node type that the tensor is a table for, or None for "not a table".
    likely_weights: dict[str, list[str | None]] = {}
    likely_tables: dict[str, list[str | None]] = {}
    for path, tensor in (*module.named_parameters(), *module.named_buffers()):
        if is_lazy(tensor):
            continue
        types = [name for name, nodes in graph.nodes.items() if tensor.shape[:1] == (nodes.count,)]
        if not types:
            continue
        if is_library_weight(module, path):
            likely_weights[path] = [None, *types]
        else:
            named_in_path_first = sorted(types, key=lambda name: name not in path)
            likely_tables[path] = [*named_in_path_first, None]

    # Only the first `_MAX_CHOICES` combinations are kept, and `product` varies its last arguments
    # fastest. The likely tables are therefore put last, so that their guesses are varied first.
    options = likely_weights | likely_tables
    choices = []
    for node_types in islice(product(*options.values()), _MAX_CHOICES):
        pairs = zip(options, node_types, strict=True)
        choices.append({path: name for path, name in pairs if name is not None})
    if {} not in choices:
        choices.append({})
    return choices


def is_library_weight(module: Module, path: str) -> bool:
    """Return whether a tensor is an ordinary weight of a torch or PyG layer, such as `Linear`.

    `Embedding`, `ParameterDict` and `ParameterList` do not count, because they often hold tables.
    """
    owner = module.get_submodule(path.rpartition(".")[0])
    from_library = type(owner).__module__.startswith(("torch.nn.", "torch_geometric.nn."))
    return from_library and not isinstance(owner, Embedding | ParameterDict | ParameterList)


def append_spare_rows(model: Model) -> None:
    """Lengthen each tensor in `Signature.spare_rows` by a row, which `fill_spare_rows` fills."""
    for table, _ in _with_spare_rows(model):
        table.data = torch.cat([table.data, table.data[:1]])


def fill_spare_rows(model: Model) -> None:
    for table, rule in _with_spare_rows(model):
        trained = table.data[:-1]
        table.data[-1] = trained.double().mean(dim=0).to(table.dtype) if rule == "mean" else 0


def _with_spare_rows(model: Model) -> list[tuple[Tensor, str]]:
    tensors = model.tensors()
    return [(tensors[path], rule) for path, rule in model.signature.spare_rows.items()]


def is_permutation_equivariant(model: Model, probe_graph: Graph) -> bool:
    """Return whether shuffling the nodes only shuffles the model's outputs in the same way.

    This tests the choice of embedding tables. For example, if a table was missed, its rows are not
    shuffled with the nodes, so each node gets another node's embedding and the outputs change.
    """
    rng = np.random.default_rng(0)
    order = {name: rng.permutation(nodes.count) for name, nodes in probe_graph.nodes.items()}
    subgraph = Sampler(probe_graph, ReceptiveField(1)).extract(order)
    shuffled = gather(Features(probe_graph), subgraph)
    expected = {name: output[order[name]] for name, output in model.run_on(probe_graph).items()}
    return worst_deviation(model.run(model.feed(shuffled)), expected) <= TOLERANCE


def why_tied_to_graph(model: Model, graph: Graph) -> str | None:
    """Return why the model is tied to the structure of its training graph, or None if it is not.

    A tied model fails, or gives wrong outputs, on a graph whose nodes are fewer, more or in another
    order. For example, it may keep its own copy of `edge_index`. The reason is worded to follow
    "because" in a message.
    """
    advice = ". Are some of its edges outside data.edge_index, in a global or another attribute?"
    try:
        probe_graph = make_ring_graph(graph)
        model.run_on(probe_graph)
    except Exception:
        return "the model runs only on a graph of the packed one's size" + advice
    # If the run on shuffled nodes raises, the model is not counted as tied. Shuffling also reorders
    # the edges, and the model may merely need them in a certain order.
    with suppress(Exception):
        if not is_permutation_equivariant(model, probe_graph):
            return "the model knows nodes by their place in the packed graph" + advice
    return None
