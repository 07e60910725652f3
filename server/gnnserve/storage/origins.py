"""This module recognises a bundle's graph as one of the versions of the graph in a log.

The log knows each graph that it began with, or took a snapshot of, by a fingerprint of the whole. A
note also holds the hashes of its parts, by which a bundle with other attributes is recognised.
"""

import logging
from typing import Any

import numpy as np

from gnnserve.errors import ModelError, StateError
from gnnserve.graph.lineage import Origin, Parts, find_origin, hashes_from_json, hashes_to_json
from gnnserve.graph.precision import float_types
from gnnserve.graph.schema import fingerprint
from gnnserve.graph.store import AttributeKey, Graph
from gnnserve.storage.logs.log import Log

log = logging.getLogger("gnnserve")

# This note maps a graph's fingerprint to its parts.
_PARTS = "parts"
# This note lists each attribute that a bundle has added to the graph, with the hash of its values.
_ADDED = "added attributes"


def fingerprints_of(graph: Graph) -> list[str]:
    """List a graph's hash, and then its hash with every float cast to float32, if that differs.

    Packing may cast some attributes to float32, depending on what the model needs. Two models'
    bundles of the same graph can therefore differ in their first hash. Their second hash is the
    same, which lets the log recognise the graph in either bundle.
    """
    if _floats_other_than(graph, np.float32):
        return [fingerprint(graph), fingerprint(graph, np.float32)]
    return [fingerprint(graph)]


def origin_of(update_log: Log, packed: Graph, whole_hash: str) -> Origin:
    """Find which version of the log's graph a bundle was packed from.

    `whole_hash` is the fingerprint of the bundle's graph.

    Raises:
        StateError: The graph does not belong to the log.
    """
    version = update_log.version_of(whole_hash)
    if version is not None:
        return Origin(version, {}, [])
    version = _version_as_cast(update_log, packed)
    if version is not None:
        return Origin(version, {}, [])

    parts = Parts.of(packed)
    noted = update_log.note(_PARTS) or {}
    known = [
        (version, Parts(structure, hashes_from_json(attributes)))
        for digest, (structure, attributes) in noted.items()
        if structure == parts.structure and (version := update_log.version_of(digest)) is not None
    ]
    fault = "it is neither the one that the log began with nor one of its snapshots"
    try:
        if origin := find_origin(parts, known):
            return origin
    except ModelError as error:
        fault += f", as {error}"
    flag = "--database" if update_log.shared else "--state-dir"
    raise StateError(
        f"this graph does not belong to the log in {update_log.name}: {fault}. Pack the model with"
        " the data and the ids of gnnserve.load_graph(snapshot), with no edge added and nothing"
        " scaled. To drop the log's changes and serve this graph instead, start with another"
        f" {flag}"
    )


def note_parts(update_log: Log, graph: Graph, whole_hash: str) -> None:
    """Record the parts of a graph that the log knows by this fingerprint, unless that is done."""
    if whole_hash in (update_log.note(_PARTS) or {}) or update_log.version_of(whole_hash) is None:
        return
    parts = Parts.of(graph).to_json()
    with update_log.lock_head():
        update_log.set_note(_PARTS, (update_log.note(_PARTS) or {}) | {whole_hash: parts})


def added_attributes(update_log: Log) -> dict[AttributeKey, str]:
    return hashes_from_json(update_log.note(_ADDED) or ())


def note_added(update_log: Log, added: dict[AttributeKey, str]) -> None:
    """Record the hashes of some new attributes. The caller must have locked the log's head."""
    update_log.set_note(_ADDED, hashes_to_json(added_attributes(update_log) | added))


def _version_as_cast(update_log: Log, packed: Graph) -> int | None:
    # A log that release 0.1.0 wrote holds a different fingerprint: that of the graph with every
    # float cast to the model's dtype. That dtype may have been float32 or float64, so both are
    # tried.
    for dtype in (np.dtype(np.float32), np.dtype(np.float64)):
        others = _floats_other_than(packed, dtype)
        version = update_log.version_of(fingerprint(packed, dtype)) if others else None
        if version is not None:
            log.warning(
                "The log in %s knows this graph only with %s as %s. Values that its checkpoint"
                " and its earlier changes hold keep their precision until they are set again",
                update_log.name,
                ", ".join(others),
                dtype,
            )
            return version
    return None


def _floats_other_than(graph: Graph, dtype: Any) -> list[str]:
    """Return the names of the graph's float attributes that are not stored as `dtype`."""
    return sorted({name for (_, name), stored in float_types(graph).items() if stored != dtype})
