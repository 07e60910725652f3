"""This module defines `Link`, which says how the pairs of one edge type are scored."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from gnnserve.graph.kernels import Array
from gnnserve.graph.store import EdgeType


class PairAttribute(NamedTuple):
    """A `PairAttribute` is a value that a caller gives for each pair, such as a payment's amount.

    Attributes:
        name: This is the name of the decoder's parameter that takes it.
        shape: This is the shape of one pair's value.
        is_optional: This is True if the parameter has a default, so that a caller may leave it out.
        table_rows: If the decoder uses the value as an index, it must be below this number.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    is_optional: bool = False
    table_rows: int | None = None

    def sample(self, count: int) -> Array:
        """Return values for some pairs. Bundles store the scores of these, so they must stay."""
        steps = np.arange(count * math.prod(self.shape)).reshape(count, *self.shape)
        if np.dtype(self.dtype).kind == "f":
            return np.asarray(0.5 + steps * 0.37 % 1, self.dtype)
        return np.asarray(steps * 5 % (self.table_rows or 2), self.dtype)


class Link(NamedTuple):
    """A `Link` says how to score pairs of nodes for one edge type.

    Attributes:
        decoder: This is "dot", "cosine", or the dotted path of a decoder on the model. A function
            or a separate module has its name in angle brackets, such as "<LinkPredictor>".
        form: This says which arguments the decoder takes, such as "(z_src, z_dst)". It is a key of
            `links.FORMS`, or is None for "dot" and "cosine".
        parameters: The form's arguments go to these parameters. Without any, they go by position.
        attributes: The decoder takes these too.
        relation: This pairs a parameter of the decoder with the edge type or the relation's name.
    """

    edge_type: EdgeType
    decoder: str
    form: str | None
    parameters: tuple[str, ...] = ()
    attributes: tuple[PairAttribute, ...] = ()
    relation: tuple[str, Any] | None = None

    @classmethod
    def from_json(cls, entry: list[Any]) -> Self:
        edge_type, *rest = _as_tuples(entry)
        link = cls(EdgeType(*edge_type), *rest)
        return link._replace(attributes=tuple(PairAttribute(*each) for each in link.attributes))

    def to_json(self) -> tuple[Any, ...]:
        """Return the fields. Release 0.1.0 has only three, which a model's version hashes."""
        return tuple(self) if self.parameters else self[:3]


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value
