"""This module holds the blocking client.

The methods hold no logic of their own. Each gets a generator from `_core`, which yields the RPCs
that the method needs. A `ThreadSender` then makes those RPCs.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, Self

from gnnserve_client._arguments import Asked, EdgeTypeName, EventOffsets
from gnnserve_client._base_client import LONG_SECONDS, BaseClient
from gnnserve_client._change import Change
from gnnserve_client._comparison import Comparison, compare_request
from gnnserve_client._core import Cursor
from gnnserve_client._description import Description
from gnnserve_client._prediction import Prediction
from gnnserve_client._queries import EdgesQuery, Links, Nodes, TopQuery
from gnnserve_client._scores import LinkScores, TopLinks
from gnnserve_client._seeing import (
    Edges,
    Explanation,
    NodeRecords,
    edges_request,
    explain_request,
    nodes_request,
)
from gnnserve_client._senders import ThreadSender
from gnnserve_client._streams import Stream


class Client(BaseClient):
    """A `Client` makes blocking calls to a gnnserve server.

    Threads may share a client, but each process must make its own.
    """

    _sender_type = ThreadSender
    _sender: ThreadSender

    def predict(
        self,
        ids: Iterable[Any],
        node_type: str | None = None,
        *,
        missing: Literal["raise", "nan"] = "raise",
        assuming: Change | None = None,
        min_version: int | None = None,
        output: str | None = None,
        model: str | None = None,
        timeout: float | None = None,
    ) -> Prediction:
        """Get the model's output for each node.

        Args:
            ids: Give any number of node ids, as a list, a NumPy array or a torch tensor. An id
                may repeat.
            node_type: This is the nodes' type. It may be left out when only one type has outputs.
            missing: With "nan", an unknown id gets a row of NaN, and False in `.found`.
            assuming: The server answers as if this change had been made, and stores nothing.
            min_version: The answer comes from this version of the graph or a later one. `update`
                returns such a version. If the servers are replicas, the client also asks for a
                version that includes its own updates. Pass 0 to turn that off.
            output: This names the output, if the model was packed with `outputs`. By default it is
                the first.
            model: This names the model that answers. The default is "default".
            timeout: The call may take this many seconds. The default is the client's timeout.

        Raises:
            UnknownNodeError: An id is not in the graph. The error's `ids` lists the unknown ids.
            InvalidRequestError: An id is of the wrong kind, `assuming` is not a valid change, or
                the call cannot be answered within the server's limits.
            OverloadedError, UnavailableError, DeadlineExceededError: No answer came in time.
        """
        nodes = Nodes(ids, node_type, output=output)
        options = self._core.read_options(missing, assuming, min_version, model)
        return self._sender.run(self._core.predict(nodes, options, timeout))

    def predict_edges(
        self,
        keys: Iterable[Any],
        edge_type: EdgeTypeName = None,
        *,
        missing: Literal["raise", "nan"] = "raise",
        assuming: Change | None = None,
        min_version: int | None = None,
        output: str | None = None,
        model: str | None = None,
        timeout: float | None = None,
    ) -> Prediction:
        """Get the output for each edge, from a model that gives a row for each edge.

        The keywords work as in `predict`. To ask about an edge that is not stored, add it with a
        key in `assuming`.

        Args:
            keys: Give any number of edge keys. If an edge shares its key with its way back, the key
                stands for the one that was added first.
            edge_type: Name it as for `score_links`. It may be left out if only one has outputs.

        Raises:
            UnknownNodeError: No edge has one of the keys. The error's `ids` lists those keys.
            GnnServeError: The call also fails in the same ways as `predict`.
        """
        edges = EdgesQuery(keys, edge_type, output)
        options = self._core.read_options(missing, assuming, min_version, model)
        return self._sender.run(self._core.predict_edges(edges, options, timeout))

    def score_links(
        self,
        pairs: Iterable[Any],
        edge_type: EdgeTypeName = None,
        *,
        missing: Literal["raise", "nan"] = "raise",
        assuming: Change | None = None,
        min_version: int | None = None,
        attributes: Mapping[str, Any] | None = None,
        model: str | None = None,
        timeout: float | None = None,
    ) -> LinkScores:
        """Score pairs of nodes, with the decoder that was given to `gnnserve.pack` as `links`.

        `assuming`, `min_version`, `model` and `timeout` work as in `predict`.

        Args:
            pairs: Give any number of (source, target) ids, or an array of shape [pairs, 2].
            edge_type: Name the pairs' type as (source, relation, target). A shorter name, such as
                "buys" or ("user", "item"), is enough if it matches only one of the types that the
                server scores. Leave the argument out if the server scores only one type.
            missing: With "nan", a pair with an unknown id scores NaN, and has False in `.found`.
            attributes: The decoder's parameters of these names get these values, which have a row
                for each pair. A single number stands for the same value in every row.

        Raises:
            GnnServeError: The call fails in the same ways as `predict`.
        """
        links = Links(pairs, edge_type, attributes=attributes)
        options = self._core.read_options(missing, assuming, min_version, model)
        return self._sender.run(self._core.score_links(links, options, timeout))

    def top_links(
        self,
        ids: Iterable[Any],
        k: int,
        edge_type: EdgeTypeName = None,
        candidates: Iterable[Any] | None = None,
        exclude_existing: bool = True,
        *,
        exclude_self: bool = False,
        assuming: Change | None = None,
        min_version: int | None = None,
        exclude: Iterable[Any] | None = None,
        missing: Literal["raise", "skip"] = "raise",
        attributes: Mapping[str, Any] | None = None,
        model: str | None = None,
        timeout: float | None = None,
    ) -> TopLinks:
        """Get each source's `k` best-scoring destinations, by scoring every candidate.

        `assuming`, `min_version`, `model` and `timeout` work as in `predict`.

        Args:
            ids: These are the ids of the source nodes.
            edge_type: Name the type of link in the same way as for `score_links`.
            candidates: The destinations are chosen among these ids. By default, every node of the
                destination type is a candidate.
            exclude_existing: If true, a source is not offered a destination to which it already
                has an edge of this type.
            exclude_self: If true, a source is not offered as its own destination. This matters
                only where sources and destinations are of one node type.
            exclude: No source is offered any of these ids. An unknown id is ignored.
            missing: With "skip", an unknown candidate is passed over, and an unknown source gets an
                empty list and False in `.found`.
            attributes: Give these as for `score_links`, but with a row for each source.

        Raises:
            GnnServeError: The call fails in the same ways as `predict`.
        """
        query = TopQuery(
            ids,
            k,
            edge_type,
            candidates,
            exclude_existing,
            exclude_self,
            exclude,
            attributes,
            missing,
        )
        options = self._core.read_options("raise", assuming, min_version, model)
        return self._sender.run(self._core.top_links(query, options, timeout))

    def predict_many(
        self,
        queries: Iterable[Nodes | Links],
        *,
        missing: Literal["raise", "nan"] = "raise",
        assuming: Change | None = None,
        min_version: int | None = None,
        model: str | None = None,
        timeout: float | None = None,
    ) -> list[Any]:
        """Answer several queries in one round trip, all from one version of the graph and model.

        The keyword arguments work as in `predict`, and apply to every query.

        Returns:
            The list has a `Prediction` for each `Nodes` and a `LinkScores` for each `Links`, in
            the order of the queries.

        Raises:
            GnnServeError: A query failed. The error is that of the first query to fail, and is one
                of the errors that `predict` raises.
        """
        options = self._core.read_options(missing, assuming, min_version, model)
        return self._sender.run(self._core.predict_many(queries, options, timeout))

    def predict_all(
        self,
        node_type: str | None = None,
        *,
        output: str | None = None,
        model: str | None = None,
        timeout: float | None = None,
    ) -> Iterator[Prediction]:
        """Get every node's output, a page at a time. `timeout` applies to each page.

        Raises:
            GnnServeError: A page fails in the same ways as `predict`.
        """
        asked = Asked.of(node_type, output, model)
        cursor: Cursor | None = Cursor()
        while cursor:
            page, cursor = self._sender.run(self._core.page(asked, cursor, timeout))
            yield page

    def ids(
        self,
        node_type: str | None = None,
        *,
        model: str | None = None,
        timeout: float | None = None,
    ) -> list[Any]:
        """Get every node's id, without computing any output.

        Raises:
            GnnServeError: The call fails in the same ways as `predict`.
        """
        return self._sender.run(self._core.ids(Asked.of(node_type, None, model), timeout))

    def compare(
        self,
        model: str,
        other: str,
        node_type: str | None = None,
        *,
        output: str | None = None,
        top: int = 10,
        min_version: int | None = None,
        timeout: float = LONG_SECONDS,
    ) -> Comparison:
        """Evaluate two models on every node at one version of the graph, and say how they differ.

        Args:
            model, other: These are the models' names, such as "default" and "v2".
            node_type: By default, every type is compared that both models give outputs for.
            output: The default is the first output that has class names, or else the first.
            top: The result lists at most this many of the nodes that moved most.

        Raises:
            InvalidRequestError: A model is not served, or the two have no outputs to compare.
            GnnServeError: The call also fails in the same ways as `predict`.
        """
        request = compare_request(other, node_type, output, top)
        options = self._core.read_options("raise", None, min_version, model)
        return self._sender.run(self._core.compare(request, options, timeout))

    def get_nodes(
        self,
        ids: Iterable[Any],
        node_type: str | None = None,
        *,
        assuming: Change | None = None,
        min_version: int | None = None,
        model: str | None = None,
        timeout: float | None = None,
    ) -> NodeRecords:
        """Get the attributes that the server holds for some nodes, all from one graph version.

        The call needs the write token, unless the server has --share-graph. The keywords mean the
        same as in `predict`.

        Raises:
            AuthError: The token does not allow seeing the graph.
            GnnServeError: The call also fails in the same ways as `predict`.
        """
        request = nodes_request(ids, node_type)
        options = self._core.read_options("raise", assuming, min_version, model)
        return self._sender.run(self._core.get_nodes(request, options, timeout))

    def get_edges(
        self,
        id: Any,
        node_type: str | None = None,
        edge_type: EdgeTypeName = None,
        direction: Literal["in", "out", "both"] = "in",
        limit: int = 1000,
        *,
        page_token: str | None = None,
        assuming: Change | None = None,
        min_version: int | None = None,
        model: str | None = None,
        timeout: float | None = None,
    ) -> Edges:
        """List a node's edges, by type and with the oldest first.

        Args:
            edge_type: Only edges of this type are listed. By default, those of every type are.
            direction: This chooses the edges that enter the node, those that leave it, or both.
            limit: The list has at most this many edges, and fewer if they do not fit in a message.
            page_token: Give the `next_page_token` of a list, to get the edges that follow it.

        Raises:
            InvalidRequestError: The edges before `page_token` have changed. Start again.
            GnnServeError: The call also fails in the same ways as `get_nodes`.
        """
        request = edges_request(id, node_type, edge_type, direction, limit, page_token)
        options = self._core.read_options("raise", assuming, min_version, model)
        return self._sender.run(self._core.get_edges(request, options, timeout))

    def explain(
        self,
        id: Any,
        node_type: str | None = None,
        column: int | None = None,
        top: int = 10,
        assuming: Change | None = None,
        *,
        undirected: bool = False,
        min_version: int | None = None,
        output: str | None = None,
        model: str | None = None,
        timeout: float | None = None,
    ) -> Explanation:
        """Find the edges and the feature values that matter most to a node's output.

        Each comes with the exact output that the node would have without it.

        Args:
            column: This is the place of the output to explain. By default it is the largest.
            top: The result has at most this many edges, and at most this many feature values.
            undirected: If true, each edge is removed together with its way back.

        Raises:
            GnnServeError: The call fails in the same ways as `get_nodes`.
        """
        request = explain_request([id], node_type, None, column, top, undirected, output)
        options = self._core.read_options("raise", assuming, min_version, model)
        return self._sender.run(self._core.explain(request, options, timeout))

    def explain_link(
        self,
        source: Any,
        target: Any,
        edge_type: EdgeTypeName = None,
        column: int | None = None,
        top: int = 10,
        assuming: Change | None = None,
        *,
        undirected: bool = False,
        min_version: int | None = None,
        attributes: Mapping[str, Any] | None = None,
        model: str | None = None,
        timeout: float | None = None,
    ) -> Explanation:
        """Explain the score that `score_links` gives a pair, as `explain` does for a node."""
        request = explain_request(
            [source, target], None, edge_type, column, top, undirected, attributes=attributes
        )
        options = self._core.read_options("raise", assuming, min_version, model)
        return self._sender.run(self._core.explain(request, options, timeout))

    def update(
        self,
        change: Change,
        request_id: str | None = None,
        *,
        source: str | None = None,
        offset: int | None = None,
        first_offset: int | None = None,
        timeout: float | None = None,
    ) -> int:
        """Apply a change atomically, and return the new graph version once the change is on disk.

        Args:
            request_id: This text names the change. If a change is sent again under the same id
                within 24 hours, the server does not apply it twice. By default the client makes up
                an id, so that its own retries within this call are safe.
            source: This text names the ordered stream that the change's events come from, such as
                one partition of a queue. Send one update at a time for each source.
            offset: This is the place of the change's last event in `source`. It is stored with the
                change, even an empty one. A change whose offset is at or below the stored one is a
                repeat, and is not applied.
            first_offset: Give the place of the first event too, if the change holds several. The
                change is then refused, with the reason "OFFSET_OVERLAP", if only some of its events
                have been applied before.

        Raises:
            InvalidRequestError, UnknownNodeError: The change was refused, and nothing changed.
            AuthError: The server needs its write token.
            OverloadedError, UnavailableError, DeadlineExceededError: The change may or may not have
                been applied. It is safe to send the change again with the same id, which you can
                read from the error's `request_id` attribute.
        """
        offsets = EventOffsets(source, offset, first_offset)
        return self._sender.run(self._core.update(change, request_id, offsets, timeout))

    def offsets(self, *, timeout: float | None = None) -> dict[str, int]:
        """Get the newest `offset` that `update` has stored for each `source`.

        Raises:
            InvalidRequestError: The server is read-only.
            UnavailableError, DeadlineExceededError: No answer came in time.
        """
        return self._sender.run(self._core.offsets(timeout))

    def changes(
        self, since: int = 0, *, follow: bool = True, timeout: float | None = None
    ) -> Iterator[tuple[int, Change]]:
        """Yield each change after the version `since`, with the version that it made.

        Another server that has the same graph can take each change as it is.

        Args:
            follow: If true, the iteration waits for new changes, and never ends. If false, it ends
                with the log.
            timeout: The iteration fails if no server answers for this many seconds.

        Raises:
            InvalidRequestError: The log has been trimmed past `since`. The message names the oldest
                version that it can be followed from.
            AuthError: The server needs its write token, unless it has --share-graph.
            UnavailableError, DeadlineExceededError: No server answered in time.
        """
        return self._iterate(self._core.changes(since, follow, timeout))

    def watch(
        self,
        above: float,
        column: int = 0,
        node_type: str | None = None,
        *,
        output: str | None = None,
        model: str | None = None,
        timeout: float | None = None,
    ) -> Iterator[Prediction]:
        """Yield the nodes whose raw output is above a threshold, and then those that cross it.

        The first prediction has the nodes that are above the threshold now, and may be empty. Each
        later one has the nodes that have crossed it since, in either direction, and is exact for
        its `graph_version`. A node that has been removed has a row of NaN, and False in `.found`.

        A slow reader skips versions, and misses no net crossing. The iteration goes on through a
        reload, a restart or a move to another replica, and never ends.

        Args:
            column: This is the place of the watched output in a node's row.
            timeout: The iteration fails if no server answers for this many seconds.

        Raises:
            GnnServeError: The iteration fails in the same ways as `predict`.
        """
        return self._iterate(
            self._core.watch(above, column, Asked.of(node_type, output, model), timeout)
        )

    def erase(
        self, ids: Iterable[Any], node_type: str | None = None, *, timeout: float = LONG_SECONDS
    ) -> list[str]:
        """Remove nodes, and then every copy of their ids and features that the server can rewrite.

        An id need not be in the graph. So a node that was removed earlier can be erased, and a call
        that has failed can be made again.

        Returns:
            These paths on the server may still hold the nodes, such as its bundle and its older
            snapshots.

        Raises:
            GnnServeError: The call fails in the same ways as `update`.
        """
        return self._sender.run(self._core.erase(ids, node_type, timeout))

    def snapshot(self, *, model: str | None = None, timeout: float = LONG_SECONDS) -> str:
        """Write the current graph and one model as a bundle, and return its path on the server.

        Raises:
            InvalidRequestError: The server has no state folder to write the bundle in, or was not
                given the code that builds its model. The error is also raised if the client's
                address may lead to several servers.
            AuthError: The server needs its write token.
            UnavailableError, DeadlineExceededError: The bundle may or may not have been written.
        """
        self._core.require_one_server("snapshot")
        return self._sender.run(self._core.snapshot(model, timeout))

    def reload(self, *, model: str | None = None, timeout: float = LONG_SECONDS) -> str:
        """Have the server read one model's bundle again, and return the version now served.

        The server also reads its token files and its certificates again.

        Raises:
            InvalidRequestError: The server refused the bundle, and is still serving the old model.
                The error is also raised if the client's address may lead to several servers.
            AuthError: The server needs its write token.
            UnavailableError, DeadlineExceededError: The server may or may not have reloaded.
        """
        self._core.require_one_server("reload")
        return self._sender.run(self._core.reload(model, timeout))

    def describe(self, *, model: str | None = None, timeout: float | None = None) -> Description:
        """Get one model's plan (its way of computing outputs), the graph's schema and the limits.

        Raises:
            UnavailableError, DeadlineExceededError: No answer came in time.
        """
        return self._sender.run(self._core.describe(model, timeout))

    def is_serving(self, *, timeout: float | None = None) -> bool:
        """Return whether the server passes a health check, which needs no token.

        The result is False while the server warms up or shuts down. With several servers, the
        result is True if any of them is serving.

        Raises:
            UnavailableError, DeadlineExceededError: No server answered, as when all are down.
        """
        return self._sender.run(self._core.is_serving(timeout))

    def wait_ready(self, timeout: float = 60) -> None:
        """Wait until the server has started and warmed up.

        Raises:
            UnavailableError: The server was not ready within `timeout` seconds.
        """
        self._sender.run(self._core.wait_ready(timeout))

    def close(self) -> None:
        """Close the connections. Later calls raise UnavailableError."""
        self._sender.close()

    def _iterate(self, stream: Stream) -> Iterator[Any]:
        while not stream.has_ended:
            yield from self._sender.run(stream.poll())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
