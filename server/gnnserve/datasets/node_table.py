"""Reads a table of nodes."""

from collections.abc import Sequence

import numpy as np

from gnnserve.datasets.categories import Categories
from gnnserve.datasets.graph_options import NodeOptions
from gnnserve.datasets.index import NodeIndex, is_a_total
from gnnserve.datasets.interner import Codes
from gnnserve.datasets.tables.cells import quoted
from gnnserve.datasets.tables.headings import Column
from gnnserve.datasets.tables.id_columns import id_column
from gnnserve.datasets.tables.matrix import Matrix
from gnnserve.datasets.tables.numbers import NumberReader
from gnnserve.datasets.tables.table import Batch, Expected, Table, line_of
from gnnserve.errors import DataError
from gnnserve.graph.kernels import Array


def expected_of(options: NodeOptions) -> Expected:
    names = options.id, options.label, options.node_type_column
    return Expected(1, [*names, *(options.features or ()), *(options.ignore or ())])


class NodeTable:
    """It lists its ids in `index`.

    Attributes:
        rows: The row of the table that each node takes, or None if none is passed over.
    """

    def __init__(self, table: Table, options: NodeOptions, index: NodeIndex) -> None:
        self.table, self._options, self._index = table, options, index
        label = table.select_one("label", options.label)
        types = table.select_one("node_type_column", options.node_type_column)
        self.labels = Categories(table, label, required=False) if label else None
        self.types = Categories(table, types, required=True) if types else None
        features = table.select("features", options.features or ())
        taken = {*filter(None, [label, types]), *table.select("ignore", options.ignore or ())}
        self.id = self._id_column({*taken, *features})
        if options.features is None and not (options.feature_matrix or options.feature_entries):
            features = [each for each in self._numeric_columns() if each not in (*taken, self.id)]
        self.numbers = NumberReader(table)
        self.features = Matrix(table, self.numbers, features, options.dtype or "float32")

        self._lines: list[Sequence[int]] = []
        wanted = [*filter(None, [self.id, label, types]), *features]
        batches = table.batches(wanted, keep_blank=not self.id)
        codes = np.concatenate([np.empty(0, np.int32), *map(self._add, batches)])
        if not len(codes):
            raise DataError(f"{table.path} has no rows. It was read as {table.form()}")
        self.count, index.listed = len(codes), len(index)
        self.rows = self._rows_taken(codes)
        self._refuse_a_total(int(codes[-1]))

    def _id_column(self, taken: set[Column]) -> Column | None:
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
        """Below a header, one with no name is an index that pandas wrote."""
        headed = any(each.heading for each in self.table.columns)
        return [
            each
            for each in self.table.columns
            if each.holds != "text" and each.role != "id" and (each.name or not headed)
        ]

    def _add(self, batch: Batch) -> Codes:
        before, count = len(self._index), len(batch.lines)
        self._lines.append(batch.lines)
        codes = in_order = np.arange(before, before + count, dtype=np.int32)
        if self.id:
            codes = self._index.add(self.table, batch, self.id)
        else:
            self._index.list_rows(count)
        if (codes < 0).any():
            raise self.table.error(batch.lines[int(codes.argmin())], self.id, "the id is empty")
        if self._options.repeated_ids == "fail" and (codes != in_order).any():
            at = int((codes != in_order).argmax())
            raise self._repeated(batch.lines[at], int(codes[at]))
        for each in filter(None, [self.features, self.labels, self.types]):
            each.add(batch)
        return codes

    def _rows_taken(self, codes: Codes) -> Array | None:
        if len(codes) == len(self._index):
            return None
        if self._options.repeated_ids == "first":
            return np.unique(codes, return_index=True)[1]
        return len(codes) - 1 - np.unique(codes[::-1], return_index=True)[1]

    def _repeated(self, line: int, code: int) -> DataError:
        say = self._options.say
        return self.table.error(
            line,
            self.id,
            f"the id {quoted(self._index.id_of(code))} is also on {self.table.unit}"
            f" {line_of(self._lines, code)}. Give {say('repeated_ids', 'first')} or"
            f" {say('repeated_ids', 'last')} to keep one, or {say('id', 'COLUMN')} for other ids."
            f" It was read as {self.table.form()}",
        )

    def _refuse_a_total(self, code: int) -> None:
        if not self._options.id_kind and is_a_total(last := self._index.id_of(code)):
            raise self.table.error(
                self._lines[-1][-1],
                self.id,
                f"{quoted(last)} looks like a row of totals. Remove it, or if it is a node, give"
                f" {self._options.say('id_kind', 'text')}",
            )
