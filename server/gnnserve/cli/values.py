"""Ids and numbers, on their way in from a command line and out to a terminal or to JSON."""

import math
import re
from collections.abc import Sequence
from typing import Any

from rich.text import Text

from gnnserve_client import InvalidRequestError


def typed_ids(texts: Sequence[str], id_kind: str) -> list[Any]:
    if id_kind == "text":
        return list(texts)
    for text in texts:
        if not re.fullmatch(r"-?[0-9]{1,30}", text):
            raise InvalidRequestError(f"this graph has integer ids, and {text!r} is not one")
    return list(map(int, texts))


def as_text(cell: str) -> Text:
    """It can act neither as markup nor as a control sequence."""
    return Text(cell if cell.isprintable() else repr(cell))


def finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, list):
        return list(map(finite, value))
    return value if math.isfinite(value) else None
