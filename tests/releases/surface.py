"""Every public name, as a line of text. A release's lines must be among those of each later one."""

import ast
import dataclasses
import inspect

import typer

import gnnserve
import gnnserve_client
from gnnserve.cli import app
from gnnserve.config import Config
from gnnserve.metrics import Metrics
from gnnserve.packing.prepare import Options
from gnnserve_client.wire.reasons import Reason


def surface():
    for package in (gnnserve, gnnserve_client):
        for name in package.__all__:
            yield from _of(f"{package.__name__}.{name}", getattr(package, name))
    for each in (*dataclasses.fields(Config), *dataclasses.fields(Options)):
        yield f"gnnserve.serve({each.name}=)"
    for name, command in typer.main.get_command(app).commands.items():
        for flag in (flag for each in command.params for flag in each.opts + each.secondary_opts):
            yield f"gnnserve {name} {flag if flag.startswith('-') else ''}".strip()
    metrics = (family.name for family in Metrics().registry.collect())
    yield from (f"metric {name}" for name in metrics if name.startswith("gnnserve"))
    yield from (f"reason {reason}" for reason in Reason)


def _of(path, value):
    yield path
    if inspect.isclass(value):
        ours = [each for each in value.__mro__ if each.__module__.startswith("gnnserve")]
        names = {name for each in ours for name in _members(each)}
        for name in sorted(name for name in names if not name.startswith("_")):
            yield from _of(f"{path}.{name}", getattr(value, name, None))
    made_by_users = ("Client", "AsyncClient", "Change", "Nodes", "Links", "Tls")
    if inspect.isfunction(value) or path.rpartition(".")[2] in made_by_users:
        for at, each in enumerate(inspect.signature(value).parameters.values()):
            if each.kind is each.POSITIONAL_OR_KEYWORD and each.name != "self":
                yield f"{path}({each.name} at {at})"
            elif each.kind is each.KEYWORD_ONLY:
                yield f"{path}({each.name}=)"


def _members(kind):
    yield from (*vars(kind), *inspect.get_annotations(kind))
    for node in ast.walk(ast.parse(inspect.getsource(kind))):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] * (ast.unparse(node.value) == "self")
