"""Where a server keeps its log, so that one test can run against both databases."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gnnserve.storage.logs.log import with_tables
from gnnserve_client import Change
from tests import postgres
from tests.graphs import FEATURES
from tests.waiting import wait_until


@dataclass(frozen=True)
class Log:
    state: Path
    database: str | None = None

    @property
    def flags(self):
        return {"state_dir": self.state, "database": self.database}

    @property
    def arguments(self):
        return ["--state-dir", self.state, *["--database", self.database] * bool(self.database)]

    def execute(self, statement):
        """A table's name is in braces."""
        if self.database:
            return postgres.execute(self.database, with_tables(statement, "gnnserve_"))
        with closing(sqlite3.connect(self.state / "log.sqlite")) as db, db:
            return db.execute(with_tables(statement)).fetchall()


def new_node(id):
    return Change().add_nodes([id], np.full((1, FEATURES), id / 1000))


def compacted(served):
    wait_until(lambda: served.metric("gnnserve_chores_total", chore="compact", result="ok"))
