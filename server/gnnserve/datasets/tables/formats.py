"""This module names the common formats that are not read, and says how to convert each."""

import re
from pathlib import Path

from gnnserve.errors import DataError

_AS_EDGE_LIST = "and write it with nx.write_edgelist(G, path, data=False)"
NEIGHBOUR_LISTS = (
    "If each line lists a node and its neighbours, it is an adjacency list: load it into NetworkX,"
    f" for example with nx.read_adjlist, {_AS_EDGE_LIST}"
)

_WITH_PANDAS = "Read it with pandas, and write it with to_parquet"

# Each key is a pattern for a file's first bytes.
_NOT_READ = {
    rb"PK\x03\x04": "a zip archive, as a workbook, a .npz and a .pt file are. Save a workbook's"
    " sheet as CSV, unpack an archive, or give a saved graph as the whole graph",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    rb"\x93NUMPY": "a NumPy array. Give features as the feature matrix, and save edges with"
    " np.savez(path, edge_index=edges)",
    rb"\xfd7zXZ": "compressed with xz. Unpack it with unxz",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the data with git lfs pull",
    rb"ARROW1": f"an Arrow or Feather file. {_WITH_PANDAS}",
    rb"SQLite format": "an SQLite database. Export the table with sqlite3 -header -csv",
    rb"\x89HDF": "an HDF5 file. Read its arrays with h5py, and save them with np.savez",
    rb"MATLAB \d": "a MATLAB file. Read it with scipy.io.loadmat, and save its matrix with"
    " scipy.sparse.save_npz",
    rb"\x80[\x02-\x05][^\x8a]": "a pickle, which is not safe to load. Load it yourself, and save a"
    " table with to_parquet or a graph with torch.save",
    rb"(<\?xml.{0,999})?<graphml": f"GraphML. Read it with nx.read_graphml, {_AS_EDGE_LIST}",
    rb"<\?xml": "XML. Export the nodes and the edges as CSV",
    rb"((Creator|Version|#)[^\n]*\n\s*)*graph\s+\[\s": "GML. Read it with nx.read_gml,"
    f" {_AS_EDGE_LIST}",
    rb"\*[Vv]ertices +\d": f"a Pajek file. Read it with nx.read_pajek, {_AS_EDGE_LIST}",
    rb'\{\s*"|\[\s*[\[{]': "JSON. Put its list of nodes or of edges in a pandas DataFrame, and"
    " write that with to_parquet",
}

# These folders hold a log which says that some of the files beside them are out of date.
_TABLE_LOGS = {
    "_delta_log": "a Delta table. Convert it with"
    " deltalake.DeltaTable(path).to_pandas().to_parquet(new_path)",
    ".hoodie": "a Hudi table. Export its current rows as Parquet",
}


def refuse_other_formats(path: Path, first_bytes: bytes) -> None:
    """Raise DataError if a file starts as one of the formats that are not read."""
    start = first_bytes.removeprefix(b"\xef\xbb\xbf").lstrip()
    for pattern, description in _NOT_READ.items():
        if re.match(pattern, start, re.DOTALL):
            raise DataError(f"{path} is {description}")


def refuse_table_logs(folder: Path) -> None:
    """Raise DataError if a folder's files are not simply the parts of one table."""
    for name, description in _TABLE_LOGS.items():
        if (folder / name).is_dir():
            raise DataError(f"{folder} is {description}")
