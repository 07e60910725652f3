"""This module defines `gnnserve inspect`, which prints a report on a bundle."""

import logging

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gnnserve.cli.flags import with_config
from gnnserve.cli.serve import Bundle
from gnnserve.config import Config


@with_config(
    "device",
    "plan",
    "compile",
    "answer_cache",
    "cached_loader",
    "cache_size",
    "fanout",
    "memory",
    "batch_memory",
)
def inspect(bundle: Bundle, config: Config) -> None:
    """Show a bundle's schema, inputs, reach, plan and memory, as `serve` would find them."""
    from gnnserve.cli.report import report
    from gnnserve.logs import console, log

    if not console.is_terminal:
        log.setLevel(logging.WARNING)
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for heading, lines in report(bundle, config).items():
        table.add_row(heading, Text("\n".join(lines)))
    Console().print(table)
