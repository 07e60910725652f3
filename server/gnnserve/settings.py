"""This module lets one dataclass field declare a setting's flag, its keyword and its check."""

import difflib
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import Field, field, fields
from pathlib import Path
from typing import Any, TypeVar

from gnnserve.errors import ConfigError
from gnnserve.sizes import format_size, parse_size

T = TypeVar("T")


def setting(
    default: T,
    parse: Callable[[Any], T],
    metavar: str,
    help: str,
    *,
    shown: bool = True,
    repeats_as: str | None = None,
) -> T:
    """Return a dataclass field that declares a setting.

    An empty `metavar` makes the flag an on/off switch. If `shown` is false, no message quotes the
    setting's value. `repeats_as` is the flag of a setting that is given once for each of its items.
    """
    metadata = {"parse": parse, "metavar": metavar, "help": help, "repeats_as": repeats_as}
    return field(default=default, repr=shown, metadata=metadata)


def settings_of(holder: Any) -> dict[str, Field[Any]]:
    """Return the fields of a dataclass that declare settings, by name."""
    return {declared.name: declared for declared in fields(holder) if declared.metadata}


def parse_setting(declared: Field[Any], origin: str, value: Any) -> Any:
    """Parse a setting's value, and raise ConfigError if it is not valid.

    `origin` names the setting in the error as the user wrote it, such as a flag or a variable.
    """
    try:
        return declared.metadata["parse"](value)
    except ValueError as wanted:
        shown = f" is {value!r}, but" if declared.repr else ""
        raise ConfigError(f"{origin}{shown} must be {wanted}") from None


def require_known(name: str, known: Iterable[str], where: str = "") -> None:
    """Raise ConfigError if `name` is not a known setting, and suggest a close one if any."""
    if name in known:
        return
    message = f"unknown setting {name}{where}"
    if close := difflib.get_close_matches(name, known, n=1, cutoff=0.8):
        message += f": is it {close[0]}?"
    raise ConfigError(message)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


# The functions below are parsers, or return parsers. A parser takes a flag's text or a keyword's
# value. To refuse a value, it raises a ValueError that says what was wanted, such as "a path".
# `parse_setting` puts that text after the words "must be" in the user's error.


def integer(low: int, high: int = 2**63 - 1) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if not re.fullmatch(r"-?\d+", str(value).strip()) or not low <= int(value) <= high:
            limit = f"to {high}" if high < 2**63 - 1 else "up"
            raise ValueError(f"a whole number from {low} {limit}")
        return int(value)

    return parse


def size(low: int, high: float = math.inf) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        parsed = parse_size(str(value))
        if not low <= parsed <= high:
            limit = f"to {format_size(high)}" if high < math.inf else "up"
            raise ValueError(f"a size from {format_size(low)} {limit}")
        return parsed

    return parse


def matching(pattern: str, wanted: str) -> Callable[[Any], str]:
    """Return a parser for text that matches `pattern`, which `wanted` describes in words."""

    def parse(value: Any) -> str:
        if not re.fullmatch(pattern, str(value)):
            raise ValueError(wanted)
        return str(value)

    return parse


def seconds(value: Any) -> float:
    return float(matching(r"\d+(\.\d+)?", "a number of seconds")(value))


def path(value: Any) -> Path:
    return Path(matching(r"[^\0]+", "a path")(value))


def switch(value: Any) -> bool:
    word = matching("1|true|yes|on|0|false|no|off", "true or false")(str(value).lower())
    return word in ("1", "true", "yes", "on")


def one_of(*words: str) -> Callable[[Any], str]:
    return matching("|".join(words), f"{', '.join(words[:-1])} or {words[-1]}")
