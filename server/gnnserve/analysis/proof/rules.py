"""This module gives each operator its rule.

Its table lists the operators that make or move data. `rowwise.py` lists those that compute.

A rule is given an operation and the kinds of its operands. It returns the kind of the results, or a
list with the kind of each result. It may raise `NoRule` or `NotLocal` instead.
"""

from collections.abc import Callable
from typing import TypeAlias

from gnnserve.analysis.proof import hops, masking, rowwise, shaping
from gnnserve.analysis.proof.kinds import Kind, Scope
from gnnserve.analysis.proof.program import Operation
from gnnserve.analysis.proof.rowwise import for_operators

Rule: TypeAlias = Callable[[Operation, Scope], Kind | list[Kind]]


# These operators read no element of any operand. For example, `x.new_zeros(5)` takes only x's
# dtype.
MAKERS: dict[str, Rule] = {
    **for_operators("zeros ones full empty empty_strided", shaping.fill),
    **for_operators("new_zeros new_ones new_full new_empty new_empty_strided", shaping.fill),
    **for_operators("zeros_like ones_like full_like empty_like", shaping.fill_like),
    "arange": shaping.arange,
}

# These operators can turn a constant into a filler, so their rule applies to constants too.
BROADCASTERS: dict[str, Rule] = for_operators("expand repeat", shaping.expand)

_RULES: dict[str, Rule] = {
    **MAKERS,
    **BROADCASTERS,
    **for_operators("clone detach alias lift_fresh lift_fresh_copy", shaping.identity),
    **for_operators(
        "_coalesce _coalesced _to_sparse_csr _to_sparse_csc _to_sparse", hops.change_layout
    ),
    "_to_copy": shaping.cast,
    **for_operators("view _unsafe_view _reshape_alias squeeze unsqueeze", shaping.reshape),
    **for_operators("t transpose", hops.transpose),
    "permute": shaping.permute,
    **for_operators("select unbind", shaping.select),
    "slice": shaping.take_slice,
    **for_operators("split unsafe_split split_with_sizes unsafe_split_with_sizes", shaping.split),
    "flip": shaping.flip,
    **for_operators("cat stack", shaping.concatenate),
    **for_operators("bitwise_not logical_not", rowwise.negate),
    "masked_select": masking.masked_select,
    "nonzero": masking.nonzero,
    "index": hops.index,
    "index_select": hops.index_select,
    "embedding": hops.embedding,
    "gather": hops.gather,
    **for_operators("scatter scatter_add scatter_reduce", hops.scatter),
    **for_operators("index_add index_reduce index_copy index_fill", hops.scatter),
    **for_operators("index_put _index_put_impl", hops.index_put),
    "bincount": hops.bincount,
    "_sparse_coo_tensor_with_dims_and_tensors": hops.sparse_matrix,
    **for_operators("mm addmm _sparse_addmm _sparse_mm_reduce_impl", hops.matrix_product),
}


def rule_for(operation: Operation) -> Rule:
    """Return an operation's rule. Most operations only compute, and so go by their axis maps."""
    return _RULES.get(operation.name, rowwise.compute)
