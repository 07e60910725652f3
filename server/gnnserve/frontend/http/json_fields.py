"""This module says where the JSON form of a message differs from its definition in the proto."""

from functools import cache
from typing import Any

# JSON has only one way to write numbers, and its answers always have their labels.
_HIDDEN = ("raw_outputs", "known_model_version", "output_spec")

# A `NodeIds` field of one of these names holds a single id. In JSON it is that id, and not a list.
SINGLE_IDS = ("id", "target")


@cache
def fields_of(descriptor: Any) -> dict[str, Any]:
    """Return the fields that a message has in JSON, by name."""
    return {field.name: field for field in descriptor.fields if field.name not in _HIDDEN}


def map_value(field: Any) -> Any:
    """Return the field of a map's values, or None if `field` is not a map."""
    entry = field.message_type
    return entry.fields_by_name["value"] if entry and entry.GetOptions().map_entry else None


def enum_words(enum: Any) -> dict[str, int]:
    """Return the word for each value of an enum. For example, `DIRECTION_IN` is "in"."""
    prefix = enum.values[0].name.removesuffix("UNSPECIFIED")
    return {value.name.removeprefix(prefix).lower(): value.number for value in enum.values}
