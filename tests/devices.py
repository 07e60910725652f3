"""The pytest plug-in that gives tests a GPU: the machine's own, or else the stand-in.

pyproject.toml loads it first of all, because the stand-in must be installed before the server's
modules are imported.
"""

import gc

import pytest
import torch

from tests import standin

HAS_REAL_GPU = torch.cuda.is_available()
GPU = "cuda" if HAS_REAL_GPU else standin.NAME  # This is what a training script would call it.

# `make test-torch-sparse` has an older torch, which lacks what the stand-in is built on.
if not HAS_REAL_GPU and torch.__version__ >= "2.10":
    standin.install()


@pytest.fixture(autouse=True)
def the_gpu_is_used_rightly():
    """The probe swallows errors, so a test that passes may still have misused the device."""
    standin.gpu.reset()
    yield
    assert not standin.gpu.ruined_by, standin.gpu.ruined_by
    assert not standin.gpu.mixed, standin.gpu.mixed[0]


@pytest.fixture
def gauges():
    """The stand-in, for a test that sets its capacity or reads its counters."""
    if HAS_REAL_GPU:
        pytest.skip("needs the stand-in GPU's gauges")
    gc.collect()  # Tensors of earlier tests would otherwise be freed in the middle of this one.
    standin.gpu.reset()
    return standin.gpu
