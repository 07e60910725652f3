"""This module finds a model's outputs in whatever its method returns.

A *head* is one output for one node type or edge type. Plans, caches and proofs know of only one
row for each node, so a node type's heads are flattened and joined into one row.

A head that has a row for each edge joins that row too, as the sum over each node's in-edges. No
caller sees these sums. They make a node's receptive field cover all that its in-edges depend on.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from gnnserve.errors import ModelError
from gnnserve.graph.convert import ADJ_T
from gnnserve.graph.store import NODE, EdgeType, Graph, StoreKey
from gnnserve.model.accuracy import Outputs
from gnnserve.sampling.batch import Batch

Rows = TypeVar("Rows", bound=Any)

# A selector is the index or the key of an output in what a model returns. None takes all of it.
Selector: TypeAlias = int | str | None

# This key stands for the type of a bare tensor, which only its number of rows can tell.
UNKNOWN_TYPE = ""


class WrongTypeError(ModelError):
    """An output that is said to be for one type has a row for each node of another type."""


class Head(NamedTuple):
    """A `Head` is one output for one type.

    Attributes:
        name: This is empty unless the model was packed with `outputs`.
        shape: This is the shape of the output for one node or edge.
        start: The head begins at this column of a joined row. It is None if nothing is joined.
    """

    name: str
    store_key: Any
    shape: tuple[int, ...]
    start: int | None = None

    def __str__(self) -> str:
        words = f"output {self.name!r}" if self.name else "output"
        if self.store_key == NODE or (self.is_by_edge and self.node_type == NODE):
            return words
        return f"{words} for {tuple(self.store_key) if self.is_by_edge else self.store_key!r}"

    @property
    def is_by_edge(self) -> bool:
        return isinstance(self.store_key, EdgeType)

    @property
    def node_type(self) -> str:
        """Return the node type whose joined rows hold the head."""
        return str(self.store_key.target if self.is_by_edge else self.store_key)

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    def of(self, rows: Rows) -> Rows:
        """Return the head's part of some joined rows, which are an array or a tensor."""
        if self.start is not None:
            rows = rows[:, self.start : self.start + self.width].reshape(len(rows), *self.shape)
        return rows


def select(result: Any, selector: Selector, types: Sequence[StoreKey]) -> dict[Any, Tensor]:
    """Return the tensors that a selector picks, by type. A homogeneous model has no `types`.

    Raises:
        ModelError: The selector picks neither a tensor nor a dict of tensors by type.
    """
    names_a_type = selector in types
    picked = _pick(result, selector, names_a_type)
    if isinstance(picked, Tensor):
        return {selector if names_a_type else UNKNOWN_TYPE: picked}
    if types and isinstance(picked, dict):
        # Some layers return None for a node type that no edge enters. Such a type is left out.
        outputs = {key: value for key, value in picked.items() if isinstance(value, Tensor)}
        if outputs and all(key in types for key in outputs):
            return outputs
    if isinstance(result, dict | tuple | list):
        choices = list(result) if isinstance(result, dict) else list(range(len(result)))
        advice = (
            f"pass output= with the one of {choices} that has a row for each node, or name several"
            " of them in outputs="
        )
    elif isinstance(result, Tensor):
        advice = "leave output= and outputs= out"
    else:
        advice = "it must be a tensor"
    kind = type(result).__name__
    raise ModelError(f"the model returned a {kind} (output={selector!r}): {advice}")


def find_heads(
    selected: Mapping[str, dict[Any, Tensor]], graph: Graph, method: str
) -> tuple[Head, ...]:
    """Describe the outputs of a pass over a whole graph, which are given by name and by type.

    Raises:
        ModelError: An output has a row neither for each node nor for each edge of one type.
    """
    heads = []
    widths: dict[str, int] = defaultdict(int)
    for name, by_type in selected.items():
        for claimed, output in by_type.items():
            head = Head(name, _type_of(output, claimed, graph, method), tuple(output.shape[1:]))
            if head.is_by_edge and ADJ_T in graph.edges[head.store_key].attributes:
                raise ModelError("a model that gives a row for each edge must take edge_index")
            heads.append(head._replace(start=widths[head.node_type]))
            widths[head.node_type] += head.width
    return tuple(heads)


def by_head(selected: Mapping[str, dict[Any, Tensor]], heads: Sequence[Head]) -> dict[Head, Tensor]:
    """Return each head's tensor. A run on a subgraph may lack the head of some type."""
    found = {}
    for head in heads:
        by_type = selected[head.name]
        output = by_type.get(head.store_key, by_type.get(UNKNOWN_TYPE))
        if output is not None:
            found[head] = output
    return found


def join(outputs: Mapping[Head, Tensor], batch: Batch) -> Outputs:
    """Join the heads of each node type into one row for each node."""
    columns = defaultdict(list)
    for head, output in outputs.items():
        rows = output.flatten(1) if head.shape else output.unsqueeze(1)
        if not rows.is_floating_point():
            rows = rows.float()
        if head.is_by_edge:
            sums = rows.new_zeros(len(batch.rows[head.node_type]), head.width)
            rows = sums.index_add(0, batch.edge_index[head.store_key][1], rows)
        columns[head.node_type].append(rows)
    return {node_type: _side_by_side(parts) for node_type, parts in columns.items()}


def _side_by_side(parts: list[Tensor]) -> Tensor:
    # In an optimised run, a later layer gives fewer rows. The targets' rows always come first.
    count = min(map(len, parts))
    parts = [rows[:count] if len(rows) > count else rows for rows in parts]
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


def _type_of(output: Tensor, claimed: Any, graph: Graph, method: str) -> StoreKey:
    """Return the type whose count equals an output's length, or raise ModelError."""
    counts = {key: store.count for key, store in graph.stores.items()}
    matching = [key for key, count in counts.items() if output.shape[:1] == (count,)]
    node_types = [key for key in matching if key in graph.nodes]
    if claimed:
        if claimed in matching:
            return matching[matching.index(claimed)]
        if node_types:
            raise WrongTypeError(
                f"the output for {claimed!r} has a row for each {node_types[-1]!r} node"
            )
    elif len(node_types or matching) == 1:
        return (node_types or matching)[0]
    expected = [
        f"{nodes.count:,} nodes" if name == NODE else f"{nodes.count:,} {name!r} nodes"
        for name, nodes in graph.nodes.items()
        if claimed not in graph.nodes or name == claimed
    ]
    raise ModelError(
        f"{method} gave shape {list(output.shape)} for {' or '.join(expected)}, and must give one"
        " row a node, or one row an edge. Choose another with method= or output="
    )


def _pick(result: Any, selector: Any, names_a_type: bool) -> Any:
    """Return the part of a model's result that a selector names, or None if it has no such part."""
    if selector is None:
        return result
    if isinstance(result, Tensor):
        # A single tensor has no parts, but the selector may say which type the tensor is for.
        return result if names_a_type else None
    try:
        return result[selector]
    except (LookupError, TypeError):
        return None
