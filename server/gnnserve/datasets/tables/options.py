"""What a user may say about any table, and how a message tells them to say it."""

import codecs
import io
import json
import math
import re
import shlex
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from gnnserve.settings import flag, integer, matching, one_of, setting, settings_of, switch

Selector: TypeAlias = str | int  # a column's name or number, a range of them, or a pattern

WHITESPACE = " "  # as a delimiter, it stands for any run of spaces and tabs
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
    """Spells an option as this user would: as a flag, a keyword, or a key in a TOML file."""

    style: Literal["flag", "keyword", "toml"]
    prefix: str = ""  # what confines one of `TableOptions` to this table
    where: str = ""

    def __call__(self, name: str, value: Any = None) -> str:
        """A value in capitals is a placeholder."""
        name = self.prefix * (name in settings_of(TableOptions)) + name
        if self.style == "flag":
            if value is None or isinstance(value, bool):
                return flag(f"no_{name}" if value is False else name)
            return f"{flag(name)} {shlex.quote(str(value))}"
        if value is None:
            return name + self.where
        shown = json.dumps(value, ensure_ascii=False)
        if str(value).isupper() or (self.style == "keyword" and isinstance(value, bool)):
            shown = str(value)
        return f"{name}={shown}" if self.style == "keyword" else f"{name} = {shown}{self.where}"


def selector(value: Any) -> Selector:
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        raise ValueError("a column's name or number")
    return value


def selectors(value: Any) -> tuple[Selector, ...]:
    if isinstance(value, str):
        value = [each for each in value.split(",") if each.strip()]
    if not isinstance(value, int) and not hasattr(value, "__iter__"):
        raise ValueError("a list of columns")
    return tuple(map(selector, [value] if isinstance(value, int) else value))


def _delimiter(value: Any) -> str:
    found = {**DELIMITERS, r"\t": "\t"}.get(str(value), str(value))
    if not re.fullmatch(r"[\t\x1f !#-~\x01]", found):
        raise ValueError(f"one character, or one of {', '.join(DELIMITERS)}")
    return found


def _encoding(value: Any) -> str:
    try:
        return codecs.lookup(io.TextIOWrapper(io.BytesIO(), str(value)).encoding).name
    except LookupError:
        raise ValueError("an encoding, such as cp1251 or shift_jis") from None


def _number(value: Any) -> float:
    text = matching(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", "a number")(value)
    if not math.fabs(float(text)) < 3e38:
        raise ValueError("a number that float32 can hold")
    return float(text)


@dataclass(frozen=True)
class TableOptions:
    """What is None is worked out from the file."""

    say: Wording
    delimiter: str | None = setting(
        None, _delimiter, "CHAR", "What parts the cells: a character, tab, space or none."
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
    fill: float | None = setting(
        None, _number, "NUMBER", "Stands in for a feature or weight that is empty or has no number."
    )
    dtype: str | None = setting(
        None,
        one_of("float32", "float64", "int64"),
        "NAME",
        "The features' type: float32, float64, or int64 for categories.",
    )
