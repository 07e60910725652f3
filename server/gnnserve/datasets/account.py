"""This module writes the summary that tells the user how their files were understood."""

from collections.abc import Collection, Sequence
from typing import Any

from gnnserve.datasets.tables.cells import quoted
from gnnserve.datasets.tables.headings import Column, listed
from gnnserve.datasets.tables.table import Table

_NAMES_SHOWN = 12


class Account:
    """An `Account` is one paragraph of the summary that tells the user how their files were read.

    It has a headline, such as "34 nodes with integer ids", and below that a line for each fact.
    """

    def __init__(self) -> None:
        self.headline = ""
        self._facts: list[tuple[str, str]] = []

    def add(self, topic: str, fact: str) -> None:
        """Add a line with a fact about a topic, unless the fact is empty."""
        if fact:
            self._facts.append((topic, fact))

    def add_file(self, table: Table) -> None:
        """Add a line that names a table's file and says how it was read."""
        self.add("file", f"{table.path}: {table.form()}")

    def add_unused_columns(self, table: Table, used: Collection[Column | None]) -> None:
        """Add a line that lists the table's columns that are not in `used`.

        A column that has neither a heading nor any values is not listed.
        """
        used = set(used)
        real = [column for column in table.columns if column.heading or column.holds != "nothing"]
        self.add("left out", columns([column for column in real if column not in used]))

    def __str__(self) -> str:
        lines = [f"  {topic:<12} {fact}" for topic, fact in self._facts]
        return "\n".join([self.headline, *lines])


def columns(shown: Sequence[Column]) -> str:
    """Return a phrase such as "columns 'age', 'height'", or "" if there are no columns."""
    if not shown:
        return ""
    noun = "columns" if len(shown) > 1 else "column"
    return f"{noun} {listed(shown)}"


def counted(count: int, noun: str) -> str:
    """Return a phrase such as "1 edge" or "1,200 edges"."""
    if count != 1:
        noun += "s"
    return f"{count:,} {noun}"


def names(all_names: Sequence[str]) -> str:
    """Quote the first few names, and say how many more there are."""
    text = ", ".join(map(quoted, all_names[:_NAMES_SHOWN]))
    if len(all_names) > _NAMES_SHOWN:
        text += f" and {len(all_names) - _NAMES_SHOWN:,} more"
    return text


def shape(array: Any) -> str:
    """Return the shape and dtype of an array or a tensor, such as "[34, 8] float32"."""
    return f"{list(array.shape)} {str(array.dtype).removeprefix('torch.')}"
