"""These rules cover the operations that compute, such as `add`, `sum` and `mm`.

Each such operation is described by an *axis map* for each operand. The map says which axis of the
result each axis of the operand becomes, and has None for an axis along which values are mixed. For
example, `x.sum(dim=1)` of a matrix has the map [0, None]. An operation keeps rows apart unless it
mixes values along a row axis.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias, TypeVar

from gnnserve.analysis.proof.kinds import (
    MIXES_ROWS,
    USES_POSITION,
    End,
    Kind,
    NoRule,
    NotLocal,
    Rowless,
    RowTensor,
    Scope,
    combined,
    combined_segments,
)
from gnnserve.analysis.proof.program import Operation, Value

T = TypeVar("T")

AxisMap: TypeAlias = list[int | None]
# This function is given an operation, and the name and the value of one of its operands.
_Mapper: TypeAlias = Callable[[Operation, str, Value], AxisMap]


def compute(operation: Operation, scope: Scope) -> Kind:
    """Return the kind of the result of an operation that has an axis map."""
    kinds = [scope[value] for _, value in operation.operands()]
    if any(isinstance(kind, RowTensor) and kind.is_index for kind in kinds):
        return _compute_with_indices(operation, kinds)
    if Rowless.SIZE in kinds:
        has_rows = any(isinstance(kind, RowTensor) for kind in kinds)
        if operation.results[0].is_integer and not has_rows:
            return Rowless.SIZE
        raise NotLocal("depends on the size of the graph")

    moved = []
    for (name, value), kind in zip(operation.operands(), kinds, strict=True):
        if isinstance(kind, RowTensor):
            axis = axis_map(operation, name, value)[kind.axis]
            if axis is None:
                raise NotLocal(MIXES_ROWS)
            kind = kind.along(axis)
        moved.append(kind)
    return combined(moved)


def negate(operation: Operation, scope: Scope) -> Kind:
    """Return the kind of `~mask`, which remembers whether the mask picks self-loops."""
    mask = scope[operation.arguments["self"]]
    if isinstance(mask, RowTensor) and all(
        segment.at_loops is not None for segment in mask.segments
    ):
        return mask.with_segments(
            replace(segment, at_loops=not segment.at_loops) for segment in mask.segments
        )
    return compute(operation, scope)


def axis_map(operation: Operation, name: str, value: Value) -> AxisMap:
    """Return the axis map of one operand. Raise NoRule if the operation has none."""
    mapper = _MAPPERS.get(operation.name, _broadcast if operation.is_pointwise else None)
    if mapper is None:
        raise NoRule
    return mapper(operation, name, value)


def _compute_with_indices(operation: Operation, kinds: list[Kind]) -> Kind:
    """Handle arithmetic on the numbers of nodes, which are different in every subgraph."""
    result = operation.results[0]
    if operation.name in ("max", "min", "amax", "amin") and not result.rank:
        return Rowless.SIZE
    indices = [kind for kind in kinds if isinstance(kind, RowTensor) and kind.is_index]
    if operation.name in ("eq", "ne") and len(indices) == 2 and result.rank == 1:
        return _compare_ends(indices[0], indices[1], at_loops=operation.name == "eq")
    if result.is_integer and any(value.is_mask for _, value in operation.operands()):
        raise NotLocal("lets the data decide which nodes an edge joins")
    # An integer result may be another index, as `row * num_nodes + col` is when edges are sorted.
    if result.is_integer:
        raise NoRule
    raise NotLocal(USES_POSITION)


def _compare_ends(left: RowTensor, right: RowTensor, at_loops: bool) -> RowTensor:
    """Return the kind of a test for self-loops, such as `edge_index[0] == edge_index[1]`."""
    segments = combined_segments([left.unmerged_segments(), right.unmerged_segments()])
    for position, (one, other) in enumerate(zip(left.segments, right.segments, strict=True)):
        if one.store_at(one.ends[0]) != other.store_at(other.ends[0]):
            raise NotLocal("compares the numbers of nodes of two types")
        if {*one.ends, *other.ends} == {End.SOURCE, End.TARGET}:
            segments[position] = replace(segments[position], at_loops=at_loops)
    return left.with_segments(segments)


def _broadcast(operation: Operation, name: str, value: Value) -> AxisMap:
    rank = operation.results[0].rank
    return list(range(rank - value.rank, rank))


def _named_axes(operation: Operation, value: Value) -> set[int]:
    """Return the axes that an operation's `dim` or `dims` names. If it names none, return all."""
    named = operation.arguments.get("dim", operation.arguments.get("dims"))
    if named is None or named == []:
        return set(range(value.rank))
    return {axis % max(value.rank, 1) for axis in (named if isinstance(named, list) else [named])}


def _along_dim(operation: Operation, name: str, value: Value) -> AxisMap:
    """Map an operation that mixes values along `dim`, and may drop that axis, as `sum` does."""
    if "other" in operation.arguments and "dim" not in operation.arguments:
        return _broadcast(operation, name, value)  # This is `torch.max(a, b)` or the like.
    mixed = _named_axes(operation, value)
    kept = [axis for axis in range(value.rank) if axis not in mixed]
    if operation.results[0].rank == value.rank:
        return [axis if axis in kept else None for axis in range(value.rank)]
    return [kept.index(axis) if axis in kept else None for axis in range(value.rank)]


def _keeping_first(count: int, value: Value) -> AxisMap:
    return [axis if axis < count else None for axis in range(value.rank)]


def _by_sample(operation: Operation, name: str, value: Value) -> AxisMap:
    """Map an operation that treats each item of its first operand's first axis on its own."""
    _, first = next(operation.operands())
    return _keeping_first(1 if value is first else 0, value)


def _layer_norm(operation: Operation, name: str, value: Value) -> AxisMap:
    return _keeping_first(value.rank - len(operation.arguments["normalized_shape"]), value)


def _batch_norm(operation: Operation, name: str, value: Value) -> AxisMap:
    # In training mode, the statistics are taken over every axis but that of the channels.
    if operation.arguments.get("training"):
        return [1 if axis == 1 else None for axis in range(value.rank)]
    return list(range(value.rank)) if name == "input" else [1]


def _padding(operation: Operation, name: str, value: Value) -> AxisMap:
    widths = operation.arguments.get("pad") or operation.arguments["padding"]
    # The widths come in pairs, and begin with the last axis.
    padded = {value.rank - 1 - position // 2 for position, width in enumerate(widths) if width}
    if padded & value.graph_axes:
        raise NoRule
    return [None if axis in padded else axis for axis in range(value.rank)]


def _searching(operation: Operation, name: str, value: Value) -> AxisMap:
    """Map an operation that looks up each element of one tensor in the whole of another."""
    is_searched_for = name in ("self", "elements")
    return _keeping_first(value.rank if is_searched_for else 0, value)


def _attention(operation: Operation, name: str, value: Value) -> AxisMap:
    # The axes are [batch, heads, sequence, channels]. Each query is treated on its own.
    return _keeping_first(3 if name == "query" else 2, value)


def _recurrent(operation: Operation, name: str, value: Value) -> AxisMap:
    # The axes are [sequence, batch, channels] for the input, and [batch, channels] for a state.
    return [1 if axis == value.rank - 2 else None for axis in range(value.rank)]


def _bilinear(operation: Operation, name: str, value: Value) -> AxisMap:
    return _keeping_first(0 if name == "i2" else 1, value)  # The operand `i2` is the weight.


def _product(**maps: AxisMap) -> _Mapper:
    """Return the mapper of a product. An operand that `maps` does not name is added to it."""
    return lambda operation, name, value: maps.get(name) or _broadcast(operation, name, value)


def for_operators(names: str, entry: T) -> dict[str, T]:
    """Return a part of a table, with the same entry for each of some space-separated names."""
    return dict.fromkeys(names.split(), entry)


_MAPPERS: dict[str, _Mapper] = {
    # These operations work element by element, although torch does not always tag them so.
    **for_operators(
        "copy fill zero masked_fill where floor_divide rsub __and__ __or__ __xor__", _broadcast
    ),
    **for_operators(
        "elu celu gelu silu mish leaky_relu rrelu_with_noise softplus softshrink", _broadcast
    ),
    **for_operators(
        "hardtanh hardswish hardsigmoid hardshrink threshold _prelu_kernel", _broadcast
    ),
    **for_operators(
        "log_sigmoid_forward eq ne lt le gt ge abs heaviside nan_to_num _to_copy", _broadcast
    ),
    **for_operators(
        "sum nansum mean prod amax amin aminmax max min argmax argmin any all", _along_dim
    ),
    **for_operators(
        "var std var_mean std_mean median nanmedian mode kthvalue count_nonzero", _along_dim
    ),
    **for_operators("linalg_vector_norm norm logsumexp linalg_cross glu roll flip", _along_dim),
    **for_operators("_softmax _safe_softmax _log_softmax sort topk", _along_dim),
    **for_operators("cumsum cumprod cummax cummin logcumsumexp", _along_dim),
    **for_operators("_unique2 unique_consecutive histc", _along_dim),
    **for_operators("convolution native_group_norm _adaptive_avg_pool2d avg_pool2d", _by_sample),
    **for_operators("max_pool2d_with_indices adaptive_max_pool2d", _by_sample),
    **for_operators("native_layer_norm _fused_rms_norm", _layer_norm),
    **for_operators(
        "native_batch_norm _native_batch_norm_legit _batch_norm_no_update", _batch_norm
    ),
    **for_operators("_native_batch_norm_legit_no_training", _batch_norm),
    **for_operators("constant_pad_nd reflection_pad1d replication_pad1d", _padding),
    **for_operators("bucketize searchsorted isin", _searching),
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "mkldnn_rnn_layer": _recurrent,
    "_trilinear": _bilinear,
    "mm": _product(self=[0, None], mat2=[None, 1]),
    "addmm": _product(mat1=[0, None], mat2=[None, 1]),
    "bmm": _product(self=[0, 1, None], mat2=[0, None, 2]),
    "baddbmm": _product(batch1=[0, 1, None], batch2=[0, None, 2]),
    "mv": _product(self=[0, None], vec=[None]),
    "addmv": _product(mat=[0, None], vec=[None]),
    "dot": _product(self=[None], tensor=[None]),
    "_cdist_forward": _product(x1=[0, None], x2=[1, None]),
}
