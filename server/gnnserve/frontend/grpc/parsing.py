"""This module parses a request's bytes into its protobuf message, within limits on memory.

A value that takes one or two bytes on the wire can take 64 bytes once it is parsed. So the values
of a large request are counted first, in one pass that allocates no memory for them.
"""

from functools import cache
from typing import Any, TypeVar

import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import DecodeError, Message

from gnnserve.config import Config
from gnnserve.errors import RequestError
from gnnserve.frontend.limits import MIN_VALUES, max_values, require_within_size
from gnnserve.graph.kernels import Array, compiled_for, kernel
from gnnserve.graph.naming import invalid
from gnnserve_client.wire.reasons import Reason

M = TypeVar("M", bound=Message)

# These codes say what a length-delimited protobuf field holds, if it is not a nested message.
# `_OPAQUE` means bytes that count as one value, such as a string. `_VARINTS` means packed integers,
# each of which counts as a value.
_OPAQUE = -1
_VARINTS = -2
_NOT_VARINTS = Field.TYPE_STRING, Field.TYPE_BYTES, Field.TYPE_DOUBLE, Field.TYPE_FLOAT

# These are protobuf's wire types, one of which is in the low three bits of each field's tag.
_WIRE_VARINT = 0
_WIRE_64_BIT = 1
_WIRE_LENGTH_DELIMITED = 2
_WIRE_32_BIT = 5


def parse(kind: type[M], payload: bytes, config: Config) -> M:
    """Parse a request's bytes as a message of the given class.

    Raises:
        RequestError: The request has too many bytes or too many values, or is malformed.
    """
    require_within_size(len(payload), config)
    # Each value takes at least one byte. A request of at most `MIN_VALUES` bytes therefore cannot
    # have too many values, and they need not be counted.
    if len(payload) > MIN_VALUES:
        limit = max_values(config)
        if _holds_more(np.frombuffer(payload, np.uint8), _layout(kind.DESCRIPTOR), limit):
            raise RequestError(
                f"the request has over the {limit:,} separate values that --max-message-size"
                " allows. Send fewer, or integers as raw bytes",
                Reason.OVER_LIMIT,
            )
    try:
        return kind.FromString(payload)
    except DecodeError:
        raise invalid(f"the request is not a valid {kind.__name__}") from None


@cache
def _layout(root: Any) -> Array:
    """Describe a message type and its nested messages, as an array that `_holds_more` can read.

    The array has a row for each message, starting with `root`, and a column for each field number.
    An entry is `_OPAQUE`, `_VARINTS`, or the row of the message that the field holds.
    """
    messages = [root]
    contents = {}
    # Each nested message type is appended to `messages`, so this loop visits it too. The loop still
    # ends, because no request message contains its own type.
    for row, message in enumerate(messages):
        for field in message.fields:
            if field.message_type:
                contents[row, field.number] = len(messages)
                messages.append(field.message_type)
            elif field.type not in _NOT_VARINTS:
                contents[row, field.number] = _VARINTS
    max_field_number = max((number for _, number in contents), default=0)
    layout = np.full((len(messages), max_field_number + 1), _OPAQUE)
    for place, content in contents.items():
        layout[place] = content
    return layout


@kernel
def _varint(payload: Array, position: int) -> tuple[int, int]:
    """Read the varint at a position. Return its low 56 bits, and the position that follows it."""
    value = 0
    shift = 0
    while position < len(payload):
        byte = payload[position]
        if shift < 56:
            value |= int(byte & 0x7F) << shift
        position += 1
        shift += 7
        if byte < 0x80:
            break
    return value, position


@compiled_for("Array(u1, 1, 'C', readonly=True), i8[:, ::1], i8")
@kernel
def _holds_more(payload: Array, layout: Array, max_values: int) -> bool:
    """Return whether a serialised message holds more than `max_values` values.

    Each field and each packed integer is one value. Malformed bytes are left for the parser to
    refuse.
    """
    values_left = max_values
    position = 0
    # This stack has each message that is being read: its row in `layout`, and where its bytes end.
    open_messages = [(0, len(payload))]
    while open_messages and values_left >= 0:
        row, end = open_messages[-1]
        if position >= end:
            open_messages.pop()
            continue
        tag, position = _varint(payload, position)
        number = tag >> 3
        wire_type = tag & 7
        values_left -= 1
        if wire_type == _WIRE_VARINT:
            _, position = _varint(payload, position)
        elif wire_type == _WIRE_64_BIT:
            position += 8
        elif wire_type == _WIRE_32_BIT:
            position += 4
        elif wire_type == _WIRE_LENGTH_DELIMITED:
            length, position = _varint(payload, position)
            content = layout[row, number] if number < layout.shape[1] else _OPAQUE
            if content >= 0:
                open_messages.append((content, min(position + length, end)))
                continue
            if content == _VARINTS:
                # Each varint has exactly one byte below 0x80, its last, so counting those bytes
                # counts the integers. Subtracting the comparison's result avoids a branch.
                for byte in payload[position : position + length]:
                    values_left -= byte < 0x80
            position += length
    return values_left < 0
