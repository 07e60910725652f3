"""The result of `predict`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gnnserve_client._errors import InvalidRequestError
from gnnserve_client._flows import Call
from gnnserve_client._result import Result, joined
from gnnserve_client.wire import pb
from gnnserve_client.wire.ids import NodeIds, as_list


@dataclass(frozen=True)
class OutputSpec:
    """How to read one node's output: its shape, its class names, and "softmax" or "sigmoid"."""

    shape: tuple[int, ...]
    classes: tuple[str, ...]
    activation: str

    @classmethod
    def _of(cls, message: pb.OutputSpec) -> Self:
        activation = "sigmoid" if message.activation == pb.ACTIVATION_SIGMOID else "softmax"
        return cls(tuple(message.shape), tuple(message.classes), activation)


class Prediction(Result):
    """The model's outputs for some nodes, one row an id, in the order asked.

    Attributes:
        outputs: The rows exactly as the model returns them. An unknown id's row is NaN.
    """

    def __init__(
        self, ids: NodeIds, chunks: Sequence[pb.PredictResponse], spec: OutputSpec, call: Call
    ) -> None:
        super().__init__(chunks, call)
        self.outputs: NDArray[Any] = joined([chunk.outputs for chunk in chunks])
        self._ids, self._spec = ids, spec

    def __len__(self) -> int:
        return len(self.outputs)

    def __repr__(self) -> str:
        return f"Prediction(shape={self.outputs.shape}, model_version={self.model_version!r})"

    @cached_property
    def ids(self) -> list[Any]:
        """The ids that were asked for."""
        return as_list(self._ids)

    @cached_property
    def found(self) -> NDArray[np.bool_]:
        """Whether each id is in the graph. All true unless the call had `missing="nan"`."""
        found, start = np.ones(len(self), dtype=np.bool_), 0
        for chunk in self._chunks:
            found[start:][chunk.missing_positions[:]] = False
            start += chunk.outputs.shape[0]
        return found

    @cached_property
    def labels(self) -> list[Any]:
        """Each node's class: its name if `classes` were packed, else its column number.

        With "sigmoid" and several columns, each node has a list: the classes above one half.
        An unknown id has None.

        Raises:
            InvalidRequestError: The outputs are not class scores.
        """
        logits, exclusive = self._logits()
        names = self._spec.classes or range(logits.shape[1])
        labels: list[Any]
        if exclusive:
            labels = [names[column] for column in logits.argmax(axis=1)]
        else:
            labels = [[names[column] for column in np.flatnonzero(row > 0)] for row in logits]
        return [label if found else None for label, found in zip(labels, self.found, strict=True)]

    def top_k(self, k: int) -> list[list[tuple[Any, float]]]:
        """Each node's `k` likeliest classes, best first, as (label, probability) pairs.

        An unknown id has an empty list.

        Raises:
            InvalidRequestError: `k` is below 1, or the outputs are not class scores.
        """
        if k < 1:
            raise InvalidRequestError(f"k must be at least 1, not {k}")
        logits, exclusive = self._logits()
        names = self._spec.classes or range(logits.shape[1])
        with np.errstate(invalid="ignore"):  # the NaN rows of unknown ids
            if exclusive:
                chances = np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
            else:
                chances = np.exp(-np.logaddexp(0, -logits))
        best = np.argsort(-logits, axis=1, kind="stable")[:, :k]
        return [
            [(names[column], float(row[column])) for column in columns] if found else []
            for row, columns, found in zip(chances, best, self.found, strict=True)
        ]

    def _logits(self) -> tuple[NDArray[np.float64], bool]:
        """One column a class, and whether the classes exclude each other."""
        spec, logits = self._spec, self.outputs.astype(np.float64)
        single = spec.shape in ((), (1,))
        if len(spec.shape) > 1 or (single and spec.activation == "softmax"):
            raise InvalidRequestError(
                f"outputs of shape {spec.shape} a node are not class scores: read .outputs"
                + (", or pack with activation='sigmoid' for a yes-or-no model" if single else "")
            )
        if single:
            logits = logits.reshape(-1, 1)
            if len(spec.classes) != 1:  # one score for two classes: sigmoid(z) is softmax(0, z)
                return np.hstack([np.zeros_like(logits), logits]), True
        return logits, spec.activation == "softmax"
