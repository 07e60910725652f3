"""This module lists the ways to call a link decoder, which may take more than its two nodes.

A further parameter takes either a value for each pair, such as a payment's amount or the number of
a relation, or the edge type itself. Its name says which example of its values to try it with.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from inspect import Parameter
from typing import Any

import numpy as np
import torch

from gnnserve.device import CPU, numpy_dtype
from gnnserve.errors import ModelError
from gnnserve.graph.convert import ADJ_T, AnyData, fields_of
from gnnserve.graph.store import EdgeType
from gnnserve.model.accuracy import Outputs
from gnnserve.model.link import Link, PairAttribute
from gnnserve.model.links import FORMS, sample_attributes, sample_pairs, score
from gnnserve.model.runner import Model, float_dtype

# In a heterogeneous model's decoder, a parameter of one of these names may take the edge type.
_RELATION_NAMES = ("edge_type", "etype", "relation", "rel", "rel_type")


class Examples:
    """`Examples` holds the values that may show what a decoder's parameters take."""

    def __init__(self, data: AnyData, given: Any) -> None:
        """`given` is the `link_attributes` option. Raise ModelError if it is not valid."""
        self._in_data: dict[EdgeType, dict[str, Any]] = {}
        for owner, name, value in fields_of(data):
            is_structure = name == ADJ_T or name.endswith("index")
            if isinstance(owner, EdgeType) and isinstance(value, torch.Tensor) and not is_structure:
                self._in_data.setdefault(owner, {})[name] = value
        if not isinstance(given, Mapping | None):
            raise ModelError("link_attributes must be a dict from a parameter's name to an example")
        self.given = dict(given or {})

    def for_type(self, edge_type: EdgeType) -> dict[str, torch.Tensor]:
        """Return an example for each name that has one."""
        in_data = self._in_data.get(edge_type, {})
        examples = dict(in_data)
        for name, example in self.given.items():
            try:
                is_name = isinstance(example, str)
                examples[name] = in_data[example] if is_name else torch.as_tensor(example)
            except (KeyError, TypeError, ValueError, RuntimeError):
                raise ModelError(
                    f"link_attributes must give {name} some rows of numbers, or one of the edge"
                    f" attributes {list(in_data)}"
                ) from None
        return examples


def calls_to_try(
    model: Model,
    link: Link,
    parameters: dict[str, Parameter],
    examples: Examples,
    z_widths: tuple[int, int],
) -> Iterator[Link]:
    """Yield each way to call a decoder, with the likeliest first.

    Raises:
        ModelError: `link_attributes` names a parameter that the decoder does not have.
    """
    if unknown := [name for name in examples.given if name not in parameters]:
        raise ModelError(f"link_attributes has {unknown}, but the decoder takes {list(parameters)}")
    optional = {name for name, it in parameters.items() if it.default is not it.empty}
    float_type = numpy_dtype(float_dtype(model.module))
    known = [
        PairAttribute(name, _dtype_of(rows), tuple(rows.shape[1:]), name in optional)
        for name, rows in examples.for_type(link.edge_type).items()
        if name in parameters
    ]
    cast = [
        it._replace(dtype=np.dtype(float_type).name) if "float" in it.dtype else it for it in known
    ]
    needed = [it for it in cast if not it.is_optional or it.name in examples.given]
    for attributes in dict.fromkeys(map(tuple, (known, cast, needed, []))):
        yield from _in_each_form(link._replace(attributes=attributes), parameters)

    # What is left is a decoder with one more required parameter, which has no example.
    link = link._replace(attributes=tuple(needed))
    taken = optional | {attribute.name for attribute in needed}
    for name in [name for name in parameters if name not in taken][:0:-1]:
        if model.signature.typed and name in _RELATION_NAMES:
            for value in (tuple(link.edge_type), link.edge_type.relation):
                yield from _in_each_form(link._replace(relation=(name, value)), parameters)
        for dtype, shape in _guesses(model, np.dtype(float_type).name, z_widths):
            guessed = (*needed, PairAttribute(name, dtype, shape))
            yield from _in_each_form(link._replace(attributes=guessed), parameters)


def with_table_sizes(model: Model, link: Link, z: Outputs) -> Link:
    """Find which of a link's integer attributes are indices, and how large they may be.

    The decoder is tried with ever larger values. It runs on the CPU, where a bad index only raises
    an error. On a GPU it would end the process, so the server must refuse such a value.
    """
    zero_only = [it._replace(table_rows=1) for it in link.attributes]
    attributes = sample_attributes(link._replace(attributes=tuple(zero_only)), CPU)
    beyond_every_table = 1 + max(
        (max(it.shape, default=0) for it in model.tensors().values()), default=0
    )

    def fails(name: str, value: int) -> bool:
        tried = attributes | {name: torch.full_like(attributes[name], value)}
        try:
            score(model, link, *sample_pairs(link.edge_type, z), tried)
        except Exception:
            return True
        return False

    def sized(attribute: PairAttribute) -> PairAttribute:
        name = attribute.name
        if "int" not in attribute.dtype or fails(name, 0):
            return attribute
        high = min(beyond_every_table, np.iinfo(attribute.dtype).max)
        if not fails(name, high):
            return attribute
        first_bad = bisect_left(range(high), True, key=lambda value: fails(name, value))
        return attribute._replace(table_rows=first_bad)

    return link._replace(attributes=tuple(map(sized, link.attributes)))


def _in_each_form(link: Link, parameters: dict[str, Parameter]) -> Iterator[Link]:
    """Yield a link in each form. The form's arguments go to the parameters that are still free."""
    taken = [attribute.name for attribute in link.attributes]
    taken += link.relation[:1] if link.relation else []
    free = [name for name in parameters if name not in taken]
    for form in FORMS:
        count = form.count(",") + 1
        if not taken:
            yield link._replace(form=form)
        elif count <= len(free):
            yield link._replace(form=form, parameters=tuple(free[:count]))


def _guesses(
    model: Model, float_type: str, z_widths: tuple[int, int]
) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield the dtypes and the shapes that a pair's value may have.

    A row of floats is usually joined to the outputs of the pair's nodes, and then meets a weight.
    """
    yield float_type, ()
    yield "int64", ()
    source, target = z_widths
    weight_widths = {it.size(-1) for it in model.tensors().values() if it.dim() == 2}
    beside = {0, source, source + target, 2 * source + target}
    widths = {width - taken for width in weight_widths for taken in beside} | {1, source}
    for width in sorted(widths, reverse=True):
        if width > 0:
            yield float_type, (width,)


def _dtype_of(rows: torch.Tensor) -> str:
    return "float32" if rows.dtype == torch.bfloat16 else str(rows.dtype).removeprefix("torch.")
