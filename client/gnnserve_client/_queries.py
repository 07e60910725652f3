"""This module holds the queries that a client can make: node outputs, link scores and top links.

Each query checks its arguments, builds its request messages, and builds its result.
"""

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, ClassVar, TypeAlias

import numpy as np

from gnnserve_client._arguments import (
    EdgeTypeName,
    checked_ids,
    checked_node_type,
    edge_type_message,
)
from gnnserve_client._errors import InvalidRequestError
from gnnserve_client._flows import Call
from gnnserve_client._prediction import OutputSpec, Prediction
from gnnserve_client._scores import LinkScores, TopLinks
from gnnserve_client.wire import pb
from gnnserve_client.wire.ids import NodeIds, encode_ids

# This is a client's cache of output specs, which give an output's shape and class names. It maps a
# node type to (model version, spec). Each request names the cached model version, and the server
# sends the spec again only if it now serves a different version.
Specs: TypeAlias = dict[str, tuple[str, OutputSpec]]


class Query(ABC):
    """A `Query` asks about a list of items, such as nodes or pairs of nodes.

    Any slice of the items can be sent as a request of its own, so a large query can be split.

    Attributes:
        _method: This is the name of the RPC that answers the query.
        _columns: These lists of ids are equally long, and an item is one id from each. For
            example, a query for links has a column of sources and a column of targets.
        _ids_per_item: The server limits the number of ids in one RPC, and each item counts as this
            many ids. A node counts as 1, a pair as 2, and a source of `top_links` as `k`.
        _shared: These lists of ids are never split, so each of the query's requests carries them in
            full. The candidates of `top_links` are an example.
    """

    _method: ClassVar[str]
    _columns: tuple[NodeIds, ...]
    _ids_per_item: int
    _shared: tuple[NodeIds, ...] = ()

    @abstractmethod
    def _request(self, columns: Sequence[NodeIds], allow_missing: bool, specs: Specs) -> Any:
        """Build the request message for the items in `columns`, which are slices of `_columns`."""

    @abstractmethod
    def _result(self, chunks: Sequence[Any], call: Call, specs: Specs) -> Any:
        """Join the responses to this query's requests into its result, and update `specs`."""


class Nodes(Query):
    """This query asks `predict_many` for the outputs of some nodes.

    `ids` and `node_type` mean the same as in `Client.predict`.
    """

    _method = "Predict"
    _ids_per_item = 1

    def __init__(self, ids: Iterable[Any], node_type: str | None = None) -> None:
        self._columns = (checked_ids(ids),)
        self._node_type = checked_node_type(node_type)

    def _request(self, columns: Sequence[NodeIds], allow_missing: bool, specs: Specs) -> Any:
        known_version, _ = specs.get(self._node_type, (None, None))
        request = pb.PredictRequest(
            node_type=self._node_type,
            allow_missing=allow_missing,
            raw_outputs=True,
            known_model_version=known_version,
        )
        encode_ids(columns[0], request.ids)
        return request

    def _result(self, chunks: Sequence[Any], call: Call, specs: Specs) -> Prediction:
        first = chunks[0]
        if first.HasField("output_spec") or self._node_type not in specs:
            specs[self._node_type] = first.model_version, OutputSpec._of(first.output_spec)
        _, spec = specs[self._node_type]
        return Prediction(self._columns[0], chunks, spec, call)


class Links(Query):
    """This query asks `predict_many` for the scores of some pairs of nodes.

    `pairs` and `edge_type` mean the same as in `Client.score_links`.
    """

    _method = "ScoreLinks"
    _ids_per_item = 2

    def __init__(self, pairs: Iterable[Any], edge_type: EdgeTypeName = None) -> None:
        self._columns = tuple(map(checked_ids, _sources_and_targets(pairs)))
        self._edge_type = edge_type_message(edge_type)

    def _request(self, columns: Sequence[NodeIds], allow_missing: bool, specs: Specs) -> Any:
        request = pb.ScoreLinksRequest(
            edge_type=self._edge_type, allow_missing=allow_missing, raw_outputs=True
        )
        encode_ids(columns[0], request.sources)
        encode_ids(columns[1], request.targets)
        return request

    def _result(self, chunks: Sequence[Any], call: Call, specs: Specs) -> LinkScores:
        return LinkScores(self._columns, chunks, call)


class TopQuery(Query):
    """This query asks for the best-scoring destinations of each source node.

    The arguments mean the same as in `Client.top_links`.
    """

    _method = "TopLinks"

    def __init__(
        self,
        ids: Iterable[Any],
        k: int,
        edge_type: EdgeTypeName,
        candidates: Iterable[Any] | None,
        exclude_existing: bool,
        exclude_self: bool,
    ) -> None:
        if isinstance(k, bool) or not isinstance(k, Integral) or k < 1:
            raise InvalidRequestError(f"k must be a whole number from 1 up, not {k!r}")
        self._columns = (checked_ids(ids),)
        self._ids_per_item = int(k)
        self._template: pb.TopLinksRequest = pb.TopLinksRequest(
            k=min(int(k), 2**32 - 1),
            edge_type=edge_type_message(edge_type),
            include_existing=not exclude_existing,
            exclude_self=bool(exclude_self),
            raw_outputs=True,
        )
        if candidates is not None:
            self._shared = (checked_ids(candidates),)
            # The field is marked as set even for an empty list, because unset means "all nodes".
            self._template.candidates.SetInParent()
            encode_ids(self._shared[0], self._template.candidates)

    def _request(self, columns: Sequence[NodeIds], allow_missing: bool, specs: Specs) -> Any:
        request = pb.TopLinksRequest()
        request.CopyFrom(self._template)
        encode_ids(columns[0], request.sources)
        return request

    def _result(self, chunks: Sequence[Any], call: Call, specs: Specs) -> TopLinks:
        return TopLinks(chunks, call)


def _sources_and_targets(pairs: Any) -> Sequence[Any]:
    """Split a list, an array or a tensor of pairs into its sources and its targets."""
    if hasattr(pairs, "shape"):
        array = np.asarray(pairs.detach().cpu() if hasattr(pairs, "detach") else pairs)
        if array.shape[1:] != (2,) and array.size:
            message = f"pairs must have shape [n, 2], not {list(array.shape)}"
            if array.ndim == 2 and len(array) == 2:
                message += ": transpose an edge_index"
            raise InvalidRequestError(message)
        return list(array.reshape(-1, 2).T)
    listed = list(pairs) if isinstance(pairs, Iterable) else [pairs]
    for pair in listed:
        if isinstance(pair, str | bytes | Mapping | set) or not _has_length(pair, 2):
            found = reprlib.repr(pair)
            raise InvalidRequestError(f"pairs must be a list such as [(7, 3)], but one is {found}")
    return list(zip(*listed, strict=True)) or [[], []]


def _has_length(value: Any, length: int) -> bool:
    try:
        return len(value) == length
    except TypeError:
        return False
