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
        """Return whether a node's label is a list of classes, as in multi-label classification.

        That is so for a sigmoid with several columns. A sigmoid with a single score usually chooses
        between two classes, "no" and "yes", so its label is not a list. The exception is a single
        score that was packed with exactly one class name, such as "fraud". Its label is then either
        ["fraud"] or [].
        """
        yes_or_no = self.shape in ((), (1,)) and len(self.classes) != 1
        return self.activation == "sigmoid" and not yes_or_no


class Prediction(Result):
    """A `Prediction` holds the model's outputs for some nodes, in the order of the ids asked for.

    Attributes:
        outputs: This array has a row for each id, exactly as the model returns it. The row of an
            unknown id is NaN.
    """

    def __init__(
        self, ids: NodeIds, chunks: Sequence[pb.PredictResponse], spec: OutputSpec, call: Call
    ) -> None:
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
        scores = self._class_scores()
        names = self._spec.classes or range(scores.shape[1])
        labels: list[Any]
        if self._spec._gives_lists:
            even_odds = 0.5 if self._spec.probabilities else 0
            labels = []
            for row in scores:
                columns = np.flatnonzero(row > even_odds)
                labels.append([names[column] for column in columns])
        else:
            labels = [names[column] for column in scores.argmax(axis=1)]
        finite = _are_finite(scores)
        return [label if usable else None for label, usable in zip(labels, finite, strict=True)]

    def top_k(self, k: int) -> list[list[tuple[Any, float]]]:
        """Return each node's `k` likeliest classes, best first, as (label, probability) pairs.

        A node whose entry in `labels` is None gets an empty list.

        Raises:
            InvalidRequestError: `k` is below 1, or the outputs are not class scores.
        """
        if k < 1:
            raise InvalidRequestError(f"k must be at least 1, not {k}")
        scores = self._class_scores()
        names = self._spec.classes or range(scores.shape[1])
        probabilities = self._probabilities(scores)
        best = np.argsort(-scores, axis=1, kind="stable")[:, :k]
        finite = _are_finite(scores)
        ranked = []
        for row, columns, usable in zip(probabilities, best, finite, strict=True):
            if usable:
                ranked.append([(names[column], float(row[column])) for column in columns])
            else:
                ranked.append([])
        return ranked

    def _probabilities(self, scores: NDArray[np.float64]) -> NDArray[np.float64]:
        """Apply the sigmoid or the softmax to class scores, unless they are probabilities."""
        if self._spec.probabilities:
            return scores
        # Silence NumPy's warning about rows that are not finite, because `top_k` leaves them out.
        with np.errstate(invalid="ignore"):
            if self._spec._gives_lists:
                log_probabilities = -np.logaddexp(0, -scores)
            else:
                log_probabilities = scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)
            return np.asarray(np.exp(log_probabilities))

    def _class_scores(self) -> NDArray[np.float64]:
        """Return the logits or the probabilities, with one column for each class.

        A single yes-or-no score becomes two columns, for "no" and for "yes".
        """
        spec = self._spec
        scores = self.outputs.astype(np.float64)
        single = spec.shape in ((), (1,))
        if len(spec.shape) > 1 or (single and spec.activation == "softmax"):
            message = f"outputs of shape {spec.shape} a node are not class scores: read .outputs"
            if single:
                message += ", or pack with activation='sigmoid' for a yes-or-no model"
            raise InvalidRequestError(message)
        if not single:
            return scores
        yes = scores.reshape(-1, 1)
        if spec._gives_lists:
            return yes
        # If the score is a probability p, then "no" has 1 - p. If it is a logit z, then "no" gets
        # the logit 0, because the softmax of (0, z) is (1 - sigmoid(z), sigmoid(z)).
        no = 1 - yes if spec.probabilities else np.zeros_like(yes)
        return np.hstack([no, yes])


def _are_finite(scores: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return whether each row holds only finite numbers. An unknown id's NaN row gives False."""
    return np.asarray(np.isfinite(scores).all(axis=1))
