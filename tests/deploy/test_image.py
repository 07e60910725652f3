"""How the image chooses its build of torch. A stand-in for pip prints what it is asked for."""

import os

import pytest

from tests.servers import ROOT
from tests.waiting import run

INDEX = "--index-url https://download.pytorch.org/whl"


@pytest.fixture
def install_torch(tmp_path):
    pip = tmp_path / "pip"
    pip.write_text('#!/bin/sh\nshift 3; echo "$@"')  # It leaves out `install --find-links DIR`.
    pip.chmod(0o755)

    def install(variant, cuda):
        env = {"VARIANT": variant, "CUDA": cuda, "TORCH": "torch"}
        script = ROOT / "deploy/image/install-torch"
        return run(script, tmp_path, env=env | {"PATH": f"{tmp_path}:{os.defpath}"})

    return install


@pytest.mark.parametrize(
    ("variant", "cuda", "asked"),
    [
        ("cpu", "", f"{INDEX}/cpu torch"),
        ("cuda", "", "torch"),
        ("cuda", "12.6", f"{INDEX}/cu126 torch"),
    ],
)
def test_torch_comes_from_the_index_of_its_build_unless_a_wheel_is_offered(
    install_torch, tmp_path, variant, cuda, asked
):
    assert install_torch(variant, cuda).stdout == f"{asked}\n"
    (tmp_path / "torch-2.13.0-py3-none-any.whl").touch()
    assert install_torch(variant, cuda).stdout == "torch\n"


@pytest.mark.parametrize(
    ("variant", "cuda", "message"),
    [
        ("gpu", "", "VARIANT must be cuda or cpu, not gpu"),
        ("cuda", "cu126", "CUDA must be a version such as 12.6, not cu126"),
        ("cpu", "12.6", "CUDA=12.6 needs VARIANT=cuda"),
    ],
)
def test_a_wrong_build_argument_is_refused(install_torch, variant, cuda, message):
    refused = install_torch(variant, cuda)
    assert (refused.returncode, refused.stderr) == (1, f"{message}\n")
