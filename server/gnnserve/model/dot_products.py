"""This module multiplies each of many destinations with each of a few sources."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv2d

# With fewer sources than this, reading the destinations from memory takes most of the time.
_MANY_SOURCES = 8


def dot_products(z_dst: Tensor, z_src: Tensor) -> Tensor:
    """Return `z_dst @ z_src.T`.

    On x86, torch gives that product to MKL. On AMD's processors, MKL is four times slower than it
    need be for one source, and twice as slow for many. So NumPy takes the first case, and
    oneDNN the second.
    """
    if not z_dst.is_cpu or not z_dst.numel() or 1 < len(z_src) < _MANY_SOURCES:
        return z_dst @ z_src.T
    if len(z_src) == 1:
        with np.errstate(all="ignore"):  # torch does not warn of an overflow either.
            return torch.from_numpy(z_dst.numpy() @ z_src[0].numpy())[:, None]
    # torch gives a convolution to oneDNN. The destinations are the pixels of one image, and each
    # source is a 1x1 filter. Nothing is copied.
    image = z_dst[None, :, None].permute(0, 3, 1, 2)
    return conv2d(image, z_src[:, :, None, None])[0, :, :, 0].T
