"""The ids of one type of node, as the tables bring them."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gnnserve.datasets.graph_options import NodeOptions
from gnnserve.datasets.interner import Codes, Interner
from gnnserve.datasets.tables.cells import is_missing, quoted
from gnnserve.datasets.tables.headings import Column
from gnnserve.datasets.tables.id_columns import are_integers, as_integers, interner
from gnnserve.datasets.tables.table import Batch, Cells, Table
from gnnserve.errors import DataError
from gnnserve.graph.kernels import Array

_IDS_JUDGED = 1000
_DEBRIS = r"^[(\[][^)\]]*$|^[^(\[]*[)\]]$|^[-<>=:]{2,}$"  # as in (1, 2) and a -> b


class NodeIndex:
    """Gives each id a code. Two ids are the same only if they are spelled the same.

    The nodes that are listed keep their order, so that a code is their row. Others follow, sorted
    by `finish`, so that rows do not depend on the order of the edges.
    """

    def __init__(self, options: NodeOptions) -> None:
        self.listed: int | None = None  # how many nodes a table or a matrix lists, if one does
        self._options, self._spellings = options, Interner()
        self._is_text = options.id_kind == "text"
        self._first_other = ""  # the first id that is not a plain integer, and its place

    def __len__(self) -> int:
        return len(self._spellings)

    def __contains__(self, cell: str) -> bool:
        return bool(self._find(pa.array([cell]))[0] >= 0)

    def list_rows(self, count: int) -> None:
        """Add the next `count` row numbers as ids."""
        self._spellings.add(pa.array(np.arange(count) + len(self)).cast(pa.string()))

    def find(self, table: Table, batch: Batch, column: Column) -> Codes:
        """-1 for an id that is unknown or empty."""
        return self._find(interner(table, batch, column))

    def add(self, table: Table, batch: Batch, column: Column) -> Codes:
        """-1 for an id that is empty. Raises DataError."""
        cells = interner(table, batch, column)
        codes = self._find(cells) if self.listed else self._spellings.find(cells)
        new = np.flatnonzero(codes < 0)
        if not len(new := new[pc.binary_length(cells.take(new)).to_numpy() > 0]):
            return codes
        cells = self._as_asked(cells.take(new))
        codes[new] = self._spellings.add(cells)
        if not self._options.file and not self._options.id_kind and not table.typed:
            self._refuse_debris(cells, lambda at: table.place(batch.lines[new[at]], column), table)
        if not self._is_text and not (integers := are_integers(cells)).all():
            at = int(integers.argmin())
            self._note_other(table.place(batch.lines[new[at]], column), cells[at].as_py())
            self._is_text = self._are_words(cells.filter(~are_integers(as_integers(cells))))
        if not self._options.id_kind and not self.listed:
            self._is_text |= column.is_text
        return codes

    def id_of(self, code: int) -> str:
        return str(self._spellings.texts()[code].as_py())

    def resembling(self, cell: str) -> str | None:
        """An id that differs only in case, spacing, accents' form, or zeros."""

        def loose(cells: Cells) -> Cells:
            cells = pc.utf8_lower(pc.utf8_normalize(cells, "NFKD"))
            return pc.replace_substring_regex(cells, r"^\+?0*|\.0+$|\s", "")

        at = pc.index(loose(self._spellings.texts()), loose(pa.array([cell]))[0].as_py()).as_py()
        return self.id_of(at) if at >= 0 and cell else None

    def finish(self) -> tuple[Any, Array | None]:
        """The ids in row order, as a pyarrow array, and each code's row if that is not itself."""
        if self._first_other and not self._is_text:
            say = self._options.say
            raise DataError(
                f"{self._first_other} is not spelled as an integer, as the other ids are. Give"
                f" {say('id_kind', 'integer')} to read 7.0 as 7, or {say('id_kind', 'text')} to"
                " keep every spelling as an id"
            )
        self._spellings.close()
        ids = self._spellings.texts()
        ids = ids if self._is_text else ids.cast(pa.int64())
        if (listed := self.listed or 0) == len(ids):
            return ids, None
        order = np.r_[:listed, listed + pc.sort_indices(ids[listed:]).to_numpy().astype(np.int64)]
        rows = np.empty(len(order), np.int32)
        rows[order] = np.arange(len(order))
        return ids.take(order), rows

    def kind(self) -> str:
        """For the user."""
        return "text" if self._is_text else "integer"

    def why_text(self) -> str:
        """Only if it is a surprise: when most ids are integers."""
        sample = self._spellings.texts()[:_IDS_JUDGED]
        surprising = self._is_text and self._first_other and are_integers(sample).mean() > 0.5
        return f"{self._first_other} is not spelled as an integer" if surprising else ""

    def _find(self, cells: Cells) -> Codes:
        codes = self._spellings.find(cells)
        if not self._is_text and len(unknown := np.flatnonzero(codes < 0)):
            others = as_integers(self._as_asked(cells.take(unknown)))
            codes[unknown] = self._spellings.find(others)
        return codes

    def _refuse_debris(self, cells: Cells, place: Callable[[int], str], table: Table) -> None:
        """With no table to check them against, the pieces of a misread line would become nodes."""
        judged = cells[: _IDS_JUDGED * (len(self) - len(cells) < _IDS_JUDGED)]
        if (at := pc.index(pc.match_substring_regex(judged, _DEBRIS), True).as_py()) >= 0:
            raise DataError(
                f"{place(at)}: {quoted(cells[at].as_py())} does not look like an id. It was read as"
                f" {table.form()}. If it is one, give {self._options.say('id_kind', 'text')}"
            )

    def _are_words(self, others: Cells) -> bool:
        """Among integers, with no table to list it, NA is more likely a gap than an id."""
        gaps = not self._options.file and all(map(is_missing, others.unique()[:20].to_pylist()))
        return len(others) > 0 and not gaps

    def _as_asked(self, cells: Cells) -> Cells:
        if self._options.id_kind != "integer":
            return cells
        return as_integers(pc.replace_substring_regex(cells, r"^(?:\+|(-))?0*(\d)", r"\1\2"))

    def _note_other(self, place: str, cell: str) -> None:
        if self._options.id_kind == "integer":
            asked = self._options.say("id_kind", "integer")
            raise DataError(f"{place}: {quoted(cell)} is not a 64-bit integer, as {asked} asks")
        self._first_other = self._first_other or f"{place}: {quoted(cell)}"


def is_a_total(cell: str) -> bool:
    return bool(re.fullmatch(r"(grand |sub)?totals?:?|sum|summe|gesamt", cell, re.IGNORECASE))
