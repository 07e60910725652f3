"""This module judges each place where Python takes something from a tensor.

Such a read is one of three things. It is a *branch* if it lets the whole graph decide what the
model computes. It is a *doubt* if the proof loses track of the data there. Otherwise it is
harmless.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gnnserve.analysis.proof import python_code
from gnnserve.analysis.proof.interpreter import Read
from gnnserve.analysis.proof.kinds import Finding, Global, Rowless, RowTensor, Unknown
from gnnserve.analysis.proof.program import Program, ReadKind
from gnnserve.analysis.proof.python_code import SizeSource
from gnnserve.analysis.proof.source_lines import CallSite

_BRANCHES_ON_DATA = "hands Python a value that depends on the whole graph"
_BRANCHES_ON_SIZE = "hands Python a count of rows, which decides what the model computes"

# A check of one of these statistics can pass on the whole graph, and yet fail on a part of it.
_AVERAGES = ("mean", "nanmean", "median", "nanmedian", "std", "var", "quantile", "mode")


def branches(reads: Sequence[Read], program: Program) -> Iterator[Finding]:
    """Yield each place where Python takes a value that can depend on the whole graph."""
    for read in reads:
        step = read.step
        if step.kind is ReadKind.LOOP:
            if _graph_axes_of(read):
                yield Finding("for", step.site, "goes through the rows one at a time")
        elif step.kind is ReadKind.SIZE or read.kind is Rowless.SIZE:
            if _size_decides(read):
                yield Finding(step.function, step.site, _BRANCHES_ON_SIZE)
        elif _is_of_whole_graph(read) and not _is_harmless(read):
            # The operation that made the value says more than `__bool__` or `item` does.
            function = (
                read.kind.finding.function if isinstance(read.kind, Global) else step.function
            )
            yield Finding(function, step.site, _BRANCHES_ON_DATA)

    lines = (operation.site.user_line for operation in program.operations)
    one_line_of_each_function = {line.code: line for line in lines if line}
    for line in one_line_of_each_function.values():
        if branch := python_code.branch_on_count(line):
            name, number = branch
            site = CallSite(replace(line, number=number))
            yield Finding(name, site, "decides what the model computes")


def doubts(reads: Sequence[Read]) -> Iterator[Finding]:
    """Yield each place where data goes where the proof cannot follow it."""
    for read in reads:
        takes_data = read.step.kind in (ReadKind.NUMBER, ReadKind.EXPORT)
        if not takes_data or isinstance(read.kind, Rowless) or _is_harmless(read):
            continue
        if isinstance(read.kind, Unknown):
            yield read.kind.finding
        else:
            yield Finding(read.step.function, read.step.site, "lets data leave torch")


def _is_of_whole_graph(read: Read) -> bool:
    if isinstance(read.kind, Global | Rowless):
        return isinstance(read.kind, Global)
    step = read.step
    if not step.site.is_users:
        return False  # PyG's layers take numbers to organise their work. The probe judges those.
    # A single number can steer the whole run, and so can a list of flags or of picked rows.
    is_steering_list = step.function == "tolist" and (step.value.is_mask or bool(read.data_axes))
    return step.kind is ReadKind.NUMBER or is_steering_list


def _is_harmless(read: Read) -> bool:
    if isinstance(read.kind, Global) and read.kind.finding.function.startswith(_AVERAGES):
        return False
    return python_code.is_harmless(read.step.site)


def _graph_axes_of(read: Read) -> frozenset[int]:
    """Return those of the axes that were read whose lengths can be different on another graph."""
    value = read.step.value
    axes = value.graph_axes | read.data_axes
    if isinstance(read.kind, RowTensor):
        axes |= {read.kind.axis}
    return axes if read.step.axis is None else axes & {read.step.axis % value.rank}


def _size_decides(read: Read) -> bool:
    step = read.step
    axes = _graph_axes_of(read)
    if not step.site.is_users or not step.site.user_line:
        return False
    if step.kind is ReadKind.SIZE and not axes:
        return False
    if not axes & read.data_axes:
        source = SizeSource.GRAPH
    elif axes <= step.value.graph_axes:
        source = SizeSource.DATA
    else:
        source = SizeSource.HIDDEN_DATA
    return python_code.size_decides(step.site.user_line, axes, step.value.rank, source)
