"""This module scores pairs of nodes from their outputs, which are called z, as in PyG.

A dot product or a cosine is taken on the event loop. A model's own decoder runs on its device.
"""

from functools import partial

import numpy as np
import torch

from gnnserve.engine.jobs import Read, Slices, StaleRows
from gnnserve.engine.served_model import ServedModel
from gnnserve.graph.kernels import Array, Indices
from gnnserve.metrics import Timings
from gnnserve.model.link import Link
from gnnserve.model.links import COSINE_EPSILON, as_tensors, link_rows, score

# A model's own decoder scores at most this many pairs at a time. Other calls may run in between.
_SLICE_PAIRS = 8192


class Scoring:
    """A `Scoring` scores one query's pairs. Call `start`, and then await `scores`."""

    def __init__(
        self, model: ServedModel, read: Read, link: Link, attributes: dict[str, Array]
    ) -> None:
        self._attributes = attributes
        self._model = model
        self._read = read
        self._link = link
        self._outputs: list[Array] = []  # These are the sources' outputs, and then the targets'.
        self.waiters: list[StaleRows] = []

    @property
    def needs_engine(self) -> bool:
        return bool(self._link.form or self.waiters)

    def start(self, sources: Indices, targets: Indices) -> None:
        """Look up the outputs of the sources and the targets, and queue any that are stale.

        The stale rows of both are queued together, so that they can share a batch.

        Row -1 stands for an unknown id, and a pair that has one scores NaN.

        Raises:
            RequestError: The server is overloaded.
        """
        self._num_pairs = len(sources)
        self._known = np.flatnonzero((sources >= 0) & (targets >= 0))
        source_type, _, target_type = self._link.edge_type
        with self._model.in_one_batch():
            try:
                self._start_end(source_type, sources[self._known])
                self._start_end(target_type, targets[self._known])
            except BaseException:
                self._abandon()
                raise

    async def scores(self) -> Array:
        """Return each pair's score. Unless `needs_engine` is True, this never has to wait."""
        model = self._model
        try:
            for waiter in self.waiters:
                await model.wait_for(self._read, waiter)
        finally:
            self._abandon()
        z_src, z_dst = self._outputs
        scores = np.full((self._num_pairs, *model.score_shapes[self._link]), np.nan, z_src.dtype)
        if not len(self._known):
            return scores
        if self._link.form:
            slice_size = min(len(z_src) / _SLICE_PAIRS, 1)
            decode = partial(self._decode, z_src, z_dst)
            scores[self._known] = await model.run(self._read, decode, slice_size)
        else:
            source_type, _, target_type = self._link.edge_type
            z_src = link_rows(model.servable.bound.model, source_type, z_src)
            z_dst = link_rows(model.servable.bound.model, target_type, z_dst)
            scores[self._known] = _similarities(z_src, z_dst, self._link.decoder == "cosine")
            self._read.timings.lap("score")
        return scores

    def _start_end(self, node_type: str, rows: Indices) -> None:
        lookup = self._model.executor.look_up(self._read.view, node_type, rows)
        self._outputs.append(lookup.outputs)
        if waiter := self._model.queue_stale(self._read, node_type, rows, lookup):
            self.waiters.append(waiter)

    def _decode(self, z_src: Array, z_dst: Array, timings: Timings) -> Slices[Array]:
        model = self._model.servable.bound.model
        device = self._model.device
        parts = []
        for start in range(0, len(z_src), _SLICE_PAIRS):
            if start:
                yield
            sources = torch.from_numpy(z_src[start : start + _SLICE_PAIRS]).to(device)
            targets = torch.from_numpy(z_dst[start : start + _SLICE_PAIRS]).to(device)
            index = torch.arange(len(sources), device=device).repeat(2, 1)
            pairs = self._known[start : start + _SLICE_PAIRS]
            attributes = as_tensors(self._attributes, pairs, device)
            scores = score(model, self._link, sources, targets, index, attributes)
            parts.append(scores.cpu().numpy())
            timings.lap("score")
        return np.concatenate(parts)

    def _abandon(self) -> None:
        """Remove this query's rows from the queue, if any are still waiting."""
        for waiter in self.waiters:
            waiter.done.cancel()


def _similarities(z_src: Array, z_dst: Array, is_cosine: bool) -> Array:
    scores = _dot(z_src, z_dst)
    if is_cosine:
        for z in (z_src, z_dst):
            scores /= np.maximum(np.sqrt(_dot(z, z)), COSINE_EPSILON)
    return scores


def _dot(first: Array, second: Array) -> Array:
    count = len(first)
    products: Array = np.einsum("ij,ij->i", first.reshape(count, -1), second.reshape(count, -1))
    return products
