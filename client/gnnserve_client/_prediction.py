"""The result of `predict`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from gnnserve_client._errors import GnnServeError, InvalidRequestError
from gnnserve_client._timing import Timing
from gnnserve_client.wire import pb
from gnnserve_client.wire.ids import NodeIds
from gnnserve_client.wire.tensors import decode_tensor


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


class Prediction:
    """The model's outputs for some nodes, one row an id, in the order asked.

    Attributes:
        outputs: The rows exactly as the model returns them. An unknown id's row is NaN.
        graph_version: The version of the graph that every row was computed on.
        model_version: A content hash of the model that computed them.
        request_id: The call's id, as the server's log gives it.
    """

    def __init__(
        self,
        ids: NodeIds,
        chunks: Sequence[pb.PredictResponse],
        spec: OutputSpec,
        seconds: float,
        request_id: str,
    ) -> None:
        try:
            parts = [decode_tensor(chunk.outputs) for chunk in chunks]
        except ValueError as error:
            raise GnnServeError(f"the server's answer is malformed: {error}") from None
        self.outputs: NDArray[Any] = parts[0] if len(parts) == 1 else np.concatenate(parts)
        self.graph_version: int = chunks[0].graph_version
        self.model_version: str = chunks[0].model_version
        self.request_id = request_id
        self._ids = ids
        self._spec = spec
        self._seconds = seconds
        self._chunks = chunks

    def __len__(self) -> int:
        return len(self.outputs)

    def __repr__(self) -> str:
        return f"Prediction(shape={self.outputs.shape}, model_version={self.model_version!r})"

    @cached_property
    def ids(self) -> list[Any]:
        """The ids that were asked for."""
        return self._ids if isinstance(self._ids, list) else list(self._ids.tolist())

    @cached_property
    def found(self) -> NDArray[np.bool_]:
        """Whether each id is in the graph. All true unless the call had `missing="nan"`."""
        found, start = np.ones(len(self), dtype=np.bool_), 0
        for chunk in self._chunks:
            found[start:][chunk.missing_positions[:]] = False
            start += chunk.outputs.shape[0]
        return found

    @cached_property
    def timing(self) -> Timing:
        """The round trip and the server's stage times."""
        return Timing._of(self._seconds, [chunk.timing for chunk in self._chunks])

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
