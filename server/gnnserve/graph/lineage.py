"""This module tells which version of a graph a bundle was packed from.

Two models of one graph may be packed with different attributes, so their graphs have different
fingerprints. A graph's *parts* are therefore hashed one by one: its structure, and each attribute.
A bundle comes from a graph if they have the same structure, and agree on the attributes they share.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gnnserve.errors import ModelError
from gnnserve.graph.columns import chunks
from gnnserve.graph.convert import EDGE_KEYS, TABLE_ROW
from gnnserve.graph.kernels import Array, Indices
from gnnserve.graph.store import (
    GRAPH,
    AttributeKey,
    Edges,
    Graph,
    StoreKey,
    describe_attribute,
    store_key_from_json,
)


class Parts(NamedTuple):
    """`Parts` holds the hashes of a graph. Edge keys count as an attribute here.

    Update logs store these hashes, so the way in which they are computed must not change.
    """

    structure: str
    attributes: dict[AttributeKey, str]

    @classmethod
    def of(cls, graph: Graph) -> "Parts":
        structure = hashlib.sha256(json.dumps([list(graph.nodes), list(graph.edges)]).encode())
        attributes: dict[AttributeKey, str] = {}
        for store_key in (*graph.stores, GRAPH):
            store = graph.stores.get(store_key)
            arrays = dict(graph.attributes_of(store_key))
            order = None
            if isinstance(store, Edges):
                sources, order = _by_target_and_source(store)
                structure.update(_hash(store.incoming.starts).encode() + _hash(sources).encode())
                arrays |= _keys_as_attribute(store)
            elif store:
                structure.update(_hash(store.ids.identities(np.arange(store.count))).encode())
            arrays.pop(TABLE_ROW, None)
            attributes |= {(store_key, name): _hash(it, order) for name, it in arrays.items()}
        return cls(structure.hexdigest(), attributes)

    def to_json(self) -> list[object]:
        return [self.structure, hashes_to_json(self.attributes)]


class Origin(NamedTuple):
    """An `Origin` says how a bundle's graph relates to the version that it was packed from.

    Attributes:
        added: The bundle has these attributes besides. Each maps to the hash of its values.
        lacking: That version of the graph has these attributes, and the bundle does not.
    """

    version: int
    added: dict[AttributeKey, str]
    lacking: list[AttributeKey]

    def require_complete(self) -> None:
        """Raise ModelError unless a server could start from the bundle's graph and the log."""
        if self.lacking:
            names = sorted({name for _, name in self.lacking} - {EDGE_KEYS})
            raise ModelError(
                f"the bundle lacks {', '.join(map(describe_attribute, self.lacking))}. The default"
                " model's bundle must hold the whole graph, because a restart begins with it. Pack"
                f" it with {f'keep={names}' if names else 'edge_keys='}"
            )

    def graph_from(self, packed: Graph) -> Graph:
        """Return the bundle's graph at its version, and without the attributes that it adds."""
        if not self.added:
            return replace(packed, version=self.version)

        def older(store_key: StoreKey) -> dict[str, Array]:
            arrays = packed.stores[store_key].attributes
            return {name: it for name, it in arrays.items() if (store_key, name) not in self.added}

        return replace(
            packed.with_attributes(older),
            version=self.version,
            constants={k: it for k, it in packed.constants.items() if (GRAPH, k) not in self.added},
            defaults={key: row for key, row in packed.defaults.items() if key not in self.added},
        )


def find_origin(packed: Parts, known: Iterable[tuple[int, Parts]]) -> Origin | None:
    """Return the known version that a bundle comes from, or None if none has its structure.

    Raises:
        ModelError: Each version that has the bundle's structure differs in some attribute.
    """
    origins = []
    differing: list[AttributeKey] = []
    for version, parts in known:
        if parts.structure != packed.structure:
            continue
        own = packed.attributes
        added = {key: value for key, value in own.items() if key not in parts.attributes}
        # Keys cannot be added afterwards, as an attribute can.
        differing = [key for key in added if key[1] == EDGE_KEYS]
        differing += [key for key in own if parts.attributes.get(key, own[key]) != own[key]]
        if not differing:
            origins.append(Origin(version, added, [k for k in parts.attributes if k not in own]))
    if origins:
        return max(origins, key=lambda it: (not it.lacking, it.version))
    if differing:
        raise ModelError(f"its {describe_attribute(differing[0])} has other values")
    return None


def hashes_to_json(hashes: dict[AttributeKey, str]) -> list[list[object]]:
    return [[*key, value] for key, value in hashes.items()]


def hashes_from_json(entries: Iterable[list[str]]) -> dict[AttributeKey, str]:
    return {(store_key_from_json(store_key), name): value for store_key, name, value in entries}


def _by_target_and_source(edges: Edges) -> tuple[Array, Indices]:
    """Return the edges' sources and ids, in an order that a sparse `adj_t` would keep too."""
    csc = edges.incoming
    targets = np.arange(len(csc.starts) - 1).repeat(np.diff(csc.starts))
    order = (targets * edges.num_sources + csc.neighbours).argsort(kind="stable")
    return csc.neighbours[order], csc.edge_ids[order]


def _keys_as_attribute(edges: Edges) -> dict[str, Array]:
    if not edges.keys or not len(edges.keys.edge_ids):
        return {}
    return {EDGE_KEYS: edges.keys.as_table(edges.count)}


def _hash(array: Array, order: Indices | None = None) -> str:
    """Hash an array's values. Floats count as float32, because a model may have cast them."""
    dtype = np.float32 if array.dtype.kind == "f" else array.dtype
    digest = hashlib.sha256(json.dumps([np.dtype(dtype).str, array.shape]).encode())
    with np.errstate(over="ignore"):
        for chunk in chunks(array):
            digest.update(array[chunk if order is None else order[chunk]].astype(dtype).tobytes())
    return digest.hexdigest()[:32]
