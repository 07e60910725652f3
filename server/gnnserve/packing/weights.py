"""This module finds the weights in the user's checkpoint."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gnnserve.datasets.unpickling import UnpicklingError, load_saved
from gnnserve.errors import ModelError, summary
from gnnserve_client.wire.ids import preview

_USUAL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "weights")
# These are the places in a checkpoint where a state dict is looked for, in order. The empty prefix
# comes first, and means that the whole file is the state dict.
_USUAL_PREFIXES = ("", *(f"{key}." for key in _USUAL_KEYS))
_MAX_DEPTH = 3

Weights = dict[str, Tensor]


def read_weights(path: Path, key: str | None = None) -> Weights:
    """Read the state dict in a safetensors or torch file, where it may be nested inside dicts.

    `key` is a dotted path to the state dict, such as "model". A longer path selects one submodule.
    For example, "model.encoder" takes only the weights whose names begin with "encoder.".

    Without `key`, the state dict is the whole file, or the one under a usual key such as "model".
    Failing that, all the state dicts in the file are used. If there are several, they are merged,
    and each weight's name is prefixed with the path of its state dict, as in "encoder.conv1.bias".

    Raises:
        ModelError: The file cannot be read, holds no state dict, or has no weights under `key`.
    """
    saved = _load(path)
    by_prefix = dict(_state_dicts(saved, "", _MAX_DEPTH))
    if not by_prefix:
        kind = type(saved).__name__
        holds = f"the keys {preview(list(saved))}" if isinstance(saved, Mapping) else f"a {kind}"
        raise ModelError(f"{path} holds no state dict, only {holds}")
    if key is not None:
        return _weights_under(key, by_prefix, path)
    for prefix in _USUAL_PREFIXES:
        if prefix in by_prefix:
            return by_prefix[prefix]
    if len(by_prefix) == 1:
        [state] = by_prefix.values()
        return state
    return _merged(by_prefix)


def _merged(by_prefix: dict[str, Weights]) -> Weights:
    """Merge several state dicts into one, in which each key begins with its state dict's prefix."""
    return {
        prefix + name: weight
        for prefix, state in by_prefix.items()
        for name, weight in state.items()
    }


def _weights_under(key: str, by_prefix: dict[str, Weights], path: Path) -> Weights:
    """Return the weights under the dotted path `key`, or raise ModelError if there are none."""
    chosen = {
        name.removeprefix(f"{key}."): weight
        for name, weight in _merged(by_prefix).items()
        if name.startswith(f"{key}.")
    }
    if chosen:
        return chosen
    valid_keys = dict.fromkeys(
        prefix + name.partition(".")[0] for prefix, state in by_prefix.items() for name in state
    )
    raise ModelError(f"{path} has no weights under {key!r}, only under {preview(list(valid_keys))}")


def _load(path: Path) -> Any:
    """Load a safetensors or torch file, or raise ModelError if it cannot be read."""
    try:
        with path.open("rb") as file:
            # A safetensors file begins with an 8-byte length, followed by a JSON header.
            is_safetensors = file.read(9)[8:] == b"{"
        return safetensors.torch.load_file(path) if is_safetensors else load_saved(path)
    except UnpicklingError as error:
        cause = f"{error}. Save the weights alone, with torch.save(model.state_dict(), path)"
    except Exception as error:
        cause = getattr(error, "strerror", None) or summary(error)
    raise ModelError(f"cannot read the checkpoint {path}: {cause}")


def _state_dicts(saved: Any, prefix: str, depth: int) -> Iterator[tuple[str, Weights]]:
    """Yield each state dict that is nested at most `depth` dicts deep, with the dotted path to it.

    Only dicts whose keys are all text are searched. That rules out an optimiser's state, which has
    numbers for keys.
    """
    if not isinstance(saved, Mapping) or not all(isinstance(key, str) for key in saved):
        return
    if all(isinstance(value, Tensor) for value in saved.values()):
        # A model may have no weights, so an empty dict can be a state dict too. It counts as one
        # only if it is the whole file, or is under a usual key such as "model".
        if saved or prefix.removesuffix(".") in ("", *_USUAL_KEYS):
            yield prefix, {key: value for key, value in saved.items() if not is_lazy(value)}
    elif depth:
        for key, value in saved.items():
            yield from _state_dicts(value, f"{prefix}{key}.", depth - 1)
