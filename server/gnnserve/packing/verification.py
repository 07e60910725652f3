"""This module compares a model's output for every node with the `expect` argument of `pack`."""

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
    """Check that the model, run as a server would run it, gives the outputs that the user expects.

    `expect` is a tensor, a mapping from node types to tensors, or None to check nothing.

    Raises:
        ModelError: `expect` has a node type or a shape that the model does not give, or its values
            differ from the model's.
    """
    if expect is None:
        return
    bound = servable.bound
    expected_by_type = _expected_tensors(servable, expect)
    for name, outputs in _all_outputs(servable, list(expected_by_type)).items():
        actual = torch.from_numpy(outputs)
        expected = expected_by_type[name]
        difference = deviation(actual, expected)
        if difference > TOLERANCE:
            error_by_row = (actual - expected).abs().reshape(len(actual), -1).amax(dim=1)
            worst_id = bound.graph.nodes[name].ids.id_of(int(error_by_row.argmax()))
            raise ModelError(
                f"the model's answers differ from expect by {difference:.2g}, most at {name}"
                f" {worst_id!r}. Was expect computed in eval mode, on"
                " this data after its transforms, from these inputs:"
                f" {', '.join(bound.model.signature.inputs)}?"
            )


def _expected_tensors(servable: Servable, expect: Any) -> dict[str, torch.Tensor]:
    """Return `expect` as CPU tensors by node type. Raise ModelError for a wrong type or shape."""
    bound = servable.bound
    if not isinstance(expect, Mapping):
        expect = dict.fromkeys(bound.answers, expect)
    tensors = {
        name: torch.as_tensor(values).detach().cpu()
        for name, values in expect.items()
        if values is not None
    }
    for name, expected in tensors.items():
        if name not in bound.answers:
            raise ModelError(f"expect has {name!r}, but the model gives {list(bound.answers)}")
        shape = [bound.graph.nodes[name].count, *bound.answers[name].shape[1:]]
        if list(expected.shape) != shape:
            for_type = f" for {name!r}" if bound.model.signature.typed else ""
            raise ModelError(
                f"expect has shape {list(expected.shape)}, but the model gives {shape}{for_type}"
            )
    return tensors


def _all_outputs(servable: Servable, node_types: list[str]) -> HostOutputs:
    """Compute every node's output in one pass, or in batches if that pass runs out of memory."""
    graph = servable.bound.graph
    view = GraphView(Overlay(graph), Features(graph))
    all_rows = {name: np.arange(graph.nodes[name].count) for name in node_types}
    plan = choose_plan(servable, Config(plan="whole"), CPU)
    with phase("Comparing with expect"):
        try:
            return plan.compute(view, all_rows, Timings())
        except Exception as error:
            if not is_out_of_memory(error) or not plan.receptive_field:
                raise
        plan = choose_plan(servable, Config(plan="subgraph", cached_loader=False), CPU)
        outputs = {}
        for name, rows in all_rows.items():
            batches = np.array_split(rows, len(rows) // _EXPECT_BATCH_NODES + 1)
            parts = [plan.compute(view, {name: batch}, Timings())[name] for batch in batches]
            outputs[name] = np.concatenate(parts)
        return outputs
