"""From a request's bytes to its message, within limits.

A value of one or two bytes can take 64 once it is parsed. So the values of a large request are
counted first, in one pass that allocates nothing.
"""

from functools import cache
from typing import Any, TypeVar

import numpy as np
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message import DecodeError, Message

from gnnserve.config import Config
from gnnserve.errors import RequestError
from gnnserve.graph.kernels import Array, compiled_for, kernel
from gnnserve.graph.naming import invalid
from gnnserve.sizes import MIB, format_size
from gnnserve_client.wire.reasons import Reason

M = TypeVar("M", bound=Message)

_BYTES_A_VALUE = 16
_MIN_VALUES = 64 * MIB // _BYTES_A_VALUE
_OPAQUE, _VARINTS = -1, -2  # what a field with a length holds, unless it is a message
_NOT_VARINTS = Field.TYPE_STRING, Field.TYPE_BYTES, Field.TYPE_DOUBLE, Field.TYPE_FLOAT


def parse(kind: type[M], payload: bytes, config: Config) -> M:
    """Raises RequestError."""
    if len(payload) > (limit := config.max_message_size):
        size = f"{len(payload):,} bytes, and --max-message-size is {format_size(limit)}"
        raise RequestError(f"the request has {size}", Reason.OVER_LIMIT)
    if len(payload) > _MIN_VALUES:
        most = max(limit // _BYTES_A_VALUE, _MIN_VALUES) + config.max_ids_per_call
        if _holds_more(np.frombuffer(payload, np.uint8), _layout(kind.DESCRIPTOR), most):
            raise RequestError(
                f"the request has over the {most:,} separate values that --max-message-size allows."
                " Send fewer, or integers as raw bytes",
                Reason.OVER_LIMIT,
            )
    try:
        return kind.FromString(payload)
    except DecodeError:
        raise invalid(f"the request is not a valid {kind.__name__}") from None


@cache
def _layout(root: Any) -> Array:
    """[message, field number]: what the field holds, or its message's row. The root's is 0."""
    messages, holds = [root], {}
    for row, message in enumerate(messages):  # which grows. No message of ours holds itself
        for field in message.fields:
            if field.message_type:
                holds[row, field.number] = len(messages)
                messages.append(field.message_type)
            elif field.type not in _NOT_VARINTS:
                holds[row, field.number] = _VARINTS
    layout = np.full((len(messages), max((n for _, n in holds), default=0) + 1), _OPAQUE)
    for place, value in holds.items():
        layout[place] = value
    return layout


@kernel
def _varint(payload: Array, at: int) -> tuple[int, int]:
    """Its low 56 bits, and where it ends."""
    value, shift = 0, 0
    while at < len(payload):
        value |= int(payload[at] & 0x7F) << shift if shift < 56 else 0
        at, shift = at + 1, shift + 7
        if payload[at - 1] < 0x80:
            break
    return value, at


@compiled_for("Array(u1, 1, 'C', readonly=True), i8[:, ::1], i8")
@kernel
def _holds_more(payload: Array, layout: Array, most: int) -> bool:
    """Fields and packed integers count. What is malformed is left for the parser to refuse."""
    within, at = [(0, len(payload))], 0  # each open message's row, and its end
    while within and most >= 0:
        row, end = within[-1]
        if at >= end:
            within.pop()
            continue
        tag, at = _varint(payload, at)
        number, wire_type, most = tag >> 3, tag & 7, most - 1
        if wire_type == 0:
            _, at = _varint(payload, at)
        elif wire_type != 2:
            at += 8 * (wire_type == 1) + 4 * (wire_type == 5)
        else:
            length, at = _varint(payload, at)
            holds = layout[row, number] if number < layout.shape[1] else _OPAQUE
            if holds >= 0:
                within.append((holds, min(at + length, end)))
                continue
            if holds == _VARINTS:
                for byte in payload[at : at + length]:
                    most -= byte < 0x80
            at += length
    return most < 0
