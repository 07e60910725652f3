"""This module turns a table into changes for `gnnserve update`, and sends them in batches."""

import hashlib
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gnnserve.datasets.account import counted
from gnnserve.datasets.graph_options import EdgeOptions, NodeOptions
from gnnserve.datasets.nodes import Nodes
from gnnserve.datasets.reading import read
from gnnserve.datasets.sources import Sources, parse_options
from gnnserve.datasets.tables.doubts import collecting
from gnnserve.datasets.tables.options import Wording
from gnnserve.errors import ConfigError, GnnServeError
from gnnserve.graph.convert import ADJ_T, EDGE_INDEX, EDGE_KEYS
from gnnserve.graph.kernels import Array
from gnnserve.graph.naming import choices, find_edge_type
from gnnserve.graph.store import EdgeType
from gnnserve.progress import phase
from gnnserve.sizes import MIB
from gnnserve_client import Change, Client, Description, Limits

_BATCH_ROWS = 10_000
_BATCH_BYTES = 4 * MIB

_SAY = Wording("flag")

# Each of these attributes comes from the columns that an option names. Any other attribute comes
# from the column that has its name.
_OPTION_OF = {
    "x": "features",
    "edge_weight": "weight",
    ADJ_T: "weight",
    "edge_attr": "edge_features",
}


@dataclass(frozen=True)
class Addition:
    """An `Addition` holds a table's rows, and says how to make a change of some of them.

    Attributes:
        noun: This is "node" or "edge".
        columns: Each of these arrays has a row for each node or edge.
        make_change: This function takes some rows of `columns`.
        identity: This holds all else that decides what a change does.
    """

    path: Path
    noun: str
    columns: dict[str, Array]
    make_change: Callable[[dict[str, Array]], Change]
    identity: object


def read_nodes(
    path: Path, given: dict[str, Any], description: Description, asked: str | None, existing: str
) -> Addition:
    node_types = description.node_types
    name = asked or (next(iter(node_types)) if len(node_types) == 1 else "")
    if name not in node_types:
        raise ConfigError(f"--node-type must be {choices(list(node_types))}")
    spec = node_types[name]
    defaults = {"id_kind": spec.id_kind, "node_attributes": _named(spec.attributes)}
    if "x" not in spec.attributes:
        defaults["features"] = []
    options = parse_options(NodeOptions, _precise(defaults) | given | {"file": path}, _SAY, Path())
    with phase("Reading the nodes", always=True) as advance, collecting() as doubts:
        reader = Nodes(name, options, advance)
        [store] = reader.finish().values()
    print(reader.account, *(f"Warning: {doubt}" for doubt in doubts), sep="\n", file=sys.stderr)
    attributes = _shaped(store.attributes, {} if spec.transformed else spec.attributes)

    def make_change(rows: dict[str, Array]) -> Change:
        ids = rows["ids"]
        values = {key: rows[f".{key}"] for key in attributes}
        change = Change().add_nodes(ids, exist_ok=existing != "fail", node_type=name, **values)
        if existing == "replace" and values:
            change.set_features(ids, node_type=name, **values)
        return change

    columns = {"ids": _as_array(store.ids)} | {f".{key}": rows for key, rows in attributes.items()}
    return Addition(path, "node", columns, make_change, (name, existing))


def read_edges(
    path: Path,
    given: dict[str, Any],
    description: Description,
    asked: str | None,
    undirected: bool | None,
) -> Addition:
    edge_type = _edge_type(asked, description)
    spec = description.edge_types[edge_type]
    if spec.reverse and undirected is None:
        raise ConfigError(
            f"{tuple(edge_type)} has the reverse {spec.reverse}. Give --undirected to add to both,"
            " or --no-undirected for this one alone"
        )
    for attribute in spec.attributes:
        if attribute != ADJ_T and (option := _OPTION_OF.get(attribute)) and option not in given:
            raise ConfigError(f"the model reads {attribute}, so give {_SAY(option, 'COLUMN')}")
    defaults = {"key_kind": spec.key_kind, "edge_attributes": _named(spec.attributes)}
    options = parse_options(EdgeOptions, _precise(defaults) | given | {"file": path}, _SAY, Path())
    ends = {
        name: NodeOptions(_SAY, id_kind=description.node_types[name].id_kind)
        for name in (edge_type.source, edge_type.target)
    }
    reading = read(Sources(ends, {edge_type: options}, typed=True), show_progress=True)
    print(reading.account, file=sys.stderr)
    store = dict(reading.data[tuple(edge_type)])
    sources, targets = store.pop(EDGE_INDEX).numpy()
    columns = {
        "sources": _as_array(reading.ids[edge_type.source])[sources],
        "targets": _as_array(reading.ids[edge_type.target])[targets],
    }
    if EDGE_KEYS in store:
        columns["keys"] = store.pop(EDGE_KEYS)
    if ADJ_T in spec.attributes and "edge_weight" in store:
        store[ADJ_T] = store.pop("edge_weight")
    attributes = _shaped(store, spec.attributes)

    def make_change(rows: dict[str, Array]) -> Change:
        # An attribute that is called `edge_type` takes the place of the type's name.
        values = {"edge_type": tuple(edge_type)} | {key: rows[f".{key}"] for key in attributes}
        ends = rows["sources"], rows["targets"]
        return Change().add_edges(*ends, undirected, keys=rows.get("keys"), **values)

    columns |= {f".{key}": rows for key, rows in attributes.items()}
    return Addition(path, "edge", columns, make_change, (edge_type, undirected))


def send(client: Client, addition: Addition, limits: Limits, *, again: bool) -> str:
    """Send a table's rows a batch at a time, and return a sentence that says what was done.

    A batch's request id is a hash of its rows. So if the command fails and is run again, the server
    skips the batches that it has applied.
    """
    count = len(next(iter(addition.columns.values())))
    row_bytes = sum(map(_row_bytes, addition.columns.values()))
    # A change may hold its rows twice, as it does to replace nodes.
    batch_bytes = min(_BATCH_BYTES, limits.max_message_bytes // 4)
    batch_rows = max(1, min(_BATCH_ROWS, batch_bytes // row_bytes))
    first_version = version = client.describe().graph_version
    num_repeated = 0
    with phase(f"Adding the {addition.noun}s", count, always=True) as advance:
        for start in range(0, count, batch_rows):
            size = min(batch_rows, count - start)
            rows = {name: array[start : start + size] for name, array in addition.columns.items()}
            request_id = None if again else _hash_of(addition.identity, start, rows)
            try:
                made = client.update(addition.make_change(rows), request_id)
            except GnnServeError as error:
                raise GnnServeError(
                    f"{addition.path} has failed after {counted(start, addition.noun)}, at the next"
                    f" {size:,}: {error}. If you run the command again, it skips those that are in"
                ) from None
            if made <= first_version:
                num_repeated += size
            version = max(version, made)
            advance(size)
    text = f"Sent {counted(count - num_repeated, addition.noun)}. The graph is at version {version}"
    if num_repeated:
        text += f". Skipped {num_repeated:,} that were sent in the last day, which --again repeats"
    return text


def _edge_type(asked: str | None, description: Description) -> EdgeType:
    names = asked.split(",") if asked else [""]
    if len(names) not in (1, 3):
        raise ConfigError(f"--edge-type is {asked!r}, but must be RELATION or all three names")
    pattern = names if len(names) == 3 else ["", names[0], ""]
    edge_types = [EdgeType(*triple) for triple in description.edge_types]
    return find_edge_type(pattern, edge_types, "the graph has")


def _named(attributes: Iterable[str]) -> list[str]:
    return [name for name in attributes if name not in _OPTION_OF]


def _precise(defaults: dict[str, Any]) -> dict[str, Any]:
    """Return the options that are set. Numbers are read as float64, which the server then casts."""
    options = {name: value for name, value in defaults.items() if value is not None}
    return options | {"dtype": "float64"}


def _shaped(read: dict[str, Any], specs: dict[str, Any]) -> dict[str, Array]:
    """Return a table's attributes as arrays, with the row shapes that the server has for them."""
    arrays = {name: values.numpy() for name, values in read.items() if hasattr(values, "numpy")}
    for name, spec in specs.items():
        if name in arrays and arrays[name].size == len(arrays[name]) * np.prod(spec.shape):
            arrays[name] = arrays[name].reshape(len(arrays[name]), *spec.shape)
    return arrays


def _as_array(ids: list[Any]) -> Array:
    return np.array(ids, object if ids and isinstance(ids[0], str) else np.int64)


def _row_bytes(column: Array) -> int:
    if column.dtype == object:
        return 4 * max(map(len, column), default=0) + 6  # A character takes up to 4 bytes.
    return int(column[:1].nbytes) or 1


def _hash_of(identity: object, start: int, rows: dict[str, Array]) -> str:
    digest = hashlib.sha256(ascii((identity, start, list(rows))).encode())
    for array in rows.values():
        digest.update(ascii(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return f"table-{digest.hexdigest()[:32]}"
