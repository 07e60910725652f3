"""This module defines the options that every table has, such as its delimiter.

It also defines `Wording`, which writes an option in a message as the user would type it.
"""

import codecs
import io
import json
import math
import re
import shlex
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from gnnserve.settings import flag, integer, matching, one_of, setting, settings_of, switch

# A `Selector` picks columns by a name, a number, a range such as 5..9, or a pattern such as f_*.
Selector: TypeAlias = str | int

# If the delimiter is `WHITESPACE`, cells are separated by any run of spaces and tabs.
WHITESPACE = " "

# This is the delimiter for a table that has only one column. It is a control character that
# ordinary text never contains, so splitting a line at it leaves the line whole.
NO_DELIMITER = "\x1f"

DELIMITERS = {
    "tab": "\t",
    "semicolon": ";",
    "pipe": "|",
    "comma": ",",
    "space": WHITESPACE,
    "none": NO_DELIMITER,
}


@dataclass(frozen=True)
class Wording:
    """A `Wording` writes an option in a message as the user would type it.

    For example, the same option is `--fill 0` on the command line, `fill=0` in Python, and `fill =
    0` in a TOML file.

    Attributes:
        style: This says whether the user gave flags, Python keywords or keys in a TOML file.
        prefix: This is "nodes_", "edges_" or "". It is put before the name of an option that all
            tables share, so that the message's advice applies to one table only. For example,
            `header` becomes `edges_header`.
        where: This phrase locates a TOML key, as in " under [nodes.user] in graph.toml".
    """

    style: Literal["flag", "keyword", "toml"]
    prefix: str = ""
    where: str = ""

    def __call__(self, name: str, value: Any = None) -> str:
        """Spell an option, with its value if one is given.

        A value in capitals, such as "COLUMN", is a placeholder and is shown without quotes.
        """
        if name in settings_of(TableOptions):
            name = self.prefix + name
        if self.style == "flag":
            if value is None or isinstance(value, bool):
                return flag(f"no_{name}" if value is False else name)
            return f"{flag(name)} {shlex.quote(str(value))}"
        if value is None:
            return name + self.where
        shown = json.dumps(value, ensure_ascii=False)
        if str(value).isupper() or (self.style == "keyword" and isinstance(value, bool)):
            shown = str(value)
        if self.style == "keyword":
            return f"{name}={shown}"
        return f"{name} = {shown}{self.where}"


def selector(value: Any) -> Selector:
    """Return an option's value as a selector of columns, or raise ValueError if it is not one."""
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        raise ValueError("a column's name or number")
    return value


def selectors(value: Any) -> tuple[Selector, ...]:
    """Parse an option that selects several columns, and return one selector for each item.

    The value may be a list, a comma-separated string such as "age,f_*", or a single column number.

    Raises:
        ValueError: The value is none of these.
    """
    if isinstance(value, str):
        value = [part for part in value.split(",") if part.strip()]
    elif isinstance(value, int):
        value = [value]
    elif not hasattr(value, "__iter__"):
        raise ValueError("a list of columns")
    return tuple(map(selector, value))


def _delimiter(value: Any) -> str:
    by_name = {**DELIMITERS, r"\t": "\t"}
    found = by_name.get(str(value), str(value))
    if not re.fullmatch(r"[\t\x1f !#-~\x01]|[!#-/:-@^`|~]{2,4}", found):
        raise ValueError(
            f"one character, a few marks such as ::, or one of {', '.join(DELIMITERS)}"
        )
    return found


def _encoding(value: Any) -> str:
    try:
        # Unlike `codecs.lookup`, a `TextIOWrapper` refuses codecs that are not for text, like hex.
        wrapper = io.TextIOWrapper(io.BytesIO(), str(value))
        return codecs.lookup(wrapper.encoding).name
    except LookupError:
        raise ValueError("an encoding, such as cp1251 or shift_jis") from None


def _number(value: Any) -> float:
    text = matching(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", "a number")(value)
    if not math.fabs(float(text)) < 3e38:
        raise ValueError("a number that float32 can hold")
    return float(text)


@dataclass(frozen=True)
class TableOptions:
    """These options say how to read any table. An option left as None is detected or defaulted."""

    say: Wording
    delimiter: str | None = setting(
        None, _delimiter, "CHAR", "What parts the cells: a character, ::, tab, space or none."
    )
    header: bool | None = setting(None, switch, "", "Whether the first row names the columns.")
    skip_lines: int | None = setting(None, integer(0), "N", "The lines above the table.")
    encoding: str | None = setting(
        None, _encoding, "NAME", "If it is not UTF-8, UTF-16 or Windows-1252."
    )
    comments: bool | None = setting(
        None, switch, "", "Whether every line that starts with # is a comment, or none is."
    )
    quotes: bool = setting(True, switch, "", 'Whether " encloses a cell.')
    decimal: str | None = setting(
        None,
        matching("[.,]", '"." or ","'),
        "MARK",
        "The decimal mark, . or , which lets the other group thousands.",
    )
    lists: tuple[Selector, ...] | None = setting(
        None, selectors, "COLUMNS", "Have a list of numbers in each cell, such as 1,0."
    )
    fill: float | None = setting(
        None, _number, "NUMBER", "Stands in for a feature or weight that is empty or has no number."
    )
    dtype: str | None = setting(
        None,
        one_of("float32", "float64", "int64"),
        "NAME",
        "The features' type: float32, float64, or int64 for categories.",
    )
