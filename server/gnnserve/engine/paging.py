"""This module cuts a type's nodes into pages, whose tokens stay valid while the graph changes.

A token is four numbers, which say in two ways where the next page starts:

- The first two are a base's version and a row. Rows move only at a compaction, and this server
  remembers how they moved in its last few compactions.
- The other two are the number of nodes before that row, and a hash of the *boundary*: the two nodes
  that the page's end lies between. Another replica has other bases, but its nodes are in the same
  order, so it can search for the boundary.
"""

import re
from collections import deque

import numpy as np

from gnnserve.graph.ids import Ids
from gnnserve.graph.kernels import NOTHING, Indices
from gnnserve.graph.naming import invalid
from gnnserve.graph.overlay import ChangedNodes, Overlay, alive
from gnnserve.graph.store import StoreKey
from gnnserve_client.wire.ids import NodeIds

_TOKEN = re.compile(r"(\d{1,18})\.(\d{1,18})\.(\d{1,18})\.(\d{1,18})", re.ASCII)
_REBASES_KEPT = 16
_SEARCHED_ROWS = 1 << 16

# In a protobuf message, a text id takes at most this many bytes more than its text. An integer id
# takes at most this many bytes in all.
_FRAMING_BYTES = 10


class Pages:
    def __init__(self) -> None:
        # A compaction replaces the base graph, and drops the rows of removed nodes. Each entry
        # holds the version of a replaced base, and the rows that were dropped from it.
        self._rebases: deque[tuple[int, dict[str, Indices]]] = deque(maxlen=_REBASES_KEPT)

    def on_rebase(self, version: int, dropped: dict[StoreKey, Indices] | None) -> None:
        """Record which rows were dropped when the base graph at `version` was replaced.

        If `dropped` is None, any row may have moved, so all earlier records are forgotten.
        """
        if dropped is None:
            self._rebases.clear()
        else:
            node_rows = {key: rows for key, rows in dropped.items() if isinstance(key, str)}
            self._rebases.append((version, node_rows))

    def page(
        self, graph: Overlay, node_type: str, token: str, count: int, max_bytes: int
    ) -> tuple[NodeIds, str]:
        """Return up to `count` ids that fit in `max_bytes`, and the next token if there is one."""
        nodes = graph.nodes[node_type]
        start = self._first_row(graph, node_type, token) if token else 0
        num_dead = nodes.count - nodes.num_alive
        rows = alive(nodes, start, start + count + 1 + num_dead)
        ids = as_many_as_fit(nodes.ids.of(rows[:count]), max_bytes)
        if len(rows) == len(ids):
            return ids, ""
        next_row = int(rows[len(ids)])
        [boundary] = _boundary_hashes(nodes.ids, rows[len(ids) - 1 : len(ids) + 1])
        return ids, f"{graph.base.version}.{next_row}.{_position_of(nodes, next_row)}.{boundary}"

    def _first_row(self, graph: Overlay, node_type: str, token: str) -> int:
        """Return the row at which a token's page starts. Raise RequestError if it is not found."""
        if match := _TOKEN.fullmatch(token):
            version, old_row, position, boundary = map(int, match.groups())
            nodes = graph.nodes[node_type]
            versions = [*(past for past, _ in self._rebases), graph.base.version]
            # Equal versions do not prove that the token is from this graph, because every packed
            # graph starts at version 0. So if this graph is still at the token's version, the
            # token's row is not trusted. `_search` then finds the row, by looking for the previous
            # page's last node and the next page's first node.
            if version in versions and version != graph.version:
                row = self._moved(node_type, old_row, versions.index(version))
                if row <= nodes.count:
                    return row
            elif (found := _search(nodes, position, boundary)) is not None:
                return found
        raise invalid(
            "page_token is not valid, or the nodes that it lay between have gone or moved."
            " Start again from the first page"
        )

    def _moved(self, node_type: str, row: int, first_rebase: int) -> int:
        """Return where an old row is now, after compactions have dropped rows before it.

        `first_rebase` is the position in `_rebases` of the first compaction to allow for.
        """
        for _, dropped in list(self._rebases)[first_rebase:]:
            row -= int(np.count_nonzero(dropped.get(node_type, NOTHING) < row))
        return row


def as_many_as_fit(ids: NodeIds, max_bytes: int) -> NodeIds:
    """Return the first ids that a message can hold in `max_bytes`, and at least one."""
    text_bytes = [len(text.encode()) for text in ids] if isinstance(ids, list) else [0] * len(ids)
    total_bytes = np.cumsum(np.add(text_bytes, _FRAMING_BYTES))
    return ids[: max(int(total_bytes.searchsorted(max_bytes, side="right")), 1)]


def _search(nodes: ChangedNodes, position: int, boundary: int) -> int | None:
    """Return the row at which the next page starts, or None if it cannot be found.

    `boundary` is a hash of the previous page's last node and the next page's first node.

    `position` nodes came before the next page when the token was made. New nodes are only ever
    added at the end, so that number can only have fallen since.
    """
    rows = alive(nodes, max(position - _SEARCHED_ROWS, 0), position + 1 + len(nodes.dead))
    for index in np.flatnonzero(_boundary_hashes(nodes.ids, rows) == boundary):
        row = int(rows[index + 1])
        if _position_of(nodes, row) <= position:
            return row
    return None


def _position_of(nodes: ChangedNodes, row: int) -> int:
    """Count the nodes that come before a row and have not been removed."""
    return row - int(np.count_nonzero(nodes.dead < row))


def _boundary_hashes(ids: Ids, rows: Indices) -> Indices:
    """Hash each pair of consecutive nodes in `rows` to a number of up to 17 digits."""
    identities = ids.identities(rows)
    return (identities[:-1] * 0x2545F4914F6CDD1D + identities[1:]) % 10**17
