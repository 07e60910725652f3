"""This module reads a graph from a user's files, for `gnnserve.read_graph` and `gnnserve pack`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
from torch_geometric.data import Data, HeteroData

from gnnserve.datasets.account import Account, counted
from gnnserve.datasets.edge_table import EdgeTable, expected_of
from gnnserve.datasets.edges import EdgeName, edge_fields
from gnnserve.datasets.mirroring import mirror_and_merge
from gnnserve.datasets.nodes import Nodes, NodeStore
from gnnserve.datasets.saved import read_saved
from gnnserve.datasets.sources import UNTYPED_EDGE, UNTYPED_NODE, Sources
from gnnserve.datasets.tables.opening import open_table
from gnnserve.graph.convert import AnyData
from gnnserve.graph.store import EdgeType
from gnnserve.progress import phase


@dataclass(frozen=True)
class Reading:
    """A `Reading` is a graph that has been read from files.

    Attributes:
        ids: These are the node ids in row order: a list, or for a `HeteroData` a dict of lists by
            node type.
        account: This summary tells the user how their files were understood.
    """

    data: AnyData
    ids: Any
    account: str


def read(sources: Sources, *, show_progress: bool) -> Reading:
    """Read the tables, or the saved graph, that `sources` describes.

    Raises:
        DataError: A file cannot be read, or can be read in more than one way.
    """
    total_bytes = 0 if sources.saved else sum(map(_size, sources.files))
    with phase("Reading the graph", total_bytes or None, always=show_progress) as advance:
        if sources.saved:
            node_options = sources.nodes[UNTYPED_NODE]
            edge_options = sources.edges[UNTYPED_EDGE]
            data, ids, accounts = read_saved(sources.saved, node_options, edge_options)
        else:
            data, ids, accounts = _read_tables(sources, advance)
    pa.default_memory_pool().release_unused()
    return Reading(data, ids, "\n".join(map(str, accounts)))


def _read_tables(
    sources: Sources, advance: Callable[[int], None]
) -> tuple[AnyData, Any, list[Account]]:
    """Return the graph that the tables make, its node ids, and a summary of each table."""
    nodes = {name: Nodes(name, options, advance) for name, options in sources.nodes.items()}
    edge_tables = _read_edge_tables(sources, nodes, advance)

    # `Nodes.finish` gives every node its final row. It runs only after the edges have been read,
    # because an edge that names a new id may add a node.
    node_stores: dict[str, NodeStore] = {}
    for name, group in nodes.items():
        node_stores |= group.finish()
        if sources.typed:
            group.account.headline = f"{name}: {group.account.headline}"

    is_hetero = sources.typed or any(store.rows is not None for store in node_stores.values())
    data = HeteroData() if is_hetero else Data()
    for node_type, store in node_stores.items():
        _pyg_store(data, node_type).update(store.attributes)
    edge_accounts = _add_edges(data, sources, edge_tables, node_stores)

    ids = {name: store.ids for name, store in node_stores.items()}
    accounts = [group.account for group in nodes.values()] + edge_accounts
    return data, ids if is_hetero else ids[UNTYPED_NODE], accounts


def _read_edge_tables(
    sources: Sources, nodes: dict[str, Nodes], advance: Callable[[int], None]
) -> dict[EdgeName, EdgeTable]:
    edge_tables = {}
    for name, options in sources.edges.items():
        assert options.file
        source, _, target = name
        ends = nodes[source], nodes[target]
        with open_table(options.file, options, expected_of(options, ends), advance) as table:
            edge_tables[name] = EdgeTable(table, options, ends)
    return edge_tables


def _add_edges(
    data: AnyData,
    sources: Sources,
    edge_tables: dict[EdgeName, EdgeTable],
    node_stores: dict[str, NodeStore],
) -> list[Account]:
    """Add the edges of every table to `data`, and return a summary of each table."""
    accounts = {name: Account() for name in edge_tables}
    fields_by_table = {}
    for name, edges in edge_tables.items():
        fields_by_table[name] = edge_fields(name, edges, node_stores, accounts[name])
        for edge_type, attributes in fields_by_table[name].items():
            _pyg_store(data, edge_type).update(attributes)

    # Reverse edges are added only after the edges of every table are in the graph. Any new reverse
    # edge type, such as "rev_buys", thus comes after all the types that the tables hold.
    for name, options in sources.edges.items():
        account = accounts[name]
        count = 0
        for edge_type in fields_by_table[name]:
            count += mirror_and_merge(data, EdgeType(*edge_type), options, account)
        account.headline = counted(count, "edge")
        if sources.typed:
            account.headline = f"{', '.join(name)}: {account.headline}"
    return list(accounts.values())


def _pyg_store(data: AnyData, node_or_edge_type: str | EdgeName) -> Any:
    """Return the object that holds a type's attributes, which for a `Data` is the graph itself."""
    return data[node_or_edge_type] if isinstance(data, HeteroData) else data


def _size(path: Path) -> int:
    """Return a table's size in bytes for the progress bar, or 0 if it cannot be found.

    Errors are ignored here, because opening the table will report them.
    """
    with suppress(OSError):
        files = path.rglob("*.parquet") if path.is_dir() else [path]
        return sum(file.stat().st_size for file in files)
    return 0
