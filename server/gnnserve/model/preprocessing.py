"""How changes are taken in: `pack`'s transform and reverse."""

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
    """Its source is apart from the model's, so that a new model can be seen to have the same."""

    source: Source
    reference: str

    def __call__(self, x: Any) -> Any:
        return self.resolve()(x)

    def resolve(self) -> Any:
        return self.source.resolve(self.reference)

    @property
    def essence(self) -> tuple[str, list[str]]:
        """Its code, whatever it and its file are called, and whatever the comments say."""
        name, trees = self.reference.partition(":")[2], map(ast.parse, self.source.files.values())
        files, renamed = [], False
        for tree in trees:
            for node in ast.walk(tree):
                if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Module):
                    node.body = node.body[ast.get_docstring(node) is not None :]
                if isinstance(node, ast.FunctionDef) and node.name == name:
                    node.name, renamed = "transform", True
            files.append(ast.dump(tree))
        return "" if renamed else self.reference, sorted(files)


def require_same(new: dict[str, Transform], old: dict[str, Transform]) -> None:
    """Raises ModelError."""
    if {k: each.essence for k, each in new.items()} != {k: v.essence for k, v in old.items()}:
        fault = "its code or its constants differ" if new and old else "it has none"
        raise ModelError(
            f"the bundle has another transform than the graph's rows went through:"
            f" {fault if old else 'there was none'}. Pack it with"
            " transform=gnnserve.load_transform(snapshot)"
        )


def on_arrays(transform: Callable[..., Any], rows: Array) -> Array:
    with torch.no_grad(), Redirection():
        return torch.as_tensor(transform(torch.from_numpy(rows))).detach().cpu().numpy()


def transforms_by_type(given: Any, graph: Graph) -> dict[str, Any]:
    """One function is for every type that has an x. Raises ModelError."""
    having = [name for name, nodes in graph.nodes.items() if "x" in nodes.attributes]
    if given is not None and not having:
        raise ModelError("transform is applied to x, and the model reads no x")
    by_type = dict(given) if isinstance(given, Mapping) else dict.fromkeys(having, given)
    if others := [name for name in by_type if name not in having]:
        raise ModelError(f"transform has {others}, but the model reads the x of {having}")
    for each in by_type.values():
        if isinstance(each, BaseTransform):
            raise ModelError(
                f"transform is PyG's {type(each).__name__}, which works on a whole Data. Write what"
                " it does to x as a function from a tensor of rows to another"
            )
    return {name: each for name, each in by_type.items() if each is not None}


def require_row_wise(transform: Callable[..., Any], x: Array) -> None:
    """As far as rows that are transformed already can show it. Raises ModelError."""
    rows = np.array(x[:_ROWS_TRIED])
    if rows.dtype.kind == "f":  # or normalising them again might change nothing
        rows *= np.arange(1, len(rows) + 1).reshape(-1, *[1] * (rows.ndim - 1))
    try:
        together = on_arrays(transform, rows.copy())
        apart = np.concatenate([on_arrays(transform, row[None].copy()) for row in rows])
    except Exception:  # raw rows may have another width
        return
    if deviation(torch.from_numpy(apart), torch.from_numpy(together)) > TOLERANCE:
        raise ModelError(
            "transform must be row-wise, but a row's result depends on the rows beside it."
            " Work out statistics such as a mean when training, and use them as constants"
        )


def find_reverses(given: Any, graph: Graph) -> dict[EdgeType, EdgeType]:
    """Both ways round, with the `rev_` types that PyG's ToUndirected makes. Raises ModelError."""
    if not isinstance(given, Mapping | None):
        raise ModelError("reverse must be a dict from an edge type to its reverse")
    reverses: dict[EdgeType, EdgeType] = {}
    for pair in (given or {}).items():
        if unknown := [
            each for each in pair if not isinstance(each, tuple) or each not in graph.edges
        ]:
            types = list(map(tuple, graph.edges))
            raise ModelError(f"reverse has {unknown[0]!r}, but the edge types are {types}")
        there, back = (EdgeType(*each) for each in pair)
        if (there.source, there.target) != (back.target, back.source):
            raise ModelError(f"{pair[1]} does not lead back from where {pair[0]} leads")
        for one, other in ((there, back), (back, there)):
            if reverses.setdefault(one, other) != other:
                raise ModelError(f"reverse gives {tuple(one)} two reverses")
    for there in graph.edges:
        back = EdgeType(there.target, f"rev_{there.relation}", there.source)
        if back in graph.edges and there not in reverses and back not in reverses:
            reverses |= {there: back, back: there}
    return reverses
