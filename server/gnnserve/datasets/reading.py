"""This module reads a graph from a user's files, for `gnnserve.read_graph` and `gnnserve pack`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
from torch_geometric.data import Data, HeteroData

from gnnserve.datasets.account import Account, counted
from gnnserve.datasets.edge_table import EdgeTable, expected_of
from gnnserve.datasets.edges import EdgeName, edge_fields
from gnnserve.datasets.graph_options import EdgeOptions
from gnnserve.datasets.id_spaces import distinct_id_spaces
from gnnserve.datasets.mirroring import mirror_and_merge
from gnnserve.datasets.nodes import Nodes, NodeStore
from gnnserve.datasets.saved import read_saved
from gnnserve.datasets.sources import UNTYPED_EDGE, UNTYPED_NODE, Sources
from gnnserve.datasets.tables.doubts import collecting
from gnnserve.datasets.tables.opening import open_bytes, open_table
from gnnserve.datasets.tables.parts import parts_of
from gnnserve.datasets.tables.sparse import sparse_format
from gnnserve.errors import DataError
from gnnserve.graph.convert import OWNERS, AnyData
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
    if sources.saved and _is_sparse_matrix(sources.saved, sources.edges[UNTYPED_EDGE]):
        sources = replace(sources, saved=None)  # It is then read as the table of edges.
    total_bytes = 0 if sources.saved else sum(map(_size, sources.files))
    with (
        phase("Reading the graph", total_bytes or None, always=show_progress) as advance,
        collecting() as doubts,
    ):
        if sources.saved:
            node_options = sources.nodes[UNTYPED_NODE]
            edge_options = sources.edges[UNTYPED_EDGE]
            data, ids, accounts = read_saved(sources.saved, node_options, edge_options)
        else:
            data, ids, accounts = _read_tables(sources, advance)
    pa.default_memory_pool().release_unused()
    paragraphs = [*map(str, accounts), *(f"Warning: {doubt}" for doubt in doubts)]
    return Reading(data, ids, "\n".join(paragraphs))


def _is_sparse_matrix(path: Path, options: EdgeOptions) -> bool:
    """Return whether a file is a sparse matrix, unless the options name arrays within it."""
    with open_bytes(path) as file:
        return options.source is None and sparse_format(path, file.peek()) is not None


def _read_tables(
    sources: Sources, advance: Callable[[int], None]
) -> tuple[AnyData, Any, list[Account]]:
    """Return the graph that the tables make, its node ids, and a summary of each table."""
    nodes = {name: Nodes(name, options, advance) for name, options in sources.nodes.items()}
    edge_tables = {}
    for edge_type, options in list(sources.edges.items()):
        assert options.file
        ends = _ends(edge_type, nodes)
        with open_table(options.file, options, expected_of(options, ends), advance) as table:
            # If the table of edges is all that there is, its headings may name the node types.
            is_alone = not sources.typed and not len(ends[0].index)
            if is_alone and (types := distinct_id_spaces(table, options)):
                node_options = dict.fromkeys(types, sources.nodes[UNTYPED_NODE])
                nodes = {name: Nodes(name, node_options[name], advance) for name in types}
                edge_type = types[0], "to", types[1]
                sources = Sources(node_options, {edge_type: options}, typed=True)
            edge_tables[edge_type] = EdgeTable(table, options, _ends(edge_type, nodes))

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
    if not is_hetero:
        _record_owners(data, nodes[UNTYPED_NODE].named_attributes, edge_tables[UNTYPED_EDGE])
    edge_accounts = _add_edges(data, sources, edge_tables, node_stores)

    ids = {name: store.ids for name, store in node_stores.items()}
    accounts = [group.account for group in nodes.values()] + edge_accounts
    return data, ids if is_hetero else ids[UNTYPED_NODE], accounts


def _record_owners(data: Data, of_nodes: list[str], edges: EdgeTable) -> None:
    """Record whose each named attribute is. Its length cannot show that if the counts are equal."""
    of_edges = list(edges.named.names.values())
    if in_both := set(of_nodes) & set(of_edges):
        raise DataError(f"the nodes and the edges cannot both have an attribute {min(in_both)!r}")
    if owners := dict.fromkeys(of_nodes, "node") | dict.fromkeys(of_edges, "edge"):
        setattr(data, OWNERS, owners)


def _ends(edge_type: EdgeName, nodes: dict[str, Nodes]) -> tuple[Nodes, Nodes]:
    source, _, target = edge_type
    return nodes[source], nodes[target]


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
    with suppress(OSError, DataError):
        files = parts_of(path) if path.is_dir() else [path]
        return sum(file.stat().st_size for file in files)
    return 0
