"""This module collects the code that a running IPython shell has run."""

import linecache
import re
from collections.abc import Mapping
from typing import Any

from gnnserve.packing.source_capture import literals


def cells_run(values: Mapping[str, Any]) -> list[str]:
    """Return the source of each cell that IPython has run, in order. `values` are its globals.

    IPython's history, `_ih`, lacks the code that `%run` has run. Python keeps that code for
    tracebacks, in `linecache`.
    """
    history = list(values["_ih"])
    known = {cell.strip() for cell in history}
    numbered = []
    for filename, number in _files_run(values).items():
        cell = "".join(linecache.getlines(filename))
        if cell.strip() not in known:
            numbered.append((number, cell))
    numbered += enumerate(history)
    return [cell for _, cell in sorted(numbered, key=lambda pair: pair[0])]


def _files_run(values: Mapping[str, Any]) -> dict[str, int]:
    """Map the name of each cell or file that has run in `values` to its place in the history."""
    numbers = {}
    if "get_ipython" in values:
        compiler = values["get_ipython"]().compile
        for filename in list(linecache.cache):
            label = compiler.format_code_name(filename)  # An example is ("Cell", "In[3]").
            if label and (number := re.search(r"\d+", label[1])):
                numbers[filename] = int(number[0])
    # `%run -i` runs a script in the shell's own globals. Nothing records when it did, so such a
    # script is put first.
    for value in list(values.values()):
        for function in literals.functions_of(value):
            if function.__globals__ is values:
                numbers.setdefault(function.__code__.co_filename, 0)
    return numbers
