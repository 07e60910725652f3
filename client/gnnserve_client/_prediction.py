"""The result of `predict`."""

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


@dataclass(frozen=True)
class OutputSpec:
    """How to read one node's output.

    Attributes:
        classes: The class names in column order, if any were packed.
        activation: "softmax" if a node has one class, or "sigmoid" if each is a yes or no.
        probabilities: Whether the model has applied that activation itself.
    """

    shape: tuple[int, ...]
    classes: tuple[str, ...]
    activation: str
    probabilities: bool = field(default=False, compare=False)

    @classmethod
    def _of(cls, message: pb.OutputSpec) -> Self:
        activation = "sigmoid" if message.activation == pb.ACTIVATION_SIGMOID else "softmax"
        return cls(tuple(message.shape), tuple(message.classes), activation, message.probabilities)

    @property
    def _gives_lists(self) -> bool:
        """Whether a node's label is a list of classes. One score for two classes picks one."""
        yes_or_no = self.shape in ((), (1,)) and len(self.classes) != 1
        return self.activation == "sigmoid" and not yes_or_no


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
        An unknown id has None, and so has a node with an output that is NaN or infinite.

        Raises:
            InvalidRequestError: The outputs are not class scores.
        """
        scores = self._class_scores()
        names = self._spec.classes or range(scores.shape[1])
        labels: list[Any]
        if self._spec._gives_lists:
            even_odds = 0.5 if self._spec.probabilities else 0
            labels = [[names[at] for at in np.flatnonzero(row > even_odds)] for row in scores]
        else:
            labels = [names[column] for column in scores.argmax(axis=1)]
        finite = _are_finite(scores)
        return [label if usable else None for label, usable in zip(labels, finite, strict=True)]

    def top_k(self, k: int) -> list[list[tuple[Any, float]]]:
        """Each node's `k` likeliest classes, best first, as (label, probability) pairs.

        A node that has no label has an empty list.

        Raises:
            InvalidRequestError: `k` is below 1, or the outputs are not class scores.
        """
        if k < 1:
            raise InvalidRequestError(f"k must be at least 1, not {k}")
        scores = self._class_scores()
        names = self._spec.classes or range(scores.shape[1])
        with np.errstate(invalid="ignore"):  # Rows that are not finite are dropped below.
            if self._spec.probabilities:
                chances = scores
            elif self._spec._gives_lists:
                chances = np.exp(-np.logaddexp(0, -scores))
            else:
                chances = np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
        best = np.argsort(-scores, axis=1, kind="stable")[:, :k]
        finite = _are_finite(scores)
        return [
            [(names[column], float(row[column])) for column in columns] if usable else []
            for row, columns, usable in zip(chances, best, finite, strict=True)
        ]

    def _class_scores(self) -> NDArray[np.float64]:
        """Give the logits or the probabilities, with one column for each class."""
        spec, scores = self._spec, self.outputs.astype(np.float64)
        single = spec.shape in ((), (1,))
        if len(spec.shape) > 1 or (single and spec.activation == "softmax"):
            raise InvalidRequestError(
                f"outputs of shape {spec.shape} a node are not class scores: read .outputs"
                + (", or pack with activation='sigmoid' for a yes-or-no model" if single else "")
            )
        if not single:
            return scores
        yes = scores.reshape(-1, 1)
        if spec._gives_lists:
            return yes
        no = 1 - yes if spec.probabilities else np.zeros_like(yes)  # sigmoid(z) is softmax(0, z).
        return np.hstack([no, yes])


def _are_finite(scores: NDArray[np.float64]) -> NDArray[np.bool_]:
    """An unknown id's row is NaN too."""
    return np.asarray(np.isfinite(scores).all(axis=1))
