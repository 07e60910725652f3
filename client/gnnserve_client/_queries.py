"""This module holds the queries that a client can make: about nodes, edges and links.

Each query checks its arguments, builds its request messages, and builds its result.
"""

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gnnserve_client._arguments import (
    EdgeTypeName,
    checked_count,
    checked_ids,
    checked_keys,
    checked_name,
    checked_node_type,
    checked_rows,
    edge_type_message,
)
from gnnserve_client._errors import InvalidRequestError
from gnnserve_client._flows import Call
from gnnserve_client._prediction import OutputSpec, Prediction
from gnnserve_client._scores import LinkScores, TopLinks
from gnnserve_client.wire import pb
from gnnserve_client.wire.ids import NodeIds, encode_ids

# This is a client's cache of output specs, which give an output's shape and class names. It maps
# (model, node type, output) to (model version, spec). Each request names the cached model version,
# and the server sends the spec again only if it now serves a different version.
Specs: TypeAlias = dict[tuple[str, str, str], tuple[str, OutputSpec]]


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
        _skips_missing: If true, an unknown id is no error, whatever the call's options say.
        _attributes: These arrays for a link's decoder have a row for each item.
    """

    _method: ClassVar[str]
    _columns: tuple[NodeIds, ...]
    _ids_per_item: int
    _shared: tuple[NodeIds, ...] = ()
    _skips_missing = False
    _attributes: Mapping[str, NDArray[Any]] = MappingProxyType({})

    @abstractmethod
    def _request(
        self, columns: Sequence[NodeIds], allow_missing: bool, model: str, specs: Specs
    ) -> Any:
        """Build the request message for the items in `columns`, which are slices of `_columns`."""

    @abstractmethod
    def _result(self, chunks: Sequence[Any], call: Call, model: str, specs: Specs) -> Any:
        """Join the responses to this query's requests into its result, and update `specs`."""


class Nodes(Query):
    """This query asks `predict_many` for the outputs of some nodes.

    The arguments mean the same as in `Client.predict`.
    """

    _method = "Predict"
    _ids_per_item = 1

    def __init__(
        self, ids: Iterable[Any], node_type: str | None = None, *, output: str | None = None
    ) -> None:
        self._columns = (checked_ids(ids),)
        self._node_type = checked_node_type(node_type)
        self._output = checked_name("output", output)

    def _request(
        self, columns: Sequence[NodeIds], allow_missing: bool, model: str, specs: Specs
    ) -> Any:
        known_version, _ = specs.get((model, self._node_type, self._output), (None, None))
        request = pb.PredictRequest(
            node_type=self._node_type,
            allow_missing=allow_missing,
            raw_outputs=True,
            known_model_version=known_version,
        )
        if self._output:
            request.output = self._output
        encode_ids(columns[0], request.ids)
        return request

    def _result(self, chunks: Sequence[Any], call: Call, model: str, specs: Specs) -> Prediction:
        first = chunks[0]
        key = model, self._node_type, self._output
        if first.HasField("output_spec") or key not in specs:
            specs[key] = first.model_version, OutputSpec._of(first.output_spec)
        _, spec = specs[key]
        return Prediction(self._columns[0], chunks, spec, call)


class EdgesQuery(Query):
    """This query asks for the outputs of some edges, as `Client.predict_edges` describes."""

    _method = "PredictEdges"
    _ids_per_item = 1

    def __init__(self, keys: Iterable[Any], edge_type: EdgeTypeName, output: str | None) -> None:
        self._columns = (checked_keys(keys),)
        self._edge_type = edge_type_message(edge_type)
        self._output = checked_name("output", output)

    def _request(
        self, columns: Sequence[NodeIds], allow_missing: bool, model: str, specs: Specs
    ) -> Any:
        request = pb.PredictEdgesRequest(
            edge_type=self._edge_type,
            output=self._output,
            allow_missing=allow_missing,
            raw_outputs=True,
        )
        encode_ids(columns[0], request.keys)
        return request

    def _result(self, chunks: Sequence[Any], call: Call, model: str, specs: Specs) -> Prediction:
        return Prediction(self._columns[0], chunks, OutputSpec._of(chunks[0].output_spec), call)


class Links(Query):
    """This query asks `predict_many` for the scores of some pairs of nodes.

    The arguments mean the same as in `Client.score_links`.
    """

    _method = "ScoreLinks"
    _ids_per_item = 2

    def __init__(
        self,
        pairs: Iterable[Any],
        edge_type: EdgeTypeName = None,
        *,
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        self._columns = tuple(map(checked_ids, _sources_and_targets(pairs)))
        self._attributes = checked_rows(attributes, len(self._columns[0]), "pairs")
        self._edge_type = edge_type_message(edge_type)

    def _request(
        self, columns: Sequence[NodeIds], allow_missing: bool, model: str, specs: Specs
    ) -> Any:
        request = pb.ScoreLinksRequest(
            edge_type=self._edge_type, allow_missing=allow_missing, raw_outputs=True
        )
        encode_ids(columns[0], request.sources)
        encode_ids(columns[1], request.targets)
        return request

    def _result(self, chunks: Sequence[Any], call: Call, model: str, specs: Specs) -> LinkScores:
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
        exclude: Iterable[Any] | None,
        attributes: Mapping[str, Any] | None,
        missing: str,
    ) -> None:
        if missing not in ("raise", "skip"):
            raise InvalidRequestError(f"missing must be 'raise' or 'skip', not {missing!r}")
        self._skips_missing = missing == "skip"
        self._columns = (checked_ids(ids),)
        self._ids_per_item = checked_count("k", k, 1)
        self._attributes = checked_rows(attributes, len(self._columns[0]), "sources")
        self._template: pb.TopLinksRequest = pb.TopLinksRequest(
            k=self._ids_per_item,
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
        if exclude is not None:
            self._shared += (checked_ids(exclude),)
            encode_ids(self._shared[-1], self._template.exclude)

    def _request(
        self, columns: Sequence[NodeIds], allow_missing: bool, model: str, specs: Specs
    ) -> Any:
        request = pb.TopLinksRequest()
        request.CopyFrom(self._template)
        request.allow_missing = self._skips_missing
        encode_ids(columns[0], request.sources)
        return request

    def _result(self, chunks: Sequence[Any], call: Call, model: str, specs: Specs) -> TopLinks:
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
