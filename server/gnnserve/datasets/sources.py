"""Which files make the graph, and with what options: from keywords, flags or a TOML file."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from gnnserve.datasets.graph_options import EdgeOptions, NodeOptions
from gnnserve.datasets.tables.options import TableOptions, Wording
from gnnserve.errors import ConfigError
from gnnserve.settings import parse_setting, path, require_known, settings_of

Options = TypeVar("Options", NodeOptions, EdgeOptions)
Given = Mapping[str, Any]

UNTYPED = "node", "to", "node"

_SHARED = settings_of(TableOptions)
_FOR_ONE_TABLE = [f"{table}_{name}" for table in ("nodes", "edges") for name in _SHARED]
_ALL = [*settings_of(NodeOptions), *settings_of(EdgeOptions), *_FOR_ONE_TABLE]
_FOR_SAVED = ["id", "features", "feature_matrix", "source", "target", "weight"]
_FOR_SAVED += ["undirected", "merge_edges"]
_SPLITTING = "node_type_column", "edge_type_column"


@dataclass(frozen=True)
class Sources:
    nodes: dict[str, NodeOptions]
    edges: dict[tuple[str, str, str], EdgeOptions]
    typed: bool = False  # whether a TOML file names the types
    saved: Path | None = None  # a graph that stands in for the tables

    @property
    def files(self) -> list[Path]:
        named = [each.file for each in self.edges.values()]
        named += [
            file for each in self.nodes.values() for file in (each.file, each.feature_entries)
        ]
        return [each for each in named if each]


def describe(given: Given, say: Wording) -> Sources:
    """`given` holds graph, nodes, edges and the options. None means unset. Raises ConfigError."""
    for name in given:
        require_known(name, ["graph", "nodes", "edges", *_ALL])
    given = {name: value for name, value in given.items() if value is not None}
    if "graph" not in given:
        return _untyped(given, say, Path())
    if "nodes" in given or "edges" in given:
        raise ConfigError(f"give {say('graph')}, or {say('nodes')} and {say('edges')}, not both")
    graph = _file(given.pop("graph"), say("graph"), Path())
    if graph.suffix.lower() == ".toml":
        return _described(graph, given)
    if others := [name for name in given if name not in _FOR_SAVED]:
        raise ConfigError(f"{say(others[0])} is for tables, and {graph} is taken for a saved graph")
    return replace(_untyped(given | {"edges": graph}, say, Path()), saved=graph)


def _untyped(given: Given, say: Wording, folder: Path) -> Sources:
    if "edges" not in given:
        raise ConfigError(f"give {say('edges', 'FILE')}, or a whole {say('graph', 'FILE')}")

    def options(kind: type[Options], table: str) -> Options:
        own = {name: given[f"{table}_{name}"] for name in _SHARED if f"{table}_{name}" in given}
        file = {"file": given[table]} if table in given else {}
        return _options(kind, {**given, **own, **file}, replace(say, prefix=f"{table}_"), folder)

    nodes, edges = options(NodeOptions, "nodes"), options(EdgeOptions, "edges")
    if nodes.node_type_column is not None and edges.unknown_endpoints == "add":
        raise ConfigError(f"an added node would have no type for {say('node_type_column')}")
    return Sources({UNTYPED[0]: nodes}, {UNTYPED: edges})


def _described(file: Path, given: Given) -> Sources:
    """Options at the top are defaults for every table. Paths start from the file's folder."""
    top = _read_toml(file)
    say = Wording("toml", where=f" in {file}")
    for name in top:
        require_known(name, ["nodes", "edges", *_ALL], say.where)
    top |= {name: v.absolute() if isinstance(v, Path) else v for name, v in given.items()}
    if isinstance(top.get("edges"), str):
        return _untyped(top, say, file.parent)
    node_tables, edge_tables = top.get("nodes"), top.get("edges")
    if not (_are_tables(edge_tables, list) and _are_tables(node_tables, dict)):
        raise ConfigError(
            f"{file} needs a [nodes.NAME] table for each node type and an [[edges]] table for each"
            ' edge type, or else edges = "FILE"'
        )
    assert node_tables and edge_tables

    def options(kind: type[Options], own: Given, table: str, heading: str) -> Options:
        wording = Wording("toml", where=f" under {heading} in {file}")
        for name in own:
            require_known(name, ["file", *settings_of(kind)], wording.where)
        shared = {name: top[f"{table}_{name}"] for name in _SHARED if f"{table}_{name}" in top}
        if splitting := [name for name in _SPLITTING if name in own or name in top]:
            raise ConfigError(f"{file} names its types, so it cannot have {splitting[0]}")
        return _options(kind, {**top, **shared, **own}, wording, file.parent)

    nodes = {
        name: options(NodeOptions, own, "nodes", f"[nodes.{name}]")
        for name, own in node_tables.items()
    }
    edges: dict[tuple[str, str, str], EdgeOptions] = {}
    for number, own in enumerate(edge_tables, 1):
        heading = f"[[edges]] number {number}"
        edge_type = _edge_type(own.pop("type", None), nodes, f"{heading} in {file}")
        if "file" not in own or edge_type in edges:
            fault = "repeats an earlier type" if "file" in own else 'needs file = "FILE"'
            raise ConfigError(f"{heading} in {file} {fault}")
        edges[edge_type] = options(EdgeOptions, own, "edges", heading)
    return Sources(nodes, edges, typed=True)


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text("utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{file} is not UTF-8, as TOML must be") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{file} is not valid TOML: {error}") from None


def _are_tables(value: Any, within: type) -> bool:
    tables = value.values() if isinstance(value, dict) else value
    return bool(value) and isinstance(value, within) and all(isinstance(t, dict) for t in tables)


def _edge_type(value: Any, nodes: Given, where: str) -> tuple[str, str, str]:
    match value:
        case [str(source), str(relation), str(target)]:
            for name in (source, target):
                if name not in nodes:
                    raise ConfigError(
                        f"{where} names the node type {name!r}, but there is no [nodes.{name}]."
                        " An empty one takes its ids from the edges"
                    )
            return source, relation, target
    raise ConfigError(f'{where} needs type = ["SOURCE", "RELATION", "TARGET"]')


def _options(kind: type[Options], given: Given, say: Wording, folder: Path) -> Options:
    parsed = {
        name: parse_setting(declared, replace(say, prefix="")(name), given[name])
        for name, declared in settings_of(kind).items()
        if name in given
    }
    if parsed.get("dtype") == "int64" and not parsed.get("fill", 0.0).is_integer():
        raise ConfigError(f"{say('fill')} must be whole, to go with {say('dtype', 'int64')}")
    parsed |= {name: folder / v for name, v in parsed.items() if isinstance(v, Path)}
    file = _file(given["file"], f"a file{say.where}", folder) if "file" in given else None
    return kind(say, file=file, **parsed)


def _file(value: Any, origin: str, folder: Path) -> Path:
    if not isinstance(value, str) and not hasattr(value, "__fspath__"):
        raise ConfigError(f"{origin} must be a path, not a {type(value).__name__}")
    try:
        return folder / path(value)
    except ValueError:
        raise ConfigError(f"{origin} must be a path, not {value!r}") from None
