"""A stand-in GPU, so that the device path is tested on a machine that has none.

Its tensors are ordinary torch tensors on the device `standin:0`, which is torch's spare backend,
PrivateUse1. Their memory is the host's, and every kernel is the CPU's. It follows CUDA's rules:

- `.numpy()` raises, and `.to("cpu")` copies.
- An operation on tensors of two devices raises.
- An allocation past `gpu.capacity_bytes` raises torch.OutOfMemoryError.
- An index out of range ruins the device, and every later operation raises.
- `gpu.waits` counts the operations that would make the host wait for a GPU.

docs/development.md says what it cannot show.
"""

import torch

import gnnserve.device
from tests.standin import backend
from tests.standin.memory import NAME, gpu

__all__ = ["NAME", "gpu", "install"]


def install():
    """Make `--device cuda` mean the stand-in. Call it once, before the server's modules load."""
    backend.register()
    select_device = gnnserve.device.select_device

    def select_standin(name):
        return torch.device(NAME, 0) if name in ("cuda", "cuda:0") else select_device(name)

    gnnserve.device.select_device = select_standin
