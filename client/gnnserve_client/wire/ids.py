"""This module checks node ids, and converts them to and from the NodeIds message.

Both the SDK and the server hold integer ids as an int64 array, and text ids as a list of strings.
Edge keys take the same forms.
"""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gnnserve_client.wire import pb

NodeIds: TypeAlias = NDArray[np.int64] | list[str]

_IDS_SHOWN = 5


def as_node_ids(ids: Any, noun: str = "id") -> NodeIds:
    """Copy a list, an array or a tensor of ids into `NodeIds`. Messages call each one a `noun`.

    Raises:
        ValueError: The ids are not a flat list, or are neither all 64-bit integers nor all valid
            text.
    """
    # The SDK does not import torch, so it recognises a torch tensor by its `detach` method. The
    # tensor may be on any device.
    if hasattr(ids, "detach"):
        ids = ids.detach().cpu().numpy()
    if isinstance(ids, np.ndarray):
        if ids.ndim != 1:
            raise ValueError(f"{noun}s must be a flat list, but have shape {ids.shape}")
        if ids.dtype.kind == "i":
            return ids.astype(np.int64)
        ids = ids.tolist()
    if isinstance(ids, str | bytes | Mapping) or not isinstance(ids, Iterable):
        raise ValueError(f"{noun}s must be a list, such as [7] or ['a'], not {reprlib.repr(ids)}")

    items = list(ids)
    kinds = set(map(type, items))
    if not kinds <= {int} and kinds != {str}:
        items = [_as_id(item, noun) for item in items]
        if len(set(map(type, items))) > 1:
            other = next(item for item in items if type(item) is not type(items[0]))
            raise ValueError(f"{noun}s mix integers and text: {preview([items[0], other])}")
    if items and isinstance(items[0], str):
        try:
            "".join(items).encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"one {noun} is not valid Unicode: {error.reason}") from None
        return items
    try:
        return np.array(items, dtype=np.int64)
    except OverflowError:
        raise ValueError(f"{noun} {max(items, key=abs)} does not fit in 64 signed bits") from None


def _as_id(item: Any, noun: str) -> int | str:
    """Return one id as a plain int or str. The id may be given as a NumPy or torch scalar."""
    if getattr(item, "ndim", None) == 0:
        item = item.item()
    if isinstance(item, str):
        return str(item)
    if isinstance(item, int) and not isinstance(item, bool):
        return int(item)
    kind = type(item).__name__
    raise ValueError(f"{noun} {reprlib.repr(item)} is a {kind}, not an integer or text")


def as_list(ids: NodeIds) -> list[Any]:
    return ids if isinstance(ids, list) else list(ids.tolist())


def pick(ids: NodeIds, positions: Iterable[int]) -> list[int | str]:
    """Return the ids at some positions, as Python values."""
    if isinstance(ids, list):
        return [ids[position] for position in positions]
    return [int(ids[position]) for position in positions]


def pick_across(lists: Iterable[NodeIds], positions: Iterable[int]) -> list[int | str]:
    """Return the ids at some positions in the concatenation of `lists`.

    For example, with the lists [7, 8] and [9], position 2 gives 9.
    """
    return pick([id for ids in lists for id in as_list(ids)], positions)


def preview(ids: Sequence[int | str]) -> str:
    """Return the first few ids as text that is short enough for an error message."""
    shown = ", ".join(map(reprlib.repr, ids[:_IDS_SHOWN]))
    return shown + (", ..." if len(ids) > _IDS_SHOWN else "")


def describe_unknown(ids: Sequence[int | str], count: int, noun: str = "id") -> str:
    """Return the error message for `count` unknown ids. `ids` may hold just the first few."""
    subject = f"{noun} is" if count == 1 else f"{noun}s are"
    return f"{count:,} {subject} not in the graph: {preview(ids)}"


def encode_ids(ids: NodeIds, into: pb.NodeIds, *, raw: bool = True) -> None:
    """Write ids into a message. With `raw`, integer ids go as bytes, which is faster."""
    if isinstance(ids, list):
        into.texts.extend(ids)
    elif raw:
        into.raw_integers = ids.astype("<i8", copy=False).tobytes()
    else:
        into.integers.extend(ids.tolist())


def count_ids(message: pb.NodeIds) -> int:
    return len(message.raw_integers) // 8 or len(message.texts) or len(message.integers)


def decode_ids(message: pb.NodeIds) -> NodeIds:
    """Return the ids in a message, or raise ValueError if the message is malformed."""
    raw = message.raw_integers
    integers = message.integers
    texts = message.texts
    if bool(raw) + bool(integers) + bool(texts) > 1:
        raise ValueError("ids must set only one of integers, texts and raw_integers")
    if texts:
        return list(texts)
    if integers:
        return np.fromiter(integers, np.int64, len(integers))
    if len(raw) % 8:
        raise ValueError(f"ids.raw_integers has {len(raw)} bytes, which is not a multiple of 8")
    # Copying into a bytearray makes the array writable and aligned, like every other array of ids.
    return np.frombuffer(bytearray(raw), "<i8")
