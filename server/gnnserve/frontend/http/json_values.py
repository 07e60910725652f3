"""This module converts numbers, ids and tensors to and from JSON, without losing any value.

JSON has no NaN and no infinity, and JavaScript rounds an integer beyond 2^53. Each of those travels
as text, such as "NaN" or "9007199254740993". A reader raises ValueError for a value that is not
valid, and its message completes the phrase "it must be".
"""

import json
import math
import re
from typing import Any

import numpy as np
import orjson

from gnnserve.config import Config
from gnnserve.errors import RequestError
from gnnserve.frontend.limits import max_values
from gnnserve.graph.kernels import Array
from gnnserve.graph.naming import invalid
from gnnserve_client.wire.ids import NodeIds
from gnnserve_client.wire.reasons import Reason
from gnnserve_client.wire.tensors import sendable

_MAX_SAFE_INTEGER = 2**53 - 1
_DECIMAL = re.compile(r"0|-?[1-9][0-9]{0,19}")
NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def parse_json(body: bytes, config: Config) -> dict[str, Any]:
    """Return the object in a request's body, or raise RequestError. An empty body is `{}`."""
    # A parsed value takes up to 64 bytes, so the values of a large body are counted first.
    limit = max_values(config)
    if len(body) > limit and sum(map(body.count, (b",", b"[", b"{"))) > limit:
        message = (
            f"the request has over the {limit:,} separate values that --max-message-size allows"
        )
        raise RequestError(message, Reason.OVER_LIMIT)
    try:
        document = json.loads(body or b"{}")
    except (ValueError, RecursionError) as error:
        raise invalid(f"the body is not JSON: {error}") from None
    if not isinstance(document, dict):
        raise invalid('the body must be a JSON object, such as {"ids": [7, 3]}')
    return document


def dump_json(document: Any) -> bytes:
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)


def write_number(number: Any) -> Any:
    if isinstance(number, int):
        return number if abs(number) <= _MAX_SAFE_INTEGER else str(number)
    if math.isfinite(number):
        return number
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


def write_array(array: Array) -> Any:
    """Return an array in a form that `dump_json` writes as nested lists."""
    if array.dtype.kind == "f":
        is_plain = np.isfinite(array)
    else:
        is_plain = (array >= -_MAX_SAFE_INTEGER) & (array <= _MAX_SAFE_INTEGER)
    if not array.ndim:
        return array[()] if is_plain else write_number(array.item())
    if array.size and is_plain.all():
        return np.ascontiguousarray(array)
    values = array.astype(object)
    values[~is_plain] = [write_number(number) for number in array[~is_plain].tolist()]
    return values.tolist()


def write_ids(ids: NodeIds) -> Any:
    return ids if isinstance(ids, list) else write_array(ids)


def read_integer(value: Any) -> int:
    is_whole_float = type(value) is float and value.is_integer() and abs(value) <= _MAX_SAFE_INTEGER
    if type(value) is int or is_whole_float or is_decimal(value):
        return int(value)
    raise ValueError("a whole number, which must be written as text beyond 2^53")


def read_float(value: Any) -> float:
    if isinstance(value, str) and value in NOT_FINITE:
        return NOT_FINITE[value]
    if type(value) is float or (type(value) is int and abs(value) < 1e308):
        return float(value)
    raise ValueError('a number, or "NaN", "Infinity" or "-Infinity"')


def is_decimal(value: Any) -> bool:
    """Return whether a value is text that spells an integer."""
    return isinstance(value, str) and bool(_DECIMAL.fullmatch(value))


def read_array(value: Any) -> Array:
    """Return a number, or nested lists of numbers, as an array that a Tensor message can hold."""
    uneven = ValueError("a number, or lists of numbers that are equally long")
    try:
        # An array of objects comes first, because an array of text would pad every element to the
        # length of the longest.
        elements = np.array(value, object)
    except (ValueError, RuntimeError):
        raise uneven from None
    flat = elements.reshape(-1).tolist()
    kinds = set(map(type, flat))
    if list in kinds:
        raise uneven
    if not kinds <= {int, float, bool}:
        flat = list(map(_read_element, flat))
    try:
        return sendable(_without_rounding(flat)).reshape(elements.shape)
    except (ValueError, OverflowError):
        raise ValueError("numbers that fit in 64 bits") from None


def _read_element(value: Any) -> int | float:
    return int(value) if isinstance(value, int) or is_decimal(value) else read_float(value)


def _without_rounding(numbers: list[int | float]) -> Array:
    """Return numbers as an array, in which a float such as 1.0 does not round a large integer."""
    array = np.array(numbers)
    if array.dtype.kind == "f" and (np.abs(array) > _MAX_SAFE_INTEGER).any():
        has_integers = any(type(number) is int for number in numbers)
        if has_integers and (array == np.floor(array)).all() and np.isfinite(array).all():
            array = np.array(list(map(int, numbers)))
    return array.astype(float) if array.dtype == object else array
