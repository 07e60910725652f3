"""Finds which globals a piece of code reads, from its bytecode."""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

# A global and the steps taken from it: attributes, constant keys, and calls of `_QUESTIONS`.
# For example ("args", "hidden"), or ("data", "['user']", "x", "size", "(1,)").
Chain = tuple[str, ...]

_QUESTIONS = ("metadata", "size", "max", "min", "unique")  # which describe a graph or a tensor
_GRAPH_FIELDS = {"x", "edge_index", "adj_t", "x_dict", "edge_index_dict"}


def global_reads(source: str | CodeType) -> Iterator[Chain]:
    """Bytecode tells a global `data` from a parameter of the same name, as a syntax tree cannot."""
    code = compile(source, "<lifted>", "exec") if isinstance(source, str) else source
    chain: list[str] = []
    constants: list[Any] = []  # loaded since the chain's last step
    stored = set()
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation in ("EXTENDED_ARG", "PRECALL"):
            continue
        if chain and operation in ("LOAD_CONST", "LOAD_SMALL_INT"):
            constants.append(name)
            continue
        step, constants = chain and _step(instruction, chain[-1], constants), []
        if step:
            chain.append(step)
            continue
        if chain:
            yield tuple(chain)
        is_global = operation == "LOAD_GLOBAL" or (operation == "LOAD_NAME" and name not in stored)
        chain = [name] if is_global else []
        if operation == "STORE_NAME":
            stored.add(name)
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        given = graph_global(inner)  # at each call, so none of it need be kept
        yield from (chain for chain in global_reads(inner) if chain[0] != given)


def graph_global(code: CodeType) -> str | None:
    """The one global that a method with no parameters reads a graph from, if there is one."""
    parameters = inspect.getargs(code)
    if parameters != (["self"], None, None) or code.co_name.startswith("__"):
        return None
    names = {chain[0] for chain in global_reads(code) if set(chain[1:]) & _GRAPH_FIELDS}
    return names.pop() if len(names) == 1 else None


def _step(instruction: dis.Instruction, last: str, constants: list[Any]) -> str | None:
    """How an instruction carries a chain on, if it does."""
    operation = instruction.opname
    if operation in ("LOAD_ATTR", "LOAD_METHOD") and not constants:
        return str(instruction.argval)
    if (operation == "BINARY_SUBSCR" or instruction.argrepr == "[]") and len(constants) == 1:
        return repr(constants)
    if operation == "CALL" and last in _QUESTIONS and instruction.arg == len(constants):
        return repr(tuple(constants))
    return None
