"""Models that live in training scripts, notebooks and several files. Each script runs in a
process of its own, and its bundle is loaded here, where none of its files can be imported."""

import json
import shutil
import sys
from textwrap import dedent

import numpy as np
import pytest
import torch

import gnnserve
from tests.graphs import FEATURES, assert_exact, directed_graph
from tests.servers import ServedBundle
from tests.waiting import run

DATA = """
import torch
from torch_geometric.data import Data
open("runs.log", "a").write("x")
data = Data(x=torch.randn(50, 5), edge_index=torch.randint(50, (2, 120)))
"""
SAVE = """
import gnnserve, numpy
expect = model.eval()(data.x, data.edge_index).detach()
numpy.save("../expect.npy", expect)
gnnserve.pack("../bundle", model=model, data=data, expect=expect, {})
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(dedent(text))


def check(project, *command, runs=1):
    finished = run(sys.executable, *command, cwd=project)
    assert finished.returncode == 0, finished.stderr
    assert (project / "runs.log").read_text() == "x" * runs
    shutil.rmtree(project)
    with ServedBundle(project.parent / "bundle") as served:
        assert served.client.describe().hops == 2
        assert_exact(served.predict(range(50)), np.load(project.parent / "expect.npy"))


@pytest.mark.slow
def test_a_flat_script_that_reads_its_globals(tmp_path):
    script = """
        import argparse, logging
        from typing import Optional
        import torch.nn.functional as F
        from torch import Tensor
        from torch_geometric.nn import MessagePassing, PNAConv
        from torch_geometric.typing import OptTensor
        try:
            import a_plotting_library_that_is_not_installed
        except ImportError:
            pass

        parser = argparse.ArgumentParser()
        parser.add_argument("--hidden", type=int, default=4)
        args = parser.parse_args()
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        log = logging.getLogger(__name__)
        SHAPE = ["max"], ["attenuation"]
        ACTIVATIONS = {"elu": F.elu}
        deg = torch.bincount(torch.bincount(data.edge_index[1]))
        for scale in (1, 2, 3):
            pass

        class Mine(MessagePassing):
            def forward(self, x: Tensor, edge_index: Tensor, weight: Optional[Tensor] = None):
                # propagate_type: (x: Tensor, weight: OptTensor)
                return self.propagate(edge_index, x=x, weight=weight)

            def message(self, x_i, x_j, weight):
                return (x_j - x_i).tanh() * scale

        if True:
            class Net(torch.nn.Module):
                def __init__(self):
                    super().__init__()
                    self.first = PNAConv(data.num_features, args.hidden, *SHAPE, deg)
                    self.second = Mine()

                def forward(self, x, edge_index):
                    log.debug("forward")
                    data = ACTIVATIONS["elu"](self.first(x.to(device), edge_index))
                    return self.second(data.contiguous(), edge_index)

        model = Net()
    """
    write(tmp_path / "project", {"01-train.py": DATA + dedent(script) + SAVE.format("build=Net")})
    check(tmp_path / "project", "01-train.py", "--hidden", "7")


@pytest.mark.slow
def test_a_forward_that_takes_nothing_and_reads_the_scripts_data(tmp_path):
    script = """
        from torch_geometric.nn import AGNNConv
        data.y = torch.arange(50) % 3

        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.lin = torch.nn.Linear(data.num_features, int(data.y.max()) + 1)
                self.convs = torch.nn.ModuleList(AGNNConv() for _ in range(2))

            def forward(self):
                x = self.lin(data.x)
                for conv in self.convs:
                    x = conv(x, data.edge_index)
                return x

            def loss(self):
                return torch.nn.functional.cross_entropy(self(), data.y) + data.x.sum()

        model = Net()
    """
    save = SAVE.replace("(data.x, data.edge_index)", "()").format("build=Net")
    write(tmp_path / "project", {"train.py": DATA + dedent(script) + save})
    check(tmp_path / "project", "train.py")


@pytest.mark.slow
def test_a_script_that_makes_a_sequential_is_not_run_again_by_us(tmp_path):
    script = """
        import sys
        from torch_geometric.nn import GCNConv, Sequential

        def build(width):
            layers = [(GCNConv(-1, width), "x, edge_index -> x"), torch.relu]
            return Sequential("x, edge_index", [*layers, (GCNConv(width, 2), "x, edge_index -> x")])

        sys.modules["train"] = sys.modules[__name__]  # or PyG itself would run this file again
        model = build(4)
        del sys.modules["train"]
    """
    options = 'build="train.py:build", args={"width": 4}'
    write(tmp_path / "project", {"train.py": DATA + dedent(script) + SAVE.format(options)})
    check(tmp_path / "project", "train.py")


@pytest.mark.slow
def test_a_model_in_several_files(tmp_path):
    files = {
        "train.py": DATA
        + "from nets import Net\nmodel = Net()"
        + SAVE.format('build=Net, include=["tables.py"]'),
        "nets/__init__.py": "from .net import *\nopen('runs.log', 'a').write('x')",
        "nets/net.py": """
            import torch
            import settings
            from . import blocks

            class Net(torch.nn.Module):
                def __init__(self):
                    from tables import SCALES
                    super().__init__()
                    self.scale = SCALES["second"]()
                    self.body = blocks.stack(5, settings.WIDTH, 3)

                def forward(self, x, edge_index):
                    return self.scale * self.body(x, edge_index)
        """,
        "nets/blocks.py": """
            from torch_geometric.nn import Sequential
            from torch_geometric.nn.conv import *

            def stack(*widths):
                pairs = zip(widths, widths[1:])
                return Sequential("x, e", [(SAGEConv(*pair), "x, e -> x") for pair in pairs])
        """,
        "settings.py": "import os\nWIDTH = int(os.environ.get('WIDTH', 6))",
        "tables.py": "SCALES = {}\nSCALES['second'] = lambda: 3.0",
    }
    write(tmp_path / "project", files)
    check(tmp_path / "project", "train.py", runs=2)


NOTEBOOK = [
    DATA
    + "%config InteractiveShell.cache_size = 10\nfrom torch_geometric.nn import GATConv\nWIDTH = 2",
    "class Net(torch.nn.Module):\n    pass",
    "this cell is not Python",
    "WIDTH *= 3",
    """
class Net(torch.nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.a, self.b = GATConv(5, WIDTH, heads), GATConv(WIDTH * heads, 2)

    def forward(self, x, edge_index):
        return self.b(self.a(x, edge_index), edge_index)
""",
    "model = Net(2)" + SAVE.format("build=lambda: Net(heads=2)"),
]


@pytest.mark.slow
def test_a_live_notebook(tmp_path):
    driver = f"""
        from IPython.core.interactiveshell import InteractiveShell
        from traitlets.config import Config
        config = Config(HistoryManager={{"enabled": False}})
        shell = InteractiveShell.instance(config=config, ipython_dir=".")
        [shell.run_cell(cell, store_history=True) for cell in {NOTEBOOK!r}][-1].raise_error()
    """
    (tmp_path / "project").mkdir()
    check(tmp_path / "project", "-c", dedent(driver))


UNRUN = """
from torch_geometric.nn import GraphSAGE
raise SystemExit("the script was run")
WIDTH = 2 * 4
dataset = load_everything()

def build(metadata):
    assert metadata == (["node"], [("node", "to", "node")])
    return GraphSAGE({FEATURES}, WIDTH, 2, 3)

class Needy(GraphSAGE):
    def __init__(self):
        super().__init__(dataset.num_features, 8, 2, 3)

def doubled(model, data):
    return 2 * model(data.x, data.edge_index)
""".replace("{FEATURES}", str(FEATURES))


@pytest.mark.parametrize("name", ["train.py", "train.ipynb"])
def test_a_file_is_read_and_never_run(sage, tmp_path, name):
    cells = [
        {"cell_type": "code", "source": ["!pip list\n", UNRUN]},
        {"cell_type": "markdown", "source": "#"},
    ]
    (file := tmp_path / name).write_text(
        UNRUN if name == "train.py" else json.dumps({"cells": cells})
    )
    model, data, reference = sage
    options = {"build": f"{file}:build", "method": f"{file}:doubled", "include": [tmp_path]}
    with ServedBundle(
        gnnserve.pack(tmp_path / "bundle", model=model, data=data, **options)
    ) as served:
        assert_exact(served.predict(range(400)), 2 * reference)


def test_an_obstacle_is_named_with_the_way_round_it(sage, tmp_path):
    (file := tmp_path / "train.py").write_text(UNRUN)
    with pytest.raises(gnnserve.ModelError) as caught:
        gnnserve.pack(tmp_path / "bundle", model=sage[0], data=sage[1], build=f"{file}:Needy")
    for words in (
        "Needy reads",
        "`dataset.num_features`",
        "dataset = load_everything()",
        "build=Needy, args=",
    ):
        assert words in str(caught.value)


def test_two_models_with_the_same_file_and_class_name_keep_their_own_code(tmp_path):
    layer = """
        from torch_geometric.nn import MessagePassing

        class Layer(MessagePassing):
            def forward(self, x, edge_index):
                return self.propagate(edge_index, x=x)

            def message(self, {0}):
                return {0}
    """
    data = directed_graph()
    torch.save({"state_dict": {}}, tmp_path / "weights.pt")
    for end, name in enumerate(("x_j", "x_i")):
        write(tmp_path / name, {"model.py": layer.format(name)})
        build = f"{tmp_path / name}/model.py:Layer"
        bundle = gnnserve.pack(
            tmp_path / "bundle", model=tmp_path / "weights.pt", data=data, build=build
        )
        sums = torch.zeros_like(data.x).index_add(
            0, data.edge_index[1], data.x[data.edge_index[end]]
        )
        with ServedBundle(bundle) as served:
            assert_exact(served.predict(range(400)), sums.numpy())


def test_a_class_inside_a_function_brings_its_closure(tmp_path):
    width = 3

    class Inner(torch.nn.Linear):
        def __init__(self):
            super().__init__(FEATURES, width)

        def forward(self, x):
            return super().forward(x)

    model, data = Inner(), directed_graph()
    with ServedBundle(
        gnnserve.pack(tmp_path / "bundle", model=model, data=data, build=Inner)
    ) as served:
        assert_exact(served.predict(range(400)), model(data.x).detach().numpy())


@pytest.mark.slow
def test_a_typed_script_that_asks_its_global_data_for_sizes_and_types(tmp_path):
    script = """
        import gnnserve, numpy, torch
        from torch_geometric.data import HeteroData
        from torch_geometric.nn import GraphSAGE, to_hetero

        open("runs.log", "a").write("x")
        data = HeteroData(
            user={"num_nodes": 50},
            film={"x": torch.randn(20, 5)},
            user__saw__film={"edge_index": torch.randint(20, (2, 90))},
            film__by__user={"edge_index": torch.randint(20, (2, 90))},
        )

        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.users = torch.nn.Embedding(data["user"].num_nodes, data["film"].x.shape[1])
                gnn = GraphSAGE(data["film"].x.size(-1), data["film"].num_nodes, 2)
                self.gnn = to_hetero(gnn, metadata=data.metadata())

            def forward(self, x_dict, edge_index_dict):
                return self.gnn({"user": self.users.weight, **x_dict}, edge_index_dict)["user"]

        model = Net().eval()
        numpy.save("../expect.npy", model(data.x_dict, data.edge_index_dict).detach())
        gnnserve.pack("../bundle", model=model, data=data, build=Net)
    """
    write(tmp_path / "project", {"train.py": script})
    check(tmp_path / "project", "train.py")
