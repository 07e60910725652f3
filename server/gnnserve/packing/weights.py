"""Finds the weights in the user's checkpoint."""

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
_MAX_DEPTH = 3

Weights = dict[str, Tensor]


def read_weights(path: Path, key: str | None = None) -> Weights:
    """The state dict in a safetensors or torch file, bare or inside dicts. Raises ModelError.

    `key` is a dotted path to it, which may go on into its own keys. Without one, several state
    dicts under unusual keys are joined, each key becoming a prefix.
    """
    saved = _load(path)
    found = dict(_state_dicts(saved, "", _MAX_DEPTH))
    if not found:
        kind = type(saved).__name__
        holds = f"the keys {preview(list(saved))}" if isinstance(saved, Mapping) else f"a {kind}"
        raise ModelError(f"{path} holds no state dict, only {holds}")
    usual = [each for each in ("", *(f"{name}." for name in _USUAL_KEYS)) if each in found]
    if key is None and (usual or len(found) == 1):
        return found[(usual or list(found))[0]]
    joined = {prefix + name: v for prefix, state in found.items() for name, v in state.items()}
    if key is None:
        return joined
    if chosen := {k[len(key) + 1 :]: v for k, v in joined.items() if k.startswith(f"{key}.")}:
        return chosen
    starts = dict.fromkeys(p + k.partition(".")[0] for p, state in found.items() for k in state)
    raise ModelError(f"{path} has no weights under {key!r}, only under {preview(list(starts))}")


def _load(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"  # a length, then a JSON header
        return safetensors.torch.load_file(path) if is_safetensors else load_saved(path)
    except UnpicklingError as error:
        cause = f"{error}. Save the weights alone, with torch.save(model.state_dict(), path)"
    except Exception as error:
        cause = getattr(error, "strerror", None) or summary(error)
    raise ModelError(f"cannot read the checkpoint {path}: {cause}")


def _state_dicts(saved: Any, prefix: str, depth: int) -> Iterator[tuple[str, Weights]]:
    """Each with the dotted path to it. An optimizer's has numbers for keys, and is not one."""
    if not isinstance(saved, Mapping) or not all(isinstance(key, str) for key in saved):
        return
    if all(isinstance(value, Tensor) for value in saved.values()):
        if saved or prefix.removesuffix(".") in ("", *_USUAL_KEYS):  # a model may have no weights
            yield prefix, {key: value for key, value in saved.items() if not is_lazy(value)}
    elif depth:
        for key, value in saved.items():
            yield from _state_dicts(value, f"{prefix}{key}.", depth - 1)
