"""This module finds the served type that a command's --node-type or --edge-type means.

Each function first makes a call about nothing. If the type is wrong, or is needed but was not
given, the server's error then explains the problem.
"""

from dataclasses import replace

from gnnserve_client import Client, Description, NodeType


def find_node_type(
    client: Client, description: Description, name: str | None, output: str | None
) -> NodeType:
    """Return the type of the described model, with the asked output as its `output`."""
    spec = client.predict([], name, output=output, model=description.model)._spec
    node_types = description.node_types
    nodes = (
        node_types[name]
        if name
        else next(
            nodes
            for nodes in node_types.values()
            if nodes.output and (not output or output in nodes.outputs)
        )
    )
    return replace(nodes, output=spec)


def find_link_type(
    client: Client, description: Description, flag: str | None
) -> tuple[str, str, str]:
    """`flag` is RELATION, or SOURCE,TARGET, or SOURCE,RELATION,TARGET, or None if it is absent."""
    names = flag.split(",") if flag else []
    client.score_links([], names if len(names) > 1 else flag, model=description.model)
    matches = []
    for link_type in description.link_types:
        source, relation, target = link_type
        if names in ([], [relation], [source, target], [source, relation, target]):
            matches.append(link_type)
    [match] = matches
    return match
