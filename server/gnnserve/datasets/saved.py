"""Reads a graph that `torch.save` or `numpy.savez` wrote."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch_geometric import EdgeIndex, Index
from torch_geometric.data import Data, HeteroData, storage
from torch_geometric.data.data import DataEdgeAttr, DataTensorAttr
from torch_geometric.data.feature_store import TensorAttr
from torch_geometric.data.graph_store import EdgeAttr

from gnnserve.datasets.account import Account, counted, names, shape
from gnnserve.datasets.feature_files import read_matrix
from gnnserve.datasets.graph_options import EdgeOptions, NodeOptions
from gnnserve.datasets.mirroring import mirror_and_merge
from gnnserve.datasets.tables.cells import quoted
from gnnserve.datasets.unpickling import UnpicklingError, load_saved
from gnnserve.errors import DataError, summary
from gnnserve.graph.convert import (
    EDGE_INDEX,
    AnyData,
    checked_index,
    edge_stores,
    fields_of,
    index_ids,
    node_counts,
)
from gnnserve.graph.store import NODE
from gnnserve_client.wire.ids import as_list, as_node_ids

_PYG_CLASSES = [Data, HeteroData, DataEdgeAttr, DataTensorAttr, EdgeAttr, TensorAttr]
_PYG_CLASSES += [storage.BaseStorage, storage.GlobalStorage, storage.NodeStorage]
_PYG_CLASSES += [storage.EdgeStorage, EdgeIndex, Index]

_ARRAY_OPTIONS = "features", "source", "target", "weight"
_FLOAT32_WHOLE_NUMBERS = 2**24  # Above this, float32 cannot hold every whole number.
_ID_NAMES = "ids", "node_ids"
_OTHER_NAMES = {"x": ("features", "node_features"), EDGE_INDEX: ("edges",)}


def read_saved(
    path: Path, nodes: NodeOptions, edges: EdgeOptions
) -> tuple[AnyData, Any, list[Account]]:
    """The data, its ids, and what was found. Raises DataError."""
    try:
        return _read(path, _load(path), nodes, edges)
    except DataError as error:
        raise DataError(f"{path}: " * (str(path) not in str(error)) + str(error)) from None
    except (RuntimeError, AttributeError, TypeError, LookupError) as error:  # of PyG's objects
        raise DataError(f"the graph in {path} cannot be used: {summary(error)}") from None


def _read(
    path: Path, data: Any, nodes: NodeOptions, edges: EdgeOptions
) -> tuple[AnyData, Any, list[Account]]:
    account = Account()
    if isinstance(data, Mapping):
        data = _from_arrays(path, dict(data), nodes, edges, account)
    elif named := [name for name in _ARRAY_OPTIONS if (vars(nodes) | vars(edges))[name]]:
        raise DataError(f"{nodes.say(named[0])} names an array, but {path} holds a whole graph")
    if nodes.feature_matrix:
        if isinstance(data, HeteroData) or data.x is not None:
            raise DataError(f"{nodes.say('feature_matrix')} is for a graph with no types and no x")
        data.x = torch.from_numpy(read_matrix(nodes.feature_matrix, nodes))
        if data.num_nodes != len(data.x):
            sizes = f"{len(data.x):,} rows, but {path} has {data.num_nodes:,} nodes"
            raise DataError(f"{nodes.feature_matrix} has {sizes}")
    ids = _take_ids(path, data, nodes, account)
    index_ids(ids, counts := node_counts(data))
    for each, store in edge_stores(data).items():
        checked_index("data", store.get(EDGE_INDEX), (counts[each.source], counts[each.target]))
    count = sum(mirror_and_merge(data, each, edges, account) for each in list(edge_stores(data)))
    total = sum(counts.values())
    account.headline = f"{counted(total, 'node')} and {counted(count, 'edge')}, from {path}"
    for owner, name, value in fields_of(data):
        where = f", of {quoted(owner if isinstance(owner, str) else tuple(owner))}" if owner else ""
        fact = shape(value) if hasattr(value, "shape") else quoted(value)
        account.add(quoted(name).strip("'"), fact + where * isinstance(data, HeteroData))
    return data, ids, [account]


def _load(path: Path) -> Any:
    """A graph, or arrays by name."""
    if (arrays := _load_npz(path)) is not None:
        return arrays
    try:
        saved = load_saved(path, _PYG_CLASSES)
    except UnpicklingError as error:
        advice = "Save a Data or a HeteroData with torch.save, or give tables as nodes and edges"
        raise DataError(f"cannot read the graph in {path}: {error}. {advice}") from None
    match saved:
        case [Data() | HeteroData() as graph] | [Data() | HeteroData() as graph, None]:
            return graph
        case [dict(stores), None, kind] if kind is Data or kind is HeteroData:
            return kind.from_dict(stores)  # a dataset's own file
        case Data() | HeteroData() | {}:
            return saved
    found = "several graphs, or none" if isinstance(saved, list | tuple) else type(saved).__name__
    raise DataError(f"{path} must hold one Data or HeteroData, and holds {found}")


def _load_npz(path: Path) -> dict[str, Any] | None:
    try:
        if not zipfile.is_zipfile(path):
            return None
        with np.load(path, allow_pickle=False) as archive:
            if not all(name.endswith(".npy") for name in archive.zip.namelist()):
                return None
            return dict(archive)
    except Exception as error:
        why = summary(error)
        if "allow_pickle" in why:
            why = "it holds pickled objects, which are not safe to load. Save text as astype(str)"
        raise DataError(f"cannot read {path}: {why}") from None


def _from_arrays(
    path: Path, arrays: dict[Any, Any], nodes: NodeOptions, edges: EdgeOptions, account: Account
) -> Data:
    has = f"It has {names(list(arrays))}"

    def take(option: str, key: Any) -> Any:
        if key not in arrays:
            raise DataError(f"{nodes.say(option)} is {quoted(key)}, which {path} lacks. {has}")
        account.add(option, f"the array {quoted(key)}")
        return _tensor(path, key, arrays.pop(key))

    made = {}
    if edges.source or edges.target:
        ends = take("source", edges.source), take("target", edges.target)
        if ends[0].dim() != 1 or ends[0].shape != ends[1].shape:
            raise DataError(f"the sources and targets in {path} must be flat, and of one length")
        made[EDGE_INDEX] = torch.stack(ends)
    if nodes.features:
        if len(nodes.features) > 1:
            raise DataError(f"{nodes.say('features')} must name one array of {path}")
        made["x"] = take("features", nodes.features[0])
    if edges.weight:
        made["edge_weight"] = take("weight", edges.weight)
    for name, others in _OTHER_NAMES.items():
        for key in [key for key in (name, *others) if key in arrays and name not in made][:1]:
            made[name] = arrays.pop(key) if key == name else take(name, key)
            made[name] = _tensor(path, key, made[name])
            if name == EDGE_INDEX and made[name].shape[1:] == (2,):  # an edge to a row
                made[name] = made[name] if key == name and len(made[name]) == 2 else made[name].T
    if (index := made.get(EDGE_INDEX)) is None or index.dim() != 2 or len(index) != 2:
        raise DataError(
            f"{path} has no edge_index of shape [2, edges]. {has}. Give"
            f" {nodes.say('source', 'ARRAY')} and {nodes.say('target', 'ARRAY')}"
        )
    if index.is_floating_point() and index.numel():
        raise DataError(f"the edges in {path} must be integers, not {index.dtype}")
    rest = {str(key): _plain(path, key, value) for key, value in arrays.items()}
    return Data.from_dict(rest | made | {EDGE_INDEX: index.long().contiguous()})


def _plain(path: Path, key: Any, value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind in "US" or not value.ndim:
        return value.tolist()
    return _tensor(path, key, value)


def _tensor(path: Path, key: Any, value: Any) -> Any:
    """Convert integers to int64, and floats to float32 unless they are too large for it."""
    if isinstance(value, torch.Tensor):
        return value
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        raise DataError(f"{quoted(key)} in {path} must be an array of numbers")
    if value.dtype == np.float64 and (np.abs(value) > _FLOAT32_WHOLE_NUMBERS).any():
        return torch.from_numpy(value)  # For example, float32 would round Unix times to minutes.
    kinds = {"b": np.bool_, "f": np.float32}
    return torch.from_numpy(value.astype(kinds.get(value.dtype.kind, np.int64), copy=False))


def _take_ids(path: Path, data: AnyData, options: NodeOptions, account: Account) -> Any:
    stores = dict(data.node_items()) if isinstance(data, HeteroData) else {NODE: data}
    wanted = [str(options.id)] if options.id is not None else _ID_NAMES
    ids, found = {}, []
    for node_type, store in stores.items():
        for name in [name for name in wanted if name in store][:1]:
            try:
                ids[node_type] = as_list(as_node_ids(store[name]))
            except ValueError as error:
                raise DataError(f"{quoted(name)} in {path}: {error}") from None
            if "x" not in store and "num_nodes" not in store:
                store.num_nodes = len(ids[node_type])
            if options.id is None:  # and otherwise the model may read it too
                del store[name]
            found.append(quoted(name) + f" of {quoted(node_type)}" * isinstance(data, HeteroData))
    if options.id is not None and not ids:
        has = names(sorted({str(name) for _, name, _ in fields_of(data)}))
        raise DataError(f"{options.say('id')} is {quoted(options.id)}, but {path} has only {has}")
    account.add("ids", ", ".join(found) or "row numbers")
    ids = {name: ids.get(name) or list(range(count)) for name, count in node_counts(data).items()}
    return ids if isinstance(data, HeteroData) else ids[NODE]
