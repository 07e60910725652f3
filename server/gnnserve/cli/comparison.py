"""This module changes a served graph and checks each answer, for `gnnserve verify`.

The reference is a second copy of the model, which runs without hooks on a snapshot of the graph.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gnnserve.config import Config
from gnnserve.device import is_out_of_memory
from gnnserve.errors import ConfigError, ModelError, summary
from gnnserve.frontend.server import Server
from gnnserve.graph.convert import TABLE_ROW
from gnnserve.graph.features import Features
from gnnserve.graph.kernels import NOTHING, Array, Indices
from gnnserve.graph.store import Edges, Graph, Nodes
from gnnserve.model.accuracy import deviation, worst_row
from gnnserve.model.heads import Head
from gnnserve.model.servable import Servable
from gnnserve.packing.verification import small_batches
from gnnserve.sampling.batch import gather
from gnnserve.sampling.subgraph import Subgraph, whole
from gnnserve.storage.bundle import load_bundle, open_bundle
from gnnserve_client import Change, Client, Description, Prediction
from gnnserve_client.wire.ids import pick

_ROWS_A_STEP = 8
# The SDK's methods have parameters of these names, so they cannot send such an attribute.
_RESERVED_NAMES = {"ids", "exist_ok", "src", "dst", "undirected"}
_TIMEOUT_SECONDS = 3600


class Comparison(NamedTuple):
    """A `Comparison` holds the largest difference from plain PyG for one output and version."""

    when: str
    kind: str
    num_answers: int
    difference: float
    worst_id: Any

    def __str__(self) -> str:
        return (
            f"{self.when}: {self.num_answers:,} {self.kind} answers differ by at most"
            f" {self.difference:.2g}, at {self.worst_id!r}"
        )


@contextmanager
def private_server(bundle: Path, config: Config) -> Iterator[Client]:
    """Serve a bundle on a free loopback port, with a log that is thrown away, and give a client."""
    with tempfile.TemporaryDirectory(prefix="gnnserve-verify-") as folder:
        private = Config(
            port=0,
            metrics_port=0,
            state_dir=Path(folder),
            audit_share=0,  # An audit could hide a wrong plan, by replacing it.
            max_queue_seconds=_TIMEOUT_SECONDS,
            slow_request_seconds=_TIMEOUT_SECONDS,
            device=config.device,
            plan=config.plan,
            compile=config.compile,
            answer_cache=config.answer_cache,
            cached_loader=config.cached_loader,
            memory=config.memory,
            batch_memory=config.batch_memory,
            threads=config.threads,
        )
        with (
            Server(lambda: load_bundle(bundle), private) as server,
            Client(server.address, timeout=_TIMEOUT_SECONDS) as client,
        ):
            yield client


def compare(bundle: Path, client: Client, rounds: int, seed: int) -> Iterator[Comparison]:
    """Compare a server's answers with plain PyG's as packed, and after each round of changes."""
    rng = np.random.default_rng(seed)
    description = client.describe()
    device = torch.device(description.device)
    reference = load_bundle(bundle)
    reference.bound.model.to(device)
    graph = reference.bound.graph
    yield from _compare_once("As packed", reference, client, device)

    for number in range(1, rounds + 1):
        change = _random_change(graph, description, rng)
        if not change:
            return
        client.update(change)
        snapshot = Path(client.snapshot(timeout=_TIMEOUT_SECONDS))
        changed = reference.on_later_graph(open_bundle(snapshot).graph)
        graph = changed.bound.graph
        yield from _compare_once(f"After change {number}", changed, client, device)
        shutil.rmtree(snapshot)


def _compare_once(
    when: str, reference: Servable, client: Client, device: torch.device
) -> Iterator[Comparison]:
    graph = reference.bound.graph
    subgraph = _whole_of(reference)
    for head, expected in _plain_outputs(reference, subgraph, device).items():
        ask: Callable[..., Prediction]
        if head.is_by_edge:
            keys, positions = _first_of_each_key(graph.edges[head.store_key], subgraph, head)
            asked, expected, ask = keys, expected[positions], client.predict_edges
        else:
            nodes = graph.nodes[head.node_type]
            asked, ask = _ids(nodes, np.arange(nodes.count)), client.predict
        if not asked:
            raise ModelError("no edge has a key to ask about it by: pack with edge_keys=")
        batches = [pick(asked, rows) for rows in small_batches(np.arange(len(asked)))]
        served = [ask(batch, head.store_key, output=head.name).outputs for batch in batches]
        actual = torch.from_numpy(np.concatenate(served))
        kind = f"{'edge' if head.is_by_edge else head.node_type} {head.name}".strip()
        worst_id = asked[worst_row(actual, expected)]
        yield Comparison(when, kind, len(asked), deviation(actual, expected), worst_id)


def _first_of_each_key(edges: Edges, subgraph: Subgraph, head: Head) -> tuple[list[Any], Indices]:
    """Return each distinct key, and the position in `subgraph` of the edge that it stands for."""
    if not edges.keys:
        return [], NOTHING
    _, first = np.unique(edges.keys.identities(), return_index=True)
    positions = subgraph.edges[head.store_key].e_id.argsort()[edges.keys.edge_ids[first]]
    return pick(edges.keys.as_ids(), first), positions


def _whole_of(reference: Servable) -> Subgraph:
    # The model may rely on edges that were sorted by target when it was packed.
    golden_edges = reference.bound.golden_graph.edges
    sorted_types = [name for name, edges in golden_edges.items() if edges.is_sorted_by_target]
    return whole(reference.bound.graph, by_target=sorted_types, keeps_edge_ids=True)


def _plain_outputs(
    reference: Servable, subgraph: Subgraph, device: torch.device
) -> dict[Head, Tensor]:
    graph = reference.bound.graph
    model = reference.bound.model
    try:
        return model.run_heads(model.feed(gather(Features(graph, device), subgraph)))
    except Exception as error:
        if is_out_of_memory(error):
            raise ConfigError(f"plain PyG cannot run on the whole graph on {device}") from None
        raise ModelError(f"plain PyG fails on the whole graph: {summary(error)}") from error


def _random_change(graph: Graph, description: Description, rng: np.random.Generator) -> Change:
    """Return a change with a step of each kind that the model accepts, for every type.

    New values are copied from random rows of the graph, so they are of the kind that the model
    knows.
    """
    change = Change()
    for edge_type, edges in graph.edges.items():
        is_accepted = "add_edges" in description.edge_types[edge_type].accepts
        if not edges.count or not is_accepted or _RESERVED_NAMES & edges.attributes.keys():
            continue
        sources = graph.nodes[edge_type.source]
        targets = graph.nodes[edge_type.target]
        removed_sources, removed_targets = edges.edge_index()[:, _some_rows(edges, rng)]
        removed = _ids(sources, removed_sources), _ids(targets, removed_targets)
        change.remove_edges(*removed, undirected=False, missing_ok=True, edge_type=edge_type)
        added = [
            _ids(ends, rng.integers(ends.count, size=_ROWS_A_STEP)) for ends in (sources, targets)
        ]
        attributes = _keywords({"edge_type": edge_type}, edges, _ROWS_A_STEP, rng)
        change.add_edges(added[0], added[1], undirected=False, **attributes)

    for name, nodes in graph.nodes.items():
        accepts = description.node_types[name].accepts
        # A transform expects raw features, and the graph holds only transformed ones.
        is_transformed = description.node_types[name].transformed
        can_send_rows = not is_transformed and _RESERVED_NAMES.isdisjoint(nodes.attributes)
        if can_send_rows and "set_features" in accepts:
            rows = _some_rows(nodes, rng)
            attributes = _keywords({"node_type": name}, nodes, len(rows), rng)
            change.set_features(_ids(nodes, rows), **attributes)
        if can_send_rows and "add_nodes" in accepts:
            attributes = _keywords({"node_type": name}, nodes, 1, rng)
            change.add_nodes([_unused_id(nodes, rng)], **attributes)
        if "remove_nodes" in accepts and nodes.count > _ROWS_A_STEP:
            change.remove_nodes(_ids(nodes, _some_rows(nodes, rng)[:1]), node_type=name)
    return change


def _some_rows(store: Nodes | Edges, rng: np.random.Generator) -> Indices:
    return rng.choice(store.count, min(_ROWS_A_STEP, store.count), replace=False)


def _keywords(
    type_keyword: dict[str, Any], store: Nodes | Edges, count: int, rng: np.random.Generator
) -> dict[str, Any]:
    """Return a step's keywords: its type, and the attributes of `count` random rows.

    A homogeneous graph may have an attribute called `edge_type`, which then takes that keyword.
    """
    rows = rng.integers(store.count, size=count)
    drawn = {name: array[rows] for name, array in store.attributes.items() if name != TABLE_ROW}
    return type_keyword | drawn


def _ids(nodes: Nodes, rows: Array) -> list[Any]:
    return [nodes.ids.id_of(row) for row in rows.tolist()]


def _unused_id(nodes: Nodes, rng: np.random.Generator) -> int | str:
    """Return a random id, which is so large that no graph is likely to have it."""
    number = int(rng.integers(1 << 61, 1 << 62))
    return str(number) if nodes.ids.kind == "text" else number
