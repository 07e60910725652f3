"""This module takes erased nodes out of the changes that came before their erasure.

The log is rewritten and not trimmed, so that a replica or a follower that is behind can go on. From
the erasure on, a replay gives the same graph whether it read a change before or after it was
rewritten. That holds because the erasure removes all that the old change did to those nodes.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from gnnserve.graph.adjacency import among
from gnnserve.graph.editor import selected
from gnnserve.graph.ids import digests_of, identities_of
from gnnserve.graph.kernels import Indices
from gnnserve.storage.logs.log import Log
from gnnserve_client.wire.changes import ID_FIELDS, Kind, Step

# The log's note of this name holds the version of the latest erasure that has been carried out.
_NOTE = "redacted"


class _Erasure(NamedTuple):
    version: int
    node_type: str
    digests: Indices


def redacted_version(log: Log) -> int:
    """Return the version up to which the log has no erased node."""
    return int(log.note(_NOTE) or 0)


def redact(log: Log) -> None:
    """Carry out the log's new erasures, and then have the database drop the old bytes."""
    extent = log.extent()
    done = redacted_version(log)
    erasures = [
        _Erasure(version, step.store_key, np.asarray(step.ids[0]))
        for version, steps in log.changes(max(done, extent.trimmed), extent.head)
        for step in steps
        if step.kind is Kind.ERASE_NODES
    ]
    # An erasure may have been trimmed before it was carried out. Its nodes then need only a purge.
    last = erasures[-1].version if erasures else extent.trimmed
    if last <= done:
        return
    rewrites = []
    for version, steps in log.changes(extent.trimmed, last):
        later = [erasure for erasure in erasures if erasure.version > version]
        if any(_without(later, step) is not step for step in steps):
            rewrites.append((version, partial(_all_without, later)))
    # The newest change is rewritten first. A reader who has missed a node's addition then meets no
    # later change that still names the node, even if this work stops half way.
    for version, rewritten in reversed(rewrites):
        log.rewrite(version, rewritten)
    log.purge()
    log.set_note(_NOTE, last)


def _all_without(erasures: list[_Erasure], steps: list[Step]) -> list[Step]:
    return [_without(erasures, step) for step in steps]


def _without(erasures: list[_Erasure], step: Step) -> Step:
    """Return a step without its erased nodes and their edges, or the same object if it has none."""
    if ID_FIELDS[step.kind] == ("ids",):
        node_types = [step.store_key]
    elif ID_FIELDS[step.kind] == ("sources", "targets"):
        source, _, target = step.store_key
        node_types = [source, target]
    else:
        return step
    stays = np.ones(step.size, np.bool_)
    for node_type, ids in zip(node_types, step.ids, strict=True):
        erased = [erasure.digests for erasure in erasures if erasure.node_type == node_type]
        if erased:
            stays &= ~among(digests_of(identities_of(ids)), np.concatenate(erased))
    if stays.all():
        return step
    return step._replace(
        ids=tuple(selected(ids, stays) for ids in step.ids),
        attributes={name: values[stays] for name, values in step.attributes.items()},
        keys=None if step.keys is None else selected(step.keys, stays),
    )
