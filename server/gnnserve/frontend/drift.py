"""This module counts the labels and the scores that are served, so that a drift in them shows."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric

from gnnserve.graph.kernels import Array, brief_kernel, compiled_for
from gnnserve.graph.store import EdgeType
from gnnserve.model.heads import Head
from gnnserve_client.wire import DEFAULT_MODEL
from gnnserve_client.wire.labels import ClassReader

# A node type's classes beyond this many are counted together, under the label "other".
_MAX_LABELS = 64
# A softmax costs more than the look-up of a cached answer. So a call takes at most this many, and
# each stands for the rows up to the next.
_MAX_SOFTMAXES = 4

_PROBABILITY_BOUNDS = np.array(
    [0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99]
)
_POSITIVE_BOUNDS = [0.1, 0.25, 0.5, 0.75, 1, 2, 3, 5, 10, 30, 100, 1e3, 1e4, 1e6]
_SCORE_BOUNDS = np.array([*(-bound for bound in reversed(_POSITIVE_BOUNDS)), 0, *_POSITIVE_BOUNDS])

# The scores of links count as an output of this name.
_LINKS = "(links)"

# These say how a row of outputs gives its labels, and its one number for the histogram.
_RAW = 0  # The row has no label, and the number is its only value.
_ONE_CLASS = 1  # The label is the largest column, and the number is that column's probability.
_YES_OR_NO = 2  # The label is 0 or 1, and the number is the probability of 1.
_ANY_CLASSES = 3  # Each likely column is a label, and the number is the highest probability.


class Distribution:
    """A `Distribution` counts the answers of one output or one link type."""

    def __init__(self, reader: ClassReader) -> None:
        self._width = math.prod(reader.shape)
        self._are_probabilities = reader.probabilities
        num_labels = self._width
        if not reader.has_classes:
            self._mode = _RAW
            num_labels = 0
        elif reader.gives_lists:
            self._mode = _ANY_CLASSES
        elif reader.is_one_number:
            self._mode = _YES_OR_NO
            num_labels = 2
        else:
            self._mode = _ONE_CLASS
        self._names = reader.classes or tuple(map(str, range(min(num_labels, _MAX_LABELS + 1))))
        self._label_counts = np.zeros(min(num_labels, _MAX_LABELS + 1), np.int64)
        self._bounds = _SCORE_BOUNDS if self._mode == _RAW else _PROBABILITY_BOUNDS
        # This holds the count of each bucket, then the count beyond the last, and then the sum.
        self._histogram = np.zeros(len(self._bounds) + 2)

    @property
    def is_raw(self) -> bool:
        return self._mode == _RAW

    def add(self, outputs: Array) -> None:
        """Count some served rows, and pass over any that is not finite."""
        if self._width == 1 or (self._width and not self.is_raw):
            rows = np.ascontiguousarray(outputs).reshape(len(outputs), self._width)
            counts = self._label_counts, self._bounds, self._histogram
            _count(rows, self._mode, self._are_probabilities, *counts)

    def labels(self) -> dict[str, int]:
        counts: dict[str, int] = {}
        for place, count in enumerate(self._label_counts.tolist()):
            name = self._names[place] if place < _MAX_LABELS else "other"
            counts[name] = counts.get(name, 0) + count
        return counts

    def histogram(self) -> dict[str, Any]:
        *counts, total = self._histogram.tolist()
        bounds = [*map(str, self._bounds.tolist()), "+Inf"]
        buckets = list(zip(bounds, np.cumsum(counts).tolist(), strict=True))
        return {"buckets": buckets, "sum_value": total}


class Distributions:
    """`Distributions` holds one model's counts. The event loop adds, and a scrape only reads."""

    def __init__(
        self, readers: dict[Head, ClassReader], score_shapes: dict[EdgeType, tuple[int, ...]]
    ) -> None:
        self.of_heads = {head: Distribution(reader) for head, reader in readers.items()}
        # A link's score is counted only if it is one number. The shape (0,) counts nothing.
        self.of_links = {
            edge_type: Distribution(ClassReader((1,) if not shape else (0,), (), "softmax", False))
            for edge_type, shape in score_shapes.items()
        }

    def listed(self) -> Iterator[tuple[str, str, Distribution]]:
        """Yield each distribution after its output's name and its type, as the metrics write it."""
        for head, distribution in self.of_heads.items():
            type_name = ",".join(head.store_key) if head.is_by_edge else head.store_key
            yield head.name, type_name, distribution
        for edge_type, distribution in self.of_links.items():
            yield _LINKS, ",".join(edge_type), distribution


def collect(by_model: Mapping[str, Distributions]) -> Iterator[Metric]:
    """Yield the metrics of every output, and those of the default model's first outputs."""
    every = []
    first: dict[str, Distribution] = {}
    for model, distributions in by_model.items():
        for output, type_name, distribution in distributions.listed():
            every.append(([model, output, type_name], distribution))
            if model == DEFAULT_MODEL:
                first.setdefault(type_name, distribution)
    yield from _families(
        "gnnserve_served", ["node_type"], ["type"], [([k], it) for k, it in first.items()]
    )
    keys = ["model", "output", "type"]
    yield from _families("gnnserve_model_served", keys, keys, every)


def _families(
    prefix: str,
    class_keys: list[str],
    score_keys: list[str],
    series: list[tuple[list[str], Distribution]],
) -> list[Metric]:
    labels = CounterMetricFamily(
        f"{prefix}_labels", "Labels in served answers.", labels=[*class_keys, "label"]
    )
    probabilities = HistogramMetricFamily(
        f"{prefix}_probability", "Probabilities in served answers.", labels=class_keys
    )
    scores = HistogramMetricFamily(
        f"{prefix}_score", "Served answers that are one raw number.", labels=score_keys
    )
    for values, distribution in series:
        for label, count in distribution.labels().items():
            labels.add_metric([*values, label], count)
        family = scores if distribution.is_raw else probabilities
        family.add_metric(values, **distribution.histogram())
    return [labels, probabilities, scores]


@compiled_for(
    "f4[:, ::1], i8, b1, i8[::1], f8[::1], f8[::1]", "f8[:, ::1], i8, b1, i8[::1], f8[::1], f8[::1]"
)
@brief_kernel
def _count(
    rows: Array, mode: int, are_probabilities: bool, labels: Array, bounds: Array, histogram: Array
) -> None:
    even_odds = 0.5 if are_probabilities else 0.0
    last_label = len(labels) - 1
    needs_softmax = mode == _ONE_CLASS and not are_probabilities
    rows_per_sample = math.ceil(len(rows) / _MAX_SOFTMAXES) if needs_softmax else 1
    num_counted = 0
    for row in rows:
        best = _best_column(row)
        if best < 0:
            continue
        if mode == _ONE_CLASS:
            labels[min(best, last_label)] += 1
        elif mode == _YES_OR_NO:
            labels[int(row[best] > even_odds)] += 1
        elif mode == _ANY_CLASSES:
            for column, value in enumerate(row):
                labels[min(column, last_label)] += value > even_odds

        if num_counted % rows_per_sample == 0:
            number = float(row[best])
            if needs_softmax:
                number = 1 / _sum_of_exponentials(row, number)
            elif mode != _RAW and not are_probabilities:
                number = 1 / (1 + math.exp(-number))
            bucket = np.searchsorted(bounds, number)
        histogram[bucket] += 1
        histogram[-1] += number
        num_counted += 1


@brief_kernel
def _best_column(row: Array) -> int:
    """Return the column of the largest value, or -1 if any value is not finite."""
    best, largest, is_finite = 0, row[0], True
    for column in range(len(row)):
        value = row[column]
        is_finite &= math.isfinite(value)
        best = column if value > largest else best
        largest = max(largest, value)
    return best if is_finite else -1


@brief_kernel
def _sum_of_exponentials(row: Array, shift: float) -> float:
    total = 0.0
    for value in row:
        total += math.exp(value - shift)
    return total
