"""This module constructs the user's model, and loads trained weights into it."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from gnnserve.errors import ModelError, summary
from gnnserve.graph.store import EdgeType
from gnnserve.model.redirection import Redirection
from gnnserve.model.sequential import contained, give_own_forward
from gnnserve.model.source import Source

# `DistributedDataParallel` and `torch.compile` add these names to the keys of a state dict.
_WRAPPERS = ("module", "_orig_mod")
_MAX_PREFIX_NAMES = 3
_KEYS_SHOWN = 8


@dataclass(frozen=True)
class Recipe:
    """A `Recipe` holds all that is needed to construct a model, apart from its weights.

    Attributes:
        build: This names the class or function that makes the model, as "module:name".
        args: These keyword arguments are passed to that class or function.
    """

    source: Source
    build: str
    args: dict[str, Any]

    def construct(self, node_types: Iterable[str], edge_types: Iterable[EdgeType]) -> Module:
        """Return a new module on the CPU, with untrained weights.

        Raises:
            ModelError: The builder cannot be imported, fails, or does not return a torch module.
        """
        builder = self.source.resolve(self.build)
        args = dict(self.args)
        try:
            if "metadata" in inspect.signature(builder).parameters:
                args.setdefault("metadata", (list(node_types), list(edge_types)))
            match args.get("metadata"):
                case [[*nodes], [*edges]]:
                    # JSON stores edge types as lists, but PyG needs tuples to use as dict keys.
                    args["metadata"] = nodes, list(map(tuple, edges))
            with contained(), torch.random.fork_rng(devices=[]), Redirection():
                module = builder(**args)
        except Exception as error:
            raise ModelError(
                f"{self.build} failed with args {self.args}: {summary(error)}"
            ) from error
        if not isinstance(module, Module):
            raise ModelError(f"{self.build} returned a {type(module).__name__}, not a torch module")
        give_own_forward(module)
        return unwrap(module)


def unwrap(module: Module) -> Module:
    """Return the user's own module from inside any `torch.compile` or data-parallel wrappers."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrap(module.module)
    inner = module._modules.get("_orig_mod")
    return module if inner is None else unwrap(inner)


def weights_of(module: Module) -> dict[str, Tensor]:
    """Return the module's state dict, without the weights of lazy layers that were never built.

    Raises:
        ModelError: The state dict holds a value that is not a tensor.
    """
    state = module.state_dict(keep_vars=True)
    others = [key for key, value in state.items() if not isinstance(value, Tensor)]
    if others:
        raise ModelError(f"the model's state holds values that are not tensors: {_preview(others)}")
    return {key: value.detach() for key, value in state.items() if not is_lazy(value)}


def match_precision(module: Module, weights: Mapping[str, Tensor]) -> None:
    """Convert the module to float64 if all of its trained floating-point weights are float64."""
    dtypes = {weight.dtype for weight in weights.values() if weight.is_floating_point()}
    if dtypes == {torch.float64}:
        module.double()


def load_weights(module: Module, weights: Mapping[str, Tensor]) -> None:
    """Load trained weights into a module, and require that they match it exactly.

    The module must have been run once already, so that its lazy layers are built. Otherwise a lazy
    layer's first call would initialise it, and overwrite the loaded weights.

    Raises:
        ModelError: The shapes differ, or the keys differ by more than the prefixes of wrappers.
    """
    wanted = weights_of(module)
    matches = _match_keys(wanted, weights)
    _require_full_match(module, wanted, weights, matches)
    loaded = module.state_dict()
    loaded.update({key: weights[match] for key, match in matches.items()})
    module.load_state_dict(loaded)


def _require_full_match(
    module: Module,
    wanted: Mapping[str, Tensor],
    given: Mapping[str, Tensor],
    matches: dict[str, str],
) -> None:
    """Raise a ModelError that lists the missing, unexpected and misshapen weights, if any are."""
    state = module.state_dict(keep_vars=True)
    # Weights may be given for a lazy layer that the model never calls. They are ignored.
    lazy_keys = tuple(key for key, value in state.items() if is_lazy(value))
    unmatched = given.keys() - matches.values()

    missing = [key for key in wanted if key not in matches]
    unexpected = sorted(key for key in unmatched if not key.endswith(lazy_keys))
    misshapen = [
        f"{key} is {list(given[match].shape)}, not {list(wanted[key].shape)}"
        for key, match in matches.items()
        if given[match].shape != wanted[key].shape
    ]
    faults = {"missing": missing, "unexpected": unexpected, "wrong shape": misshapen}
    if not any(faults.values()):
        return
    listed = "".join(f"\n  {fault}: {_preview(keys)}" for fault, keys in faults.items() if keys)
    if unexpected and not missing and not misshapen:
        listed += "\nIf the model is one part of these weights, name that part as weights_key"
    if unexpected and missing:
        listed += (
            "\nIf another version of PyG saved them, its layers may name their weights differently."
            " Rename the keys in the checkpoint, or pack with that version"
        )
    raise ModelError(f"the weights do not fit the model that build and args make:{listed}")


def _match_keys(wanted: Iterable[str], given: Iterable[str]) -> dict[str, str]:
    """Map each key of the module's state dict (`wanted`) to its key in a checkpoint (`given`).

    The checkpoint's keys may share a prefix, as in "model.conv.bias" for "conv.bias". Keys on
    either side may also hold names that wrappers add, such as "module". Each prefix is tried, with
    and without those names. If every attempt misses some wanted key, the best one is returned.
    """
    wanted = list(wanted)
    given = list(given)
    partial_matches = []
    # The keys are tried unchanged first, so that a real submodule called `module` keeps its name.
    for normalise in (str, _without_wrappers):
        originals = {normalise(key): key for key in given}
        for prefix in _prefixes(originals):
            matches = {}
            for key in wanted:
                if match := originals.get(prefix + normalise(key)):
                    matches[key] = match
            if len(matches) == len(wanted):
                return matches
            partial_matches.append(matches)
    return max(partial_matches, key=len)


def _without_wrappers(key: str) -> str:
    *modules, last = key.split(".")
    kept = [name for name in modules if name not in _WRAPPERS]
    return ".".join([*kept, last])


def _prefixes(keys: Iterable[str]) -> list[str]:
    """Return the empty prefix, and then each short dotted prefix of the keys, such as "model.".

    Lightning, for example, puts one name or a few before every key of a checkpoint.
    """
    prefixes = {""}
    for key in keys:
        *modules, _ = key.split(".")
        prefix = ""
        for name in modules[:_MAX_PREFIX_NAMES]:
            prefix += f"{name}."
            prefixes.add(prefix)
    return sorted(prefixes)


def _preview(keys: list[str]) -> str:
    """Return the first few keys as text, with a count of the rest."""
    more = f" and {len(keys) - _KEYS_SHOWN} more" if len(keys) > _KEYS_SHOWN else ""
    return ", ".join(keys[:_KEYS_SHOWN]) + more
