"""This module reads a table of edges, and looks up the ids of their ends."""

import numpy as np

from gnnserve.datasets.categories import Categories
from gnnserve.datasets.ends import ROLES, find_ends
from gnnserve.datasets.graph_options import EdgeOptions
from gnnserve.datasets.id_spaces import check_id_spaces
from gnnserve.datasets.interner import Codes
from gnnserve.datasets.named_columns import KeyColumn, NamedColumns
from gnnserve.datasets.nodes import Nodes
from gnnserve.datasets.tables.cells import quoted
from gnnserve.datasets.tables.id_columns import id_texts
from gnnserve.datasets.tables.matrix import Matrix
from gnnserve.datasets.tables.numbers import NumberReader
from gnnserve.datasets.tables.sparse import SparseTable
from gnnserve.datasets.tables.table import Batch, Expected, Table
from gnnserve.errors import DataError
from gnnserve.graph.kernels import Array

# Edges are collected in arrays, called chunks, that each hold this many edges. `take_index` frees
# each chunk after copying it, to save memory. A chunk is deliberately large (32 MiB), because the
# allocator returns a large array's memory to the operating system as soon as the array is freed.
_CHUNK_EDGES = 1 << 22


def expected_of(options: EdgeOptions, ends: tuple[Nodes, Nodes]) -> Expected:
    """Return hints for deciding whether the first row of a table of edges is a header.

    The hints are the column names that the options ask for, and the node ids that are known so far.
    """
    names = options.source, options.target, options.weight, options.edge_type_column
    all_listed = all(nodes.index.listed for nodes in ends)
    return Expected(
        id_columns=2,
        names=[
            *names,
            options.edge_key,
            *(options.edge_features or ()),
            *(options.edge_attributes or ()),
        ],
        is_id=lambda cell: any(cell in nodes.index for nodes in ends),
        knows_every_id=all_listed and options.unknown_endpoints == "fail",
    )


class EdgeTable:
    """An `EdgeTable` reads a whole table of edges when it is constructed.

    `ends` is a pair: the `Nodes` that the edges start from, and the `Nodes` that they lead to. An
    edge may name an id that is not among those nodes. The id then becomes a new node if no file
    lists the nodes, or if the option `unknown_endpoints` is "add".

    Attributes:
        columns: These are the column of sources and the column of targets.
        types: This holds each edge's relation, if a column gives one.
        matrices: This maps "edge_weight" and "edge_attr" to their values, if the options ask for
            those attributes.
        count: This is the number of edges read, including any with an unknown end.
    """

    def __init__(self, table: Table, options: EdgeOptions, ends: tuple[Nodes, Nodes]) -> None:
        self.table = table
        self._options = options
        self._ends = ends
        self.numbers = NumberReader(table)
        weight = table.select_one("weight", options.weight)
        if isinstance(table, SparseTable):
            _match_matrix(table, ends)
            weight = weight or (table.columns[2] if table.has_weights else None)
        features = table.select("edge_features", options.edge_features or ())
        types = table.select_one("edge_type_column", options.edge_type_column)
        if weight and weight.holds == "lists":
            raise DataError(f"{options.say('weight')} is a column of lists, not of numbers")
        self.matrices: dict[str, Matrix] = {}
        if weight:
            dtype = "float64" if options.dtype == "float64" else "float32"
            self.matrices["edge_weight"] = Matrix(table, self.numbers, [weight], dtype)
        if features:
            dtype = options.dtype or "float32"
            self.matrices["edge_attr"] = Matrix(table, self.numbers, features, dtype)
        self.named = NamedColumns(
            table, "edge_attributes", options.edge_attributes or (), self.numbers
        )
        key = table.select_one("edge_key", options.edge_key)
        self.keys = KeyColumn(table, key, options.key_kind) if key else None
        others = [*filter(None, [weight, types, key]), *features, *self.named.columns]
        source, target, relation = find_ends(table, options, others, ends)
        self.columns = [source, target]
        check_id_spaces(table, self.columns, ends)
        if relation:
            others.append(relation)
        types = types or relation
        self.types = Categories(table, types, required=True) if types else None

        self.count = 0
        self._chunks: list[Codes] = []  # Each chunk has the shape [2, _CHUNK_EDGES].
        for batch in table.batches([*self.columns, *others]):
            self._append(np.stack(self._codes(batch)))
            for collector in (*self.matrices.values(), self.named, self.types, self.keys):
                if collector:
                    collector.add(batch)

    def take_index(self) -> Array:
        """Return the table's `edge_index`, of shape [2, edges], with -1 for an end that is no node.

        Call this method after `Nodes.finish`, which gives the nodes their rows. It can be called
        only once, because it frees each chunk of collected edges after copying that chunk.
        """
        index = np.empty((2, self.count), np.int64)
        for start in range(0, self.count, _CHUNK_EDGES):
            chunk = self._chunks.pop(0)[:, : self.count - start]
            for side, nodes in enumerate(self._ends):
                rows = chunk[side]
                if nodes.row_of_code is not None:
                    # Turn the number that `NodeIndex` gave each id (its code) into a row. An
                    # unknown id has the code -1, which as an index selects the last entry. A -1 is
                    # appended to `row_of_code`, so that such an id gets the row -1.
                    rows = np.append(nodes.row_of_code, np.int32(-1))[rows]
                index[side, start : start + _CHUNK_EDGES] = rows
        return index

    def _append(self, codes: Codes) -> None:
        """Store a batch of edges in the last chunk, and start a new chunk whenever one is full.

        `codes` has the shape [2, edges], and holds the number that `NodeIndex` gave to each source
        and each target.
        """
        while codes.shape[1]:
            offset = self.count % _CHUNK_EDGES
            if offset == 0:
                self._chunks.append(np.empty((2, _CHUNK_EDGES), np.int32))
            count = min(codes.shape[1], _CHUNK_EDGES - offset)
            self._chunks[-1][:, offset : offset + count] = codes[:, :count]
            codes = codes[:, count:]
            self.count += count

    def _codes(self, batch: Batch) -> list[Codes]:
        """Return two arrays: the codes of a batch's source ids, and the codes of its target ids.

        A code is the number that `NodeIndex` gives to an id. An empty or unknown id gets -1.

        Raises:
            DataError: An end is empty or unknown, and `unknown_endpoints` is not "skip".
        """
        if isinstance(self.table, SparseTable):
            return [batch.cells[column.position].to_numpy() for column in self.columns]
        policy = self._options.unknown_endpoints
        sides = []
        for nodes, column in zip(self._ends, self.columns, strict=True):
            if not nodes.index.listed or policy == "add":
                sides.append(nodes.index.add(self.table, batch, column))
            else:
                sides.append(nodes.index.find(self.table, batch, column))
            if nodes.may_count_from_1 and (sides[-1] == 0).any():
                nodes.is_first_row_named = True
        if policy != "skip" and min(codes.min() for codes in sides) < 0:
            is_unknown = np.stack(sides, axis=1) < 0  # [edges, 2]
            row, side = divmod(int(is_unknown.argmax()), 2)
            raise self._unknown_end(batch, row, side)
        return sides

    def _unknown_end(self, batch: Batch, row: int, side: int) -> DataError:
        """Return the error for an edge whose source (side 0) or target (side 1) is not a node."""
        nodes = self._ends[side]
        column = self.columns[side]
        say = self._options.say
        skip = say("unknown_endpoints", "skip")
        cell = id_texts(self.table, batch, column)[row].as_py()
        if not cell:
            why = f"the {ROLES[side]} is empty. Give {skip} to pass over such edges"
        elif nodes.may_count_from_1 and cell == str(nodes.index.listed):
            why = (
                f"{quoted(cell)} is past {nodes.origin}, which count from 0. If the edges count"
                f" from 1, give {nodes.options.say('first_id', 1)}"
            )
        else:
            where = nodes.origin
            why = f"{quoted(cell)} is not an id in {where}"
            if similar := nodes.index.resembling(cell):
                # The two ids may look identical on screen, for example if they encode an accent
                # differently. Escaping their non-ASCII characters shows the difference.
                why = f"{cell[:60]!a} is not an id in {where}, which has {similar[:60]!a}"
            why += (
                f". Give {say('unknown_endpoints', 'add')} to add such nodes, or {skip} to pass"
                " over their edges"
            )
            if len(self.table.plain_columns()) > 2 and not column.role:
                why += f". If another column holds the {ROLES[side]}, give"
                why += f" {say(ROLES[side], 'COLUMN')}"
        if batch.lines[row] == 1 and not self.table.typed:
            why += f". If this is the header, give {say('header', True)}"
        return self.table.error(batch.lines[row], column, why)


def _match_matrix(table: SparseTable, ends: tuple[Nodes, Nodes]) -> None:
    """Make the nodes at the two ends the rows and the columns of an adjacency matrix."""
    rows, columns = table.shape
    if ends[0] is ends[1] and rows != columns:
        raise DataError(
            f"{table.path} is {table.form()}, so its rows and its columns are different nodes. Name"
            f" their types in a TOML file, and give that as {table.say('graph')}"
        )
    for nodes, count in zip(ends, table.shape, strict=True):
        nodes.match_matrix(table, count)
