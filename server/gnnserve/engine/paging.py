"""Pages of all of a type's nodes, whose tokens hold while the graph changes.

A token starts with a base's version and a row. Rows move only when the base does. Another replica
has other bases, but its nodes are in the same order. So the token also says how many nodes come
before the row, and which two it lies between.
"""

import re
from collections import deque

import numpy as np

from gnnserve.graph.ids import Ids
from gnnserve.graph.kernels import NOTHING, Indices
from gnnserve.graph.naming import invalid
from gnnserve.graph.overlay import Overlay, alive
from gnnserve.graph.store import StoreKey
from gnnserve_client.wire.ids import NodeIds

_MOVES_KEPT = 16
_SEARCHED_ROWS = 1 << 16
_FRAMING_BYTES = 10  # the most that protobuf adds to a text id, or takes for an integer one


class Pages:
    def __init__(self) -> None:
        # The version of each recent base, and the rows of its overlay that the next one left out.
        self._moves: deque[tuple[int, dict[StoreKey, Indices]]] = deque(maxlen=_MOVES_KEPT)

    def moved(self, version: int, dropped: dict[StoreKey, Indices] | None) -> None:
        """The base of that version has been replaced. With None, nobody knows how rows moved."""
        if dropped is None:
            self._moves.clear()
        else:
            self._moves.append((version, {k: v for k, v in dropped.items() if isinstance(k, str)}))

    def page(
        self, graph: Overlay, node_type: str, token: str, count: int, max_bytes: int
    ) -> tuple[NodeIds, str]:
        """Up to `count` ids, or as many as `max_bytes` can send, and the next token."""
        nodes, start = graph.nodes[node_type], self._row(graph, node_type, token) if token else 0
        rows = alive(nodes, start, start + count + 1 + nodes.count - nodes.num_alive)
        ids = nodes.ids.of(rows[:count])
        sizes = [len(id.encode()) for id in ids] if isinstance(ids, list) else np.zeros(len(ids))
        sent = np.cumsum(np.add(sizes, _FRAMING_BYTES))
        ids = ids[: max(int(sent.searchsorted(max_bytes, side="right")), 1)]
        if len(rows) == len(ids):
            return ids, ""
        pair = rows[len(ids) - 1 : len(ids) + 1]
        place = pair[1] - np.count_nonzero(nodes.dead < pair[1])
        return ids, f"{graph.base.version}.{pair[1]}.{place}.{_seams(nodes.ids, pair)[0]}"

    def _row(self, graph: Overlay, node_type: str, token: str) -> int:
        if match := re.fullmatch(r"\.".join([r"(\d{1,18})"] * 4), token, re.A):
            version, row, place, seam = map(int, match.groups())
            nodes = graph.nodes[node_type]
            versions = [*(each for each, _ in self._moves), graph.base.version]
            # Every packed graph is version 0, so on one that has not changed, go by the nodes.
            if version in versions and version != graph.version:
                for _, dropped in list(self._moves)[versions.index(version) :]:
                    row -= int(np.count_nonzero(dropped.get(node_type, NOTHING) < row))
                if row <= nodes.count:
                    return row
            else:  # nodes that come before it can only have been removed
                rows = alive(nodes, max(place - _SEARCHED_ROWS, 0), place + 1 + len(nodes.dead))
                for at in np.flatnonzero(_seams(nodes.ids, rows) == seam):
                    if (row := int(rows[at + 1])) - np.count_nonzero(nodes.dead < row) <= place:
                        return row
        raise invalid(
            "page_token is not valid, or the nodes that it lay between have gone or moved."
            " Start again from the first page"
        )


def _seams(ids: Ids, rows: Indices) -> Indices:
    """A number of up to 17 digits for each two nodes that follow each other."""
    identities = ids.identities(rows)
    return (identities[:-1] * 0x2545F4914F6CDD1D + identities[1:]) % 10**17
