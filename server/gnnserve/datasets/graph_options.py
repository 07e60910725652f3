"""This module defines the options of `read_graph`.

Each option is also a flag of `gnnserve pack`, and a key in a TOML file that describes a graph.
"""

from dataclasses import dataclass
from pathlib import Path

from gnnserve.datasets.tables.options import Selector, TableOptions, selector, selectors
from gnnserve.settings import integer, one_of, path, setting, switch


def _column(help: str) -> Selector | None:
    return setting(None, selector, "COLUMN", help)


def _columns(help: str) -> tuple[Selector, ...] | None:
    return setting(None, selectors, "COLUMNS", help)


@dataclass(frozen=True)
class NodeOptions(TableOptions):
    """These options say how to read one type of node: its ids, features and labels."""

    # This is the table of nodes. If it is None, the ids are the feature matrix's row numbers. If
    # there is no feature matrix either, the ids are those that the edges name.
    file: Path | None = None
    id: Selector | None = _column("The ids. Default: as its heading says, or the first.")
    row_ids: bool = setting(False, switch, "", "No column has ids: they are row numbers.")
    first_id: int | None = setting(
        None, integer(0), "N", "The id of the first row, where ids are row numbers. Default: 0."
    )
    id_kind: str | None = setting(
        None,
        one_of("integer", "text"),
        "NAME",
        "integer or text. Default: integer if every id is spelled as one.",
    )
    repeated_ids: str = setting(
        "fail", one_of("fail", "first", "last"), "NAME", "fail, or keep the first or last row."
    )
    features: tuple[Selector, ...] | None = _columns(
        "Make x, such as age,f_*,5..9. Default: the other columns of numbers."
    )
    node_attributes: tuple[Selector, ...] | None = _columns(
        "Each makes an attribute that its heading names. They are not part of x."
    )
    ignore: tuple[Selector, ...] | None = _columns("Are not features.")
    label: Selector | None = _column("Makes y, to train on. It is not a feature.")
    feature_matrix: Path | None = setting(
        None,
        path,
        "FILE",
        "A .npy or sparse file that adds to x, with a row for each row of the table.",
    )
    feature_entries: Path | None = setting(
        None, path, "FILE", "A table of id, feature number and value, which adds to x."
    )
    node_type_column: Selector | None = _column("Splits the nodes into types, for a HeteroData.")


@dataclass(frozen=True)
class EdgeOptions(TableOptions):
    """These options say how to read one table of edges."""

    file: Path | None = None
    source: Selector | None = _column("Where edges start. Default: by heading, or the first.")
    target: Selector | None = _column("Where edges end. Default: by heading, or the next.")
    weight: Selector | None = _column("Makes edge_weight.")
    edge_features: tuple[Selector, ...] | None = _columns("Make edge_attr.")
    edge_attributes: tuple[Selector, ...] | None = _columns(
        "Each makes an attribute that its heading names, such as time."
    )
    edge_key: Selector | None = _column("Each edge's key, by which a change can name it.")
    key_kind: str | None = setting(
        None,
        one_of("integer", "text"),
        "NAME",
        "integer or text. Default: integer if every key is spelled as one.",
    )
    edge_type_column: Selector | None = _column("Each edge's relation.")
    undirected: bool = setting(False, switch, "", "Add the reverse of each edge that lacks one.")
    merge_edges: bool = setting(
        False, switch, "", "Make repeated edges one, and sum their numbers, as PyG's coalesce does."
    )
    unknown_endpoints: str = setting(
        "fail",
        one_of("fail", "add", "skip"),
        "NAME",
        "For an end that is not a node: fail, add the node, or skip the edge.",
    )
