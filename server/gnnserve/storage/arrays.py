"""A graph as mappable .npy files, and the part of the manifest that says which is which."""

import operator
from typing import Any

import numpy as np
from numpy.lib.format import header_data_from_array_1_0, write_array_header_1_0

from gnnserve.graph.adjacency import Compressed
from gnnserve.graph.columns import chunks
from gnnserve.graph.ids import restore_ids
from gnnserve.graph.kernels import Array
from gnnserve.graph.store import Edges, EdgeType, Graph, Nodes
from gnnserve.storage.folder import Folder


def write_array(folder: Folder, stem: str, array: Any) -> str:
    with folder.create(name := f"{stem}.npy") as file:
        if isinstance(array, np.ndarray):
            np.save(file, array, allow_pickle=False)
        else:  # it is gathered as it is sliced
            header = header_data_from_array_1_0(none := array[:0])
            write_array_header_1_0(file, header | {"shape": (len(array), *none.shape[1:])})
            file.writelines(array[chunk].tobytes() for chunk in chunks(array))
    return name


def map_array(folder: Folder, name: str) -> Array:
    # Copy-on-write, as torch and numba want writable arrays and the file must never change.
    return np.asarray(np.load(folder.file(name), mmap_mode="c", allow_pickle=False))


def write_graph(folder: Folder, prefix: str, graph: Graph) -> dict[str, Any]:
    def write(group: str, arrays: dict[str, Array]) -> dict[str, str]:
        # Files are numbered, as a user's names need not be good file names.
        return {
            name: write_array(folder, f"{prefix}/{group}-{number}", array)
            for number, (name, array) in enumerate(arrays.items())
        }

    arrays = {name: v for name, v in graph.constants.items() if isinstance(v, np.ndarray)}
    return {
        "version": graph.version,
        "nodes": [
            {
                "type": name,
                "count": nodes.count,
                "ids": write(f"nodes{number}-ids", nodes.ids.arrays),
                "attributes": write(f"nodes{number}-attribute", nodes.attributes),
            }
            for number, (name, nodes) in enumerate(graph.nodes.items())
        ],
        "edges": [
            {
                "type": list(edge_type),
                "csc": write(f"edges{number}-csc", vars(edges.incoming)),
                "attributes": write(f"edges{number}-attribute", edges.attributes),
            }
            for number, (edge_type, edges) in enumerate(graph.edges.items())
        ],
        "arrays": write("array", arrays),
        "values": {name: v for name, v in graph.constants.items() if name not in arrays},
    }


def map_graph(folder: Folder, entry: dict[str, Any]) -> Graph:
    """Raises ValueError if the arrays do not go together, as no kernel checks an index."""

    def read(names: dict[str, str], rows: int | None = None) -> dict[str, Array]:
        arrays = {key: map_array(folder, name) for key, name in names.items()}
        if rows is not None and any(len(each) != rows for each in arrays.values()):
            raise ValueError(f"an attribute does not have {rows} rows")
        return arrays

    nodes, edges = {}, {}
    for each in entry["nodes"]:
        count = operator.index(each["count"])
        ids = restore_ids(read(each["ids"]), count)
        nodes[each["type"]] = Nodes(count, ids, read(each["attributes"], count))
    for each in entry["edges"]:
        store_key, csc = EdgeType(*each["type"]), Compressed(**read(each["csc"]))
        csc.require_sound(nodes[store_key.target].count, sources := nodes[store_key.source].count)
        edges[store_key] = Edges(csc, sources, read(each["attributes"], len(csc.edge_ids)))
    constants = read(entry["arrays"]) | entry["values"]
    return Graph(nodes, edges, constants, operator.index(entry["version"]))
