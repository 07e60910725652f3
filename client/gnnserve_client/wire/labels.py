"""This module reads a model's outputs as classes, in the same way for the SDK and for HTTP."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gnnserve_client.wire import pb


class ClassReader(NamedTuple):
    """A `ClassReader` turns outputs into labels. Its fields are those of `OutputSpec`."""

    shape: tuple[int, ...]
    classes: tuple[str, ...]
    activation: str
    probabilities: bool

    @classmethod
    def of(cls, message: pb.OutputSpec) -> Self:
        activation = "sigmoid" if message.activation == pb.ACTIVATION_SIGMOID else "softmax"
        return cls(tuple(message.shape), tuple(message.classes), activation, message.probabilities)

    @property
    def is_one_number(self) -> bool:
        return self.shape in ((), (1,))

    @property
    def has_classes(self) -> bool:
        """Return whether the outputs are class scores. Most methods here need that."""
        return len(self.shape) <= 1 and not (self.is_one_number and self.activation == "softmax")

    @property
    def gives_lists(self) -> bool:
        """Return whether a node's label is a list of classes, as in multi-label classification.

        That is so for a sigmoid with several columns. A sigmoid with a single score usually chooses
        between two classes, "no" and "yes", so its label is not a list. The exception is a single
        score that was packed with exactly one class name, such as "fraud". Its label is then either
        ["fraud"] or [].
        """
        yes_or_no = self.is_one_number and len(self.classes) != 1
        return self.activation == "sigmoid" and not yes_or_no

    def labels(self, outputs: NDArray[Any]) -> list[Any]:
        """Return each row's label, or None for a row that is not finite."""
        scores = self._class_scores(outputs)
        names = self.classes or range(scores.shape[1])
        labels: list[Any]
        if self.gives_lists:
            labels = [[names[at] for at in np.flatnonzero(row)] for row in self.chosen(outputs)]
        else:
            labels = [names[column] for column in scores.argmax(axis=1)]
        finite = _are_finite(scores)
        return [label if usable else None for label, usable in zip(labels, finite, strict=True)]

    def chosen(self, outputs: NDArray[Any]) -> NDArray[np.bool_]:
        """Return whether each row has each class. A row that is not finite has none."""
        scores = self._class_scores(outputs)
        if self.gives_lists:
            is_chosen = scores > (0.5 if self.probabilities else 0)
        else:
            is_chosen = np.arange(scores.shape[1]) == scores.argmax(axis=1)[:, None]
        return np.asarray(is_chosen & _are_finite(scores)[:, None])

    def top_k(self, outputs: NDArray[Any], k: int) -> list[list[tuple[Any, float]]]:
        """Return each row's `k` likeliest labels with their probabilities, best first."""
        scores = self._class_scores(outputs)
        names = self.classes or range(scores.shape[1])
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
        if self.probabilities:
            return scores
        # Silence NumPy's warning about rows that are not finite, because `top_k` leaves them out.
        with np.errstate(invalid="ignore"):
            if self.gives_lists:
                log_probabilities = -np.logaddexp(0, -scores)
            else:
                log_probabilities = scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)
            return np.asarray(np.exp(log_probabilities))

    def _class_scores(self, outputs: NDArray[Any]) -> NDArray[np.float64]:
        """Return the logits or the probabilities, with one column for each class.

        A single yes-or-no score becomes two columns, for "no" and for "yes".
        """
        scores = outputs.astype(np.float64)
        if not self.is_one_number:
            return scores
        yes = scores.reshape(-1, 1)
        if self.gives_lists:
            return yes
        # If the score is a probability p, then "no" has 1 - p. If it is a logit z, then "no" gets
        # the logit 0, because the softmax of (0, z) is (1 - sigmoid(z), sigmoid(z)).
        no = 1 - yes if self.probabilities else np.zeros_like(yes)
        return np.hstack([no, yes])


def _are_finite(scores: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return whether each row holds only finite numbers. An unknown id's NaN row gives False."""
    return np.asarray(np.isfinite(scores).all(axis=1))
