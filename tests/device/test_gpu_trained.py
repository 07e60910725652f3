"""A model that was trained on a GPU is packed and served anywhere, however it names its device."""

from argparse import Namespace

import numpy as np
import pytest
import torch
from torch_geometric.nn import GCNConv

import gnnserve
from gnnserve_client import Change
from tests import standin
from tests.devices import GPU
from tests.graphs import FEATURES, assert_exact, directed_graph
from tests.servers import Served, ServedBundle

pytestmark = pytest.mark.gpu

# These are a training script's globals.
device = torch.device(GPU)
args = Namespace(device=GPU)
where = GPU
SCALE = torch.linspace(1, 2, FEATURES).to(device)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = GCNConv(FEATURES, 8), GCNConv(8, 3)

    def forward(self, x, edge_index):
        return self.second(self.first(self.prepared(x), edge_index).relu(), edge_index)


class GlobalDevice(Net):
    def prepared(self, x):
        return x.to(device) + torch.ones(FEATURES, device=args.device)


class GlobalText(Net):
    def prepared(self, x):
        return x.to(where, torch.float32) + torch.tensor([0.5] * FEATURES, device=where)


class GlobalTensor(Net):
    def prepared(self, x):
        return torch.cat([SCALE[None], x * SCALE])[1:].to(SCALE.device)


class CallsCuda(Net):
    def __init__(self):
        super().__init__()
        self.shift = torch.ones(FEATURES).cuda()
        self.cuda()

    def prepared(self, x):
        return x.cuda() + self.shift + torch.ones(FEATURES).cuda(0)


class KeepsText(Net):
    def __init__(self, device=GPU):
        super().__init__()
        self.device = device
        self.to(device)

    def prepared(self, x):
        return x.to(self.device) + torch.ones(FEATURES, device=self.device)


class Scaler:
    def __init__(self):
        self.scale = torch.full([FEATURES], 2.0, device=device)


class KeepsContainers(Net):
    def __init__(self):
        super().__init__()
        self.shifts = [torch.full([FEATURES], float(each)).to(device) for each in range(2)]
        self.nested = {"pair": (torch.ones(FEATURES).to(device), 3)}
        self.scaler = Scaler()

    def prepared(self, x):
        return (x + sum(self.shifts) + self.nested["pair"][0]) * self.scaler.scale


class AnswersOnTheHost(GlobalDevice):
    def forward(self, x, edge_index):
        return super().forward(x, edge_index).cpu()


class Decodes(Net):
    def prepared(self, x):
        return x

    def decode(self, z_src, z_dst):
        return (z_src.to(device) * z_dst * SCALE[:3]).sum(dim=1)


def scaled(x):
    return x.to(device) * SCALE


def trained(build, **arguments):
    """Return a model and its graph, both on the GPU, and its outputs."""
    torch.manual_seed(0)
    model, data = build(**arguments).to(device).eval(), directed_graph(60, 150).to(device)
    with torch.no_grad():
        return model, data, model(data.x, data.edge_index).cpu().numpy()


@pytest.fixture(params=["cuda", "cpu"])
def serving(request):
    return request.param


HABITS = [GlobalDevice, GlobalText, GlobalTensor, CallsCuda, KeepsText, KeepsContainers]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("build", [*HABITS, AnswersOnTheHost])
def test_it_is_packed_and_served_on_either_device(build, serving, tmp_path):
    model, data, reference = trained(build)
    bundle = gnnserve.pack(tmp_path / "b", model=model, data=data, build=build, expect=reference)
    for start in (lambda **it: ServedBundle(bundle, **it), lambda **it: Served(model, data, **it)):
        with start(device=serving, answer_cache=False) as served:
            assert served.client.describe().plan == "layered"
            assert_exact(served.predict(np.arange(60)), reference)
    with torch.no_grad():  # The user's own model and globals are still on the GPU.
        assert_exact(model(data.x, data.edge_index).cpu().numpy(), reference)
    assert not SCALE.is_cpu


@pytest.mark.slow
@pytest.mark.parametrize("given", [device, GPU, "cpu"])
def test_its_device_may_be_an_argument(given, serving, tmp_path):
    model, data, reference = trained(KeepsText)
    options = {"build": KeepsText, "args": {"device": given}}
    bundle = gnnserve.pack(tmp_path / "b", model=model, data=data, **options)
    with ServedBundle(bundle, device=serving) as served:
        assert_exact(served.predict(np.arange(60)), reference)


@pytest.mark.slow
def test_so_may_its_transform_and_its_decoder_use_the_gpu(serving, tmp_path):
    model, data, _ = trained(Decodes)
    options = {"transform": scaled, "links": "decode"}
    bundle = gnnserve.pack(tmp_path / "b", model=model, data=data, build=Decodes, **options)
    raw, changed = torch.ones(1, FEATURES), data.clone()
    changed.x[0] = scaled(raw)[0]
    with torch.no_grad():
        z = model(changed.x, changed.edge_index)
        score = model.decode(z[:1], z[1:2]).cpu().numpy()
    change = Change().set_features([0], raw)
    for start in (
        lambda: ServedBundle(bundle, device=serving),
        lambda: Served(model, data, device=serving, **options),
    ):
        with start() as served:
            assert_exact(served.predict(np.arange(60), assuming=change), z.cpu().numpy())
            assert_exact(served.client.score_links([(0, 1)], assuming=change).scores, score)


@pytest.mark.slow
def test_a_file_that_names_a_gpu_at_its_top_is_served_from_a_checkpoint(serving, tmp_path):
    (tmp_path / "constants.py").write_text("import torch\nTWO = torch.full([6], 2.0).cuda()\n")
    (tmp_path / "net.py").write_text(
        "import torch\nfrom constants import TWO\n"
        "class Twice(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x.to('cuda:7') * TWO)\n"
    )
    weights, data = torch.nn.Linear(FEATURES, 2), directed_graph(60, 150)
    torch.save(weights.state_dict(), tmp_path / "weights.pt")
    bundle = gnnserve.pack(
        tmp_path / "b",
        model=tmp_path / "weights.pt",
        data=data,
        build=f"{tmp_path}/net.py:Twice",
        args={"in_features": FEATURES, "out_features": 2},
        include=[tmp_path / "constants.py"],
    )
    with ServedBundle(bundle, device=serving) as served:
        assert_exact(served.predict(np.arange(60)), weights(2 * data.x).detach().numpy())


class NamesItByNumber(torch.nn.Linear):
    def __init__(self):
        super().__init__(FEATURES, 2)
        self.to(0)

    def forward(self, x):
        ones = torch.ones(FEATURES, device=torch.device(0)) * torch.ones(1).to(x.get_device())
        return super().forward(x.type(torch.cuda.FloatTensor).type("torch.cuda.FloatTensor") * ones)


class NamesItInABranch(torch.nn.Linear):
    def __init__(self):
        super().__init__(FEATURES, 2)

    def forward(self, x):
        return super().forward(x.cuda(7) if (x > 100).any() else x)


@pytest.mark.slow
@pytest.mark.parametrize("build", [NamesItByNumber, NamesItInABranch])
def test_rarer_ways_to_name_a_gpu_are_served_too(build, serving, tmp_path):
    weights, data = torch.nn.Linear(FEATURES, 2), directed_graph(60, 150)
    torch.save(weights.state_dict(), tmp_path / "weights.pt")
    bundle = gnnserve.pack(tmp_path / "b", model=tmp_path / "weights.pt", data=data, build=build)
    large = torch.full([1, FEATURES], 101.0)
    with ServedBundle(bundle, device=serving) as served:
        answer = served.predict([0], assuming=Change().set_features([0], large))
    assert_exact(answer, weights(large).detach().numpy())


class StaysOnTheHost(Net):
    def prepared(self, x):
        return x + torch.ones(FEATURES)


def test_a_model_that_runs_only_on_the_cpu_is_told_so():
    with pytest.raises(gnnserve.ModelError, match=r"same device.*--device cpu would serve it"):
        Served(StaysOnTheHost(), directed_graph(60, 150), device="cuda")
    standin.gpu.mixed.clear()
