"""This module loads what `torch.save` wrote, without running any code from the file.

Only tensors and instances of a fixed list of harmless classes are constructed.
"""

import argparse
import datetime
import pickle
import re
import threading
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path, PosixPath, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import UninitializedParameter
from torch.serialization import add_safe_globals, clear_safe_globals, get_safe_globals
from torch.torch_version import TorchVersion

from gnnserve.errors import summary

_NUMPY_BUILDERS = {
    "scalar": np.float32(0).__reduce__()[0],
    "_reconstruct": np.empty(0).__reduce__()[0],
}


def _plain_dict(default_factory: Any = None) -> dict[Any, Any]:
    return {}


# A file may hold objects of these classes, which people often save beside their tensors. Some
# entries are pairs of the form (substitute, name). Where the pickle asks for that name, torch uses
# the substitute, which is a harmless class or function. For example, a "pathlib.WindowsPath" is
# loaded as a `PureWindowsPath`.
_ALLOWED: list[Any] = [
    *(argparse.Namespace, UninitializedParameter, PosixPath, PurePosixPath, PureWindowsPath),
    *(dict, list, set, frozenset, int, float, str, range, slice, np.ndarray, np.dtype),
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, datetime.timezone),
    *(Decimal, SimpleNamespace, TorchVersion),
    # torch fills no subclass of dict but its own few, so a `defaultdict` is loaded as a dict.
    (_plain_dict, "collections.defaultdict"),
    *dict.fromkeys(type(np.dtype(code)) for code in "?bBhHiIlLqQefdUSMm"),
    # A pickled array or scalar names the NumPy function that rebuilds it. That function is under
    # `numpy.core` in NumPy 1, and under `numpy._core` in NumPy 2.
    *(
        (builder, f"numpy.{package}.multiarray.{name}")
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

# This lock guards torch's list of allowed classes, which the whole process shares.
_lock = threading.Lock()


class UnpicklingError(Exception):
    """A file could not be loaded.

    The message gives only the cause, such as "it is damaged". The caller must add the file's name.
    """


def load_saved(path: Path, also_allowed: Sequence[Any] = ()) -> Any:
    """Load a file that `torch.save` wrote, and put its tensors on the CPU.

    Raises:
        UnpicklingError: The file is unreadable or damaged, or holds a class that is not allowed.
    """
    with _lock, warnings.catch_warnings(action="ignore"):
        # PyG allows `defaultdict` itself, and that entry could win over our substitute. So torch's
        # list is replaced for this one load, and restored afterwards.
        before = get_safe_globals()
        kept = [entry for entry in before if entry is not defaultdict]
        try:
            _allow_only([*kept, *_ALLOWED, *also_allowed])
            with path.open("rb") as file:
                return torch.load(file, map_location="cpu", weights_only=True)
        except OSError as error:
            raise UnpicklingError(error.strerror if error.filename else "it is damaged") from None
        except Exception as error:
            raise UnpicklingError(_cause(error)) from None
        finally:
            _allow_only(before)


def _allow_only(entries: list[Any]) -> None:
    clear_safe_globals()
    add_safe_globals(entries)


def _cause(error: Exception) -> str:
    """Explain to the user why `torch.load` raised an error."""
    if not isinstance(error, pickle.UnpicklingError):
        return f"it is damaged, or torch.save did not write it ({summary(error)})"
    if named := re.search(r"GLOBAL ([\w.]+)|but got <class '([\w.]+)'", str(error)):
        return f"it holds a pickled {named[1] or named[2]}, which is not safe to load"
    return "torch.save did not write it, or not with its default pickle protocol"
