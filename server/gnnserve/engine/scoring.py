"""Scores given pairs: on the event loop if that is one product each, and else on the device."""

from functools import partial

import numpy as np
import torch

from gnnserve.engine.engine import Answer, Engine
from gnnserve.engine.worker import Turns
from gnnserve.graph.kernels import Array, Indices
from gnnserve.metrics import Timings
from gnnserve.model.links import COSINE_EPSILON, score
from gnnserve.model.signature import Link

_TURN_PAIRS = 8192  # through the model's own decoder, in one turn


class Scoring:
    """Making one reads the ends' fresh outputs and queues the rest. A batch computes each once."""

    def __init__(
        self,
        engine: Engine,
        link: Link,
        rows: tuple[Indices, Indices],
        deadline: float,
        timings: Timings,
    ) -> None:
        """Row -1 stands for an unknown id, whose pairs score NaN. Raises RequestError."""
        self._engine, self._link, self._deadline, self._tally = engine, link, deadline, timings
        self._found = np.flatnonzero((rows[0] >= 0) & (rows[1] >= 0))
        self._ends: list[Answer] = []
        with engine.together():
            try:
                for node_type, each in zip(link.edge_type[::2], rows, strict=True):
                    self._ends.append(engine.begin(node_type, each[self._found], deadline, timings))
            except BaseException:
                self._abandon()
                raise
        self._count = len(rows[0])
        self.graph_version = self._ends[0].graph_version
        self.pending = bool(link.form) or any(end.pending for end in self._ends)

    async def scores(self) -> Array:
        """It suspends only if `pending`."""
        engine, timings = self._engine, self._tally
        try:
            for end in self._ends:
                if end.pending:
                    await engine.finish(end.pending, timings)
        finally:
            self._abandon()
        z_src, z_dst = (end.outputs for end in self._ends)
        scores = np.full((self._count, *engine.score_shapes[self._link]), np.nan, z_src.dtype)
        if len(z_src) and self._link.form:
            size, decode = min(len(z_src) / _TURN_PAIRS, 1), partial(self._decode, z_src, z_dst)
            scores[self._found] = await engine.run(decode, size, self._deadline, timings)
        elif len(z_src):
            scores[self._found] = _products(z_src, z_dst, self._link.decoder == "cosine")
            timings.lap("score")
        return scores

    def _decode(self, z_src: Array, z_dst: Array, timings: Timings) -> Turns[Array]:
        model, device, parts = self._engine.servable.bound.model, self._engine.device, []
        for start in range(0, len(z_src), _TURN_PAIRS):
            if start:
                yield
            a, b = (
                torch.from_numpy(z[start : start + _TURN_PAIRS]).to(device) for z in (z_src, z_dst)
            )
            index = torch.arange(len(a), device=device).repeat(2, 1)
            parts.append(score(model, self._link, a, b, index).cpu().numpy())
            timings.lap("score")
        return np.concatenate(parts)

    def _abandon(self) -> None:
        """Leave nothing in the queue, and no error uncollected."""
        for waiting in (end.pending.done for end in self._ends if end.pending):
            if not waiting.cancel() and not waiting.cancelled():
                waiting.exception()


def _products(z_src: Array, z_dst: Array, cosine: bool) -> Array:
    def dot(a: Array, b: Array) -> Array:
        products: Array = np.einsum("ij,ij->i", a.reshape(len(a), -1), b.reshape(len(b), -1))
        return products

    scores = dot(z_src, z_dst)
    for z in (z_src, z_dst) if cosine else ():
        scores /= np.maximum(np.sqrt(dot(z, z)), COSINE_EPSILON)
    return scores
