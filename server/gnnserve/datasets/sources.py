"""This module works out which files make up a user's graph, and the options for reading each.

The user may give them as Python keywords, as command-line flags or in a TOML file.
"""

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

# A graph whose types are not named is read as this one node type and this one edge type.
UNTYPED_NODE = "node"
UNTYPED_EDGE = UNTYPED_NODE, "to", UNTYPED_NODE

# These options, such as `header`, apply to both the table of nodes and the table of edges. With a
# prefix, as in `edges_header` or `nodes_header`, an option applies to only one of the two.
_SHARED = settings_of(TableOptions)
_FOR_ONE_TABLE = [f"{table}_{name}" for table in ("nodes", "edges") for name in _SHARED]
_ALL = [*settings_of(NodeOptions), *settings_of(EdgeOptions), *_FOR_ONE_TABLE]
_FOR_SAVED = ["id", "features", "feature_matrix", "source", "target", "weight"]
_FOR_SAVED += ["undirected", "merge_edges"]
_SPLITTING = "node_type_column", "edge_type_column"


@dataclass(frozen=True)
class Sources:
    """`Sources` lists the files that make up a graph, with the options for reading each.

    Attributes:
        nodes: This maps each node type to its options, which include its files.
        edges: This maps each edge type to its options, which include its file.
        typed: This is true if a TOML file names the node types and the edge types.
        saved: This is the file of a saved graph, if one is to be read instead of tables.
    """

    nodes: dict[str, NodeOptions]
    edges: dict[tuple[str, str, str], EdgeOptions]
    typed: bool = False
    saved: Path | None = None

    @property
    def files(self) -> list[Path]:
        """Return the path of every table of edges, of nodes and of feature entries."""
        files = [edges.file for edges in self.edges.values()]
        for nodes in self.nodes.values():
            files += [nodes.file, nodes.feature_entries]
        return [file for file in files if file]


def describe(given: Given, say: Wording) -> Sources:
    """Check the user's arguments, and return the files and options that they describe.

    `given` maps "graph", "nodes", "edges" and the names of options to their values. A value of None
    means that the argument is not set. `say` writes an option's name in error messages as the user
    would type it, for example `--edges` or `edges`.

    Raises:
        ConfigError: An option is unknown or invalid, or the arguments do not go together.
    """
    for name in given:
        require_known(name, ["graph", "nodes", "edges", *_ALL])
    given = {name: value for name, value in given.items() if value is not None}
    if "graph" not in given:
        return _untyped(given, say, Path())
    if "nodes" in given or "edges" in given:
        raise ConfigError(f"give {say('graph')}, or {say('nodes')} and {say('edges')}, not both")
    graph = _file(given.pop("graph"), say("graph"), Path())
    if graph.suffix.lower() == ".toml":
        return _from_toml(graph, given)
    if others := [name for name in given if name not in _FOR_SAVED]:
        raise ConfigError(f"{say(others[0])} is for tables, and {graph} is taken for a saved graph")
    return replace(_untyped(given | {"edges": graph}, say, Path()), saved=graph)


def _untyped(given: Given, say: Wording, folder: Path) -> Sources:
    """Describe a graph that has one table of edges and at most one table of nodes."""
    if "edges" not in given:
        raise ConfigError(f"give {say('edges', 'FILE')}, or a whole {say('graph', 'FILE')}")

    def options(kind: type[Options], table: str) -> Options:
        values = {**given, **_prefixed_options(given, table)}
        if table in given:
            values["file"] = given[table]
        return parse_options(kind, values, replace(say, prefix=f"{table}_"), folder)

    nodes = options(NodeOptions, "nodes")
    edges = options(EdgeOptions, "edges")
    if nodes.node_type_column is not None and edges.unknown_endpoints == "add":
        raise ConfigError(f"an added node would have no type for {say('node_type_column')}")
    return Sources({UNTYPED_NODE: nodes}, {UNTYPED_EDGE: edges})


def _prefixed_options(given: Given, table: str) -> dict[str, Any]:
    """Return the options that were given for one table only, with their prefix removed.

    `table` is "nodes" or "edges". For example, for "edges" the option `edges_header` is returned as
    `header`.
    """
    return {name: given[f"{table}_{name}"] for name in _SHARED if f"{table}_{name}" in given}


def _from_toml(file: Path, given: Given) -> Sources:
    """Describe a graph from a TOML file, whose paths are relative to the file's own folder.

    Options at the top of the file are defaults for every table. The caller's own options, in
    `given`, override those defaults.
    """
    top = _read_toml(file)
    say = Wording("toml", where=f" in {file}")
    for name in top:
        require_known(name, ["nodes", "edges", *_ALL], say.where)
    for name, value in given.items():
        # A `Path` from the caller is relative to the working folder. It is made absolute here,
        # because a relative path would later be taken to start at the TOML file's folder.
        top[name] = value.absolute() if isinstance(value, Path) else value
    if isinstance(top.get("edges"), str):
        return _untyped(top, say, file.parent)
    return _typed(file, top)


def _typed(file: Path, top: Given) -> Sources:
    """Describe a graph whose TOML file has a section for each node type and each edge type."""
    node_sections = top.get("nodes")
    edge_sections = top.get("edges")
    if not (_are_sections(edge_sections, list) and _are_sections(node_sections, dict)):
        raise ConfigError(
            f"{file} needs a [nodes.NAME] table for each node type and an [[edges]] table for each"
            ' edge type, or else edges = "FILE"'
        )
    assert node_sections and edge_sections

    def options(kind: type[Options], section: Given, table: str, heading: str) -> Options:
        wording = Wording("toml", where=f" under {heading} in {file}")
        for name in section:
            require_known(name, ["file", *settings_of(kind)], wording.where)
        if splitting := [name for name in _SPLITTING if name in section or name in top]:
            raise ConfigError(f"{file} names its types, so it cannot have {splitting[0]}")
        values = {**top, **_prefixed_options(top, table), **section}
        return parse_options(kind, values, wording, file.parent)

    nodes = {
        name: options(NodeOptions, section, "nodes", f"[nodes.{name}]")
        for name, section in node_sections.items()
    }
    edges: dict[tuple[str, str, str], EdgeOptions] = {}
    for number, section in enumerate(edge_sections, 1):
        heading = f"[[edges]] number {number}"
        edge_type = _edge_type(section.pop("type", None), nodes, f"{heading} in {file}")
        if "file" not in section:
            raise ConfigError(f'{heading} in {file} needs file = "FILE"')
        if edge_type in edges:
            raise ConfigError(f"{heading} in {file} repeats an earlier type")
        edges[edge_type] = options(EdgeOptions, section, "edges", heading)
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


def _are_sections(value: Any, container: type) -> bool:
    """Return whether a TOML value is a non-empty collection of sections.

    `container` is the type that the collection must have: `list` for [[edges]] sections, and `dict`
    for [nodes.NAME] sections.
    """
    sections = value.values() if isinstance(value, dict) else value
    if not value or not isinstance(value, container):
        return False
    return all(isinstance(section, dict) for section in sections)


def _edge_type(value: Any, nodes: Given, where: str) -> tuple[str, str, str]:
    """Return an [[edges]] section's `type`, or raise ConfigError if it is missing or invalid."""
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


def parse_options(kind: type[Options], given: Given, say: Wording, folder: Path) -> Options:
    """Build a `NodeOptions` or an `EdgeOptions`, as `kind` says, from the values in `given`.

    Values that are not options of that class are ignored. A relative path is taken to start at
    `folder`.
    """
    say_unprefixed = replace(say, prefix="")
    parsed = {
        name: parse_setting(declared, say_unprefixed(name), given[name])
        for name, declared in settings_of(kind).items()
        if name in given
    }
    if parsed.get("dtype") == "int64" and not parsed.get("fill", 0.0).is_integer():
        raise ConfigError(f"{say('fill')} must be whole, to go with {say('dtype', 'int64')}")
    parsed |= {name: folder / value for name, value in parsed.items() if isinstance(value, Path)}
    file = _file(given["file"], f"a file{say.where}", folder) if "file" in given else None
    return kind(say, file=file, **parsed)


def _file(value: Any, origin: str, folder: Path) -> Path:
    """Return `value` as a path. A relative path is taken to start at `folder`.

    If `value` is not a path, raise a ConfigError whose message calls the argument `origin`.
    """
    if not isinstance(value, str) and not hasattr(value, "__fspath__"):
        raise ConfigError(f"{origin} must be a path, not a {type(value).__name__}")
    try:
        return folder / path(value)
    except ValueError:
        raise ConfigError(f"{origin} must be a path, not {value!r}") from None
