"""This module reads a table of nodes, with their ids, features, labels and types."""

import re
from collections.abc import Sequence

import numpy as np

from gnnserve.datasets.categories import Categories
from gnnserve.datasets.graph_options import NodeOptions
from gnnserve.datasets.index import NodeIndex
from gnnserve.datasets.interner import Codes
from gnnserve.datasets.named_columns import NamedColumns
from gnnserve.datasets.tables.cells import is_numeric, quoted
from gnnserve.datasets.tables.doubts import warn
from gnnserve.datasets.tables.headings import Column
from gnnserve.datasets.tables.id_columns import id_column
from gnnserve.datasets.tables.matrix import Matrix
from gnnserve.datasets.tables.numbers import NumberReader
from gnnserve.datasets.tables.table import Batch, Expected, Table, line_of
from gnnserve.errors import DataError
from gnnserve.graph.kernels import Array


def expected_of(options: NodeOptions) -> Expected:
    """Return hints for deciding whether the first row of a table of nodes is a header.

    The hints include the column names that the options ask for.
    """
    names = options.id, options.label, options.node_type_column
    lists = options.features, options.ignore, options.node_attributes
    return Expected(id_columns=1, names=[*names, *(name for each in lists for name in each or ())])


class NodeTable:
    """A `NodeTable` reads a whole table of nodes when it is constructed.

    It adds each node's id to the `NodeIndex` that it is given.

    Attributes:
        id: This is the column of ids, or None if the ids are row numbers.
        count: This is the number of rows read, including any that repeat an id.
        rows: If an id appears in several rows of the table, only one of those rows is used. This
            array gives the row that is used for each node. It is None if no id is repeated.
    """

    def __init__(self, table: Table, options: NodeOptions, index: NodeIndex) -> None:
        self.table = table
        self._options = options
        self._index = index
        label = table.select_one("label", options.label)
        types = table.select_one("node_type_column", options.node_type_column)
        self.labels = Categories(table, label, required=False) if label else None
        self.types = Categories(table, types, required=True) if types else None
        features = table.select("features", options.features or ())
        ignored = table.select("ignore", options.ignore or ())
        self.numbers = NumberReader(table)
        self.named = NamedColumns(
            table, "node_attributes", options.node_attributes or (), self.numbers
        )
        taken = {*filter(None, [label, types]), *ignored, *self.named.columns}
        self.id = self._id_column({*taken, *features})
        if options.features is None and not (options.feature_matrix or options.feature_entries):
            not_features = {*taken, self.id}
            features = [column for column in self._numeric_columns() if column not in not_features]
        self.features = Matrix(table, self.numbers, features, options.dtype or "float32")

        self._lines: list[Sequence[int]] = []
        wanted = [*filter(None, [self.id, label, types]), *features, *self.named.columns]
        batches = table.batches(wanted, keep_blank=not self.id)
        codes = np.concatenate([np.empty(0, np.int32), *map(self._add, batches)])
        if not len(codes):
            raise DataError(f"{table.path} has no rows. It was read as {table.form()}")
        self.count = len(codes)
        index.listed = len(index)
        self.rows = self._rows_taken(codes)
        self._check_for_a_total(int(codes[-1]))

    def _id_column(self, taken: set[Column]) -> Column | None:
        """Return the column of ids, or None if the ids are row numbers.

        Raises:
            DataError: The options conflict, or it is unclear which column holds the ids.
        """
        options = self._options
        if options.row_ids and options.id is not None:
            raise DataError(f"give {options.say('id')} or {options.say('row_ids')}, not both")
        if options.row_ids:
            return None
        if column := self.table.select_one("id", options.id):
            return column
        column = id_column(self.table, "id", taken)
        if column.has_fractions and not column.role and not options.id_kind:
            raise DataError(
                f"{self.table.path}, column {column}: {quoted(column.sample[-1])} looks like a"
                f" feature, not an id. Give {options.say('id', 'COLUMN')}, or"
                f" {options.say('row_ids', True)} if no column has ids"
            )
        return column

    def _numeric_columns(self) -> list[Column]:
        """Return the columns that can be features when the user names none.

        If the table has a header, a column with no name is left out. Such a column is taken to be
        the index that pandas writes with a `DataFrame`.
        """
        has_header = any(column.heading for column in self.table.columns)
        return [
            column
            for column in self.table.columns
            if column.holds != "text" and column.role != "id" and (column.name or not has_header)
        ]

    def _add(self, batch: Batch) -> Codes:
        """Read one batch of nodes, and return the number (code) that `NodeIndex` gives each id.

        Raises:
            DataError: An id is empty or wrongly repeated, or another cell cannot be read.
        """
        known = len(self._index)
        count = len(batch.lines)
        self._lines.append(batch.lines)
        codes_if_all_new = np.arange(known, known + count, dtype=np.int32)
        if self.id:
            codes = self._index.add(self.table, batch, self.id)
        else:
            self._index.list_rows(count)
            codes = codes_if_all_new
        if (codes < 0).any():
            raise self._empty_id(batch.lines[int(codes.argmin())])
        if self._options.repeated_ids == "fail" and (codes != codes_if_all_new).any():
            row = int((codes != codes_if_all_new).argmax())
            raise self._repeated(batch.lines[row], int(codes[row]))
        for collector in filter(None, [self.features, self.named, self.labels, self.types]):
            collector.add(batch)
        return codes

    def _rows_taken(self, codes: Codes) -> Array | None:
        """Return the row of the table to use for each id, or None if no id is repeated.

        The option `repeated_ids` says whether a repeated id's first row or its last row is used.
        """
        if len(codes) == len(self._index):
            return None
        if self._options.repeated_ids == "first":
            _, first_rows = np.unique(codes, return_index=True)
            return first_rows
        _, rows_from_end = np.unique(codes[::-1], return_index=True)
        return len(codes) - 1 - rows_from_end

    def _empty_id(self, line: int) -> DataError:
        why = "the id is empty"
        if {"source", "target"} <= {column.role for column in self.table.columns}:
            why += (
                ". The file seems to hold the edges too, as an export from Neo4j's APOC does. Put"
                " the rows that have an id in one file, and the other rows in another"
            )
        return self.table.error(line, self.id, why)

    def _repeated(self, line: int, code: int) -> DataError:
        say = self._options.say
        first_place = self.table.place(line_of(self._lines, code))
        first_place = first_place.removeprefix(f"{self.table.path}, ")
        return self.table.error(
            line,
            self.id,
            f"the id {quoted(self._index.id_of(code))} is also on {first_place}."
            f" Give {say('repeated_ids', 'first')} or"
            f" {say('repeated_ids', 'last')} to keep one, or {say('id', 'COLUMN')} for other ids."
            f" It was read as {self.table.form()}",
        )

    def _check_for_a_total(self, code: int) -> None:
        """Refuse a last row whose id is "Total", and warn of one that sums the rows above it.

        `code` is the number that `NodeIndex` gave to that row's id.
        """
        last_id = self._index.id_of(code)
        if self._options.id_kind or is_numeric(last_id):
            return
        error = self.table.error(
            self._lines[-1][-1],
            self.id,
            f"{quoted(last_id)} looks like a row of totals. Remove it, or if it is a node, give"
            f" {self._options.say('id_kind', 'text')}",
        )
        if re.fullmatch(r"(grand |sub)?totals?:?", last_id, re.IGNORECASE):
            raise error
        if self.features.ends_with_sums():
            warn(str(error))
