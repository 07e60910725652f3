"""From what a caller names to what the engine holds. Each fault is a RequestError that helps."""

from collections.abc import Sequence
from reprlib import repr as brief

import numpy as np

from gnnserve.errors import RequestError
from gnnserve.graph.ids import kind_of
from gnnserve.graph.kernels import Indices
from gnnserve.graph.store import EdgeType
from gnnserve.model.servable import Servable
from gnnserve.model.signature import Link
from gnnserve_client.wire.ids import NodeIds, describe_unknown, pick, preview
from gnnserve_client.wire.reasons import (
    MAX_UNKNOWN_POSITIONS,
    UNKNOWN_COUNT_TRAILER,
    UNKNOWN_POSITIONS_TRAILER,
    Reason,
)

_CHOICES_BYTES = 2000  # gRPC rejects trailers over 8 KB at random


def find_node_type(servable: Servable, name: str) -> str:
    """One that has outputs. An empty name means the only one."""
    served = servable.fit.answers
    if name in served:
        return name
    if not name and len(served) == 1:
        return next(iter(served))
    if not name:
        fault = "node_type is needed"
    elif name in servable.fit.graph.nodes:
        fault = f"the model gives no output for node_type {brief(name)}"
    else:
        fault = f"node_type is {brief(name)}, which the graph does not have"
    raise RequestError(f"{fault}: use {_choices(list(served))}", Reason.INVALID_REQUEST)


def find_link(servable: Servable, asked: EdgeType) -> Link:
    """The one whose edge type has all the names given. An empty name matches any."""
    links = servable.fit.model.signature.links
    if not links:
        message = "this model scores no links: pack it with links='dot', 'cosine' or its decoder"
        raise RequestError(message, Reason.INVALID_REQUEST)
    fitting = [
        link
        for link in links
        if all(name in ("", own) for name, own in zip(asked, link.edge_type, strict=True))
    ]
    if len(fitting) == 1:
        return fitting[0]
    given = tuple(filter(None, asked))
    shown = brief(given[0] if len(given) == 1 else given)
    fault = f"edge_type {shown} is {'ambiguous' if fitting else 'not one that is scored'}"
    choices = _choices([tuple(link.edge_type) for link in fitting or links])
    message = f"{fault if given else 'edge_type is needed'}: use {choices}"
    raise RequestError(message, Reason.INVALID_REQUEST)


def find_rows(servable: Servable, node_type: str, ids: NodeIds) -> Indices:
    """An unknown id has row -1."""
    known = servable.fit.graph.nodes[node_type].ids
    if not len(ids):
        return np.empty(0, np.int64)
    if kind_of(ids) != known.kind:
        owner = repr(node_type) if servable.fit.model.signature.typed else "this graph"
        raise RequestError(
            f"{owner} has {known.kind} ids, such as {preview([known.id_of(0)])},"
            f" but the request has {kind_of(ids)} ids, such as {preview(pick(ids, [0]))}",
            Reason.INVALID_REQUEST,
        )
    return known.rows(ids)


def unknown_ids(lists: Sequence[NodeIds], missing: Indices) -> RequestError:
    """`missing` are positions in the lists, laid end to end."""
    listed, ids, start = missing[:MAX_UNKNOWN_POSITIONS].tolist(), [], 0
    for each in lists:
        ids += pick(each, (at - start for at in listed if 0 <= at - start < len(each)))
        start += len(each)
    return RequestError(
        describe_unknown(ids, len(missing)),
        Reason.UNKNOWN_NODE,
        {
            UNKNOWN_COUNT_TRAILER: str(len(missing)),
            UNKNOWN_POSITIONS_TRAILER: ",".join(map(str, listed)),
        },
    )


def _choices(names: Sequence[object]) -> str:
    text = " or ".join(map(repr, names)).encode()
    more = " ... (Describe lists them all)" * (len(text) > _CHOICES_BYTES)
    return text[:_CHOICES_BYTES].decode(errors="ignore") + more
