"""This module reads the model's Python source, to see what it does with a number from a tensor.

The record of a run shows that Python took a number, but not what became of it. Two uses can be told
from the source:

- A *check* only raises an error, as `assert not x.isnan().any()` does. It changes no answer.
- A branch on a *size*, such as `if len(x) > 1000`, can change every answer when the graph grows.
"""

import ast
from collections.abc import Collection, Iterator
from enum import Enum, auto
from functools import lru_cache
from itertools import islice

from gnnserve.analysis.proof.source_lines import CallSite, Line

# These functions of PyG count edges only to choose between two kernels that give the same result.
_CHOOSE_A_KERNEL = {"RGCNConv.forward", "use_segment_matmul_heuristic"}

_MESSAGE_FUNCTIONS = {"print", "warn", "warning", "info", "debug", "error"}
# These functions, with or without "new_" in front, take sizes only to give a tensor its shape.
_SHAPING_FUNCTIONS = {"zeros", "ones", "empty", "view", "reshape", "expand", "repeat"}

_SIZE_NAMES = {"num_nodes", "num_edges", "batch_size"}
_SIZE_METHODS = {"size", "numel", "nelement", "item"}
_SIZE_FUNCTIONS = {"len", "int"}
# If one of these functions is given a size, its result depends on that size.
_NUMBER_FUNCTIONS = {"int", "float", "bool", "round", "abs", "min", "max", "log", "log2", "sqrt"}


class SizeSource(Enum):
    """This enum says what a size depends on, and so how far its use must be distrusted."""

    GRAPH = auto()  # It counts nodes or edges. Arithmetic with it shows in the two recorded runs.
    DATA = auto()  # It counts the rows that a mask has picked, so it matters if there are any.
    HIDDEN_DATA = auto()  # It is such a count, and it happened to be equal in the two runs.


class _File:
    """A `_File` is the syntax tree of one source file, in which each node knows its parent."""

    def __init__(self, tree: ast.AST) -> None:
        self.nodes = list(ast.walk(tree))
        self.parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def is_check(self, line_number: int) -> bool:
        """Return whether a line is a condition that can only raise an error or print a message."""
        for node in self.nodes:
            if not isinstance(node, ast.Assert | ast.If):
                continue
            if node.lineno <= line_number <= (node.test.end_lineno or 0):
                return isinstance(node, ast.Assert) or _only_complains(node)
        return False

    def catches_errors_at(self, line_number: int) -> bool:
        return any(
            node.lineno <= line_number <= (node.body[-1].end_lineno or 0)
            for node in self.nodes
            if isinstance(node, ast.Try) and node.handlers
        )

    def uses_of(self, number: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
        """Yield each place where a number is used, as (the user, the expression that it uses).

        The number is followed through arithmetic, and through the variables of its function.
        """
        pending = [number]
        seen = set(pending)
        while pending:
            used = pending.pop()
            user = self.parents[used]
            yield user, used
            derived: list[ast.AST] = []
            if isinstance(user, ast.BinOp | ast.UnaryOp) or _name_called(user) in _NUMBER_FUNCTIONS:
                derived = [user]
            elif isinstance(user, ast.Tuple) and isinstance(self.parents[user], ast.Assign):
                derived = self.reads_of(self._unpacked(user, user.elts.index(used)))  # type: ignore[arg-type]
            elif isinstance(user, ast.Assign):
                derived = self.reads_of(user.targets[0])
            elif isinstance(user, ast.AnnAssign | ast.NamedExpr):
                derived = [
                    *self.reads_of(user.target),
                    *([user] if isinstance(user, ast.expr) else []),
                ]
            pending += [node for node in derived if node not in seen]
            seen.update(derived)

    def reads_of(self, variable: ast.AST | None) -> list[ast.AST]:
        """Return the places where a variable is read, within the function that it belongs to."""
        if not isinstance(variable, ast.Name):
            return []
        functions = [node for node in self.ancestors(variable) if isinstance(node, ast.FunctionDef)]
        return [
            node
            for function in functions[:1]
            for node in ast.walk(function)
            if isinstance(node, ast.Name) and node.id == variable.id
            if isinstance(node.ctx, ast.Load)
        ]

    def sizes_in_shape(self, shape: ast.AST, axes: Collection[int], rank: int) -> list[ast.AST]:
        """Return the expressions that take the length of one of `axes` out of a whole shape."""
        user = self.parents[shape]
        if isinstance(user, ast.Subscript):
            axis = _literal(user.slice)
            return [user] if isinstance(axis, int) and axis % rank in axes else []
        return [read for axis in axes for read in self.reads_of(self._unpacked(shape, axis))]

    def _unpacked(self, sequence: ast.AST, position: int) -> ast.AST | None:
        """Return the variable that receives one item of a sequence, as in `n, f = x.shape`."""
        statement = self.parents[sequence]
        if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Tuple):
            return next(islice(statement.targets[0].elts, position, None), None)
        return None


@lru_cache(maxsize=16)
def _parsed(text: str) -> _File:
    try:
        return _File(ast.parse(text))
    except SyntaxError:
        return _File(ast.parse(""))  # For example, the file has been edited since it was imported.


def is_harmless(site: CallSite) -> bool:
    """Return whether a value that Python takes at a site can change no answer.

    That is so in the condition of an `assert`, or of an `if` that raises an error. It is also so in
    the functions of `_CHOOSE_A_KERNEL`.
    """
    line = site.caller
    if line is None:
        return False
    if site.pyg_lines and line.code.co_qualname in _CHOOSE_A_KERNEL:
        return True
    # An error that the model catches again is a branch like any other.
    if any(_parsed(each.file_text()).catches_errors_at(each.number) for each in site.outer_lines):
        return False
    return _parsed(line.file_text()).is_check(line.number)


def _only_complains(branch: ast.If) -> bool:
    if isinstance(branch.body[-1], ast.Raise):
        return True
    calls = [
        _name_called(each.value) if isinstance(each, ast.Expr) else None for each in branch.body
    ]
    return not branch.orelse and _MESSAGE_FUNCTIONS.issuperset(calls)


def size_decides(line: Line, axes: Collection[int], rank: int, source: SizeSource) -> bool:
    """Return whether a size that is read at `line` goes on to decide what the model computes.

    Args:
        axes: If a whole shape was read, these axes of it depend on the graph.
        rank: This is the number of axes in that shape.
    """
    file = _parsed(line.file_text())
    end = line.end_of_expression()
    sizes: list[ast.AST] = []
    for node in file.nodes:
        if not isinstance(node, ast.expr) or (node.end_lineno, node.end_col_offset) != end:
            continue
        if _is_whole_shape(node):
            sizes += file.sizes_in_shape(node, axes, rank)
        elif _name_called(node) in _SIZE_METHODS | _SIZE_FUNCTIONS:
            sizes.append(node)
    uses = [use for size in sizes for use in file.uses_of(size)]
    return any(_decides(file, user, used, source) for user, used in uses)


def branch_on_count(line: Line) -> tuple[str, int] | None:
    """Find a comparison of `num_nodes` or `num_edges` with a threshold, and give (name, line).

    Only the function that `line` is in is searched. These counts reach a model as plain numbers, so
    the record of a run does not show where they are read.
    """
    file = _parsed(line.file_text())
    line_numbers = {number for _, _, number in line.code.co_lines()}
    parameters = line.code.co_varnames[: line.code.co_argcount + line.code.co_kwonlyargcount]
    for node in file.nodes:
        is_parameter = isinstance(node, ast.Name) and node.id in _SIZE_NAMES & set(parameters)
        is_field = isinstance(node, ast.Attribute) and node.attr in _SIZE_NAMES
        if not isinstance(node, ast.expr) or node.lineno not in line_numbers:
            continue
        if is_parameter or (is_field and not ast.unparse(node).startswith("self.")):
            for user, used in file.uses_of(node):
                if _decides(file, user, used, SizeSource.GRAPH):
                    return ast.unparse(node), node.lineno
    return None


def _decides(file: _File, user: ast.AST, size: ast.AST, source: SizeSource) -> bool:
    """Return whether one use of a size can change what the model computes."""
    if file.is_check(getattr(user, "lineno", 0)):
        return False
    if source is SizeSource.HIDDEN_DATA:
        return not _is_used_as_shape(file, user)
    if source is SizeSource.DATA:
        is_tested = getattr(user, "test", None) is size or _name_called(user) == "bool"
        return is_tested or isinstance(user, ast.Compare | ast.BoolOp | ast.UnaryOp | ast.BinOp)
    if isinstance(user, ast.BinOp):
        return isinstance(user.op, ast.FloorDiv | ast.Mod) and not _is_size(user.right)
    if isinstance(user, ast.Compare):
        others = [user.left, *user.comparators]
    elif isinstance(user, ast.Call) and _name_called(user) in ("min", "max"):
        others = user.args
    else:
        return False
    # Two kinds of comparison do not count. One with 0, 1 or None, such as `num_edges == 0`, is left
    # to the probe, which runs the model on nodes without edges. One with another size, such as
    # `len(w) == num_edges`, is taken to ask whether a tensor is by node or by edge.
    return any(
        other is not size and _literal(other) not in (0, 1, None) and not _is_size(other)
        for other in others
    )


def _is_used_as_shape(file: _File, user: ast.AST) -> bool:
    """Return whether a use of a size only gives a tensor its shape, or puts it in a variable."""
    if isinstance(user, ast.Tuple | ast.List):
        user = file.parents[user]
    if isinstance(user, ast.Assign):
        return all(isinstance(target, ast.Name | ast.Tuple) for target in user.targets)
    return (_name_called(user) or "").removeprefix("new_") in _SHAPING_FUNCTIONS


def _is_size(node: ast.AST) -> bool:
    if isinstance(node, ast.BinOp) and _literal(node.right) == 1:
        return _is_size(node.left)
    if isinstance(node, ast.Call) and _name_called(node) == "int":
        return any(_name_called(argument) == "max" for argument in node.args)
    if isinstance(node, ast.Subscript):
        return _is_whole_shape(node.value)
    name = getattr(node, "attr", None) or getattr(node, "id", None)
    is_count = name in _SIZE_NAMES and not ast.unparse(node).startswith("self.")
    return is_count or _name_called(node) in _SIZE_METHODS | {"len"}


def _is_whole_shape(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return _name_called(node) == "size" and not node.args and not node.keywords
    return isinstance(node, ast.Attribute) and node.attr == "shape"


def _name_called(node: ast.AST) -> str | None:
    """Return the name of the function or method that a call calls, or None for any other node."""
    if not isinstance(node, ast.Call):
        return None
    return getattr(node.func, "id", None) or getattr(node.func, "attr", None)


def _literal(node: ast.AST) -> object:
    """Return the value of a literal, or `...` for any other expression."""
    try:
        return ast.literal_eval(node)
    except ValueError:
        return ...
