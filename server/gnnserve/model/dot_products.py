"""This module multiplies each of many destinations with each of a few sources."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv2d

from gnnserve.graph.kernels import Array, compiled_for, summing_kernel
from gnnserve.sizes import MIB

# With fewer sources than this, reading the destinations from memory takes most of the time.
_MANY_SOURCES = 8

# For one source, a thread reads this many bytes of destinations at a time.
_CHUNK_BYTES = 2 * MIB

# These threads help the engine thread with one source. Each starts when it is first needed.
_pool = ThreadPoolExecutor(thread_name_prefix="gnnserve-dot")


def dot_products(z_dst: Tensor, z_src: Tensor) -> Tensor:
    """Return `z_dst @ z_src.T`.

    On x86, torch gives that product to MKL. On AMD's processors, MKL is four times slower than it
    need be for one source, and twice as slow for many. So a plain loop takes the first case, and
    oneDNN the second.
    """
    if not z_dst.is_cpu or not z_dst.numel() or 1 < len(z_src) < _MANY_SOURCES:
        return z_dst @ z_src.T
    if len(z_src) == 1:
        return _with_one_source(z_dst, z_src[0])[:, None]
    # torch gives a convolution to oneDNN. The destinations are the pixels of one image, and each
    # source is a 1x1 filter. Nothing is copied.
    image = z_dst[None, :, None].permute(0, 3, 1, 2)
    return conv2d(image, z_src[:, :, None, None])[0, :, :, 0].T


def _with_one_source(z_dst: Tensor, source: Tensor) -> Tensor:
    """Share the destinations among threads, as one core cannot use all of memory's bandwidth."""
    if z_dst.stride(1) != 1:
        z_dst = z_dst.contiguous()
    count, width = z_dst.shape
    # The rows of a named output lie apart, between those of the model's other outputs. numba
    # vectorises only contiguous arrays, so the kernel gets the whole span of memory and the stride.
    stride = z_dst.stride(0)
    span = z_dst.as_strided([(count - 1) * stride + width], [1]).numpy()
    vector = source.contiguous().numpy()
    products = np.empty(count, vector.dtype)
    chunk_rows = math.ceil(_CHUNK_BYTES / vector.nbytes)
    # Each thread takes the next chunk that is left, so a thread that wakes late delays nothing.
    chunks = iter(range(0, count, chunk_rows))

    def multiply_chunks() -> None:
        for row in chunks:
            _multiply(span[row * stride :], stride, vector, products[row : row + chunk_rows])

    num_helpers = min(torch.get_num_threads() - 1, count // (2 * chunk_rows))
    helpers = [_pool.submit(multiply_chunks) for _ in range(num_helpers)]
    multiply_chunks()
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return torch.from_numpy(products)


@compiled_for("f4[::1], i8, f4[::1], f4[::1]", "f8[::1], i8, f8[::1], f8[::1]")
@summing_kernel
def _multiply(span: Array, stride: int, source: Array, products: Array) -> None:
    for row in range(len(products)):
        destination = span[row * stride : row * stride + len(source)]
        total = products.dtype.type(0)
        for column in range(len(source)):
            total += destination[column] * source[column]
        products[row] = total
