"""This module converts NumPy arrays to and from the Tensor message."""

from reprlib import repr as brief
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gnnserve_client.wire import pb

_DTYPES: dict[pb.DataType, np.dtype[Any]] = {
    pb.DATA_TYPE_FLOAT32: np.dtype("<f4"),
    pb.DATA_TYPE_FLOAT64: np.dtype("<f8"),
    pb.DATA_TYPE_INT64: np.dtype("<i8"),
}
DATA_TYPES = {dtype: code for code, dtype in _DTYPES.items()}


def sendable(array: NDArray[Any]) -> NDArray[Any]:
    """Copy an array of numbers into a dtype that the Tensor message supports.

    Booleans and integers become int64, except that uint64 becomes float64 because its values may
    not fit. Floats of up to 32 bits become float32, and wider floats become float64.
    """
    if np.can_cast(array.dtype, np.int64):
        return array.astype("<i8")
    return array.astype("<f4" if array.dtype.itemsize <= 4 else "<f8")


def encode_tensor(array: NDArray[Any], into: pb.Tensor, *, raw: bool) -> None:
    """Write an array into a message, as bytes if `raw` is true, and otherwise as numbers."""
    into.dtype = DATA_TYPES[array.dtype]
    into.shape.extend(array.shape)
    if raw:
        into.raw = array.tobytes()
    else:
        into.values.extend(array.ravel().tolist())


def decode_tensor(message: pb.Tensor) -> NDArray[Any]:
    """Return a message's tensor as a writable array, or raise ValueError if it is malformed."""
    raw = message.raw
    shape = message.shape[:]
    if raw and message.values:
        raise ValueError("a tensor must set only one of raw and values")
    if raw and message.dtype not in _DTYPES:
        raise ValueError(f"unknown tensor dtype {message.dtype}")
    dtype = np.float64 if message.values else _DTYPES.get(message.dtype, np.float64)
    flat = np.frombuffer(raw, dtype).copy() if raw else np.array(message.values, dtype)
    try:
        return flat.reshape(shape)
    except (ValueError, OverflowError):
        raise ValueError(
            f"a tensor's shape is {brief(shape)}, which does not fit {len(flat):,} values"
        ) from None
