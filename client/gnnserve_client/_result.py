"""What the results of all questions share."""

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
    """An answer, which may have come in several responses.

    Attributes:
        graph_version: The version of the graph that all of it was computed on.
        model_version: A content hash of the model that computed it.
        request_id: The call's id, as the server's log gives it.
    """

    def __init__(self, chunks: Sequence[Any], call: Call) -> None:
        self.graph_version: int = chunks[0].graph_version
        self.model_version: str = chunks[0].model_version
        self.request_id = call.request_id
        self._chunks, self._seconds = chunks, call.seconds

    @cached_property
    def timing(self) -> Timing:
        """The round trip and the server's stage times."""
        return Timing._of(self._seconds, [chunk.timing for chunk in self._chunks])


def joined(tensors: Sequence[pb.Tensor]) -> NDArray[Any]:
    try:
        parts = list(map(decode_tensor, tensors))
    except ValueError as error:
        raise GnnServeError(f"the server's answer is malformed: {error}") from None
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
