"""This module parses ids from a command line, and makes values safe for a terminal or for JSON."""

import json
import math
import re
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from rich.text import Text

from gnnserve.errors import ConfigError
from gnnserve_client import InvalidRequestError

PairAttributes = Annotated[
    str | None,
    typer.Option(
        metavar="JSON", help="""The decoder's values, such as '{"edge_attr": [9.5, 1]}'."""
    ),
]


def rows_for(attributes: str | None, count: int) -> dict[str, Any]:
    """Parse --attributes, and give each of `count` pairs the same values."""
    try:
        return {name: [row] * count for name, row in json.loads(attributes or "{}").items()}
    except (ValueError, AttributeError):
        raise ConfigError(f"--attributes must be a JSON object, not {attributes!r}") from None


def typed_ids(texts: Sequence[str], id_kind: str) -> list[Any]:
    """Convert command-line words to the kind of id that the graph has.

    Raises:
        InvalidRequestError: The graph has integer ids, and a word is not an integer.
    """
    if id_kind == "text":
        return list(texts)
    for text in texts:
        if not re.fullmatch(r"-?[0-9]{1,30}", text):
            raise InvalidRequestError(f"this graph has integer ids, and {text!r} is not one")
    return list(map(int, texts))


def as_text(cell: str) -> Text:
    """Return a table's cell as text that is safe to print in a terminal.

    The Rich library will not treat any of the text, such as "[bold]", as markup. Control characters
    are shown escaped, so the terminal does not act on them.
    """
    return Text(cell if cell.isprintable() else repr(cell))


def finite(value: Any) -> Any:
    """Replace each NaN or infinity in nested lists with None, because JSON has no such numbers."""
    if isinstance(value, list):
        return list(map(finite, value))
    return value if math.isfinite(value) else None
