"""This module defines `gnnserve demo`, which trains a small model, serves it and calls it."""

import socket
from contextlib import suppress
from dataclasses import replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer

from gnnserve.cli.connection import Connection
from gnnserve.cli.flags import with_config
from gnnserve.cli.predict import show
from gnnserve.cli.serve import SighupReloader, until_signalled
from gnnserve.config import Config
from gnnserve.errors import ConfigError, ModelError
from gnnserve_client import Client

if TYPE_CHECKING:
    from torch import Tensor
    from torch_geometric.data import Data

_NODES_SHOWN = 5
_TIMED_CALLS = 200
# If this port is taken, the console gets any free one.
_CONSOLE_PORT = 8080


class Dataset(StrEnum):
    GENERATED = "generated"
    CORA = "cora"
    CITESEER = "citeseer"
    PUBMED = "pubmed"


@with_config()
def demo(
    config: Config,
    dataset: Annotated[Dataset, typer.Option(help="The graph to train on.")] = Dataset.GENERATED,
    data_root: Annotated[
        Path | None,
        typer.Option(help="The folder that holds Cora/raw and so on. Default: download them."),
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Exit after the first calls.")] = False,
) -> None:
    """Train a small model, serve it, call it, and keep serving."""
    if config.tls_cert:
        raise ConfigError("the demo calls itself without TLS: use --tls-cert with `gnnserve serve`")
    token = Connection(token_file=config.read_token_file).token()
    # The client is allowed to send its token without TLS, because it calls only the server that the
    # demo itself starts.
    connect = partial(Client, token=token, allow_insecure_token=True)
    reloader = SighupReloader()
    with until_signalled():
        from gnnserve.cli.demo_model import load, train
        from gnnserve.frontend.server import Server
        from gnnserve.packing.prepare import Options, prepare

        data, classes = load(dataset, data_root)
        print(f"Graph: {dataset}, {data.num_nodes:,} nodes, {data.num_edges:,} edges", flush=True)
        model, reference = train(data, len(classes))

        config = _with_console(config)
        with Server(lambda: prepare(model, data, Options(classes=classes)), config) as server:
            reloader.start(server._reload)
            with connect(server.address) as client:
                if version := client.describe().graph_version:
                    print(f"\nThe graph has had {version:,} changes since it was trained on")
                else:
                    _compare(client, data, reference, sampled=bool(config.fanout))
            with connect(server.address) as client:
                _show_latency(client)
            print(f"Metrics: http://{server.metrics_address}/metrics", flush=True)
            if not once:
                print(f"Console: http://{server.http_address}/")
                print(
                    f"\nServing until Ctrl-C. Try: gnnserve predict 7 3 --address {server.address}",
                    flush=True,
                )
                server.wait()


def _with_console(config: Config) -> Config:
    """Turn the console on. The demo's graph is no secret, so it is shown unless tokens are set."""
    tokens = config.read_token, config.read_token_file, config.write_token, config.write_token_file
    port = config.http_port
    if port is None:
        port = 0
        with suppress(OSError), socket.create_server((config.host, _CONSOLE_PORT)):
            port = _CONSOLE_PORT
    return replace(config, http_port=port, share_graph=config.share_graph or not any(tokens))


def _compare(client: Client, data: "Data", reference: "Tensor", *, sampled: bool) -> None:
    """Print a few of the server's answers, its test accuracy, and how far it differs from PyG.

    `reference` holds the outputs of a plain forward pass on the whole graph. `sampled` is true if
    the server samples neighbours, in which case its answers are expected to differ.

    Raises:
        ModelError: The answers differ from `reference`, and `sampled` is false.
    """
    import torch

    from gnnserve.model.accuracy import TOLERANCE, deviation

    test_ids = data.test_mask.nonzero().flatten()
    first = test_ids[:_NODES_SHOWN].tolist()
    print(f"\nclient.predict({first})")
    show(client.predict(first), with_labels=True)

    served = torch.from_numpy(client.predict(test_ids).outputs)
    accuracy = (served.argmax(dim=1) == data.y[test_ids]).float().mean()
    error = deviation(served, reference[test_ids])
    print(f"\nTest accuracy over gRPC: {accuracy:.1%} on {len(test_ids):,} nodes")
    print(f"Largest difference from PyG on the whole graph: {error:.1e}")
    if error > TOLERANCE and not sampled:
        raise ModelError("the served answers are not exact")


def _show_latency(client: Client) -> None:
    for node in np.random.default_rng(0).choice(client.ids(), _TIMED_CALLS):
        client.predict([node])
    p50, p95, p99 = (f"{1000 * seconds:.2f} ms" for seconds in client.latency()[:3])
    print(f"Latency of {_TIMED_CALLS} one-node calls: p50 {p50}, p95 {p95}, p99 {p99}")
