"""This module finds which global variables a piece of code reads.

It reads bytecode, because bytecode has different instructions for reading a global and a local
variable. In a syntax tree, a global `data` looks the same as a parameter called `data`.
"""

import dis
import inspect
from collections.abc import Callable, Collection, Iterator
from types import CodeType
from typing import Any

# A chain is the name of a global, followed by the steps that the code takes from it. A step is an
# attribute, a constant key, or a call of one of `_DESCRIBING_METHODS` with constant arguments. For
# example, `args.hidden` is ("args", "hidden"), and `data["user"].x.size(1)` is
# ("data", "['user']", "x", "size", "(1,)").
Chain = tuple[str, ...]

# These methods return a fact about a graph or a tensor, such as its size, and change nothing.
# Packing can safely call them to learn the result, so such a call can be a step of a chain.
_DESCRIBING_METHODS = ("metadata", "size", "max", "min", "unique")
GRAPH_FIELDS = {"x", "edge_index", "adj_t", "x_dict", "edge_index_dict"}


def global_reads(
    source: str | CodeType,
    enclosed: Collection[str] = (),
    supplied: Callable[[CodeType], Collection[str]] = lambda code: (),
) -> Iterator[Chain]:
    """Yield a chain for each read of a global, including reads in nested functions and classes.

    Args:
        enclosed: These variables of enclosing functions count as globals too.
        supplied: For a nested function, this returns the globals whose reads are not reported.
    """
    code = compile(source, "<captured>", "exec") if isinstance(source, str) else source
    yield from _direct_reads(code, enclosed)
    for nested in code.co_consts:
        if isinstance(nested, CodeType):
            left_out = supplied(nested)
            still_enclosed = [name for name in enclosed if name in nested.co_freevars]
            chains = global_reads(nested, still_enclosed, supplied)
            yield from (chain for chain in chains if chain[0] not in left_out)


def graph_global(code: CodeType) -> str | None:
    """Return the name of the global that a method reads its graph from.

    Return None unless the method takes only `self`, and reads graph fields from exactly one global.
    """
    parameters = inspect.getargs(code)
    if parameters != (["self"], None, None) or code.co_name.startswith("__"):
        return None
    names = {chain[0] for chain in global_reads(code) if set(chain[1:]) & GRAPH_FIELDS}
    return names.pop() if len(names) == 1 else None


def _direct_reads(code: CodeType, enclosed: Collection[str]) -> Iterator[Chain]:
    """Yield a chain for each global that `code` reads, ignoring nested functions and classes."""
    chain: list[str] = []
    # These constants have been loaded since the chain's last step. They may turn out to be the key
    # or the arguments of the next step, such as the 1 in `x.size(1)`.
    constants: list[Any] = []
    assigned_names = set()
    for instruction in dis.get_instructions(code):
        operation = instruction.opname
        argument = instruction.argval
        if operation in ("EXTENDED_ARG", "PRECALL"):
            continue
        if chain:
            if operation in ("LOAD_CONST", "LOAD_SMALL_INT"):
                constants.append(argument)
                continue
            step = _step(instruction, chain[-1], constants)
            constants = []
            if step:
                chain.append(step)
                continue
            yield tuple(chain)
            chain = []
        if operation == "STORE_NAME":
            assigned_names.add(argument)
        elif (
            operation == "LOAD_GLOBAL"
            or (operation == "LOAD_NAME" and argument not in assigned_names)
            or (operation == "LOAD_DEREF" and argument in enclosed)
        ):
            chain = [argument]


def _step(instruction: dis.Instruction, last_step: str, constants: list[Any]) -> str | None:
    """Return the step that an instruction adds to a chain, or None if the chain ends there."""
    operation = instruction.opname
    if operation in ("LOAD_ATTR", "LOAD_METHOD") and not constants:
        return str(instruction.argval)
    is_subscript = operation == "BINARY_SUBSCR" or instruction.argrepr == "[]"
    if is_subscript and len(constants) == 1:
        return repr(constants)
    is_describing_call = operation == "CALL" and last_step in _DESCRIBING_METHODS
    if is_describing_call and instruction.arg == len(constants):
        return repr(tuple(constants))
    return None
