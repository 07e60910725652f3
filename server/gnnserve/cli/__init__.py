"""The `gnnserve` command. A command imports torch only once it runs, and only if it needs it."""

import logging
import sys
from typing import Annotated

import typer

import gnnserve
from gnnserve.cli.demo import demo
from gnnserve.cli.inspect import inspect
from gnnserve.cli.predict import predict
from gnnserve.cli.serve import serve
from gnnserve.errors import GnnServeError
from gnnserve.progress import LogHandler

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(demo)
app.command()(inspect)
app.command()(serve)
app.command()(predict)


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


def main() -> None:
    handler = LogHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%F %T"))
    logging.getLogger("gnnserve").addHandler(handler)
    logging.getLogger("gnnserve").setLevel(logging.INFO)
    try:
        app(prog_name="gnnserve")
    except GnnServeError as error:
        sys.exit(f"error: {error}")
