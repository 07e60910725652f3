"""This module checks `pack`'s `transform` and `reverse` options, which preprocess changes.

A transform turns the raw `x` rows of a change into the features that the model reads. The reverse
of an edge type is the type that holds the same edges in the other direction.
"""

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch_geometric.transforms import BaseTransform

from gnnserve.errors import ModelError
from gnnserve.graph.kernels import Array
from gnnserve.graph.store import EdgeType, Graph
from gnnserve.model.accuracy import TOLERANCE, deviation
from gnnserve.model.redirection import Redirection
from gnnserve.model.source import Source

_ROWS_TRIED = 8


@dataclass(frozen=True)
class Transform:
    """A `Transform` is a user's function on `x` rows, stored as source code.

    Its source is kept apart from the model's, so that the transforms of two models can be compared.

    Attributes:
        reference: This names the function within `source`, as "module:name".
    """

    source: Source
    reference: str

    def __call__(self, x: Any) -> Any:
        return self.resolve()(x)

    def resolve(self) -> Any:
        """Import and return the function, or raise ModelError if the import fails."""
        return self.source.resolve(self.reference)

    def normalised_code(self) -> tuple[str, list[str]]:
        """Return the code in a form that ignores comments and the function's and files' names."""
        function_name = self.reference.partition(":")[2]
        is_defined_here = False
        dumps = []
        for text in self.source.files.values():
            tree = ast.parse(text)
            for node in ast.walk(tree):
                _drop_docstring(node)
                if isinstance(node, ast.FunctionDef) and node.name == function_name:
                    node.name = "transform"
                    is_defined_here = True
            dumps.append(ast.dump(tree))
        # If no file has a `def` of the function, only the reference tells which function it is.
        reference = "" if is_defined_here else self.reference
        return reference, sorted(dumps)


def _drop_docstring(node: ast.AST) -> None:
    if not isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Module):
        return
    if ast.get_docstring(node) is not None:
        node.body = node.body[1:]


def require_same(new: dict[str, Transform], old: dict[str, Transform]) -> None:
    """Raise ModelError unless a new bundle's transforms have the same code as the old ones.

    The graph's stored features have already been through the old transforms. With other transforms,
    the rows of later changes would not be comparable with the stored rows.
    """
    new_code = {name: transform.normalised_code() for name, transform in new.items()}
    old_code = {name: transform.normalised_code() for name, transform in old.items()}
    if new_code == old_code:
        return
    if not old:
        fault = "there was none"
    elif not new:
        fault = "it has none"
    else:
        fault = "its code or its constants differ"
    raise ModelError(
        f"the bundle has another transform than the graph's rows went through: {fault}."
        " Pack it with transform=gnnserve.load_transform(snapshot)"
    )


def on_arrays(transform: Callable[..., Any], rows: Array) -> Array:
    """Apply a transform, which takes a tensor, to a NumPy array of rows, on the CPU."""
    with torch.no_grad(), Redirection():
        result = transform(torch.from_numpy(rows))
        return torch.as_tensor(result).detach().cpu().numpy()


def transforms_by_type(given: Any, graph: Graph) -> dict[str, Any]:
    """Return `pack`'s `transform` by node type. A single function applies to each type with an `x`.

    Raises:
        ModelError: A transform is given for a type with no `x`, or is one of PyG's transforms.
    """
    types_with_x = [name for name, nodes in graph.nodes.items() if "x" in nodes.attributes]
    if given is not None and not types_with_x:
        raise ModelError("transform is applied to x, and the model reads no x")
    by_type = dict(given) if isinstance(given, Mapping) else dict.fromkeys(types_with_x, given)
    others = [name for name in by_type if name not in types_with_x]
    if others:
        raise ModelError(f"transform has {others}, but the model reads the x of {types_with_x}")
    for transform in by_type.values():
        if isinstance(transform, BaseTransform):
            raise ModelError(
                f"transform is PyG's {type(transform).__name__}, which works on a whole Data."
                " Write what it does to x as a function from a tensor of rows to another"
            )
    return {name: transform for name, transform in by_type.items() if transform is not None}


def require_row_wise(transform: Callable[..., Any], x: Array) -> None:
    """Raise ModelError if a transform's result for one row is seen to depend on other rows.

    The check can miss a fault. No raw rows are available, so it runs the transform on rows of the
    graph's `x`, which have been transformed already.
    """
    rows = np.array(x[:_ROWS_TRIED])
    if rows.dtype.kind == "f":
        # Each row is first scaled by a different factor. The rows may be normalised already, and a
        # transform that normalises across rows could otherwise leave them unchanged and pass.
        factors = np.arange(1, len(rows) + 1)
        rows *= factors.reshape(-1, *[1] * (rows.ndim - 1))
    try:
        together = on_arrays(transform, rows.copy())
        apart = np.concatenate([on_arrays(transform, row[None].copy()) for row in rows])
    except Exception:
        return  # The transform may expect raw rows of another width, so a failure proves nothing.
    if deviation(torch.from_numpy(apart), torch.from_numpy(together)) > TOLERANCE:
        raise ModelError(
            "transform must be row-wise, but a row's result depends on the rows beside it."
            " Work out statistics such as a mean when training, and use them as constants"
        )


def find_reverses(given: Any, graph: Graph) -> dict[EdgeType, EdgeType]:
    """Return a map from each edge type to its reverse, with every pair entered both ways round.

    The pairs are those of `pack`'s `reverse`, and the `rev_` types that PyG's `ToUndirected` makes.

    Raises:
        ModelError: `given` is not a dict of opposite edge types, or gives a type two reverses.
    """
    if not isinstance(given, Mapping | None):
        raise ModelError("reverse must be a dict from an edge type to its reverse")
    reverses: dict[EdgeType, EdgeType] = {}
    for pair in (given or {}).items():
        there, back = _opposite_types(pair, graph)
        for edge_type, reverse in ((there, back), (back, there)):
            if reverses.setdefault(edge_type, reverse) != reverse:
                raise ModelError(f"reverse gives {tuple(edge_type)} two reverses")
    for there in graph.edges:
        back = EdgeType(there.target, f"rev_{there.relation}", there.source)
        if back in graph.edges and there not in reverses and back not in reverses:
            reverses[there] = back
            reverses[back] = there
    return reverses


def _opposite_types(pair: tuple[Any, Any], graph: Graph) -> tuple[EdgeType, EdgeType]:
    """Return a user's pair as two opposite edge types of the graph, or raise ModelError."""
    for given in pair:
        if not isinstance(given, tuple) or given not in graph.edges:
            types = list(map(tuple, graph.edges))
            raise ModelError(f"reverse has {given!r}, but the edge types are {types}")
    there = EdgeType(*pair[0])
    back = EdgeType(*pair[1])
    if (there.source, there.target) != (back.target, back.source):
        raise ModelError(f"{pair[1]} does not lead back from where {pair[0]} leads")
    return there, back
