"""This module holds `Prediction`, which `predict` returns, and turns its outputs into labels."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gnnserve_client._errors import InvalidRequestError
from gnnserve_client._flows import Call
from gnnserve_client._result import Result, joined
from gnnserve_client.wire import pb
from gnnserve_client.wire.ids import NodeIds, as_list
from gnnserve_client.wire.labels import ClassReader


@dataclass(frozen=True)
class OutputSpec:
    """An `OutputSpec` says how to read one node's output.

    Attributes:
        shape: This is the shape of one node's output. It is empty if the output is one number.
        classes: These are the class names in column order, if any were packed with the model.
        activation: This is "softmax" if a node has exactly one class, or "sigmoid" if each column
            is a separate yes or no.
        probabilities: If true, the model applies that activation itself, so its outputs are
            probabilities and not logits.
        name: This is the output's name. It is empty unless the model was packed with `outputs`.
    """

    shape: tuple[int, ...]
    classes: tuple[str, ...]
    activation: str
    probabilities: bool = field(default=False, compare=False)
    name: str = field(default="", compare=False)

    @classmethod
    def _of(cls, message: pb.OutputSpec) -> Self:
        return cls(*ClassReader.of(message), message.name)

    @property
    def _reader(self) -> ClassReader:
        return ClassReader(self.shape, self.classes, self.activation, self.probabilities)


class Prediction(Result):
    """A `Prediction` holds the model's outputs for some nodes, in the order of the ids asked for.

    From `predict_edges`, it holds those of some edges, and its `ids` are their keys.

    Attributes:
        outputs: This array has a row for each id, exactly as the model returns it. The row of an
            unknown id is NaN.
    """

    def __init__(self, ids: NodeIds, chunks: Sequence[Any], spec: OutputSpec, call: Call) -> None:
        super().__init__(chunks, call)
        self.outputs: NDArray[Any] = joined([chunk.outputs for chunk in chunks])
        self._ids = ids
        self._spec = spec

    def __len__(self) -> int:
        return len(self.outputs)

    def __repr__(self) -> str:
        return f"Prediction(shape={self.outputs.shape}, model_version={self.model_version!r})"

    @cached_property
    def ids(self) -> list[Any]:
        """Return the ids that were asked for."""
        return as_list(self._ids)

    @cached_property
    def found(self) -> NDArray[np.bool_]:
        """Return whether each id is in the graph.

        An entry can be False only if the call had `missing="nan"`.
        """
        found = np.ones(len(self), dtype=np.bool_)
        start = 0
        for chunk in self._chunks:
            missing = chunk.missing_positions[:]
            found[start:][missing] = False
            start += chunk.outputs.shape[0]
        return found

    @cached_property
    def labels(self) -> list[Any]:
        """Return each node's predicted class.

        A class is given by name if `classes` were passed to `gnnserve.pack`, and otherwise by its
        column number.

        With "sigmoid" and several columns, a node's label is the list of the classes whose
        probability is above one half. The label is None for an unknown id, and for a node with an
        output that is NaN or infinite.

        Raises:
            InvalidRequestError: The outputs are not class scores.
        """
        return self._class_reader().labels(self.outputs)

    def top_k(self, k: int) -> list[list[tuple[Any, float]]]:
        """Return each node's `k` likeliest classes, best first, as (label, probability) pairs.

        A node whose entry in `labels` is None gets an empty list.

        Raises:
            InvalidRequestError: `k` is below 1, or the outputs are not class scores.
        """
        if k < 1:
            raise InvalidRequestError(f"k must be at least 1, not {k}")
        return self._class_reader().top_k(self.outputs, k)

    def _class_reader(self) -> ClassReader:
        reader = self._spec._reader
        if not reader.has_classes:
            message = f"outputs of shape {reader.shape} a node are not class scores: read .outputs"
            if reader.is_one_number:
                message += ", or pack with activation='sigmoid' for a yes-or-no model"
            raise InvalidRequestError(message)
        return reader
