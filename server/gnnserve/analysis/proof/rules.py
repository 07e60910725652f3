"""This module holds the table that gives each operator its rule.

A rule is given an operation and the kinds of its operands. It returns the kind of the results, or a
list with the kind of each result. It may raise `NoRule` or `NotLocal` instead.
"""

from collections.abc import Callable
from typing import TypeAlias

from gnnserve.analysis.proof import hops, masking, rowwise, shaping
from gnnserve.analysis.proof.kinds import Kind, Scope
from gnnserve.analysis.proof.program import Operation

Rule: TypeAlias = Callable[[Operation, Scope], Kind | list[Kind]]


def _all(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


# These operators read no element of any operand. For example, `x.new_zeros(5)` takes only x's
# dtype.
MAKERS: dict[str, Rule] = {
    **_all("zeros ones full empty empty_strided", shaping.fill),
    **_all("new_zeros new_ones new_full new_empty new_empty_strided", shaping.fill),
    **_all("zeros_like ones_like full_like empty_like", shaping.fill_like),
    "arange": shaping.arange,
}

# These operators can turn a constant into a filler, so their rule applies to constants too.
BROADCASTERS: dict[str, Rule] = _all("expand repeat", shaping.expand)

_RULES: dict[str, Rule] = {
    **MAKERS,
    **BROADCASTERS,
    **_all("clone detach alias lift_fresh lift_fresh_copy", shaping.identity),
    **_all("_coalesce _coalesced _to_sparse_csr _to_sparse_csc _to_sparse", hops.change_layout),
    "_to_copy": shaping.cast,
    **_all("view _unsafe_view _reshape_alias squeeze unsqueeze", shaping.reshape),
    **_all("t transpose", hops.transpose),
    "permute": shaping.permute,
    **_all("select unbind", shaping.select),
    "slice": shaping.take_slice,
    **_all("split unsafe_split split_with_sizes unsafe_split_with_sizes", shaping.split),
    "flip": shaping.flip,
    **_all("cat stack", shaping.concatenate),
    **_all("bitwise_not logical_not", rowwise.negate),
    "masked_select": masking.masked_select,
    "nonzero": masking.nonzero,
    "index": hops.index,
    "index_select": hops.index_select,
    "embedding": hops.embedding,
    "gather": hops.gather,
    **_all("scatter scatter_add scatter_reduce", hops.scatter),
    **_all("index_add index_reduce index_copy index_fill", hops.scatter),
    **_all("index_put _index_put_impl", hops.index_put),
    "bincount": hops.bincount,
    "_sparse_coo_tensor_with_dims_and_tensors": hops.sparse_matrix,
    **_all("mm addmm _sparse_addmm _sparse_mm_reduce_impl", hops.matrix_product),
}


def rule_for(operation: Operation) -> Rule:
    """Return an operation's rule. Most operations only compute, and so go by their axis maps."""
    return _RULES.get(operation.name, rowwise.compute)
