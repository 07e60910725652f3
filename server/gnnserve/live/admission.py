"""This module checks that a bundle's model may be served on a graph that others share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from gnnserve.errors import ModelError, StateError
from gnnserve.graph.columns import chunks
from gnnserve.graph.lineage import Origin, Parts, find_origin
from gnnserve.graph.schema import fingerprint, schema_conflict
from gnnserve.graph.store import Graph, describe_attribute
from gnnserve.model.preprocessing import Transform, require_same
from gnnserve.storage.origins import origin_of
from gnnserve.storage.state_store import StateStore
from gnnserve_client.wire import DEFAULT_MODEL


def require_same_schema(packed: Graph, base: Graph) -> None:
    if conflict := schema_conflict(packed, base):
        raise ModelError(f"the bundle has another schema: {conflict}")


def require_same_transforms(
    packed: Graph, transforms: dict[str, Transform], served: dict[str, Transform]
) -> None:
    """Raise ModelError unless a bundle has the served transform of each `x` that it has."""
    wanted = {name: it for name, it in served.items() if "x" in packed.nodes[name].attributes}
    require_same(transforms, wanted)


def find_bundle_origin(store: StateStore | None, packed: Graph, base: Graph) -> Origin:
    """Find which version of the served graph a bundle was packed from.

    Raises:
        ModelError, StateError: The bundle holds another graph.
    """
    if store:
        return origin_of(store.log, packed, fingerprint(packed))
    fault = "its nodes or its edges differ"
    try:
        if origin := find_origin(Parts.of(packed), [(base.version, Parts.of(base))]):
            return origin
    except ModelError as error:
        fault = str(error)
    raise ModelError(
        f"the bundle holds another graph than the other models are on: {fault}. Pack every model"
        " with the same data and ids. To serve another graph, restart the server"
    )


def require_precision(packed: Graph, base: Graph) -> None:
    """Raise ModelError if the shared graph has rounded a value that a bundle holds in full."""
    for store_key, name in packed.attribute_keys:
        own = packed.attributes_of(store_key)[name]
        shared = base.attributes_of(store_key).get(name)
        if shared is None or own.dtype.kind != "f" or own.itemsize <= shared.itemsize:
            continue
        for chunk in chunks(own):
            if not np.array_equal(own[chunk].astype(shared.dtype), own[chunk], equal_nan=True):
                raise ModelError(
                    f"the model needs {describe_attribute((store_key, name))} as {own.dtype}, and"
                    f" the graph holds it as {shared.dtype}. Start the server with this bundle as"
                    " its default model"
                )


@contextmanager
def naming_model(name: str, path: Path | None) -> Iterator[None]:
    """Say which model an error in the block is about, unless it is the default one."""
    try:
        yield
    except (ModelError, StateError) as error:
        if name == DEFAULT_MODEL:
            raise
        kind = StateError if isinstance(error, StateError) else ModelError
        raise kind(f"model {name!r}, from {path}, cannot be served: {error}") from error
