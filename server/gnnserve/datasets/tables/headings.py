"""A table's columns: what their headings mean, and which of them an option selects."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal, Self, TypeAlias

from gnnserve.datasets.tables.cells import is_fraction, mostly_numeric, quoted
from gnnserve.datasets.tables.options import Selector

Holds: TypeAlias = Literal["numbers", "lists", "text", "nothing"]

_SHOWN = 12

# Neptune writes ~id and age:Int(single)[]. Neo4j writes name:ID(Person) and size:float[]{...}.
_DECLARED = re.compile(r"(?:(.*?):|~)(\w+)(?:\(.*\))?(\[\])?(?:\{.*\})?", re.DOTALL)
_NUMBER_TYPES = {"bool", "boolean", "byte", "short", "int", "long", "float", "double"}
_OTHER_TYPES = {"string", "char", "label", "type", "ignore", "point", "duration", "date", "time"}
_OTHER_TYPES |= {"datetime", "localtime", "localdatetime"}
_DECLARED_ROLES = {"id": "id", "from": "source", "to": "target"}
_DECLARED_ROLES |= {"start_id": "source", "end_id": "target"}

_OF_A_NODE = r"(node|vertex)?(ids?|idx|index)?"
_NAMED_ROLES = {  # by a name's letters and digits
    "id": r"(node|vertex|n)?ids?|node|vertex",
    "source": rf"(source|src|from|origin|head|subject|sender){_OF_A_NODE}"
    "|start(node|id|nodeid)|node1",
    "target": rf"(target|tgt|dst|dest|destination|to|tail|object|receiver){_OF_A_NODE}"
    "|end(node|id|nodeid)|node2",
}
_APOC_ROLES = {"_start": "source", "_end": "target"}
_OTHER_HEADINGS = r"name|label|class|type|weight|relation|id[ _]?[12]|.+[ _]id"
_UNNAMED = r"|unnamed: \d+|__index_level_\d+__"  # what pandas calls an index


@dataclass(frozen=True)
class Column:
    at: int
    heading: str = ""
    name: str = ""  # the heading without a declared type, folded
    role: str = ""  # "id", "source" or "target", if the heading says so
    declared: bool = False  # whether it says so in Neptune's or Neo4j's way, which leaves no doubt
    holds: Holds | None = None  # None until the heading or the cells have shown it
    is_text: bool = False  # by its own type, which only Parquet has
    sample: Sequence[str] = field(default=(), compare=False)  # its first cells

    @classmethod
    def headed(cls, at: int, heading: str) -> Self:
        heading, name = heading.strip(), plain_name(heading)
        if match := _DECLARED.fullmatch(name):
            bare, kind, many = match.groups()
            bare = (bare or kind).strip()
            if kind in _DECLARED_ROLES:
                return cls(at, heading, bare, _DECLARED_ROLES[kind], declared=True, holds="text")
            if kind in _NUMBER_TYPES or kind == "vector":
                lists = many or kind == "vector"
                return cls(at, heading, bare, holds="lists" if lists else "numbers")
            if kind in _OTHER_TYPES:
                return cls(at, heading, bare, holds="text")
        letters = re.sub(r"[\W_]", "", name)
        roles = (role for role, names in _NAMED_ROLES.items() if re.fullmatch(names, letters))
        role = next(roles, _APOC_ROLES.get(name, ""))
        return cls(at, heading, "" if re.fullmatch(_UNNAMED, name) else name, role)

    @property
    def is_familiar(self) -> bool:
        """Whether the heading is one that tables of graphs often have."""
        return bool(self.role or self.holds or re.fullmatch(_OTHER_HEADINGS, self.name))

    @property
    def has_fractions(self) -> bool:
        return any(map(is_fraction, self.sample)) and mostly_numeric(list(self.sample))

    def __str__(self) -> str:
        return quoted(self.heading) if self.heading else str(self.at + 1)


def plain_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def select(columns: Sequence[Column], selector: Selector) -> list[Column]:
    """By name, by number, as FIRST..LAST, or by a pattern with *. Raises LookupError."""
    text = str(selector).strip()
    if isinstance(selector, str):
        named = [each for each in columns if each.heading == text] or [
            each for each in columns if plain_name(text) in (each.name, plain_name(each.heading))
        ]
        if len(named) > 1:
            numbers = " and ".join(str(each.at + 1) for each in named)
            raise LookupError(f"columns {numbers} both have that name: give a number")
        if named:
            return named
    if re.fullmatch(r"-?[0-9]{1,9}", text):
        if not 0 < abs(number := int(text)) <= len(columns):
            raise LookupError(f"its columns are 1 to {len(columns):,}, or from the end, -1 down")
        return [columns[number - (number > 0)]]
    if ".." in text:
        first, last = text.split("..", 1)
        start, end = select(columns, first or 1)[0].at, select(columns, last or -1)[-1].at
        if start > end:
            raise LookupError(f"column {columns[start]} comes after column {columns[end]}")
        return list(columns[start : end + 1])
    if found := [
        each for each in columns if "*" in text and fnmatchcase(each.name, plain_name(text))
    ]:
        return found
    if not any(each.heading for each in columns):
        raise LookupError("it has no header: give a number")
    raise LookupError(f"its columns are {listed(columns)}")


def listed(columns: Iterable[Column]) -> str:
    """In order, with a long run as its first and its last."""
    runs: list[list[Column]] = []
    for column in columns:
        if runs and runs[-1][-1].at + 1 == column.at:
            runs[-1].append(column)
        else:
            runs.append([column])
    return ", ".join(
        f"{run[0]} to {run[-1]}" if len(run) > _SHOWN else ", ".join(map(str, run)) for run in runs
    )
