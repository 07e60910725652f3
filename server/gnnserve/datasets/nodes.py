"""This module gathers nodes' ids, features and labels from the files that a `NodeOptions` names."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch

from gnnserve.datasets.account import Account, columns, counted, names, shape
from gnnserve.datasets.feature_files import Entries, read_matrix
from gnnserve.datasets.graph_options import NodeOptions
from gnnserve.datasets.index import NodeIndex
from gnnserve.datasets.node_table import NodeTable, expected_of
from gnnserve.datasets.tables.cells import quoted
from gnnserve.datasets.tables.doubts import warn, warn_if_rounded
from gnnserve.datasets.tables.headings import Column
from gnnserve.datasets.tables.opening import open_table
from gnnserve.datasets.tables.sparse import SparseTable
from gnnserve.errors import DataError
from gnnserve.graph.convert import FEATURE_NAMES
from gnnserve.graph.kernels import Array
from gnnserve.resources import free_host_bytes

# An id takes about this much memory while it is read, and as a Python object afterwards.
_BYTES_A_NODE = 100


@dataclass(frozen=True)
class NodeStore:
    """A `NodeStore` holds the ids and the PyG attributes of one node type.

    Attributes:
        rows: The option `node_type_column` splits the nodes of one table into several types. This
            array then gives the positions of this type's nodes among the nodes of all types.
            Without that option, it is None.
    """

    ids: list[Any]
    attributes: dict[str, Any]
    rows: Array | None


class Nodes:
    """`Nodes` reads a table of nodes and the nodes' feature files. Any of these may be absent.

    Tables of edges may add further ids to `index` until `finish` is called.

    Attributes:
        row_of_code: `index` gives each id a provisional number, its *code*, when it first sees the
            id. After `finish`, `row_of_code[code]` is that node's row in the graph. This attribute
            is None if every node's row equals its code.
        id_space: This is the Neo4j id space of these nodes, or "" if no heading has named one.
        is_first_row_named: This is true once an edge has named the first listed node.
    """

    def __init__(self, name: str, options: NodeOptions, advance: Callable[[int], None]) -> None:
        self.name = name
        self.options = options
        self.index = NodeIndex(options)
        self.account = Account()
        self.row_of_code: Array | None = None
        self.is_first_row_named = False
        self._table: NodeTable | None = None
        self._used_columns: list[Column | None] = []
        if options.file:
            with open_table(options.file, options, expected_of(options), advance) as table:
                self._table = NodeTable(table, options, self.index)
        else:
            self._refuse_options_of_a_table()
        id_column = self._table.id if self._table else None
        self.id_space = id_column.id_space if id_column else ""
        self._matrix = self._read_matrix()
        self._are_row_numbers = bool(self.index.listed and not id_column)
        if options.first_id is not None and id_column:
            raise DataError(f"{options.say('first_id')} needs {options.say('row_ids', True)}")
        path = options.feature_entries
        self._entries = Entries(path, options, self.index, advance) if path else None

    @property
    def origin(self) -> str:
        """Say where the ids are listed, such as "nodes.csv, column 'id'", for use in a message."""
        if self._table and self._table.id:
            return f"{self.options.file}, column {self._table.id}"
        return f"the row numbers of {self.options.file or self.options.feature_matrix}"

    @property
    def named_attributes(self) -> list[str]:
        return list(self._table.named.names.values()) if self._table else []

    @property
    def may_count_from_1(self) -> bool:
        """Return whether the ids are row numbers from 0, although no edge has named a node 0."""
        is_default = self._are_row_numbers and self.options.first_id is None
        return is_default and not self.is_first_row_named

    def match_matrix(self, table: SparseTable, count: int) -> None:
        """Make these nodes the `count` rows, or the `count` columns, of an adjacency matrix.

        Raises:
            DataError: The number of nodes is not `count`.
        """
        self.is_first_row_named = True
        if not len(self.index):
            if count * _BYTES_A_NODE > free_host_bytes():
                raise DataError(f"{table.path} has {count:,} nodes, which would not fit in memory")
            self.index.list_rows(count, table.first_id)
            self.index.listed = count
        elif self.index.listed != count:
            raise DataError(
                f"{table.path} is {table.form()}, but {self.index.listed or 0:,} nodes are listed."
                " Give a table of nodes or a feature matrix with one row for each of its nodes"
            )
        elif self.index.is_shuffled_range(table.first_id):
            warn(
                f"the rows of {table.path} were matched in order to those of {self.options.file}."
                " If the matrix is numbered by id, sort that table by id"
            )

    def finish(self) -> dict[str, NodeStore]:
        """Give every node its row, and return the ids and attributes of each node type.

        Raises:
            DataError: There are no nodes, or their ids, features or labels cannot be used.
        """
        ids, self.row_of_code = self.index.finish()
        if not len(ids):
            raise DataError(
                f"there are no nodes{self.options.say.where}: the table of edges has no rows"
            )
        self.account.headline = f"{counted(len(ids), 'node')} with {self.index.kind()} ids"
        self._account_for_ids()
        if self.may_count_from_1:
            say = self.options.say
            warn(
                f"no edge names node 0, the first of {self.origin}. If the edges count from 1, give"
                f" {say('first_id', 1)}, and otherwise {say('first_id', 0)}"
            )
        labels = self._labels()
        stores = {}
        for name, rows in self._rows_by_type().items():
            stores[name] = self._store(name, ids, rows, labels)
        if self._table:
            if filled := self._table.numbers.filled:
                self.account.add("filled", f"{counted(filled, 'cell')}, with {self.options.fill:g}")
            self.account.add_unused_columns(self._table.table, self._used_columns)
        return stores

    def _store(self, name: str, ids: Any, rows: Array | None, labels: dict[str, Any]) -> NodeStore:
        """Build the `NodeStore` of one node type.

        `rows` selects the nodes that have this type. If `rows` is None, all the nodes have it.
        """
        if rows is None:
            attributes = self._features("x", None) | labels
        else:
            ids = ids.take(rows)
            attributes = self._features(quoted(name), rows) | labels
            if labels:
                attributes["y"] = labels["y"][rows]
        attributes |= self._named_attributes(rows)
        if "x" not in attributes:
            attributes["num_nodes"] = len(ids)
        return NodeStore(ids.to_pylist(), attributes, rows)

    def _named_attributes(self, rows: Array | None) -> dict[str, Any]:
        """Return the attributes that the option `node_attributes` asks for, of some nodes."""
        table = self._table
        if not table or not table.named.columns:
            return {}
        if self.index.listed != len(self.index):
            raise DataError(f"an added node would have no {self.options.say('node_attributes')}")
        self._used_columns += table.named.columns
        return table.named.take(self._table_rows(rows), self.account, optional=rows is not None)

    def _table_rows(self, rows: Array | None) -> Array | None:
        """Return the rows of the table that hold some nodes. None stands for every row."""
        assert self._table
        if rows is None:
            return self._table.rows
        return self._without_repeats(np.arange(self._table.count))[rows]

    def _refuse_options_of_a_table(self) -> None:
        """Raise DataError if an option names a column although there is no table of nodes."""
        for name in ("id", "features", "ignore", "label", "node_type_column", "node_attributes"):
            if getattr(self.options, name) not in (None, ()):
                raise DataError(
                    f"{self.options.say(name)} needs a table of nodes, and none is given"
                )

    def _read_matrix(self) -> Array | None:
        """Read the matrix of features, or return None if the options name no such file.

        If there is no table of nodes, the matrix's row numbers become the nodes' ids.

        Raises:
            DataError: The matrix cannot be read, or its length differs from the table's.
        """
        path = self.options.feature_matrix
        if not path:
            return None
        matrix = read_matrix(path, self.options)
        table = self._table
        if not table:
            self.index.list_rows(len(matrix))
            self.index.listed = len(matrix)
            return matrix
        if len(matrix) != table.count:
            raise DataError(
                f"{path} has {len(matrix):,} rows, but {table.table.path} has {table.count:,}."
                f" That was read as {table.table.form()}"
            )
        return self._without_repeats(matrix)

    def _account_for_ids(self) -> None:
        """Tell the user where the ids came from, and which nodes were skipped or added."""
        add = self.account.add
        table = self._table
        listed = self.index.listed
        if table:
            self.account.add_file(table.table)
            self._used_columns.append(table.id)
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

    def _rows_by_type(self) -> dict[str, Array | None]:
        """Return a dict that maps each node type to the rows of its nodes.

        If no column gives the nodes' types, there is only one type. It maps to None, which stands
        for all rows.
        """
        if not self._table or not self._table.types:
            return {self.name: None}
        types = self._table.types
        type_numbers, type_names = types.numbered()
        type_numbers = self._without_repeats(type_numbers)
        rows_by_type: dict[str, Array | None] = {}
        counts = []
        for number, name in enumerate(type_names):
            rows = np.flatnonzero(type_numbers == number)
            if len(rows):
                rows_by_type[name] = rows
                counts.append(f"{len(rows):,} {quoted(name)}")
        self._used_columns.append(types.column)
        self.account.add("types", f"{columns([types.column])}: {', '.join(counts)}")
        return rows_by_type

    def _labels(self) -> dict[str, Any]:
        """Return a dict with the nodes' labels as `y`, or an empty dict if no column gives labels.

        If the labels are text, `y` holds class numbers, and the dict also has the class names as
        `classes`.
        """
        if not self._table or not self._table.labels:
            return {}
        labels = self._table.labels
        y, classes = labels.labels(self._table.numbers)
        missing_label = np.nan if y.dtype.kind == "f" else -1
        y = self._padded(self._without_repeats(y), missing_label)
        self._used_columns.append(labels.column)
        self.account.add("y", f"{shape(y)}, from {columns([labels.column])}")
        attributes: dict[str, Any] = {"y": torch.from_numpy(y)}
        if classes:
            self.account.add("classes", names(classes))
            attributes["classes"] = classes
        return attributes

    def _features(self, topic: str, rows: Array | None) -> dict[str, Any]:
        """Return a dict with the nodes' features as `x`, or an empty dict if there are no features.

        `rows` selects the nodes, and None selects all of them. `x` joins up to three sources side
        by side, in this order: the table's columns, the file `feature_matrix` and the file
        `feature_entries`. `topic` labels the line that describes `x` in the user's summary.
        """
        options = self.options
        dtype = options.dtype or "float32"
        chosen = slice(None) if rows is None else rows
        parts, headings = self._table_features(rows)
        if self._matrix is not None:
            parts[str(options.feature_matrix)] = self._padded(self._matrix, options.fill)[chosen]
        if self._entries:
            dense = self._entries.dense(len(self.index), self.row_of_code, dtype)
            parts[f"{options.feature_entries} ({self._entries.table.form()})"] = dense[chosen]
        if not parts:
            self.account.add(topic, "no features")
            return {}
        arrays = list(parts.values())
        if len(arrays) > 1 and dtype == "float32" and self._matrix is not None:
            warn_if_rounded(self._matrix, options.feature_matrix, options.say)
        x = arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=1, dtype=dtype)
        self.account.add(topic, f"{shape(x)}, from {' and '.join(parts)}")
        attributes: dict[str, Any] = {"x": torch.from_numpy(x)}
        if any(headings):
            attributes[FEATURE_NAMES] = headings + [""] * (x.shape[1] - len(headings))
        return attributes

    def _table_features(self, rows: Array | None) -> tuple[dict[str, Array], list[str]]:
        """Return the features in the table of nodes, and the heading of each one.

        The features come as a dict of one item, or of none. The item's key describes them for the
        user's summary, for example "columns 'age', 'height'".
        """
        table = self._table
        if not table or not table.features.columns:
            return {}, []
        # A column that is empty for all of these nodes is dropped in two cases. The first is that
        # the user did not list the feature columns. The second is that the nodes are split into
        # types, because the column may then hold a feature of another type.
        optional = self.options.features is None or rows is not None
        values, origins = table.features.take(self._table_rows(rows), optional=optional)
        used = list(dict.fromkeys(origins))
        if not used:
            return {}, []
        self._used_columns += used
        if rows is None:
            values = self._padded(values, self.options.fill)
        headings = []
        for column, group in groupby(origins):
            if column.holds == "lists" and column.heading:
                headings += [f"{column.heading}[{place}]" for place, _ in enumerate(group)]
            else:
                headings += [column.heading for _ in group]
        return {columns(used): values}, headings

    def _without_repeats(self, by_table_row: Array) -> Array:
        """Drop the values of the table's rows that were skipped because their id is repeated.

        `by_table_row` has one value for each row of the table. The result has one for each distinct
        id.
        """
        assert self._table
        return by_table_row if self._table.rows is None else by_table_row[self._table.rows]

    def _padded(self, values: Array, fill: float | None) -> Array:
        """Append a row of `fill` to `values` for each node that only the edges name.

        Raises:
            DataError: There are such nodes, and `fill` is None.
        """
        added = len(self.index) - len(values)
        if not added:
            return values
        if fill is None:
            raise DataError(
                f"edges add {counted(added, 'node')} with no features. Give"
                f" {self.options.say('fill', 'NUMBER')} to stand in for those"
            )
        padding = np.full((added, *values.shape[1:]), fill, values.dtype)
        return np.concatenate([values, padding])
