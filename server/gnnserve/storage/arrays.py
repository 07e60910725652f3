"""This module stores a graph as .npy files that can be memory-mapped.

The graph's entry in the folder's manifest says which file holds which array.
"""

import operator
from typing import Any

import numpy as np
from numpy.lib.format import header_data_from_array_1_0, write_array_header_1_0

from gnnserve.graph.adjacency import Compressed
from gnnserve.graph.columns import chunks
from gnnserve.graph.edge_keys import EdgeKeys
from gnnserve.graph.ids import restore_ids
from gnnserve.graph.kernels import Array
from gnnserve.graph.store import Edges, EdgeType, Graph, Nodes, store_key_from_json
from gnnserve.storage.folder import Folder


def write_array(folder: Folder, stem: str, array: Any) -> str:
    """Write an array as a .npy file, and return the file's name.

    `array` may also be an array-like object that gathers its rows only when it is sliced. Such an
    object is written in chunks, so that its rows are never all in memory at once.
    """
    name = f"{stem}.npy"
    with folder.create(name) as file:
        if isinstance(array, np.ndarray):
            np.save(file, array, allow_pickle=False)
        else:
            empty = array[:0]
            header = header_data_from_array_1_0(empty)
            write_array_header_1_0(file, header | {"shape": (len(array), *empty.shape[1:])})
            file.writelines(array[chunk].tobytes() for chunk in chunks(array))
    return name


def map_array(folder: Folder, name: str) -> Array:
    """Map a .npy file into memory.

    The mapping is copy-on-write, because torch and numba want writable arrays and the file must
    never change.
    """
    return np.asarray(np.load(folder.file(name), mmap_mode="c", allow_pickle=False))


def write_graph(folder: Folder, prefix: str, graph: Graph) -> dict[str, Any]:
    """Write a graph's arrays under the subfolder `prefix`, and return its manifest entry."""

    def write(group: str, arrays: dict[str, Array]) -> dict[str, str]:
        # Files are numbered, because a user's attribute names may not be valid file names.
        return {
            name: write_array(folder, f"{prefix}/{group}-{number}", array)
            for number, (name, array) in enumerate(arrays.items())
        }

    constants = graph.constants
    arrays = {name: value for name, value in constants.items() if isinstance(value, np.ndarray)}
    return {
        "version": graph.version,
        "nodes": [
            {
                "type": node_type,
                "count": nodes.count,
                "ids": write(f"nodes{number}-ids", nodes.ids.arrays),
                "attributes": write(f"nodes{number}-attribute", nodes.attributes),
            }
            for number, (node_type, nodes) in enumerate(graph.nodes.items())
        ],
        "edges": [
            {
                "type": list(edge_type),
                "csc": write(f"edges{number}-csc", vars(edges.incoming)),
                "attributes": write(f"edges{number}-attribute", edges.attributes),
                "keys": write(f"edges{number}-keys", edges.keys.arrays if edges.keys else {}),
            }
            for number, (edge_type, edges) in enumerate(graph.edges.items())
        ],
        "arrays": write("array", arrays),
        "values": {name: value for name, value in constants.items() if name not in arrays},
        "defaults": [
            [store_key, name, write_array(folder, f"{prefix}/default-{number}", row)]
            for number, ((store_key, name), row) in enumerate(graph.defaults.items())
        ],
    }


def map_graph(folder: Folder, entry: dict[str, Any]) -> Graph:
    """Map the graph that a manifest entry describes into memory.

    Raises:
        ValueError: The arrays are inconsistent with each other. They are checked here because the
            numba kernels do not check their indices.
    """

    def read(files: dict[str, str], rows: int | None = None) -> dict[str, Array]:
        arrays = {name: map_array(folder, file) for name, file in files.items()}
        if rows is not None and any(len(array) != rows for array in arrays.values()):
            raise ValueError(f"an attribute does not have {rows} rows")
        return arrays

    nodes = {}
    for node_entry in entry["nodes"]:
        count = operator.index(node_entry["count"])
        ids = restore_ids(read(node_entry["ids"]), count)
        nodes[node_entry["type"]] = Nodes(count, ids, read(node_entry["attributes"], count))
    edges = {}
    for edge_entry in entry["edges"]:
        edge_type = EdgeType(*edge_entry["type"])
        csc = Compressed(**read(edge_entry["csc"]))
        num_targets = nodes[edge_type.target].count
        num_sources = nodes[edge_type.source].count
        csc.require_sound(num_targets, num_sources)
        attributes = read(edge_entry["attributes"], len(csc.edge_ids))
        keys = None
        if key_files := edge_entry.get("keys"):  # Older formats have no such entry.
            keys = EdgeKeys(**read(key_files))
            keys.require_sound(len(csc.edge_ids))
        edges[edge_type] = Edges(csc, num_sources, attributes, keys)
    constants = read(entry["arrays"]) | entry["values"]
    defaults = {
        (store_key_from_json(store_key), name): np.load(folder.file(file), allow_pickle=False)
        for store_key, name, file in entry.get("defaults", ())  # Older formats have none.
    }
    graph = Graph(nodes, edges, constants, operator.index(entry["version"]), defaults)
    for (store_key, name), row in defaults.items():
        if row.shape != graph.stores[store_key].attributes[name].shape[1:]:
            raise ValueError(f"the default of {name} is not one row")
    return graph
