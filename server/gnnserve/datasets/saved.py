"""This module reads a graph that `torch.save` or `numpy.savez` wrote."""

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
from torch_geometric.data.graph_store import EdgeAttr, EdgeLayout
from torch_geometric.edge_index import SortOrder

from gnnserve.datasets.account import Account, counted, names, shape
from gnnserve.datasets.feature_files import read_matrix
from gnnserve.datasets.graph_options import EdgeOptions, NodeOptions
from gnnserve.datasets.mirroring import mirror_and_merge
from gnnserve.datasets.tables.cells import quoted
from gnnserve.datasets.tables.doubts import FLOAT32_WHOLE_NUMBERS
from gnnserve.datasets.tables.formats import refuse_other_formats
from gnnserve.datasets.tables.opening import open_bytes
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
_PYG_CLASSES += [storage.EdgeStorage, EdgeIndex, Index, storage.AttrType, EdgeLayout, SortOrder]

# These options normally name columns of a table. If the file holds named arrays, as a .npz file
# does, they name arrays in the file instead.
_ARRAY_OPTIONS = "features", "source", "target", "weight"

_ID_NAMES = "ids", "node_ids"
_OTHER_NAMES = {"x": ("features", "node_features"), EDGE_INDEX: ("edges",)}


def read_saved(
    path: Path, nodes: NodeOptions, edges: EdgeOptions
) -> tuple[AnyData, Any, list[Account]]:
    """Return the graph in a file, its node ids, and a summary of what was found.

    Raises:
        DataError: The file does not hold one usable graph, or does not suit the options.
    """
    try:
        return _read(path, _load(path), nodes, edges)
    except DataError as error:
        message = str(error)
        if str(path) not in message:
            message = f"{path}: {message}"
        raise DataError(message) from None
    except (RuntimeError, AttributeError, TypeError, LookupError) as error:
        # PyG's objects raise these errors when their saved contents are malformed.
        raise DataError(f"the graph in {path} cannot be used: {summary(error)}") from None


def _read(
    path: Path, data: Any, nodes: NodeOptions, edges: EdgeOptions
) -> tuple[AnyData, Any, list[Account]]:
    account = Account()
    if isinstance(data, Mapping):
        data = _from_arrays(path, dict(data), nodes, edges, account)
    else:
        _refuse_array_options(path, nodes, edges)
        for store in data.stores:
            # PyG caches which attributes belong to nodes or edges in a `defaultdict`, which has
            # been loaded as a plain dict. PyG builds the cache anew when it is missing.
            vars(store).pop("_cached_attr", None)
    if nodes.feature_matrix:
        _add_feature_matrix(path, data, nodes.feature_matrix, nodes)
    ids = _take_ids(path, data, nodes, account)

    # `index_ids` and `checked_index` are called only to refuse bad ids and bad edges.
    counts = node_counts(data)
    index_ids(ids, counts)
    for edge_type, store in edge_stores(data).items():
        sizes = counts[edge_type.source], counts[edge_type.target]
        checked_index("data", store.get(EDGE_INDEX), sizes)

    edge_count = 0
    for edge_type in list(edge_stores(data)):
        edge_count += mirror_and_merge(data, edge_type, edges, account)
    node_count = sum(counts.values())
    account.headline = (
        f"{counted(node_count, 'node')} and {counted(edge_count, 'edge')}, from {path}"
    )
    _account_for_attributes(data, account)
    return data, ids, [account]


def _refuse_array_options(path: Path, nodes: NodeOptions, edges: EdgeOptions) -> None:
    """Raise DataError if an option names an array, although the file holds a PyG graph."""
    values = vars(nodes) | vars(edges)
    for option in _ARRAY_OPTIONS:
        if values[option]:
            raise DataError(f"{nodes.say(option)} names an array, but {path} holds a whole graph")


def _add_feature_matrix(path: Path, data: AnyData, matrix_path: Path, options: NodeOptions) -> None:
    """Set `data.x` from a .npy file, or raise DataError if the matrix does not suit the graph."""
    if isinstance(data, HeteroData) or data.x is not None:
        raise DataError(f"{options.say('feature_matrix')} is for a graph with no types and no x")
    data.x = torch.from_numpy(read_matrix(matrix_path, options))
    if data.num_nodes != len(data.x):
        sizes = f"{len(data.x):,} rows, but {path} has {data.num_nodes:,} nodes"
        raise DataError(f"{matrix_path} has {sizes}")


def _account_for_attributes(data: AnyData, account: Account) -> None:
    """Add a line to the summary for each attribute of the graph."""
    for owner, name, value in fields_of(data):
        fact = shape(value) if hasattr(value, "shape") else quoted(value)
        if owner and isinstance(data, HeteroData):
            node_or_edge_type = owner if isinstance(owner, str) else tuple(owner)
            fact += f", of {quoted(node_or_edge_type)}"
        account.add(quoted(name).strip("'"), fact)


def _load(path: Path) -> Any:
    """Return the PyG graph or the dict of named arrays in a file, or raise DataError."""
    arrays = _load_npz(path)
    if arrays is not None:
        return arrays
    try:
        saved = load_saved(path, _PYG_CLASSES)
    except UnpicklingError as error:
        if not zipfile.is_zipfile(path):
            with open_bytes(path) as file:
                refuse_other_formats(path, file.peek())
        advice = "Save a Data or a HeteroData with torch.save, or give tables as nodes and edges"
        if "ObjectDType" in str(error):
            advice = "Turn each NumPy array of objects into a list with tolist() before you save it"
        raise DataError(f"cannot read the graph in {path}: {error}. {advice}") from None
    match saved:
        case [Data() | HeteroData() as graph] | [Data() | HeteroData() as graph, None]:
            return graph
        case [dict(stores), None, kind] if kind is Data or kind is HeteroData:
            # PyG's `InMemoryDataset` saves its processed graph in this form.
            return kind.from_dict(stores)
        case {} if len(graphs := [each for each in saved.values() if _is_graph(each)]) == 1:
            return graphs[0]
        case {} if any(isinstance(key, tuple) for key in saved):
            raise DataError(f"{path} has edge types as keys. Save HeteroData.from_dict(it) instead")
        case Data() | HeteroData() | {}:
            return saved
    found = "several graphs, or none" if isinstance(saved, list | tuple) else type(saved).__name__
    raise DataError(f"{path} must hold one Data or HeteroData, and holds {found}")


def _is_graph(value: Any) -> bool:
    return isinstance(value, Data | HeteroData)


def _load_npz(path: Path) -> dict[str, Any] | None:
    """Return the arrays in a .npz archive, or None if the file is not such an archive."""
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
    """Build a `Data` from a dict of named arrays, such as the contents of a .npz file.

    The options may say which arrays hold the edges, the features and the weights. Otherwise the
    edges and the features are found by their usual names, such as `edge_index` and `x`. Every other
    array becomes an attribute under its own name.

    Raises:
        DataError: An array that an option names is missing, or there are no valid edges.
    """
    contents = f"It has {names(list(arrays))}"

    def take(option: str, key: Any) -> Any:
        """Remove the array `key` from `arrays`, and return it as a tensor.

        The user's summary gets a line which says that this array was used for `option`.
        """
        if key not in arrays:
            raise DataError(f"{nodes.say(option)} is {quoted(key)}, which {path} lacks. {contents}")
        account.add(option, f"the array {quoted(key)}")
        return _tensor(path, key, arrays.pop(key))

    made = {}
    if edges.source or edges.target:
        sources = take("source", edges.source)
        targets = take("target", edges.target)
        if sources.dim() != 1 or sources.shape != targets.shape:
            raise DataError(f"the sources and targets in {path} must be flat, and of one length")
        made[EDGE_INDEX] = torch.stack([sources, targets])
    if nodes.features:
        if len(nodes.features) > 1:
            raise DataError(f"{nodes.say('features')} must name one array of {path}")
        made["x"] = take("features", nodes.features[0])
    if edges.weight:
        made["edge_weight"] = take("weight", edges.weight)

    for name, other_names in _OTHER_NAMES.items():
        keys = [key for key in (name, *other_names) if key in arrays]
        if name in made or not keys:
            continue
        key = keys[0]
        tensor = _tensor(path, key, arrays.pop(key)) if key == name else take(name, key)
        made[name] = tensor.T if name == EDGE_INDEX and _has_edges_as_rows(key, tensor) else tensor

    index = made.get(EDGE_INDEX)
    if index is None and any(str(key).endswith("indptr") for key in arrays):
        raise DataError(
            f"{path} holds the parts of a sparse matrix in CSR form. {contents}. Join them with"
            " scipy.sparse.csr_array((data, indices, indptr), shape), and save that with save_npz"
        )
    if index is None or index.dim() != 2 or len(index) != 2:
        raise DataError(
            f"{path} has no edge_index of shape [2, edges]. {contents}. Give"
            f" {nodes.say('source', 'ARRAY')} and {nodes.say('target', 'ARRAY')}"
        )
    if index.is_floating_point() and index.numel():
        raise DataError(f"the edges in {path} must be integers, not {index.dtype}")
    rest = {str(key): _attribute(path, key, value) for key, value in arrays.items()}
    return Data.from_dict(rest | made | {EDGE_INDEX: index.long().contiguous()})


def _has_edges_as_rows(key: str, edges: torch.Tensor) -> bool:
    """Return whether an array has the shape [edges, 2], and so must be transposed.

    An array of shape [2, 2] could be in either layout. It is taken to be in PyG's layout, [2,
    edges], only if it is called `edge_index`.
    """
    if key == EDGE_INDEX and edges.shape == (2, 2):
        return False
    return edges.shape[1:] == (2,)


def _attribute(path: Path, key: Any, value: Any) -> Any:
    """Convert a NumPy array to a tensor, or to Python values if it is text or a scalar."""
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind in "US" or not value.ndim:
        return value.tolist()
    if value.dtype == np.uint64 and (value >= 2**63).any():  # Hashed ids are often this large.
        return value.astype(str).tolist()
    return _tensor(path, key, value)


def _tensor(path: Path, key: Any, value: Any) -> Any:
    """Convert a NumPy array to a tensor, with integers as int64 and floats as float32.

    A float64 array stays float64 if it has a value so large that float32 would round whole numbers.
    """
    if isinstance(value, torch.Tensor):
        return value
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
        raise DataError(f"{quoted(key)} in {path} must be an array of numbers")
    if value.dtype == np.float64 and (np.abs(value) > FLOAT32_WHOLE_NUMBERS).any():
        return torch.from_numpy(value)  # For example, float32 would round Unix times to minutes.
    dtype_by_kind = {"b": np.bool_, "f": np.float32}
    dtype = dtype_by_kind.get(value.dtype.kind, np.int64)
    return torch.from_numpy(value.astype(dtype, copy=False))


def _take_ids(path: Path, data: AnyData, options: NodeOptions, account: Account) -> Any:
    """Return the node ids as a list, or for a `HeteroData` as a dict of lists by node type.

    The ids come from the attribute that the `id` option names, or by default from `ids` or
    `node_ids`. A node type that has no such attribute uses its row numbers.

    Raises:
        DataError: The attribute does not hold valid ids, or the option names no attribute.
    """
    stores = dict(data.node_items()) if isinstance(data, HeteroData) else {NODE: data}
    wanted = [str(options.id)] if options.id is not None else _ID_NAMES
    ids = {}
    origins = []
    for node_type, store in stores.items():
        present = [name for name in wanted if name in store]
        if not present:
            continue
        name = present[0]
        try:
            ids[node_type] = as_list(as_node_ids(store[name]))
        except ValueError as error:
            raise DataError(f"{quoted(name)} in {path}: {error}") from None
        if "x" not in store and "num_nodes" not in store:
            store.num_nodes = len(ids[node_type])
        # An attribute that was found by its default name, `ids` or `node_ids`, is removed from the
        # graph. One that the option `id` names is kept, because the model may read it too.
        if options.id is None:
            del store[name]
        origin = quoted(name)
        if isinstance(data, HeteroData):
            origin += f" of {quoted(node_type)}"
        origins.append(origin)
    if options.id is not None and not ids:
        has = names(sorted({str(name) for _, name, _ in fields_of(data)}))
        raise DataError(f"{options.say('id')} is {quoted(options.id)}, but {path} has only {has}")
    account.add("ids", ", ".join(origins) or "row numbers")
    ids = {name: ids.get(name) or list(range(count)) for name, count in node_counts(data).items()}
    return ids if isinstance(data, HeteroData) else ids[NODE]
