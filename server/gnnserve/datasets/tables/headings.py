"""This module works out what a column's heading means, and which columns an option selects."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import zip_longest
from typing import Self

from gnnserve.datasets.tables.cells import Holds, is_fraction, mostly_numeric, quoted
from gnnserve.datasets.tables.options import Selector

_LONGEST_RUN_SHOWN = 12

# This pattern parses a heading in which a graph database declares the column's type, or its role as
# the ids, the sources or the targets. Neptune writes ~id and age:Int(single)[], and Neo4j writes
# name:ID(Person) and size:float[]{...}.
_DECLARED = re.compile(r"(?:(.*?):|~)(\w+)(?:\(.*\))?(\[\])?(?:\{.*\})?", re.DOTALL)
_NUMBER_TYPES = {"bool", "boolean", "byte", "short", "int", "long", "float", "double"}
_OTHER_TYPES = {"string", "char", "label", "type", "ignore", "point", "duration", "date", "time"}
_OTHER_TYPES |= {"datetime", "localtime", "localdatetime"}
_DECLARED_ROLES = {"id": "id", "from": "source", "to": "target"}
_DECLARED_ROLES |= {"start_id": "source", "end_id": "target"}

_OF_A_NODE = r"(node|vertex)?(ids?|idx|index)?"

# These patterns recognise the heading of a column of ids, of sources or of targets. Everything but
# letters and digits is removed from a heading before the match, so "Node_ID" is tried as "nodeid".
_NAMED_ROLES = {
    "id": r"(node|vertex|n)?ids?|node|vertex",
    "source": rf"(source|src|from|origin|head|subject|sender){_OF_A_NODE}"
    "|start(node|id|nodeid)|node1",
    "target": rf"(target|tgt|dst|dest|destination|to|tail|object|receiver){_OF_A_NODE}"
    "|end(node|id|nodeid)|node2",
}
_APOC_ROLES = {"_start": "source", "_end": "target"}
_OTHER_HEADINGS = r"name|label|class|type|weight|relation|id[ _]?[12]|.+[ _]id"

# This pattern finds the words of a heading, in "from_user" as well as in "fromUser".
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_]")

# pandas gives these headings to an index that has no name.
_UNNAMED = r"|unnamed: \d+|__index_level_\d+__"


@dataclass(frozen=True)
class Column:
    """A `Column` records what is known about one column of a table.

    Attributes:
        position: This is the column's place in the table, counted from 0.
        heading: This is the heading as the file spells it, or "" if there is none.
        name: This is the heading in the form that is used for comparisons: in lower case, and
            without any declared type. For example, "Age:Int" gives "age". It is "" for a pandas
            index that has no name.
        role: This is "id", "source" or "target" if the heading says so, and otherwise "".
        declared: This is true if the heading states the role in the syntax of the Neptune or Neo4j
            graph database, such as `~from` or `:START_ID`. The role is then certain, and not a
            guess from the name.
        holds: This is the kind of the values, or None until the heading or the cells show it.
        is_text: This is true if the file stores the column as strings. Only Parquet has types.
        sample: These are the column's first cells.
    """

    position: int
    heading: str = ""
    name: str = ""
    role: str = ""
    declared: bool = False
    holds: Holds | None = None
    is_text: bool = False
    sample: Sequence[str] = field(default=(), compare=False)

    @classmethod
    def from_heading(cls, position: int, heading: str) -> Self:
        """Describe a column by its heading alone."""
        name = plain_name(heading)
        heading = heading.strip()
        if match := _DECLARED.fullmatch(name):
            bare_name, kind, brackets = match.groups()
            bare_name = (bare_name or kind).strip()
            if role := _DECLARED_ROLES.get(kind):
                return cls(position, heading, bare_name, role, declared=True, holds="text")
            if kind in _NUMBER_TYPES or kind == "vector":
                is_list = brackets or kind == "vector"
                return cls(position, heading, bare_name, holds="lists" if is_list else "numbers")
            if kind in _OTHER_TYPES:
                return cls(position, heading, bare_name, holds="text")
        role = _role_of(name)
        if re.fullmatch(_UNNAMED, name):
            name = ""
        return cls(position, heading, name, role)

    @property
    def is_familiar(self) -> bool:
        """Return whether the heading is one that tables of graphs often have."""
        return bool(self.role or self.holds or re.fullmatch(_OTHER_HEADINGS, self.name))

    @property
    def has_fractions(self) -> bool:
        """Return whether the first cells are mostly numbers, of which some are not whole."""
        return any(map(is_fraction, self.sample)) and mostly_numeric(list(self.sample))

    @property
    def selector(self) -> Selector:
        """Return the value with which an option selects this column."""
        return self.heading or self.position + 1

    @property
    def id_space(self) -> str:
        """Return the Neo4j id space that the heading names, such as "Person" in `:ID(Person)`."""
        match = re.search(r"id\((.+?)\)", self.heading, re.IGNORECASE) if self.declared else None
        return match[1] if match else ""

    def __str__(self) -> str:
        return quoted(self.heading) if self.heading else str(self.position + 1)


def plain_name(name: str) -> str:
    """Normalise a name's case, spacing and Unicode form, so that names can be compared."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _role_of(name: str) -> str:
    """Return "id", "source" or "target" if a heading suggests that role, and otherwise "".

    `name` is the heading after `plain_name` has normalised it. For example, "src" gives "source".
    """
    letters = re.sub(r"[\W_]", "", name)
    for role, pattern in _NAMED_ROLES.items():
        if re.fullmatch(pattern, letters):
            return role
    return _APOC_ROLES.get(name, "")


def are_source_and_target(source: Column, target: Column) -> bool:
    """Return whether two headings differ only in their roles, as "from_user" and "to_user" do."""
    ours, theirs = (_WORD.findall(column.heading) for column in (source, target))
    differing = [pair for pair in zip_longest(ours, theirs, fillvalue="") if pair[0] != pair[1]]
    roles = [_role_of(word.lower()) for pair in differing for word in pair]
    return roles == ["source", "target"]


def are_alike(first: Column, second: Column) -> bool:
    """Return whether two headings name things of one kind.

    They do if they end in the same word, as "customer_id" and "product_id" do, or if they differ
    only in a final letter or digit, as "user_a" and "user_b" do.
    """
    ours, theirs = (_WORD.findall(column.heading) for column in (first, second))
    if min(len(ours), len(theirs)) < 2:
        return False
    are_numbered = ours[:-1] == theirs[:-1] and len(ours[-1]) == len(theirs[-1]) == 1
    return are_numbered or ours[-1] == theirs[-1]


def select(columns: Sequence[Column], selector: Selector) -> list[Column]:
    """Return the columns that a name, a number, a range FIRST..LAST or a pattern with * selects.

    Raises:
        LookupError: The selector matches no column or is ambiguous. The message is only a clause,
            such as "it has no header: give a number", which the caller puts in a full sentence.
    """
    text = str(selector).strip()
    if isinstance(selector, str) and (named := _select_by_name(columns, text)):
        return named
    if re.fullmatch(r"-?[0-9]{1,9}", text):
        return [_select_by_number(columns, int(text))]
    if ".." in text:
        return _select_range(columns, text)
    if "*" in text:
        pattern = plain_name(text)
        if found := [column for column in columns if fnmatchcase(column.name, pattern)]:
            return found
    if not any(column.heading for column in columns):
        raise LookupError("it has no header: give a number")
    raise LookupError(f"its columns are {listed(columns)}")


def _select_by_name(columns: Sequence[Column], text: str) -> list[Column]:
    """Return the column whose name is `text` in a list of one, or [] if there is no such column.

    An exact match is preferred. Failing that, differences in case and spacing are ignored.
    """
    named = [column for column in columns if column.heading == text]
    if not named:
        name = plain_name(text)
        named = [column for column in columns if name in (column.name, plain_name(column.heading))]
    if len(named) > 1:
        numbers = " and ".join(str(column.position + 1) for column in named)
        raise LookupError(f"columns {numbers} both have that name: give a number")
    return named


def _select_by_number(columns: Sequence[Column], number: int) -> Column:
    """Return a column by its number, where 1 is the first column and -1 is the last."""
    if not 0 < abs(number) <= len(columns):
        raise LookupError(f"its columns are 1 to {len(columns):,}, or from the end, -1 down")
    return columns[number - 1] if number > 0 else columns[number]


def _select_range(columns: Sequence[Column], text: str) -> list[Column]:
    """Return the columns FIRST..LAST, with both ends included. Either end may be left out."""
    first, last = text.split("..", 1)
    start = select(columns, first or 1)[0].position
    end = select(columns, last or -1)[-1].position
    if start > end:
        raise LookupError(f"column {columns[start]} comes after column {columns[end]}")
    return list(columns[start : end + 1])


def listed(columns: Iterable[Column]) -> str:
    """List columns for a message, shortening a long run of adjacent ones to "FIRST to LAST"."""
    runs: list[list[Column]] = []
    for column in columns:
        if runs and runs[-1][-1].position + 1 == column.position:
            runs[-1].append(column)
        else:
            runs.append([column])
    parts = []
    for run in runs:
        if len(run) > _LONGEST_RUN_SHOWN:
            parts.append(f"{run[0]} to {run[-1]}")
        else:
            parts.extend(map(str, run))
    return ", ".join(parts)
