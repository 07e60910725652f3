"""This module holds what the results of all queries share."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gnnserve_client._errors import GnnServeError
from gnnserve_client._flows import Call
from gnnserve_client._timing import Timing
from gnnserve_client.wire import pb
from gnnserve_client.wire.tensors import decode_tensor


class Result:
    """A `Result` answers one query. It is built from the server's responses, or *chunks*.

    Attributes:
        graph_version: The whole result was computed on this version of the graph.
        model_version: This is a content hash of the model that computed the result.
        request_id: This id names the call in the server's log.
    """

    def __init__(self, chunks: Sequence[Any], call: Call) -> None:
        self.graph_version: int = chunks[0].graph_version
        self.model_version: str = chunks[0].model_version
        self.request_id = call.request_id
        self._chunks = chunks
        self._seconds = call.seconds

    @cached_property
    def timing(self) -> Timing:
        """Return the call's round-trip time, and the server's time in each stage of the call."""
        return Timing._of(self._seconds, [chunk.timing for chunk in self._chunks])


def joined(tensors: Sequence[pb.Tensor]) -> NDArray[Any]:
    """Decode the tensors of a result's chunks, and concatenate their rows into one array."""
    try:
        parts = list(map(decode_tensor, tensors))
    except ValueError as error:
        raise GnnServeError(f"the server's answer is malformed: {error}") from None
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
