"""This module describes which changes a model can take, and checks the values that they bring."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from reprlib import repr as brief
from typing import Any, NamedTuple

import numpy as np

from gnnserve.errors import ModelError, summary
from gnnserve.graph.kernels import Array
from gnnserve.graph.naming import choices, invalid
from gnnserve.graph.non_finite import MASKS, NonFinite
from gnnserve.graph.overlay import Edit, Overlay
from gnnserve.graph.schema import same_structure
from gnnserve.graph.store import AttributeKey, EdgeType, Graph, StoreKey
from gnnserve_client.wire.changes import Kind, Step
from gnnserve_client.wire.ids import pick, preview

log = logging.getLogger("gnnserve")


class Range(NamedTuple):
    """A `Range` limits the values that an attribute may have.

    Attributes:
        low: This is the inclusive lower bound, which has the shape of one row of the attribute.
        high: This is the inclusive upper bound, which has the same shape.
        fault: This says what is wrong with a refused value. It ends an error message such as "x has
            9 for node 3, which is ...".
        certain: If this is true, the model is certain to fail on a refused value, such as an index
            past the end of an embedding table. If it is false, the model only might fail.
        barred: If this is set, the values inside the bounds are refused instead of those outside.
    """

    low: Array
    high: Array
    fault: str
    certain: bool = False
    barred: bool = False

    def refuses(self, values: Array) -> Array:
        """Return a mask of the values that this range refuses."""
        exact = values.astype(np.float64)
        inside: Array = (self.low <= exact) & (exact <= self.high)
        # A NaN lies inside no bounds, but a column that has no bounds may still hold one.
        has_bounds: Array = np.isfinite(self.low) | np.isfinite(self.high)
        return inside if self.barred else ~inside & has_bounds


@dataclass(frozen=True)
class Constraints:
    """A `Constraints` says which changes a model can take, and how their values are prepared.

    Attributes:
        refusals: Each key is a pair of a kind of step and a node type or edge type. Steps of that
            kind are refused on that type. The value gives the reason, and ends the message "it is
            refused, because ...".
        ranges: Each key is a pair, whose first item is a node type or an edge type, and whose
            second is an attribute's name. The value lists the ranges that limit the attribute's
            values.
        defaults: Each attribute that a new node or edge may leave out maps to the value it gets.
            These come before the graph's own defaults.
        transforms: Each node type whose `x` is preprocessed maps to the function that does it.
        reverses: Each edge type that has a reverse maps to the type that holds the reversed edges.
        non_finite: A change may bring these NaNs and infinities. None means that it may bring any.
        attributes: These are the attributes that the model is given.
        is_replay: This is True for changes from the log, which have been accepted once already.
    """

    refusals: Mapping[tuple[Kind, StoreKey], str] = field(default_factory=dict)
    ranges: Mapping[AttributeKey, list[Range]] = field(default_factory=dict)
    defaults: Mapping[AttributeKey, Array] = field(default_factory=dict)
    transforms: Mapping[str, Callable[[Array], Array]] = field(default_factory=dict)
    reverses: Mapping[EdgeType, EdgeType] = field(default_factory=dict)
    non_finite: frozenset[NonFinite] | None = frozenset()
    attributes: frozenset[AttributeKey] = frozenset()
    is_replay: bool = False

    @classmethod
    def of_all(cls, by_model: Mapping[str, "Constraints"]) -> "Constraints":
        """Return constraints that refuse a change if any of several models does.

        The first model decides how values are prepared, so that callers need not know of the rest.
        """
        first, *others = by_model.values()
        if not others:
            return first
        refusals: dict[tuple[Kind, StoreKey], str] = {}
        ranges: dict[AttributeKey, list[Range]] = {}
        defaults: dict[AttributeKey, Array] = {}
        for name, each in reversed(list(by_model.items())):
            refusals |= {key: f"of model {name!r}: {why}" for key, why in each.refusals.items()}
            for attribute, limits in each.ranges.items():
                named = [it._replace(fault=f"{it.fault}, for model {name!r}") for it in limits]
                ranges[attribute] = named + ranges.get(attribute, [])
            for key in each.defaults.keys() & defaults.keys():
                if not np.array_equal(each.defaults[key], defaults[key], equal_nan=True):
                    log.warning("The models' defaults for %s differ, so %r's is used", key[1], name)
            defaults |= each.defaults
        models = by_model.values()
        offered = {value for each in models for value in each.non_finite or ()}
        non_finite = frozenset(it for it in offered if all(each._takes(it) for each in models))
        return replace(
            first, refusals=refusals, ranges=ranges, defaults=defaults, non_finite=non_finite
        )

    def _takes(self, value: NonFinite) -> bool:
        is_given = (value.store_key, value.attribute) in self.attributes
        return not is_given or self.non_finite is None or value in self.non_finite

    def for_replay(self) -> "Constraints":
        """Return the constraints for replaying changes from the log.

        A logged change has already been accepted, so a range applies to it only if the model is
        certain to fail on the values that the range refuses. The log holds features that are
        already transformed, and lists reverse edges explicitly, so a replay must not transform
        features or add reverse edges again. A logged NaN or infinity always replays, although the
        server that accepted it may have had another bundle or other settings.
        """
        certain = {
            attribute: [limit for limit in limits if limit.certain]
            for attribute, limits in self.ranges.items()
        }
        return replace(
            self, ranges=certain, transforms={}, reverses={}, non_finite=None, is_replay=True
        )

    def require_accepted(self, kind: Kind, store_key: StoreKey) -> None:
        """Raise RequestError if the model cannot take this kind of step on this type."""
        if reason := self.refusals.get((kind, store_key)):
            raise invalid(f"it is refused, because {reason}")

    def require_met_by(self, graph: Graph, packed: Graph) -> None:
        """Check that this model can serve a graph whose changes were checked for another model.

        Raises:
            ModelError: The model is tied to the structure of the `packed` graph, which has changed,
                or the graph has a value that is outside one of the model's embedding tables.
        """
        # A model refuses the removal of nodes only if it needs exactly the nodes and edges that it
        # was packed with. If this model has such a refusal, `graph` must therefore still have the
        # same nodes and edges as `packed`.
        reasons = [why for (kind, _), why in self.refusals.items() if kind is Kind.REMOVE_NODES]
        if reasons and not same_structure(graph, packed):
            raise ModelError(f"the graph's nodes or edges have changed, and {reasons[0]}")
        for store_key, name in self.ranges:
            self._require_in_tables(store_key, name, graph.attributes_of(store_key)[name])

    def require_takes(self, edits: Iterable[Edit]) -> None:
        """Raise ModelError unless this model can follow edits that were checked for others."""
        for edit in edits:
            reason = self.refusals.get((edit.kind, edit.store_key))
            if reason and len(edit.rows):
                raise ModelError(
                    f"this model cannot take a change that the graph has had, {edit.kind}, because"
                    f" {reason}. Train and pack it on a newer snapshot"
                )
            for name, values in edit.attributes.items():
                self._require_in_tables(edit.store_key, name, values)

    def _require_in_tables(self, store_key: StoreKey, name: str, values: Array) -> None:
        for limit in self.ranges.get((store_key, name), ()):
            if limit.certain and limit.refuses(values).any():
                raise ModelError(f"the graph has a value of {name} that the model's table lacks")

    def checked(self, step: Step, store_key: StoreKey, graph: Overlay) -> dict[str, Array]:
        """Return a step's attributes with the dtypes and the row shapes that the graph stores.

        Raises:
            RequestError: An attribute is missing, is not in the graph, or has a wrong shape or a
                refused value.
        """
        stored = graph.attributes_of(store_key)
        require_stored(step.attributes, stored)
        checked = {
            name: self._checked_values(step, store_key, name, values, stored[name])
            for name, values in step.attributes.items()
        }
        if step.kind in (Kind.ADD_NODES, Kind.ADD_EDGES):
            # A new node or edge needs every attribute, either from the step or by default.
            for name in stored:
                if name not in checked:
                    checked[name] = self._default_values(step, store_key, name, graph)
        elif not checked:
            raise invalid("it has no attribute to set")
        return checked

    def _default_values(self, step: Step, store_key: StoreKey, name: str, graph: Overlay) -> Array:
        """Return the default rows of an omitted attribute. Raise RequestError if it has none."""
        default = self.defaults.get((store_key, name), graph.defaults.get((store_key, name)))
        if default is None:
            raise invalid(f"it lacks {name}, which has no default")
        stored = graph.attributes_of(store_key)[name]
        values = np.full((step.size, *stored.shape[1:]), default, stored.dtype)
        for limit in self.ranges.get((store_key, name), ()):
            _refuse_any(limit.refuses(values), step, f"the default {name}", values, limit.fault)
        return values

    def _checked_values(
        self, step: Step, store_key: StoreKey, name: str, values: Array, stored: Array
    ) -> Array:
        """Transform, check and cast one attribute's values. Raise RequestError at a fault."""
        limits = self.ranges.get((store_key, name), ())
        attribute = name
        shape = (step.size if step.ids else 1, *stored.shape[1:])
        # An `x` with the wrong number of rows is not transformed, and fails the shape check below.
        transformable = name == "x" and not step.from_log and values.shape[:1] == shape[:1]
        if transformable and isinstance(store_key, str) and store_key in self.transforms:
            self._refuse_non_finite(step, store_key, attribute, name, values)
            values = self._transformed(store_key, values, stored)
            name = "x, once transformed,"
        require_shape(name, values, shape)
        self._refuse_non_finite(step, store_key, attribute, name, values)
        if values.dtype != stored.dtype:
            with np.errstate(all="ignore"):
                cast = values.astype(stored.dtype)
            # When the stored dtype is a float, a value may be rounded, but must not overflow to
            # infinity. For any other stored dtype, the cast must leave the value unchanged.
            is_float = stored.dtype.kind == "f"
            lost = np.isfinite(values) & ~np.isfinite(cast) if is_float else cast != values
            _refuse_any(lost, step, name, values, f"no value of {stored.dtype}")
            values = cast
        for limit in limits:
            _refuse_any(limit.refuses(values), step, name, values, limit.fault)
        return values

    def _refuse_non_finite(
        self, step: Step, store_key: StoreKey, attribute: str, label: str, values: Array
    ) -> None:
        """Raise RequestError for a NaN or an infinity that an attribute may not have.

        `label` is what the message calls the values.
        """
        if self.non_finite is None or np.isfinite(values).all():
            return
        for value, mask_of in MASKS.items():
            if NonFinite(store_key, attribute, value) not in self.non_finite:
                fault = f"not finite. The packed {attribute} has no {value}"
                if value == "nan":
                    fault += ", and the server was started without --allow-nan"
                _refuse_any(mask_of(values), step, label, values, fault)

    def _transformed(self, node_type: str, raw: Array, stored: Array) -> Array:
        """Run a node type's transform on raw features, in the first dtype that it works for.

        Several dtypes are tried, because nothing says which one the transform was written for.

        Raises:
            RequestError: The transform fails for every dtype.
        """
        failures = []
        for dtype in _dtypes_to_try(raw.dtype, stored.dtype):
            if dtype.kind != "f" and not np.isfinite(raw).all():
                continue  # The cast would turn a NaN into an arbitrary integer.
            try:
                with np.errstate(all="ignore"):
                    return self.transforms[node_type](raw.astype(dtype))
            except Exception as error:
                failures.append(summary(error))
        raise invalid(f"the transform failed on x of shape {list(raw.shape)}: {failures[-1]}")


def require_stored(given: Iterable[str], stored: Iterable[str]) -> None:
    """Raise RequestError if a caller has given an attribute that the graph does not have."""
    names = list(stored)
    if unread := [name for name in given if name not in names]:
        reads = f"only {choices(names)}" if names else "none"
        raise invalid(f"it has the attribute {brief(unread[0])}, and the model reads {reads}")


def require_shape(name: str, values: Array, shape: tuple[int, ...]) -> None:
    if values.shape != shape:
        raise invalid(f"{name} has shape {brief(list(values.shape))}, and needs {list(shape)}")


def _dtypes_to_try(raw: np.dtype[Any], stored: np.dtype[Any]) -> list[np.dtype[Any]]:
    """Return the dtypes in which to give a transform its input, in order of preference.

    float64 comes before float32, because a timestamp would lose its seconds in float32. If the
    stored features are floats, integer input is tried as floats first, and as integers only
    afterwards. The reason is that a caller who sends [3, 0] usually means [3.0, 0.0].
    """
    floats: list[np.dtype[Any]] = [np.dtype(np.float32)]
    if raw != np.float32:
        floats.insert(0, np.dtype(np.float64))
    preferred = [*floats, raw] if stored.kind == "f" else [raw, *floats]
    return list(dict.fromkeys([*preferred, stored]))


def _refuse_any(refused: Array, step: Step, name: str, values: Array, fault: str) -> None:
    """If any value is refused, raise a RequestError that names the first, with its node or edge."""
    if not refused.any():
        return
    position = int(refused.argmax())
    row = position // refused[0].size
    owner = preview([pick(ids, [row])[0] for ids in step.ids]) or "the graph"
    raise invalid(f"{name} has {values.flat[position]:g} for {owner}, which is {fault}")
