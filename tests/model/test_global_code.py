"""Globals that hold classes and functions: aliases, and registries that a model is picked from."""

import json
import sys
from textwrap import dedent

import numpy as np
import pytest
import torch

import gnnserve
from tests.graphs import assert_exact, directed_graph, oracle
from tests.scripts import PRELUDE, outputs_of, running, write_script
from tests.waiting import run

# No choice below changes the shapes of the weights, so only the outputs can show a wrong one.
NET = """
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = SAGEConv(6, 3)

    def forward(self, x, edge_index):
        return {}(self.conv(x, edge_index))
"""

CHOSEN_WITHOUT_RUNNING = {
    "if": (
        """
        SMOOTH = False
        def double(x): return 2 * x
        if SMOOTH:
            act = F.gelu
        else:
            print("no smoothing")
            act = double
        """,
        "act",
    ),
    "try": (
        """
        try:
            from torch.nn.functional import not_released_yet as act
        except ImportError:
            act = torch.tanh
        """,
        "act",
    ),
    "two imports": (
        """
        try:
            from a_missing_package import Softsign
        except ImportError:
            from torch.nn import Softsign
        """,
        "Softsign()",
    ),
    "lambdas": ("ACTS = {'a': lambda x: x.sin(), 'b': lambda x: x.cos()}", "ACTS['b']"),
    "filled later": (
        """
        ACTS = {'a': torch.sin}
        ACTS['a'] = functools.partial(F.leaky_relu, negative_slope=0.5)
        """,
        "ACTS['a']",
    ),
}
CHOSEN_BY_RUNNING = {
    "def not taken": (
        """
        if len(str(1)) == 2:
            def act(x): return x
        else:
            act = F.elu
        """,
        "act",
    ),
    "by name": ("act = getattr(F, 'GELU'.lower())", "act"),
    "module": ("backend = sorted([F])[0]", "backend.elu"),
    "base class": (
        """
        class Twice(torch.nn.Module):
            def forward(self, x): return 2 * x
        Base = sorted([Twice])[0]
        class Act(Base): pass
        """,
        "Act()",
    ),
    "closures": (
        """
        def scaled(k): return lambda x, shift=k + 1: k * x + shift
        ACTS = tuple([scaled(k), lambda x: x, torch.Tensor.relu] for k in (2, 3))
        """,
        "ACTS[1][0]",
    ),
    "layers": ("ACTS = {'a': torch.nn.ReLU(), 'b': torch.nn.LeakyReLU(0.3)}", "ACTS['b']"),
    "settings": (
        """
        class Settings: pass
        settings = Settings()
        settings.act, settings.lock = functools.partial(torch.clamp, min=0.1), object()
        """,
        "settings.act",
    ),
    "decorator": (
        """
        ACTS = {}
        def register(function):
            assert function.__name__ not in ACTS
            ACTS[function.__name__] = function
            return function
        @register
        def cube(x): return x**3
        """,
        "ACTS['cube']",
    ),
}
CHOICES = CHOSEN_WITHOUT_RUNNING | CHOSEN_BY_RUNNING


@pytest.mark.parametrize("name", CHOICES)
def test_the_bundle_has_the_code_that_the_script_chose(name, tmp_path):
    setup, call = CHOICES[name]
    path, data = write_script(tmp_path, dedent(setup) + NET.format(call)), directed_graph(40, 90)
    with running(path) as script:
        model = script.Net()
        reference = oracle(model, data.x, data.edge_index)
        bundles = [gnnserve.pack(tmp_path / "a", model=model, data=data, build=script.Net)]
    if name in CHOSEN_WITHOUT_RUNNING:
        torch.save(model.state_dict(), weights := tmp_path / "weights.pt")
        bundles.append(gnnserve.pack(tmp_path / "b", model=weights, data=data, build=f"{path}:Net"))
    for bundle in bundles:
        assert_exact(outputs_of(bundle), reference)


@pytest.mark.parametrize("builder", ["build", "Plain"])
def test_a_registry_that_other_files_fill(builder, tmp_path):
    files = {
        "registry": """
            MODELS = {}
            def register(cls):
                MODELS[cls.__name__] = cls
                return cls
        """,
        "plain": """
            from registry import register
            @register
            class Plain(torch.nn.Linear):
                def __init__(self): super().__init__(6, 2)
                def forward(self, x): return super().forward(x)
        """,
        "shifted": """
            from plain import Plain
            from registry import register
            @register
            class Shifted(Plain):
                def forward(self, x): return super().forward(x) + 1
        """,
    }
    for name, text in files.items():
        (tmp_path / f"{name}.py").write_text(PRELUDE + dedent(text))
    text = """
        import shifted
        from plain import Plain
        from registry import MODELS
        def build(): return MODELS["Shifted"]()
    """
    data = directed_graph(40, 90)
    with running(write_script(tmp_path, text)) as script:
        build = getattr(script, builder)
        model = build()
        bundle = gnnserve.pack(tmp_path / "bundle", model=model, data=data, build=build)
    assert_exact(outputs_of(bundle), oracle(model, data.x))


@pytest.mark.slow
def test_code_that_ipython_has_run_with_its_run_magic(tmp_path):
    setup = """
        from torch_geometric.data import Data
        import gnnserve, numpy
        data = Data(x=torch.arange(60.0).view(10, 6).sin(), edge_index=torch.randint(10, (2, 30)))
        def save(name, build):
            model = build()
            numpy.save(name, model(data.x, data.edge_index).detach())
            gnnserve.pack(name, model=model, data=data, build=build)
    """
    sources = [PRELUDE + dedent(setup), NET.format("F.elu"), "save('inside', Net)"]
    cells = [{"cell_type": "code", "source": source} for source in sources]
    (tmp_path / "train.ipynb").write_text(json.dumps(cells))
    (tmp_path / "shared.py").write_text(NET.format("torch.sin").replace("Net", "Shared"))
    (tmp_path / "apart.py").write_text(PRELUDE + NET.format("torch.cos"))
    driver = """
        import json, sys
        from types import SimpleNamespace
        from IPython.core.interactiveshell import InteractiveShell
        from traitlets.config import Config

        def read(path, as_version):  # IPython reads a notebook with nbformat, which may be absent.
            cells = json.loads(path.read_text())
            return SimpleNamespace(cells=[SimpleNamespace(**cell) for cell in cells])

        sys.modules["nbformat"] = SimpleNamespace(read=read)
        config = Config(HistoryManager={"enabled": False})
        shell = InteractiveShell.instance(config=config, ipython_dir=".")
        for cell in [
            "%run train.ipynb",
            "save('after', Net)",
            "%run -i shared.py",
            "save('shared', Shared)",
            "%run apart.py",
            "save('apart', Net)",
        ]:
            shell.run_cell(cell, store_history=True).raise_error()
    """
    finished = run(sys.executable, "-c", dedent(driver), cwd=tmp_path)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    for name in ("inside", "after", "shared", "apart"):
        assert_exact(outputs_of(tmp_path / name), np.load(tmp_path / f"{name}.npy"))


def test_a_class_without_source_is_refused_by_name(tmp_path):
    text = f"exec({NET.format('abs')!r})"
    with (
        running(write_script(tmp_path, text)) as script,
        pytest.raises(gnnserve.ModelError, match="holds no source for Net"),
    ):
        gnnserve.pack(tmp_path / "b", model=script.Net(), data=directed_graph(), build=script.Net)
