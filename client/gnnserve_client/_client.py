"""The blocking client. Each method has its sender run a flow from `_core`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

from gnnserve_client._arguments import EdgeTypeName
from gnnserve_client._change import Change
from gnnserve_client._core import Core, Cursor
from gnnserve_client._description import Description
from gnnserve_client._flows import Caller
from gnnserve_client._prediction import Prediction
from gnnserve_client._queries import Links, Nodes, Top
from gnnserve_client._scores import LinkScores, TopLinks
from gnnserve_client._security import Security, Tls
from gnnserve_client._senders import ThreadSender
from gnnserve_client._timing import Latency

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

LONG_SECONDS = 600  # the timeout of a call whose work grows with the graph


class BaseClient:
    _sender_type: Any

    def __init__(
        self,
        address: str | Sequence[str] = "127.0.0.1:50051",
        *,
        timeout: float = 30,
        token: str | None = None,
        retries: int = 4,
        merge: bool = True,
        tls: Tls | bool = False,
        allow_insecure_token: bool = False,
        registry: "CollectorRegistry | None" = None,
    ) -> None:
        """Make a client. It connects on its first call.

        Args:
            address: "host:port", or a list of them. Calls are spread over a list, and over the
                addresses of a DNS name, and pass over a server that has failed.
            timeout: Seconds that a call may take, with all its chunks and retries.
            token: The server's read or write token. Beyond loopback it needs `tls`.
            retries: How often to retry an RPC that found every server away or overloaded.
            merge: Whether small calls that are waiting at the same moment share one RPC.
            tls: True for a server with a publicly signed certificate, or else a `Tls`.
            allow_insecure_token: Send the token in clear text beyond loopback all the same.
            registry: A Prometheus registry, to feed `gnnserve_client_request_duration_seconds`.

        Raises:
            InvalidRequestError: An argument is not valid.
            AuthError: The token would leave this machine in clear text, or a file cannot be used.
        """
        caller = Caller(address, timeout, retries, registry)
        security = Security(caller.router.addresses, tls, token, allow_insecure_token)
        self._core, self._sender = Core(caller), self._sender_type(security, merge)

    def latency(self) -> Latency:
        """Round-trip percentiles of this client's last 10,000 successful `predict` calls."""
        return self._core.latency()


class Client(BaseClient):
    """Calls a gnnserve server. Threads may share one; processes may not."""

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
        timeout: float | None = None,
    ) -> Prediction:
        """Get the model's output for each node.

        Args:
            ids: Any number of ids, as a list, a NumPy array or a torch tensor. They may repeat.
            node_type: Their type. It may be left out when only one has outputs.
            missing: "nan" gives an unknown id a row of NaN, and False in `.found`.
            assuming: Answer as if this change had been made. Nothing is stored.
            min_version: The oldest graph that may answer: a version that `update` returned.
                On replicas, this client's own writes are seen too, unless it is 0.
            timeout: Seconds for this call, in place of the client's.

        Raises:
            UnknownNodeError: An id is not in the graph. Its `ids` lists them.
            InvalidRequestError: An id is of the wrong kind, `assuming` is not a valid change, or
                the call cannot be answered within a limit.
            OverloadedError, UnavailableError, DeadlineExceededError: No answer came in time.
        """
        asked = self._core.terms(missing, assuming, min_version)
        return self._sender.run(self._core.predict(Nodes(ids, node_type), asked, timeout))

    def score_links(
        self,
        pairs: Iterable[Any],
        edge_type: EdgeTypeName = None,
        *,
        missing: Literal["raise", "nan"] = "raise",
        assuming: Change | None = None,
        min_version: int | None = None,
        timeout: float | None = None,
    ) -> LinkScores:
        """Score pairs of nodes, with the decoder that was packed as `links`.

        Args:
            pairs: Any number of (source, target) ids, or an array of shape [pairs, 2].
            edge_type: (source, relation, target). It may be left out when only one is scored, and
                be just the relation, or (source, target), when only one has that.
            missing: "nan" gives a pair with an unknown id NaN, and False in `.found`.

        Raises:
            As `predict` does.
        """
        asked = self._core.terms(missing, assuming, min_version)
        return self._sender.run(self._core.score_links(Links(pairs, edge_type), asked, timeout))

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
        timeout: float | None = None,
    ) -> TopLinks:
        """Get each source's `k` best-scoring destinations, exactly.

        Args:
            ids: The sources.
            edge_type: As for `score_links`.
            candidates: The destinations to choose among. Default: every node of their type.
            exclude_existing: Leave out those that an edge of this type already leads to.
            exclude_self: Leave out the source itself, where it is of the destinations' type.

        Raises:
            As `predict` does.
        """
        top = Top(ids, k, edge_type, candidates, exclude_existing, exclude_self)
        asked = self._core.terms("raise", assuming, min_version)
        return self._sender.run(self._core.top_links(top, asked, timeout))

    def predict_many(
        self,
        queries: Iterable[Nodes | Links],
        *,
        missing: Literal["raise", "nan"] = "raise",
        assuming: Change | None = None,
        min_version: int | None = None,
        timeout: float | None = None,
    ) -> list[Any]:
        """Ask several questions in one round trip, and get every answer from one graph and model.

        Returns:
            A `Prediction` for each `Nodes` and a `LinkScores` for each `Links`, in order.

        Raises:
            As `predict` does, for the first question that fails.
        """
        asked = self._core.terms(missing, assuming, min_version)
        return self._sender.run(self._core.predict_many(queries, asked, timeout))

    def predict_all(
        self, node_type: str | None = None, *, timeout: float | None = None
    ) -> Iterator[Prediction]:
        """Get every node's output, a page at a time. `timeout` is for each page.

        Raises:
            As `predict` does.
        """
        after: Cursor | None = Cursor()
        while after:
            page, after = self._sender.run(self._core.page(node_type, after, timeout))
            yield page

    def ids(self, node_type: str | None = None, *, timeout: float | None = None) -> list[Any]:
        """Get every node's id, without computing any output.

        Raises:
            As `predict` does.
        """
        return self._sender.run(self._core.ids(node_type, timeout))

    def update(
        self, change: Change, request_id: str | None = None, *, timeout: float | None = None
    ) -> int:
        """Change the graph, wholly or not at all. Returns its new version, once that is on disk.

        Args:
            request_id: Names the change, so that sending it again within 24 hours does not apply
                it twice. Default: one that covers this call's own retries.

        Raises:
            InvalidRequestError, UnknownNodeError: The change was refused, and nothing changed.
            AuthError: The server needs its write token.
            OverloadedError, UnavailableError, DeadlineExceededError: It may or may not have been
                applied. Send it again with the same `request_id`, or else the error's.
        """
        return self._sender.run(self._core.update(change, request_id, timeout))

    def snapshot(self, *, timeout: float = LONG_SECONDS) -> str:
        """Write the current graph and model as a bundle. Returns its path on the server.

        Raises:
            InvalidRequestError: The server has no state folder, or no way to build its model, or
                the address may be of several.
            AuthError, UnavailableError, DeadlineExceededError: As for `update`.
        """
        self._core.require_one_server("snapshot")
        return self._sender.run(self._core.snapshot(timeout))

    def reload(self, *, timeout: float = LONG_SECONDS) -> str:
        """Have the server read its bundle again. Returns the model version that has taken over.

        The server also reads its token files and its certificates again.

        Raises:
            InvalidRequestError: The bundle was refused, and the old model is still serving, or
                the address may be of several servers.
            AuthError, UnavailableError, DeadlineExceededError: As for `update`.
        """
        self._core.require_one_server("reload")
        return self._sender.run(self._core.reload(timeout))

    def describe(self, *, timeout: float | None = None) -> Description:
        """Get the server's plan, device, schema and limits.

        Raises:
            UnavailableError, DeadlineExceededError: No answer came in time.
        """
        return self._sender.run(self._core.describe(timeout))

    def is_serving(self, *, timeout: float | None = None) -> bool:
        """Make a health check, which needs no token. False while it warms up or shuts down.

        Of several servers, it says whether any is serving.

        Raises:
            UnavailableError, DeadlineExceededError: No server answered, as when all are down.
        """
        return self._sender.run(self._core.is_serving(timeout))

    def wait_ready(self, timeout: float = 60) -> None:
        """Wait until the server has started and warmed up.

        Raises:
            UnavailableError: It was not ready within `timeout` seconds.
        """
        self._sender.run(self._core.wait_ready(timeout))

    def close(self) -> None:
        """Close the connections. Later calls raise UnavailableError."""
        self._sender.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
