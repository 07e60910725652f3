"""What was understood of the user's files, in words."""

from collections.abc import Collection, Sequence
from typing import Any

from gnnserve.datasets.tables.cells import quoted
from gnnserve.datasets.tables.headings import Column, listed
from gnnserve.datasets.tables.table import Table

_NAMES_SHOWN = 12


class Account:
    """One paragraph: a headline, and facts by topic."""

    def __init__(self) -> None:
        self.headline = ""
        self._facts: list[tuple[str, str]] = []

    def add(self, topic: str, fact: str) -> None:
        if fact:
            self._facts.append((topic, fact))

    def read(self, table: Table) -> None:
        self.add("file", f"{table.path}: {table.form()}")

    def left_out(self, table: Table, used: Collection[Column | None]) -> None:
        used = set(used)
        unused = (each for each in table.columns if each not in used)
        self.add("left out", columns([c for c in unused if c.heading or c.holds != "nothing"]))

    def __str__(self) -> str:
        return "\n".join([self.headline, *(f"  {topic:<12} {fact}" for topic, fact in self._facts)])


def columns(some: Sequence[Column]) -> str:
    return f"column{'s' * (len(some) > 1)} {listed(some)}" if some else ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def names(some: Sequence[str]) -> str:
    more = f" and {len(some) - _NAMES_SHOWN:,} more" * (len(some) > _NAMES_SHOWN)
    return ", ".join(map(quoted, some[:_NAMES_SHOWN])) + more


def shape(array: Any) -> str:
    return f"{list(array.shape)} {str(array.dtype).removeprefix('torch.')}"
