"""Reads a table of edges."""

import numpy as np

from gnnserve.datasets.categories import Categories
from gnnserve.datasets.ends import ROLES, end_columns
from gnnserve.datasets.graph_options import EdgeOptions
from gnnserve.datasets.interner import Codes
from gnnserve.datasets.nodes import Nodes
from gnnserve.datasets.tables.cells import quoted
from gnnserve.datasets.tables.id_columns import interner
from gnnserve.datasets.tables.matrix import Matrix
from gnnserve.datasets.tables.numbers import NumberReader
from gnnserve.datasets.tables.table import Batch, Expected, Table
from gnnserve.errors import DataError
from gnnserve.graph.kernels import Array

_CHUNK_EDGES = 1 << 22  # so large that the allocator hands each back to the system


def expected_of(options: EdgeOptions, ends: tuple[Nodes, Nodes]) -> Expected:
    names = options.source, options.target, options.weight, options.edge_type_column
    closed = all(each.index.listed for each in ends) and options.unknown_endpoints == "fail"
    return Expected(
        2,
        [*names, *(options.edge_features or ())],
        lambda cell: any(cell in each.index for each in ends),
        closed,
    )


class EdgeTable:
    """It adds to the indexes of its two ends where it may."""

    def __init__(self, table: Table, options: EdgeOptions, ends: tuple[Nodes, Nodes]) -> None:
        self.table, self._options, self._ends = table, options, ends
        self.numbers = NumberReader(table)
        weight = table.select_one("weight", options.weight)
        features = table.select("edge_features", options.edge_features or ())
        types = table.select_one("edge_type_column", options.edge_type_column)
        if weight and weight.holds == "lists":
            raise DataError(f"{options.say('weight')} is a column of lists, not of numbers")
        self.types = Categories(table, types, required=True) if types else None
        self.matrices: dict[str, Matrix] = {}  # by the attribute that it makes
        if weight:
            dtype = "float64" if options.dtype == "float64" else "float32"
            self.matrices["edge_weight"] = Matrix(table, self.numbers, [weight], dtype)
        if features:
            dtype = options.dtype or "float32"
            self.matrices["edge_attr"] = Matrix(table, self.numbers, features, dtype)
        others = [*filter(None, [weight, types]), *features]
        self.columns = end_columns(table, options, others, [each.name for each in ends])

        self.count = 0
        self._chunks: list[Codes] = []  # each [2, _CHUNK_EDGES]
        for batch in table.batches([*self.columns, *others]):
            self._keep(np.stack(self._codes(batch)))
            for each in filter(None, [*self.matrices.values(), self.types]):
                each.add(batch)

    def take_index(self) -> Array:
        """[2, edges], with -1 for an unknown end. It gives up its own copy as it goes."""
        index = np.empty((2, self.count), np.int64)
        for start in range(0, self.count, _CHUNK_EDGES):
            chunk = self._chunks.pop(0)[:, : self.count - start]
            for side, nodes in enumerate(self._ends):
                codes = chunk[side]
                rows = codes if nodes.rows is None else np.append(nodes.rows, np.int32(-1))[codes]
                index[side, start : start + _CHUNK_EDGES] = rows
        return index

    def _keep(self, codes: Codes) -> None:
        while codes.shape[1]:
            if not (at := self.count % _CHUNK_EDGES):
                self._chunks.append(np.empty((2, _CHUNK_EDGES), np.int32))
            count = min(codes.shape[1], _CHUNK_EDGES - at)
            self._chunks[-1][:, at : at + count], codes = codes[:, :count], codes[:, count:]
            self.count += count

    def _codes(self, batch: Batch) -> list[Codes]:
        policy, sides = self._options.unknown_endpoints, []
        for nodes, column in zip(self._ends, self.columns, strict=True):
            adds = not nodes.index.listed or policy == "add"
            sides.append((nodes.index.add if adds else nodes.index.find)(self.table, batch, column))
        if policy != "skip" and min(codes.min() for codes in sides) < 0:
            row, side = divmod(int((np.stack(sides, axis=1) < 0).argmax()), 2)
            raise self._unknown(batch, row, side)
        return sides

    def _unknown(self, batch: Batch, row: int, side: int) -> DataError:
        nodes, column, say = self._ends[side], self.columns[side], self._options.say
        skip = say("unknown_endpoints", "skip")
        if not (cell := interner(self.table, batch, column)[row].as_py()):
            why = f"the {ROLES[side]} is empty. Give {skip} to pass over such edges"
        else:
            where = nodes.origin
            why = f"{quoted(cell)} is not an id in {where}"
            if near := nodes.index.resembling(cell):  # escaped, as the two may look the same
                why = f"{cell[:60]!a} is not an id in {where}, which has {near[:60]!a}"
            why += (
                f". Give {say('unknown_endpoints', 'add')} to add such nodes, or {skip} to pass"
                " over their edges"
            )
        if batch.lines[row] == 1 and not self.table.typed:
            why += f". If this is the header, give {say('header', True)}"
        return self.table.error(batch.lines[row], column, why)
