"""This module holds the results of `score_links` and `top_links`."""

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
    """A `LinkScores` holds the scores of some pairs of nodes, in the order asked.

    Attributes:
        scores: This array has a number for each pair, or a row if the decoder gives several,
            exactly as the decoder returns them. A pair with an unknown id has NaN.
    """

    def __init__(
        self, columns: Sequence[NodeIds], chunks: Sequence[pb.ScoreLinksResponse], call: Call
    ) -> None:
        super().__init__(chunks, call)
        self.scores: NDArray[Any] = joined([chunk.scores for chunk in chunks])
        self._sources, self._targets = columns

    def __len__(self) -> int:
        return len(self.scores)

    def __repr__(self) -> str:
        return f"LinkScores(shape={self.scores.shape}, model_version={self.model_version!r})"

    @cached_property
    def pairs(self) -> list[tuple[Any, Any]]:
        """Return the (source, target) pairs that were asked for."""
        return list(zip(as_list(self._sources), as_list(self._targets), strict=True))

    @cached_property
    def found(self) -> NDArray[np.bool_]:
        """Return whether both nodes of each pair are in the graph.

        Every entry is true unless the call had `missing="nan"`.
        """
        found = np.ones(len(self), dtype=np.bool_)
        start = 0
        for chunk in self._chunks:
            count = chunk.scores.shape[0]
            # The server numbers a response's ids with all the sources first, and then all the
            # targets. So positions i and `count` + i both belong to pair i.
            missing_pairs = [position % count for position in chunk.missing_positions]
            found[start:][missing_pairs] = False
            start += count
        return found


class TopLinks(Result):
    """A `TopLinks` holds each source's best destinations, with the sources in the order asked.

    Attributes:
        ids: Each source has a list of `k` destination ids, best first. The list is shorter if the
            source has too few candidates.
        scores: This array has a row for each source, with the scores of its destinations. NaN pads
            the row of a source with a shorter list.
        found: This says whether each source is in the graph. One that is not has an empty list.
    """

    def __init__(self, chunks: Sequence[pb.TopLinksResponse], call: Call) -> None:
        super().__init__(chunks, call)
        self.scores: NDArray[Any] = joined([chunk.scores for chunk in chunks])
        self.ids: list[list[Any]] = []
        self.found: NDArray[np.bool_] = np.ones(len(self.scores), np.bool_)
        for chunk in chunks:
            self.found[len(self.ids) :][chunk.missing_positions[:]] = False
            ids = as_list(decode_ids(chunk.ids))
            bounds = accumulate(chunk.counts, initial=0)
            self.ids += [ids[start:stop] for start, stop in pairwise(bounds)]

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"TopLinks(shape={self.scores.shape}, model_version={self.model_version!r})"
