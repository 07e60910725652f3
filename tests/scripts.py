"""Users' scripts, run as modules of this process, which saves the imports of a new one."""

import importlib
import itertools
import sys
from contextlib import contextmanager
from textwrap import dedent
from unittest import mock

from gnnserve.storage.bundle import load_bundle

PRELUDE = """
import functools, torch
import torch.nn.functional as F
from torch_geometric.nn import GraphConv, SAGEConv
"""
_numbers = itertools.count()


def write_script(folder, text):
    """Each script gets a name of its own, because PyG caches generated code by module name."""
    path = folder / f"script_{next(_numbers)}.py"
    path.write_text(PRELUDE + dedent(text))
    return path


@contextmanager
def running(path):
    with mock.patch.object(sys, "path", [str(path.parent), *sys.path]):
        importlib.invalidate_caches()
        try:
            yield importlib.import_module(path.stem)
        finally:
            for file in path.parent.glob("*.py"):
                sys.modules.pop(file.stem, None)


def outputs_of(bundle):
    """A bundle's outputs on its whole graph, without the time that a server takes to start."""
    bound = load_bundle(bundle).bound
    [outputs] = bound.model.run_on(bound.graph).values()
    return outputs.numpy()
