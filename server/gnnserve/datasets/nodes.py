"""Gathers the nodes that one set of options describes: their ids, features and labels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gnnserve.datasets.account import Account, columns, counted, names, shape
from gnnserve.datasets.feature_files import Entries, read_matrix
from gnnserve.datasets.graph_options import NodeOptions
from gnnserve.datasets.index import NodeIndex
from gnnserve.datasets.node_table import NodeTable, expected_of
from gnnserve.datasets.tables.cells import quoted
from gnnserve.datasets.tables.headings import Column
from gnnserve.datasets.tables.opening import open_table
from gnnserve.errors import DataError
from gnnserve.graph.kernels import Array


@dataclass(frozen=True)
class NodeStore:
    ids: list[Any]
    attributes: dict[str, Any]
    rows: Array | None  # among all of these nodes, if a column has split them into types


class Nodes:
    """Edges may add to `index` until `finish`.

    Attributes:
        rows: After `finish`, each code's row, or None if that is itself.
    """

    def __init__(self, name: str, options: NodeOptions, advance: Callable[[int], None]) -> None:
        self.name, self.options = name, options
        self.index, self.account = NodeIndex(options), Account()
        self.rows: Array | None = None
        self._table: NodeTable | None = None
        self._used: list[Column | None] = []
        if options.file:
            with open_table(options.file, options, expected_of(options), advance) as table:
                self._table = NodeTable(table, options, self.index)
        else:
            self._refuse_options_of_a_table()
        self._matrix = self._read_matrix()
        path = options.feature_entries
        self._entries = Entries(path, options, self.index, advance) if path else None

    @property
    def origin(self) -> str:
        """Where the listed ids are from, for the user."""
        if self._table and self._table.id:
            return f"{self.options.file}, column {self._table.id}"
        return f"the row numbers of {self.options.file or self.options.feature_matrix}"

    def finish(self) -> dict[str, NodeStore]:
        """By node type. Raises DataError."""
        ids, self.rows = self.index.finish()
        if not len(ids):
            raise DataError(f"there are no nodes{self.options.say.where}: no edge names any")
        self.account.headline = f"{counted(len(ids), 'node')} with {self.index.kind()} ids"
        self._account_for_ids()
        labels, stores = self._labels(), {}
        for name, rows in self._types().items():
            own = (ids if rows is None else ids.take(rows)).to_pylist()
            attributes = self._features("x" if rows is None else quoted(name), rows) | labels
            if labels and rows is not None:
                attributes["y"] = labels["y"][rows]
            if "x" not in attributes:
                attributes["num_nodes"] = len(own)
            stores[name] = NodeStore(own, attributes, rows)
        if self._table:
            if filled := self._table.numbers.filled:
                self.account.add("filled", f"{counted(filled, 'cell')}, with {self.options.fill:g}")
            self.account.left_out(self._table.table, self._used)
        return stores

    def _refuse_options_of_a_table(self) -> None:
        for name in ("id", "features", "ignore", "label", "node_type_column"):
            if getattr(self.options, name) not in (None, ()):
                raise DataError(
                    f"{self.options.say(name)} needs a table of nodes, and none is given"
                )

    def _read_matrix(self) -> Array | None:
        if not (path := self.options.feature_matrix):
            return None
        matrix = read_matrix(path, self.options)
        if not (table := self._table):
            self.index.list_rows(len(matrix))
            self.index.listed = len(matrix)
            return matrix
        if len(matrix) != table.count:
            raise DataError(
                f"{path} has {len(matrix):,} rows, but {table.table.path} has {table.count:,}."
                f" That was read as {table.table.form()}"
            )
        return matrix if table.rows is None else matrix[table.rows]

    def _account_for_ids(self) -> None:
        add, table, listed = self.account.add, self._table, self.index.listed
        if table:
            self.account.read(table.table)
            self._used.append(table.id)
        if table and table.id:
            add("ids", columns([table.id]))
        else:
            add("ids", "row numbers" if listed else "those that the edges name, sorted")
        add("text ids", self.index.why_text())
        if table and table.rows is not None:
            repeats = counted(table.count - len(table.rows), "row")
            add("passed over", f"{repeats} with a repeated id, for the {self.options.repeated_ids}")
        if listed and listed < len(self.index):
            add("added", f"{counted(len(self.index) - listed, 'node')} that only edges name")

    def _types(self) -> dict[str, Array | None]:
        if not self._table or not (types := self._table.types):
            return {self.name: None}
        codes, found = types.numbered()
        codes = self._of_listed(codes)
        split = {name: np.flatnonzero(codes == at) for at, name in enumerate(found)}
        self._used.append(types.column)
        counts = [f"{len(rows):,} {quoted(name)}" for name, rows in split.items() if len(rows)]
        self.account.add("types", f"{columns([types.column])}: {', '.join(counts)}")
        return {name: rows for name, rows in split.items() if len(rows)}

    def _labels(self) -> dict[str, Any]:
        if not self._table or not (labels := self._table.labels):
            return {}
        y, classes = labels.labels(self._table.numbers)
        y = self._padded(self._of_listed(y), np.nan if y.dtype.kind == "f" else -1)
        self._used.append(labels.column)
        self.account.add("y", f"{shape(y)}, from {columns([labels.column])}")
        self.account.add("classes", names(classes or []))
        return {"y": torch.from_numpy(y)} | ({"classes": classes} if classes else {})

    def _features(self, topic: str, rows: Array | None) -> dict[str, Any]:
        """The table's columns, then the matrix, then the entries."""
        options, parts = self.options, {}
        if (table := self._table) and table.features.columns:
            taken = table.rows if rows is None else self._of_listed(np.arange(table.count))[rows]
            optional = options.features is None or rows is not None
            values, used = table.features.take(taken, optional=optional)
            self._used += used
            if used:
                parts[columns(used)] = (
                    values if rows is not None else self._padded(values, options.fill)
                )
        chosen = slice(None) if rows is None else rows
        if self._matrix is not None:
            parts[str(options.feature_matrix)] = self._padded(self._matrix, options.fill)[chosen]
        if self._entries:
            dense = self._entries.dense(len(self.index), self.rows, options.dtype or "float32")
            parts[f"{options.feature_entries} ({self._entries.table.form()})"] = dense[chosen]
        if not parts:
            self.account.add(topic, "no features")
            return {}
        x, *more = parts.values()
        x = np.concatenate([x, *more], axis=1, dtype=options.dtype or "float32") if more else x
        self.account.add(topic, f"{shape(x)}, from {' and '.join(parts)}")
        return {"x": torch.from_numpy(x)}

    def _of_listed(self, by_row: Array) -> Array:
        assert self._table
        return by_row if self._table.rows is None else by_row[self._table.rows]

    def _padded(self, listed: Array, fill: float | None) -> Array:
        """With rows for the nodes that edges have added."""
        if not (added := len(self.index) - len(listed)):
            return listed
        if fill is None:
            raise DataError(
                f"edges add {counted(added, 'node')} with no features. Give"
                f" {self.options.say('fill', 'NUMBER')} to stand in for those"
            )
        return np.concatenate([listed, np.full((added, *listed.shape[1:]), fill, listed.dtype)])
