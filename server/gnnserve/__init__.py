"""Serve an unmodified PyTorch Geometric model over gRPC.

For example, this packs a model into a bundle, and then serves the model in the same process:

    gnnserve.pack("model.bundle", model=model, data=data, build=Net)
    with gnnserve.serve(model, data) as server: ...
"""

from typing import TYPE_CHECKING, Any

import gnnserve_client

__version__ = "0.2.0"

if gnnserve_client.__version__ != __version__:
    raise ImportError(
        f"gnnserve {__version__} found gnnserve_client {gnnserve_client.__version__} beside it."
        " gnnserve brings its own SDK: run `pip uninstall gnnserve-client`, then reinstall gnnserve"
    )

from gnnserve.errors import (
    BundleError,
    ConfigError,
    DataError,
    GnnServeError,
    ModelError,
    StateError,
)

if TYPE_CHECKING:
    from gnnserve.api import Server, load_graph, load_transform, pack, read_graph, serve

__all__ = [
    "BundleError",
    "ConfigError",
    "DataError",
    "GnnServeError",
    "ModelError",
    "Server",
    "StateError",
    "load_graph",
    "load_transform",
    "pack",
    "read_graph",
    "serve",
]


def __getattr__(name: str) -> Any:
    """Import the API on first use, so that `gnnserve --help` needs no torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gnnserve import api

    return getattr(api, name)
