"""This module defines `gnnserve trim`, which deletes old changes from the replicas' shared log."""

from contextlib import closing
from typing import Annotated

import typer

from gnnserve.cli.flags import with_config
from gnnserve.config import Config
from gnnserve.errors import ConfigError


@with_config("database")
def trim(
    version: Annotated[int, typer.Argument(min=0, help="The last change to forget.")],
    config: Config,
) -> None:
    """Delete the shared log's oldest changes. New replicas must then start from a snapshot."""
    if not config.database:
        raise ConfigError("give --database. The log in a state folder is trimmed by its server")

    from gnnserve.storage.logs.postgres import PostgresLog

    with closing(PostgresLog(config.database, create=False)) as log:
        newest = log.newest_graph()
        if version > newest:
            raise ConfigError(
                f"no replica could start, as the newest snapshot is of version {newest:,}. Take"
                " another, or trim to that"
            )
        log.trim(version)
        _, _, trimmed, head = log.extent()
    print(
        f"The log in {log.name} holds {head - trimmed:,} changes, up to version {head:,}."
        f" A replica needs a graph of version {trimmed:,} or later"
    )
