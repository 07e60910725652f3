"""Which changes a model can take, and the checks of the values that they bring."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from reprlib import repr as brief
from typing import NamedTuple

import numpy as np

from gnnserve.errors import ModelError, summary
from gnnserve.graph.convert import TABLE_ROW
from gnnserve.graph.kernels import Array
from gnnserve.graph.naming import choices, invalid
from gnnserve.graph.schema import same_structure
from gnnserve.graph.store import EdgeType, Graph, StoreKey
from gnnserve_client.wire.changes import Kind, Step
from gnnserve_client.wire.ids import pick, preview


class Range(NamedTuple):
    """The values that an attribute may have. Each bound has the shape of one row."""

    low: Array
    high: Array
    fault: str  # to follow "which is"
    certain: bool = False  # whether the model would fail. If not, it might
    barred: bool = False  # whether these are instead the values that it may not have

    def refuses(self, values: Array) -> Array:
        exact = values.astype(np.float64)
        return ((self.low <= exact) & (exact <= self.high)) == self.barred  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Constraints:
    refusals: Mapping[tuple[Kind, StoreKey], str] = field(
        default_factory=dict
    )  # to follow "because"
    ranges: Mapping[tuple[StoreKey, str], list[Range]] = field(default_factory=dict)
    defaults: Mapping[tuple[StoreKey, str], float] = field(default_factory=dict)
    transforms: Mapping[str, Callable[[Array], Array]] = field(default_factory=dict)  # of x
    reverses: Mapping[EdgeType, EdgeType] = field(default_factory=dict)

    def for_replay(self) -> "Constraints":
        """For changes that were accepted once, and are logged as they were made."""
        ranges = {key: [r for r in some if r.certain] for key, some in self.ranges.items()}
        return replace(self, ranges=ranges, transforms={}, reverses={})

    def require_accepted(self, kind: Kind, store_key: StoreKey) -> None:
        if reason := self.refusals.get((kind, store_key)):
            raise invalid(f"it is refused, because {reason}")

    def require_met_by(self, graph: Graph, packed: Graph) -> None:
        """For a graph that took its changes under other rules. Raises ModelError."""
        tied = [why for (kind, _), why in self.refusals.items() if kind is Kind.REMOVE_NODES]
        if tied and not same_structure(graph, packed):
            raise ModelError(f"the graph's nodes or edges have changed, and {tied[0]}")
        for (store_key, name), ranges in self.for_replay().ranges.items():
            if any(each.refuses(graph.stores[store_key].attributes[name]).any() for each in ranges):
                raise ModelError(f"the graph has a value of {name} that the model's table lacks")

    def checked(
        self, step: Step, store_key: StoreKey, stored: dict[str, Array]
    ) -> dict[str, Array]:
        """A step's attributes as they are to be stored. Raises RequestError."""
        given, count = dict(step.attributes), len(step.ids[0])
        names = [name for name in stored if name != TABLE_ROW]
        if unread := [name for name in given if name not in names]:
            reads = f"only {choices(names)}" if names else "none"
            raise invalid(f"it has the attribute {brief(unread[0])}, and the model reads {reads}")
        if step.kind is Kind.SET_FEATURES and not given:
            raise invalid("it has no attribute to set")
        for name in names if step.kind is not Kind.SET_FEATURES else ():
            if name not in given and (store_key, name) not in self.defaults:
                raise invalid(f"it lacks {name}, which the model reads")
            if name not in given:
                given[name] = np.full(
                    (count, *stored[name].shape[1:]), self.defaults[store_key, name]
                )
        return {
            name: self._values(step, store_key, name, a, stored[name]) for name, a in given.items()
        }

    def _values(
        self, step: Step, store_key: StoreKey, name: str, values: Array, stored: Array
    ) -> Array:
        def require(faults: Array, what: str) -> None:
            if faults.any():
                at = int(faults.argmax())
                ends = preview([pick(ids, [at // faults[0].size])[0] for ids in step.ids])
                raise invalid(f"{name} has {values.flat[at]:g} for {ends}, which is {what}")

        shape = (len(step.ids[0]), *stored.shape[1:])
        if name == "x" and isinstance(store_key, str) and store_key in self.transforms:
            if values.shape[:1] == shape[:1]:
                require(~np.isfinite(values), "not finite")
                values, name = self._transformed(store_key, values, stored), "x, once transformed,"
            ranges = self.ranges.get((store_key, "x"), ())
        else:
            ranges = self.ranges.get((store_key, name), ())
        if values.shape != shape:
            raise invalid(f"{name} has shape {brief(list(values.shape))}, and needs {list(shape)}")
        require(~np.isfinite(values), "not finite")
        if values.dtype != stored.dtype:
            with np.errstate(all="ignore"):
                cast = values.astype(stored.dtype)
            lost = ~np.isfinite(cast) if stored.dtype.kind == "f" else cast != values
            require(lost, f"no value of {stored.dtype}")
            values = cast
        for each in ranges:
            require(each.refuses(values), each.fault)
        return values

    def _transformed(self, node_type: str, raw: Array, stored: Array) -> Array:
        """In the first type that it runs on. Nothing says which it was written for.

        The widest is first, as a timestamp would lose its seconds in float32. Whole numbers are
        integers only as a last resort, as a list such as [3, 0] usually stands for floats.
        """
        dtypes = [np.dtype(np.float64)] * (raw.dtype != np.float32) + [np.dtype(np.float32)]
        dtypes = [*dtypes, raw.dtype] if stored.dtype.kind == "f" else [raw.dtype, *dtypes]
        failures = []
        for dtype in dict.fromkeys([*dtypes, stored.dtype]):
            try:
                with np.errstate(all="ignore"):
                    return self.transforms[node_type](raw.astype(dtype))
            except Exception as error:
                failures.append(summary(error))
        raise invalid(f"the transform failed on x of shape {list(raw.shape)}: {failures[-1]}")
