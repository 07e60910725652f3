"""This module collects the ids of one type of node from the tables, and gives each id a row."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gnnserve.datasets.graph_options import NodeOptions
from gnnserve.datasets.interner import Codes, Interner
from gnnserve.datasets.tables.cells import is_missing, quoted
from gnnserve.datasets.tables.headings import Column
from gnnserve.datasets.tables.id_columns import are_integers, as_integers, id_texts
from gnnserve.datasets.tables.table import Batch, Cells, Table
from gnnserve.errors import DataError
from gnnserve.graph.kernels import Array

_IDS_JUDGED = 1000

# This pattern matches the cells that result when a line is split wrongly. For example, `(1, 2)`
# gives the cells `(1` and `2)`, each with an unmatched bracket, and `a -> b` gives the cell `->`.
# A cell may also have taken in a comment, as in `2 # first`, or whole rows after a stray quote.
_DEBRIS = r"^[(\[][^)\]]*$|^[^(\[]*[)\]]$|^[-<>=:]{2,}$|^\d+ +# |\t.*\n.*\t"


class NodeIndex:
    """A `NodeIndex` gives each node id a *code*: 0 to the first id that it sees, 1 to the next.

    Two ids are the same only if they are spelled the same, except that among integer ids a cell
    such as 7.0 can refer to node 7.

    A node is *listed* if it has a row in the table of nodes or in the feature matrix. Listed nodes
    keep their order, so a listed node's row in the graph equals its code. The other nodes, such as
    those that only edges name, are sorted by id in `finish` and placed after the listed nodes.
    Their rows therefore do not depend on the order of the edges.

    Attributes:
        listed: This is the number of listed nodes, or None if no file lists the nodes.
    """

    def __init__(self, options: NodeOptions) -> None:
        self.listed: int | None = None
        self._options = options
        self._interner = Interner()
        self._is_text = options.id_kind == "text"
        # Messages use this text to locate and quote the first id that is not a plain integer.
        self._first_non_integer = ""

    def __len__(self) -> int:
        return len(self._interner)

    def __contains__(self, cell: str) -> bool:
        return bool(self._find(pa.array([cell]))[0] >= 0)

    def share_known(self, cells: Sequence[str]) -> float:
        """Return the share of `cells` that are known ids."""
        return float((self._find(pa.array(cells)) >= 0).mean())

    def list_rows(self, count: int, first_id: int = 0) -> None:
        """Add `count` nodes whose ids are their row numbers.

        For example, if the index holds 5 nodes, a `count` of 2 adds the ids 5 and 6. The first row
        has the number `first_id`, unless the option of that name gives another.
        """
        if self._options.first_id is not None:
            first_id = self._options.first_id
        row_numbers = first_id + len(self) + np.arange(count)
        self._interner.add(pa.array(row_numbers).cast(pa.string()))

    def find(self, table: Table, batch: Batch, column: Column) -> Codes:
        """Return the code of each id in a batch's column, or -1 if the id is unknown or empty."""
        return self._find(id_texts(table, batch, column))

    def add(self, table: Table, batch: Batch, column: Column) -> Codes:
        """Add the new ids in a batch's column, and return each cell's code, or -1 if it is empty.

        Raises:
            DataError: A new id looks like part of a misread line, or is not an integer although
                `id_kind` is "integer".
        """
        cells = id_texts(table, batch, column)
        codes = self._find(cells) if self.listed else self._interner.find(cells)
        unknown_rows = np.flatnonzero(codes < 0)
        is_filled = pc.binary_length(cells.take(unknown_rows)).to_numpy() > 0
        new_rows = unknown_rows[is_filled]
        if not len(new_rows):
            return codes
        new_ids = self._normalised(cells.take(new_rows))
        codes[new_rows] = self._interner.add(new_ids)

        def place(index: int) -> str:
            return table.place(batch.lines[new_rows[index]], column)

        if not self._options.file and not self._options.id_kind and not table.typed:
            self._refuse_debris(new_ids, place, table)
        if not self._is_text:
            self._check_integers(new_ids, place)
        if not self._options.id_kind and not self.listed:
            self._is_text |= column.is_text
        return codes

    def is_shuffled_range(self, first_id: int) -> bool:
        """Return whether the ids are `first_id`, the next integer and so on, in another order."""
        numbers = pa.array(first_id + np.arange(len(self))).cast(pa.string())
        codes = self._interner.find(numbers)
        return bool((codes >= 0).all() and (codes != np.arange(len(self))).any())

    def id_of(self, code: int) -> str:
        return str(self._interner.texts()[code].as_py())

    def resembling(self, cell: str) -> str | None:
        """Return a known id that a cell was probably meant to be, or None if there is none.

        The known id may differ from the cell in case, in spacing, in how Unicode encodes its
        accents, or in padding with zeros. For example, "Alice" resembles "alice", and "007"
        resembles "7".
        """

        def loose(cells: Cells) -> Cells:
            cells = pc.utf8_lower(pc.utf8_normalize(cells, "NFKD"))
            return pc.replace_substring_regex(cells, r"^\+?0*|\.0+$|\s", "")

        wanted = loose(pa.array([cell]))[0].as_py()
        code = pc.index(loose(self._interner.texts()), wanted).as_py()
        return self.id_of(code) if code >= 0 and cell else None

    def finish(self) -> tuple[Any, Array | None]:
        """Give every node its final row, and return the ids and an array that maps codes to rows.

        The ids are a pyarrow array, in row order. The second result is None if every node's row
        equals its code. No id can be added or looked up after this call.

        Raises:
            DataError: The ids are integers, apart from some that are spelled like 7.0 or NA.
        """
        if self._first_non_integer and not self._is_text:
            say = self._options.say
            raise DataError(
                f"{self._first_non_integer} is not spelled as an integer, as the other ids are."
                f" Give {say('id_kind', 'integer')} to read 7.0 as 7, or"
                f" {say('id_kind', 'text')} to keep every spelling as an id"
            )
        self._interner.close()
        ids = self._interner.texts()
        if not self._is_text:
            ids = ids.cast(pa.int64())
        listed = self.listed or 0
        if listed == len(ids):
            return ids, None
        unlisted_order = pc.sort_indices(ids[listed:]).to_numpy().astype(np.int64)
        order = np.concatenate([np.arange(listed), listed + unlisted_order])
        row_of_code = np.empty(len(order), np.int32)
        row_of_code[order] = np.arange(len(order))
        return ids.take(order), row_of_code

    def kind(self) -> str:
        """Return the kind of the ids as the summary names it: "text" or "integer"."""
        return "text" if self._is_text else "integer"

    def why_text(self) -> str:
        """Return a note for the user if the ids are read as text although most look like integers.

        The note quotes the first id that is not an integer. In every other case, the result is "".
        """
        sample = self._interner.texts()[:_IDS_JUDGED]
        if self._is_text and self._first_non_integer and are_integers(sample).mean() > 0.5:
            return f"{self._first_non_integer} is not spelled as an integer"
        return ""

    def _find(self, cells: Cells) -> Codes:
        """Return the code of the id in each cell, or -1 if the id is unknown.

        A cell must match an id's spelling exactly. The exception is that, if the ids are integers,
        a cell such as 7.0 also finds the id 7.
        """
        codes = self._interner.find(cells)
        if self._is_text:
            return codes
        unknown_rows = np.flatnonzero(codes < 0)
        if len(unknown_rows):
            respelled = as_integers(self._normalised(cells.take(unknown_rows)))
            codes[unknown_rows] = self._interner.find(respelled)
        return codes

    def _refuse_debris(self, new_ids: Cells, place: Callable[[int], str], table: Table) -> None:
        """Raise DataError if one of the first ids looks like a piece of a wrongly split line.

        For example, the line `(1, 2)` gives the pieces `(1` and `2)`. When there is no table of
        nodes to check the ids against, such pieces would silently become nodes.
        """
        if len(self) - len(new_ids) >= _IDS_JUDGED:
            return
        is_debris = pc.match_substring_regex(new_ids[:_IDS_JUDGED], _DEBRIS)
        index = pc.index(is_debris, True).as_py()
        if index >= 0:
            raise DataError(
                f"{place(index)}: {quoted(new_ids[index].as_py())} does not look like an id."
                f" It was read as {table.form()}. If it is one, give"
                f" {self._options.say('id_kind', 'text')}"
            )

    def _check_integers(self, new_ids: Cells, place: Callable[[int], str]) -> None:
        """Check whether new ids are integers, and switch all the ids to text if necessary.

        One id such as "alice" makes all the ids text, as `_are_words` decides. The first id that is
        not spelled as a plain integer is remembered, for use in messages.

        Raises:
            DataError: An id is not an integer, although `id_kind` is "integer".
        """
        is_integer = are_integers(new_ids)
        if is_integer.all():
            return
        index = int(is_integer.argmin())
        located = f"{place(index)}: {quoted(new_ids[index].as_py())}"
        if self._options.id_kind == "integer":
            asked = self._options.say("id_kind", "integer")
            raise DataError(f"{located} is not a 64-bit integer, as {asked} asks")
        self._first_non_integer = self._first_non_integer or located
        non_integers = new_ids.filter(~are_integers(as_integers(new_ids)))
        self._is_text = self._are_words(non_integers)

    def _are_words(self, non_integers: Cells) -> bool:
        """Return whether the cells in `non_integers` are real words, which makes all the ids text.

        When the other ids are integers, a placeholder such as NA is more likely a missing value
        than an id, so it does not count as a word. If there is a table of nodes, however, every
        cell that is not an integer counts as a word.
        """
        if not len(non_integers):
            return False
        if self._options.file:
            return True
        return not all(map(is_missing, non_integers.unique()[:20].to_pylist()))

    def _normalised(self, cells: Cells) -> Cells:
        """Respell +7, 007 and 7.0 as 7 if `id_kind` is "integer", and otherwise change nothing."""
        if self._options.id_kind != "integer":
            return cells
        return as_integers(pc.replace_substring_regex(cells, r"^(?:\+|(-))?0*(\d)", r"\1\2"))
