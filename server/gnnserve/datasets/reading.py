"""The one reader behind `gnnserve.read_graph` and `gnnserve pack`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
from torch_geometric.data import Data, HeteroData

from gnnserve.datasets.account import Account, counted
from gnnserve.datasets.edge_table import EdgeTable, expected_of
from gnnserve.datasets.edges import edge_fields
from gnnserve.datasets.mirroring import mirror_and_merge
from gnnserve.datasets.nodes import Nodes
from gnnserve.datasets.saved import read_saved
from gnnserve.datasets.sources import UNTYPED, Sources
from gnnserve.datasets.tables.opening import open_table
from gnnserve.graph.convert import AnyData
from gnnserve.graph.store import EdgeType
from gnnserve.progress import phase


@dataclass(frozen=True)
class Reading:
    data: AnyData
    ids: Any  # a list, or for a `HeteroData` a dict of them
    account: str


def read(sources: Sources, *, show_progress: bool) -> Reading:
    """Raises DataError."""
    size = sum(map(_size, sources.files)) if not sources.saved else 0
    with phase("Reading the graph", size or None, always=show_progress) as advance:
        if sources.saved:
            options = sources.nodes[UNTYPED[0]], sources.edges[UNTYPED]
            data, ids, accounts = read_saved(sources.saved, *options)
        else:
            data, ids, accounts = _read_tables(sources, advance)
    pa.default_memory_pool().release_unused()
    return Reading(data, ids, "\n".join(map(str, accounts)))


def _read_tables(
    sources: Sources, advance: Callable[[int], None]
) -> tuple[AnyData, Any, list[Account]]:
    nodes = {name: Nodes(name, options, advance) for name, options in sources.nodes.items()}
    tables = {}
    for name, options in sources.edges.items():
        assert options.file
        ends = nodes[name[0]], nodes[name[2]]
        with open_table(options.file, options, expected_of(options, ends), advance) as table:
            tables[name] = EdgeTable(table, options, ends)

    node_stores = {name: store for each in nodes.values() for name, store in each.finish().items()}
    typed = sources.typed or any(each.rows is not None for each in node_stores.values())
    data = HeteroData() if typed else Data()
    for node_type, store in node_stores.items():
        (data[node_type] if typed else data).update(store.attributes)
    accounts, made = {name: Account() for name in tables}, {}
    for name, edges in tables.items():
        made[name] = edge_fields(name, edges, node_stores, accounts[name])
        for edge_type, attributes in made[name].items():
            (data[edge_type] if typed else data).update(attributes)
    for name, options in sources.edges.items():  # only now, so that reverse types come last
        counts = [mirror_and_merge(data, EdgeType(*t), options, accounts[name]) for t in made[name]]
        accounts[name].headline = f"{', '.join(name)}: " * sources.typed + counted(
            sum(counts), "edge"
        )
    for node_type, each in nodes.items():
        each.account.headline = f"{node_type}: " * sources.typed + each.account.headline

    ids = {name: store.ids for name, store in node_stores.items()}
    every = [*(each.account for each in nodes.values()), *accounts.values()]
    return data, ids if typed else ids[UNTYPED[0]], every


def _size(path: Path) -> int:
    """For the progress bar. Opening it will say what is wrong with it."""
    with suppress(OSError):
        parts = path.rglob("*.parquet") if path.is_dir() else [path]
        return sum(each.stat().st_size for each in parts)
    return 0
