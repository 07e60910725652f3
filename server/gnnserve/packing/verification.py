"""Compares a model's answer for every node with the user's own: `pack`'s expect."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gnnserve.analysis.choose import choose_plan
from gnnserve.config import Config
from gnnserve.device import CPU, is_out_of_memory
from gnnserve.errors import ModelError
from gnnserve.graph.features import Features
from gnnserve.graph.overlay import Overlay
from gnnserve.graph.view import GraphView
from gnnserve.metrics import Timings
from gnnserve.model.accuracy import TOLERANCE, deviation
from gnnserve.model.servable import Servable
from gnnserve.plans.forward import HostOutputs
from gnnserve.progress import phase

_EXPECT_BATCH_NODES = 256


def check_expected(servable: Servable, expect: Any) -> None:
    """Raises ModelError."""
    if expect is None:
        return
    bound, graph = servable.bound, servable.bound.graph
    if not isinstance(expect, Mapping):
        expect = dict.fromkeys(bound.answers, expect)
    wanted = {
        k: torch.as_tensor(each).detach().cpu() for k, each in expect.items() if each is not None
    }
    for name, expected in wanted.items():
        if name not in bound.answers:
            raise ModelError(f"expect has {name!r}, but the model gives {list(bound.answers)}")
        shape = [graph.nodes[name].count, *bound.answers[name].shape[1:]]
        if list(expected.shape) != shape:
            which = f" for {name!r}" * bound.model.signature.typed
            raise ModelError(
                f"expect has shape {list(expected.shape)}, but the model gives {shape}{which}"
            )

    for name, answers in _every_answer(servable, list(wanted)).items():
        actual, expected = torch.from_numpy(answers), wanted[name]
        if (difference := deviation(actual, expected)) > TOLERANCE:
            worst = int((actual - expected).abs().reshape(len(actual), -1).amax(dim=1).argmax())
            raise ModelError(
                f"the model's answers differ from expect by {difference:.2g}, most at {name}"
                f" {graph.nodes[name].ids.id_of(worst)!r}. Was expect computed in eval mode, on"
                " this data after its transforms, from these inputs:"
                f" {', '.join(bound.model.signature.inputs)}?"
            )


def _every_answer(servable: Servable, node_types: list[str]) -> HostOutputs:
    """Compute every node's output in one pass, or in batches if that pass runs out of memory."""
    graph = servable.bound.graph
    view = GraphView(Overlay(graph), Features(graph))
    everyone = {name: np.arange(graph.nodes[name].count) for name in node_types}
    plan = choose_plan(servable, Config(plan="whole"), CPU)
    with phase("Comparing with expect"):
        try:
            return plan.compute(view, everyone, Timings())
        except Exception as error:
            if not is_out_of_memory(error) or not plan.receptive_field:
                raise
        plan = choose_plan(servable, Config(plan="subgraph", cached_loader=False), CPU)
        outputs = {}
        for name, rows in everyone.items():
            batches = np.array_split(rows, len(rows) // _EXPECT_BATCH_NODES + 1)
            parts = [plan.compute(view, {name: batch}, Timings())[name] for batch in batches]
            outputs[name] = np.concatenate(parts)
        return outputs
