"""Arrays to and from the Tensor message."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gnnserve_client.wire import pb

_DTYPES: dict[pb.DataType, np.dtype[Any]] = {
    pb.DATA_TYPE_FLOAT32: np.dtype("<f4"),
    pb.DATA_TYPE_FLOAT64: np.dtype("<f8"),
}
DATA_TYPES = {dtype: code for code, dtype in _DTYPES.items()}


def encode_tensor(array: NDArray[Any], into: pb.Tensor, *, raw: bool) -> None:
    into.dtype = DATA_TYPES[array.dtype]
    into.shape.extend(array.shape)
    if raw:
        into.raw = array.tobytes()
    else:
        into.values.extend(array.ravel().tolist())


def decode_tensor(message: pb.Tensor) -> NDArray[Any]:
    """A writable array from raw bytes. Raises ValueError if the message is malformed."""
    if message.dtype not in _DTYPES:
        raise ValueError(f"unknown tensor dtype {message.dtype}")
    return np.frombuffer(message.raw, _DTYPES[message.dtype]).reshape(message.shape[:]).copy()
