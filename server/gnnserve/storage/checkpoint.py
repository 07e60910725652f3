"""Reads the user's checkpoint. Nothing is unpickled beyond tensors and plain values."""

import argparse
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.nn.parameter import UninitializedParameter, is_lazy

from gnnserve.errors import ModelError, summary

_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "weights")
_ALSO_ALLOWED: list[Any] = [argparse.Namespace, UninitializedParameter]


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """The state dict in a safetensors or torch file, bare or inside a dict. Raises ModelError."""
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"  # a length, then a JSON header
        if is_safetensors:
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_ALSO_ALLOWED):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (
            kind := re.search(r"GLOBAL ([\w.]+)", str(error))
        ):
            raise ModelError(
                f"{path} holds a pickled {kind[1]}, which is not safe to load. Save the weights"
                " alone, with torch.save(model.state_dict(), path)"
            ) from None
        cause = (
            "it is not a checkpoint"
            if isinstance(error, pickle.UnpicklingError)
            else summary(error)
        )
        raise ModelError(f"cannot read the checkpoint {path}: {cause}") from None

    if isinstance(saved, Mapping):
        for state in (saved, *map(saved.get, _WRAPPER_KEYS)):
            if isinstance(state, Mapping) and all(isinstance(v, Tensor) for v in state.values()):
                return {key: value for key, value in state.items() if not is_lazy(value)}
    found = (
        f"the keys {list(saved)[:8]}" if isinstance(saved, Mapping) else f"a {type(saved).__name__}"
    )
    raise ModelError(f"{path} holds no state dict, only {found}")
