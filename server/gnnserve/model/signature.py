"""This module decides which of the graph's attributes goes to which of the model's parameters."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial, reduce
from typing import Any, Literal, Self, TypeAlias

from torch.nn import Module
from torch_geometric.data import HeteroData

from gnnserve.errors import ModelError
from gnnserve.graph.convert import (
    ADJ_T,
    CUSTOM_METHOD_ADVICE,
    EDGE_INDEX,
    TABLE_ROW,
    AnyData,
    fields_of,
)
from gnnserve.graph.store import NODE, store_key_from_json
from gnnserve.model.graph_global import Readers, lone_reader
from gnnserve.model.heads import Head, Selector
from gnnserve.model.link import Link
from gnnserve.model.loader_fields import (
    BATCH_SIZE,
    COMPUTED,
    LOADER_FIELDS,
    NUM_NODES,
    outdated_fields,
)

# This type maps a parameter, or a field of a `Data`, to the attribute that it gets, or to None.
Inputs: TypeAlias = dict[str, str | None]

# A parameter that is bound to this name gets a whole `Data`, while others get single attributes.
DATA = "_data"

# A first parameter with one of these names is taken to be a whole `Data` object.
_DATA_NAMES = {
    "data",
    "batch",
    "graph",
    "g",
    "batch_data",
    "batched_data",
    "graph_data",
    "hetero_data",
}
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Signature:
    """A `Signature` says how to call the model. A bundle stores its fields under these names.

    Attributes:
        method: This is a dotted path on the model, or "module:function" for a function that is
            called as `function(model, data)`.
        form: This says how the inputs are passed: as "keywords", by "positions", or as the fields
            of one "data" object.
        inputs: This dict names the graph attribute for each parameter or field. A parameter that
            maps to None is passed None.
        output: This index or key picks the output from what the model returns.
        sparse_layout: The model takes `adj_t` in this layout, such as "csr".
        tables: This dict maps the dotted path of each embedding table to its node type. It lists
            only tables that the model reads whole, without indexing them. On a subgraph, such a
            table is cut down to the rows of the subgraph's nodes.
        typed: This is True for a heterogeneous model. Each input is then a dict by type, or the
            `Data` is a `HeteroData`.
        output_type: If the output is a single tensor, this is its node type. It is empty until
            the type is known.
        fields: A model whose form is not "data" may still need a `Data`, for a global or for one of
            its parameters. This dict then names the graph attribute for each field.
        readers: These functions read the graph from a global, and get the `Data` in its place. A
            `method` that takes only `self` and has the form "data" need not be listed.
        outputs: This dict names several outputs, in place of `output`.
        heads: These say where each output lies in a joined row. There are none if the model has
            one output, with a row for each node.
        link_output: Links are scored from the output of this name, or else from a type's first.
        default_rows: A node that the embedding tables have no row for gets this row of its type.
        spare_rows: Each of these tensors is given one more row, to serve as a default row. The
            value says what that row holds: "mean" or "zeros".
    """

    method: str
    form: Literal["keywords", "positions", "data"]
    inputs: Inputs
    output: int | str | None = None
    sparse_layout: str = "csr"
    tables: dict[str, str] = field(default_factory=dict)
    typed: bool = False
    output_type: str = NODE
    links: tuple[Link, ...] = ()
    fields: Inputs = field(default_factory=dict)
    readers: Readers = field(default_factory=dict)
    outputs: dict[str, Selector] = field(default_factory=dict)
    heads: tuple[Head, ...] = ()
    link_output: str = ""
    default_rows: dict[str, int] = field(default_factory=dict)
    spare_rows: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> Self:
        """Return the signature that a bundle's manifest stores."""
        tables = entry["tables"]
        if isinstance(tables, list):  # A bundle of version 1 lists its tables without node types.
            tables = dict.fromkeys(tables, NODE)
        links = tuple(map(Link.from_json, entry.get("links", ())))
        heads = tuple(
            Head(name, store_key_from_json(store_key), tuple(shape), start)
            for name, store_key, shape, start in entry.get("heads", ())
        )
        return replace(cls(**entry), tables=tables, links=links, heads=heads)

    def to_json(self) -> dict[str, Any]:
        """Return the signature in the form that a manifest stores and a model's version hashes.

        Release 0.1.0 has no field after `links`. Those are left out if they are empty, so that a
        model has the same version here as in that release.
        """
        entry = asdict(self) | {"links": [link.to_json() for link in self.links]}
        names = list(entry)
        for name in names[names.index("links") + 1 :]:
            if not entry[name]:
                del entry[name]
        return entry

    def heads_for(self, outputs: Mapping[str, Any]) -> tuple[Head, ...]:
        """Return the model's heads, given some of its outputs by node type."""
        return self.heads or tuple(Head("", k, tuple(it.shape[1:])) for k, it in outputs.items())

    def link_head(self, node_type: str) -> Head | None:
        """Return the head among `heads` from which a node type's links are scored, if any is."""
        own = (head for head in self.heads if head.store_key == node_type)
        return next((head for head in own if self.link_output in ("", head.name)), None)

    @property
    def data_fields(self) -> Inputs:
        """Return the attribute for each field of the model's `Data`, or {} if it needs none."""
        return self.inputs if self.form == "data" else self.fields

    def with_data_fields(self, fields: Inputs) -> Self:
        return replace(self, inputs=fields) if self.form == "data" else replace(self, fields=fields)

    @cached_property
    def sources(self) -> list[str]:
        """Return the names of the stored attributes and computed inputs that the model gets."""
        names = [*self.inputs.values(), *self.fields.values()]
        return list(dict.fromkeys(name for name in names if name and name != DATA))

    @property
    def attributes(self) -> list[str]:
        """Return the names of the attributes that must be stored with the graph."""
        return [name for name in self.sources if name not in COMPUTED]


def find_method(module: Module, path: str, option: str = "method") -> Callable[..., Any]:
    """Return the method at a dotted path on the module, or the module itself for "forward".

    Raises:
        ModelError: The path leads to nothing that can be called. The message names `option` as the
            setting that gave the path.
    """
    try:
        method: Callable[..., Any] = reduce(getattr, path.split("."), module)
    except AttributeError as error:
        raise ModelError(f"{option} is {path!r}, but {error}") from None
    if not callable(method):
        raise ModelError(f"{option} is {path!r}, which cannot be called")
    return module if path == "forward" else method


def parameters_of(method: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return a method's named parameters.

    If the method has only `*args` or `**kwargs`, and its module has an `encoder`, return the
    encoder's parameters instead. For example, PyG's `GAE.encode` passes all its arguments on to its
    encoder.
    """
    parameters = _all_parameters(method)
    named = {name: p for name, p in parameters.items() if p.kind not in _VARIADIC}
    bound_method = getattr(method, "forward", method)
    owner = getattr(bound_method, "__self__", None)
    encoder = getattr(owner, "encoder", None)
    if parameters and not named and encoder:
        return parameters_of(encoder)
    return named


def bind(
    module: Module,
    data: AnyData,
    method: str,
    chosen: Mapping[str, str | None],
    readers: Readers,
) -> Signature:
    """Return a signature that says which attribute of `data` each parameter of a method gets.

    By default, a parameter gets the attribute of the same name. `chosen` holds the user's
    overrides, by parameter. A model that takes a whole `Data`, or that has `readers`, is given
    every field, because only running the model can show which fields it reads.

    Raises:
        ModelError: `method` or `chosen` is invalid, or a required parameter has no attribute.
    """
    fields = _Fields(data)
    output_type = "" if fields.typed else NODE
    signature = partial(
        Signature, method, typed=fields.typed, output_type=output_type, readers=readers
    )
    function = None if ":" in method else find_method(module, method)
    parameters = parameters_of(function) if function else {}

    for name, attribute in chosen.items():
        if not isinstance(attribute, str | None):
            raise ModelError(
                f"inputs must give {name} one attribute's name, or None. {CUSTOM_METHOD_ADVICE}"
            )
    takes_data = _takes_data(function, parameters, chosen)
    first = next(iter(parameters), "")
    picked = {}
    for name, attribute in chosen.items():
        if takes_data and name == first:
            continue  # This parameter takes the `Data` itself, and not one of its attributes.
        picked[name] = fields.resolve(name, attribute)
        if takes_data and picked[name] == DATA:
            raise ModelError(f"inputs binds {name} to the whole data, which {method} gets already")
        if parameters and not takes_data and name not in parameters:
            raise ModelError(f"inputs names {name!r}, but {method} takes {', '.join(parameters)}")

    structure = fields.structure
    every_field: Inputs = {structure: structure} | fields.offered
    if takes_data and _has_default_batch_size(parameters):
        # This form lets the real batch size be passed beside the `Data`.
        return signature("keywords", {first: DATA}, fields=every_field | picked)
    if takes_data:
        implied = lone_reader(function) if function else {}
        listed = {name: names for name, names in readers.items() if names != implied.get(name)}
        return signature("data", every_field | picked, readers=listed)
    takes_nothing = function and not _all_parameters(function)
    if takes_nothing and not readers:
        raise ModelError(
            f"{method} takes no input, so no graph can be given to it. Write it as"
            " `def forward(self, x, edge_index)`, or as `def forward(self, data)`"
        )
    if parameters or takes_nothing:
        bound = signature("keywords", _bind_keywords(method, parameters, fields, picked))
    else:  # The method takes only `*args` or `**kwargs`.
        bound = signature("positions", picked or {"x": "x", structure: structure})
    needs_data = readers or DATA in bound.inputs.values()
    return replace(bound, fields=every_field) if needs_data else bound


class _Fields:
    """A `_Fields` object describes the attributes of a `Data` that a model's inputs can bind to.

    Attributes:
        offered: This dict maps each name that a model may ask for to the attribute that it gets.
        structure: This names the attribute that holds the edges, `edge_index` or `adj_t`.
    """

    def __init__(self, data: AnyData) -> None:
        self.typed = isinstance(data, HeteroData)
        self._names = [name for _, name, _ in fields_of(data)]
        outdated = outdated_fields(data)
        self.offered: Inputs = {"n_id": TABLE_ROW, NUM_NODES: NUM_NODES}
        self.offered |= {name: name for name in self._names if name not in outdated}
        for name, computed in LOADER_FIELDS.items():
            self.offered.setdefault(name, computed)
        has_only_adj_t = ADJ_T in self._names and EDGE_INDEX not in self._names
        self.structure = ADJ_T if has_only_adj_t else EDGE_INDEX

    def describe(self) -> str:
        return f"data has only {', '.join(sorted(set(self._names)))}"

    def without_dict_suffix(self, name: str) -> str:
        """Strip "_dict" from a heterogeneous model's parameter name, so "x_dict" gives "x"."""
        if self.typed and name not in self._names:
            return name.removesuffix("_dict")
        return name

    def resolve(self, parameter: str, chosen: str | None) -> str | None:
        """Return the attribute that the user chose for a parameter, or raise ModelError."""
        if chosen is None:
            return None
        name = self.without_dict_suffix(chosen)
        if name in self._names:
            return name
        if name == "data":
            return DATA
        if name not in self.offered and name != EDGE_INDEX:
            raise ModelError(f"inputs binds {parameter} to {name!r}, but {self.describe()}")
        return self.offered.get(name, name)


def _bind_keywords(
    method: str,
    parameters: dict[str, inspect.Parameter],
    fields: _Fields,
    picked: Inputs,
) -> Inputs:
    """Return the attribute for each parameter, or raise ModelError if a required one has none."""
    offered = {EDGE_INDEX: fields.structure, ADJ_T: fields.structure} | fields.offered
    required = _required(parameters)
    inputs = {}
    for position, (name, parameter) in enumerate(parameters.items()):
        field_name = fields.without_dict_suffix(name)
        if name in picked:
            inputs[name] = picked[name]
        elif field_name in offered:
            # An optional parameter gets a loader's field only if a trial run shows the need.
            is_from_loader = field_name in LOADER_FIELDS and offered[field_name] in COMPUTED
            if name in required or not is_from_loader:
                inputs[name] = offered[field_name]
        elif position == 0 and name in required and _is_data(parameter):
            inputs[name] = DATA
    unbound = [name for name in required if name not in inputs]
    if unbound:
        example = ", ".join(f'"{name}": ...' for name in unbound)
        raise ModelError(
            f"{method} needs {', '.join(unbound)}, but {fields.describe()}."
            f" Pass inputs={{{example}}} with an attribute's name, or None, for each."
            f" {CUSTOM_METHOD_ADVICE}"
        )
    return inputs


def _takes_data(
    function: Callable[..., Any] | None,
    parameters: dict[str, inspect.Parameter],
    chosen: Mapping[str, str | None],
) -> bool:
    """Return whether the model takes one `Data` object, and not separate tensors.

    `function` is None for a "module:function", which always takes a `Data`.
    """
    if not function or lone_reader(function):
        return True
    first = next(iter(parameters), "")
    if any(name != first for name in _required(parameters)):
        return False
    if first in chosen:
        return chosen[first] == "data"
    return _is_data(parameters.get(first))


def _has_default_batch_size(parameters: dict[str, inspect.Parameter]) -> bool:
    return BATCH_SIZE in parameters and isinstance(parameters[BATCH_SIZE].default, int)


def _required(parameters: dict[str, inspect.Parameter]) -> list[str]:
    return [name for name, parameter in parameters.items() if parameter.default is parameter.empty]


def _all_parameters(method: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(
            method.forward if isinstance(method, Module) else method
        ).parameters
    except ValueError:  # A built-in function may have no signature.
        return {}


def _is_data(parameter: inspect.Parameter | None) -> bool:
    """Return whether a parameter's name or annotation says that it takes a `Data`."""
    if parameter is None:
        return False
    if parameter.default is None and "Tensor" in str(parameter.annotation):
        return False  # An example is Node2Vec's `batch: Optional[Tensor] = None`.
    kind = getattr(parameter.annotation, "__name__", parameter.annotation)
    return parameter.name in _DATA_NAMES or kind in ("Data", "HeteroData", "Batch")
