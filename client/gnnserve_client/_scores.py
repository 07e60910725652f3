"""The results of `score_links` and `top_links`."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gnnserve_client._flows import Call
from gnnserve_client._result import Result, joined
from gnnserve_client.wire import pb
from gnnserve_client.wire.ids import NodeIds, as_list, decode_ids


class LinkScores(Result):
    """The scores of some pairs, in the order asked.

    Attributes:
        scores: A number for each pair, or a row if the decoder gives several, exactly as it returns
            them. A pair with an unknown id has NaN.
    """

    def __init__(
        self, ends: Sequence[NodeIds], chunks: Sequence[pb.ScoreLinksResponse], call: Call
    ) -> None:
        super().__init__(chunks, call)
        self.scores: NDArray[Any] = joined([chunk.scores for chunk in chunks])
        self._ends = ends

    def __len__(self) -> int:
        return len(self.scores)

    def __repr__(self) -> str:
        return f"LinkScores(shape={self.scores.shape}, model_version={self.model_version!r})"

    @cached_property
    def pairs(self) -> list[tuple[Any, Any]]:
        """The pairs that were asked for."""
        return list(zip(*map(as_list, self._ends), strict=True))

    @cached_property
    def found(self) -> NDArray[np.bool_]:
        """Whether both ends are in the graph. All true unless the call had `missing="nan"`."""
        found, start = np.ones(len(self), dtype=np.bool_), 0
        for chunk in self._chunks:
            count = chunk.scores.shape[0]
            found[start:][[at % count for at in chunk.missing_positions]] = False
            start += count
        return found


class TopLinks(Result):
    """The best destinations of some sources, best first, with the sources in the order asked.

    Attributes:
        ids: For each source, a list of `k` ids, or of fewer if it ran out of candidates.
        scores: Their scores, with a row for each source. NaN fills out a row that has fewer.
    """

    def __init__(self, chunks: Sequence[pb.TopLinksResponse], call: Call) -> None:
        super().__init__(chunks, call)
        self.scores: NDArray[Any] = joined([chunk.scores for chunk in chunks])
        self.ids: list[list[Any]] = []
        for chunk in chunks:
            ids, bounds = as_list(decode_ids(chunk.ids)), accumulate(chunk.counts, initial=0)
            self.ids += [ids[start:stop] for start, stop in pairwise(bounds)]

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"TopLinks(shape={self.scores.shape}, model_version={self.model_version!r})"
