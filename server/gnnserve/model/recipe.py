"""How to construct the model, and how to put trained weights into it."""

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

_WRAPPERS = ("module", "_orig_mod")  # what DistributedDataParallel and torch.compile add to keys
_KEYS_SHOWN = 8


@dataclass(frozen=True)
class Recipe:
    source: Source
    build: str  # "module:name"
    args: dict[str, Any]

    def construct(self, node_types: Iterable[str], edge_types: Iterable[EdgeType]) -> Module:
        """A new module on the CPU, with untrained weights. Raises ModelError."""
        builder, args = self.source.resolve(self.build), dict(self.args)
        try:
            if "metadata" in inspect.signature(builder).parameters:
                args.setdefault("metadata", (list(node_types), list(edge_types)))
            match args.get("metadata"):
                case [[*nodes], [*edges]]:  # JSON has no tuples, and PyG keys dicts by these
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
    """The user's own module, from inside torch.compile's and DistributedDataParallel's."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrap(module.module)
    inner = module._modules.get("_orig_mod")
    return module if inner is None else unwrap(inner)


def weights_of(module: Module) -> dict[str, Tensor]:
    """The state dict, without the lazy layers that the model never calls."""
    state = module.state_dict(keep_vars=True)
    if odd := [key for key, value in state.items() if not isinstance(value, Tensor)]:
        raise ModelError(f"the model's state holds values that are not tensors: {_some(odd)}")
    return {key: value.detach() for key, value in state.items() if not is_lazy(value)}


def match_precision(module: Module, weights: Mapping[str, Tensor]) -> None:
    """A model that was trained in float64 is served in float64."""
    dtypes = {weight.dtype for weight in weights.values() if weight.is_floating_point()}
    if dtypes == {torch.float64}:
        module.double()


def load_weights(module: Module, weights: Mapping[str, Tensor]) -> None:
    """Load strictly. Lazy layers must be built already, or their first call would reset them.

    Raises:
        ModelError: The keys or shapes differ by more than wrappers' prefixes.
    """
    wanted = weights_of(module)
    matches = _match(wanted, weights)
    state = module.state_dict(keep_vars=True)
    missing = [key for key in wanted if key not in matches]
    unexpected = [
        key
        for key in weights.keys() - matches.values()
        if not any(is_lazy(value) and key.endswith(name) for name, value in state.items())
    ]
    misshapen = [
        f"{key} is {list(weights[match].shape)}, not {list(wanted[key].shape)}"
        for key, match in matches.items()
        if weights[match].shape != wanted[key].shape
    ]
    faults = {"missing": missing, "unexpected": sorted(unexpected), "wrong shape": misshapen}
    if any(faults.values()):
        listed = "".join(f"\n  {fault}: {_some(keys)}" for fault, keys in faults.items() if keys)
        if unexpected and not missing and not misshapen:
            listed += "\nIf the model is one part of these weights, name that part as weights_key"
        raise ModelError(f"the weights do not fit the model that build and args make:{listed}")
    loaded = module.state_dict()
    loaded.update({key: weights[match] for key, match in matches.items()})
    module.load_state_dict(loaded)


def _match(wanted: Iterable[str], given: Iterable[str]) -> dict[str, str]:
    """The given key for each wanted one, under whichever reading of the keys matches most."""

    def bare(key: str) -> str:
        *modules, last = key.split(".")
        return ".".join([*(name for name in modules if name not in _WRAPPERS), last])

    wanted, given = list(wanted), list(given)
    readings = []
    for spell in (str, bare):  # as they stand first, so that a real submodule `module` survives
        spelled = {spell(key): key for key in given}
        # Lightning puts one name, or a few, before every key.
        prefixes = {key[: at + 1] for key in spelled for at, c in enumerate(key) if c == "."}
        for prefix in ["", *sorted(p for p in prefixes if p.count(".") <= 3)]:
            found = {key: spelled.get(prefix + spell(key)) for key in wanted}
            readings.append({key: match for key, match in found.items() if match})
            if len(readings[-1]) == len(wanted):
                return readings[-1]
    return max(readings, key=len)


def _some(keys: list[str]) -> str:
    more = f" and {len(keys) - _KEYS_SHOWN} more" if len(keys) > _KEYS_SHOWN else ""
    return ", ".join(keys[:_KEYS_SHOWN]) + more
