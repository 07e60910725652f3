"""Loads what `torch.save` wrote. No code is run, as only the classes on a list are made."""

import argparse
import pickle
import re
import threading
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from pathlib import Path, PosixPath, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import UninitializedParameter

from gnnserve.errors import summary

_NUMPY_BUILDERS = {
    "scalar": np.float32(0).__reduce__()[0],
    "_reconstruct": np.empty(0).__reduce__()[0],
}

# What people keep beside tensors. A pair is a harmless class, and the name that it stands in for.
_ALLOWED: list[Any] = [
    *(argparse.Namespace, UninitializedParameter, PosixPath, PurePosixPath, PureWindowsPath),
    *(dict, list, int, float, defaultdict, range, slice, np.ndarray, np.dtype),
    *dict.fromkeys(type(np.dtype(code)) for code in "?bBhHiIlLqQefdUS"),
    *(
        (builder, f"numpy.{package}.multiarray.{name}")  # as NumPy 1 and NumPy 2 write them
        for name, builder in _NUMPY_BUILDERS.items()
        for package in ("core", "_core")
    ),
    (PureWindowsPath, "pathlib.WindowsPath"),
    *((PurePosixPath, f"pathlib{module}.PosixPath") for module in ("", "._local")),
    *(
        (OrderedDict, f"{module}.AttributeDict")
        for module in (
            "lightning.fabric.utilities.data",
            "lightning_fabric.utilities.data",
            "lightning.pytorch.utilities.parsing",
            "pytorch_lightning.utilities.parsing",
        )
    ),
]

_lock = threading.Lock()  # torch has one list for the whole process


class UnpicklingError(Exception):
    """Its message is the cause, for a sentence that names the file."""


def load_saved(path: Path, also_allowed: Sequence[Any] = ()) -> Any:
    """Tensors come to the CPU. Raises UnpicklingError."""
    with _lock, warnings.catch_warnings(action="ignore"):
        theirs = torch.serialization.get_safe_globals()  # which leaving the scope must not remove
        ours = [each for each in (*_ALLOWED, *also_allowed) if each not in theirs]
        try:
            with torch.serialization.safe_globals(ours), path.open("rb") as file:
                return torch.load(file, map_location="cpu", weights_only=True)
        except OSError as error:
            raise UnpicklingError(error.strerror if error.filename else "it is damaged") from None
        except Exception as error:
            raise UnpicklingError(_cause(error)) from None


def _cause(error: Exception) -> str:
    if not isinstance(error, pickle.UnpicklingError):
        return f"it is damaged, or torch.save did not write it ({summary(error)})"
    if named := re.search(r"GLOBAL ([\w.]+)|but got <class '([\w.]+)'", str(error)):
        return f"it holds a pickled {named[1] or named[2]}, which is not safe to load"
    return "torch.save did not write it, or not with its default pickle protocol"
