"""Which device a server takes, and how precisely it has that device multiply."""

import pytest
import torch
from torch_geometric.data import Data

import gnnserve
from tests.graphs import assert_exact, oracle
from tests.servers import Served

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020)"


def test_a_gpu_that_is_not_there_fails_clearly(sage):
    with pytest.raises(gnnserve.ConfigError, match="--device cuda:99 was asked for, but"):
        Served(*sage[:2], device="cuda:99")


@pytest.fixture
def old_driver(monkeypatch, tmp_path):
    """Make torch fail as it does under a driver that is too old. /dev is then `tmp_path`."""

    def init():
        raise RuntimeError(OLD_DRIVER)

    monkeypatch.setattr("torch.cuda.init", init)
    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setattr("gnnserve.device.DEVICE_FILES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize("gpu", ["present", "absent", "hidden"])
def test_auto_warns_of_a_gpu_that_it_cannot_use(
    sage, old_driver, gpu, tmp_path, caplog, monkeypatch
):
    (tmp_path / ("nvidiactl" if gpu == "absent" else "nvidia0")).touch()
    if gpu == "hidden":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with Served(*sage[:2], device="auto") as served:
        assert served.client.describe().device == "cpu"
    assert (OLD_DRIVER in caplog.text) == (gpu == "present")


def test_asking_for_such_a_gpu_names_the_cause(sage, old_driver):
    with pytest.raises(gnnserve.ConfigError, match="driver on your system is too old"):
        Served(*sage[:2], device="cuda:1")


class UsesCudnn(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.lstm = torch.nn.Conv1d(64, 64, 3), torch.nn.LSTM(62, 64, batch_first=True)

    def forward(self, x):
        return 100 * self.lstm(self.conv(x.view(-1, 64, 64))[:, :4])[0][:, -1]


def precisions():
    backends = torch.backends
    operations = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    return {operation.fp32_precision for operation in operations}


@pytest.mark.gpu
def test_tf32_is_off_whatever_the_training_script_has_set():
    torch.manual_seed(0)
    model, data = UsesCudnn(), Data(x=torch.randn(50, 64 * 64))
    reference = oracle(model, data.x)
    with Served(model, data, device="cuda", plan="whole", tf32=True):
        assert precisions() == {"tf32"}
    with torch.backends.flags(fp32_precision="tf32"), Served(model, data, device="cuda") as served:
        assert precisions() == {"ieee"}
        assert_exact(served.predict(range(50)), reference)
    # torch raises here if its older and its newer settings disagree.
    assert not torch.backends.cudnn.allow_tf32
    assert not torch.backends.cuda.matmul.allow_tf32
    assert torch.get_float32_matmul_precision() == "highest"
