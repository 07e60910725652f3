"""This package is the `gnnserve` command.

Importing torch is slow. To keep `--help` quick, a subcommand imports torch only when it runs, and
only if it needs torch.
"""

import sys
from itertools import pairwise
from typing import Annotated

import typer

import gnnserve
from gnnserve.cli.bench import bench
from gnnserve.cli.compare import compare
from gnnserve.cli.demo import demo
from gnnserve.cli.explain import explain
from gnnserve.cli.health import health
from gnnserve.cli.help import PlainHelpCommand
from gnnserve.cli.inspect import inspect
from gnnserve.cli.manage import describe, reload, snapshot
from gnnserve.cli.pack import pack
from gnnserve.cli.predict import predict
from gnnserve.cli.score_links import links
from gnnserve.cli.serve import serve
from gnnserve.cli.trim import trim
from gnnserve.cli.update import update
from gnnserve.cli.verify import verify
from gnnserve.errors import ConfigError, GnnServeError
from gnnserve.logs import log, logs_are_json, show_logs

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (
    *(demo, pack, inspect, verify, serve),
    *(predict, links, explain, compare, update, bench),
    *(health, describe, reload, snapshot, trim),
):
    app.command(cls=PlainHelpCommand)(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"gnnserve {gnnserve.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Serve an unmodified PyTorch Geometric model over gRPC."""


def _refuse_stray_url(words: list[str]) -> None:
    """Raise ConfigError if a database's URL is given anywhere but after --database.

    The URL may contain a password. Without this check, a misplaced URL would cause some other
    error, whose message would quote the URL and so reveal the password.
    """
    for before, word in pairwise(words):
        if word.startswith(("postgresql://", "postgres://")) and before != "--database":
            raise ConfigError("a database's URL must follow --database")


def main() -> None:
    """Run the command line. An expected error is reported without a traceback."""
    show_logs("text", "info", all_loggers=True)
    try:
        _refuse_stray_url(sys.argv)
        app(prog_name="gnnserve")
    except Exception as error:
        expected = isinstance(error, GnnServeError)
        if logs_are_json():
            log.error("%s", error, exc_info=not expected)
            sys.exit(1)
        if expected:
            sys.exit(f"error: {error}")
        raise
