"""The graph's history since it was packed: the log, and the state folder, which one server owns.

log.sqlite   every change since the checkpoint, unless the log is in PostgreSQL
graph/       the checkpoint: the graph as it was last compacted
snapshots/   bundles that were asked for. They are the user's to delete
layers/      the layered plan's state, which `state.py` keeps
"""

import fcntl
import logging
import os
import tempfile
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gnnserve.errors import ConfigError, ModelError, RequestError, StateError
from gnnserve.graph.changes import make_change
from gnnserve.graph.constraints import Constraints
from gnnserve.graph.overlay import Overlay
from gnnserve.graph.precision import float_types
from gnnserve.graph.schema import fingerprint
from gnnserve.graph.store import Graph
from gnnserve.model.preprocessing import Transform, require_same
from gnnserve.model.source import Source
from gnnserve.storage.arrays import map_graph, write_graph
from gnnserve.storage.bundle import BUNDLE, write_bundle
from gnnserve.storage.folder import Folder, Format, remove_unfinished
from gnnserve.storage.logs.log import Extent, Log
from gnnserve.storage.logs.sqlite import SqliteLog
from gnnserve.storage.packed import Packed

log = logging.getLogger("gnnserve")

_CHECKPOINT = Format(
    "gnnserve-checkpoint",
    1,
    "checkpoint",
    "Restore the state folder from a backup, or serve a snapshot that is at least as new",
)


class StateStore(ExitStack):
    """Closing it gives the folder up. Its methods raise StateError or BundleError."""

    def __init__(self, root: Path | None, database: str | None) -> None:
        """Without a folder, a temporary one holds the checkpoint.

        Raises:
            ConfigError: The folder cannot be made, or another server has it.
        """
        super().__init__()
        with ExitStack() as stack:
            root = root or Path(
                stack.enter_context(tempfile.TemporaryDirectory(prefix="gnnserve-"))
            )
            self.root = root = root.absolute()
            self._checkpoint, self._snapshots = root / "graph", root / "snapshots"
            try:
                root.mkdir(parents=True, exist_ok=True)
                lock = os.open(root / "lock", os.O_RDWR | os.O_CREAT, 0o666)
                stack.callback(os.close, lock)
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                message = f"another server is using --state-dir {root}. Give each its own"
                raise ConfigError(message) from None
            except OSError as error:
                raise ConfigError(f"cannot make --state-dir {root}: {error.strerror}") from None
            self.log = stack.enter_context(closing(_open_log(root / "log.sqlite", database)))
            if not self.log.extent().id and self._checkpoint.exists():
                raise StateError(f"{root} has a checkpoint, but its log is lost. Restore it")
            for folder in (root, self._snapshots):
                remove_unfinished(folder)
            self.push(stack.pop_all())

    def base_for(self, packed: Graph) -> Graph:
        """The newest graph to replay from: the packed one, or the checkpoint."""
        digests = _fingerprints(packed)
        self.log.begin_at(digests, packed.version)
        packed = replace(packed, version=self._version_of(packed, digests))
        extent = self.log.extent()
        # A server trims its own log to its checkpoint. A shared log is not trimmed for one replica.
        shorter = self.log.shared and self._checkpoint.exists()
        if packed.version >= extent.trimmed and not shorter:
            return packed
        if self._checkpoint.exists():
            packed = max(packed, self._read_checkpoint(extent), key=lambda graph: graph.version)
        if packed.version >= extent.trimmed:
            return packed
        if self.log.shared:
            raise self.log.snapshot_needed_error(packed.version)
        raise StateError(
            f"the log needs the graph at version {extent.trimmed:,}, and {self._checkpoint} is"
            f" missing or older. {_CHECKPOINT.remedy}"
        )

    def require_same_transforms(self, transforms: dict[str, Transform]) -> None:
        """Once the log is bound to its graph, every bundle must have the transforms that it had."""
        own = {name: [each.source.files, each.reference] for name, each in transforms.items()}
        with self.log.lock_head() as head:
            noted = self.log.note("transforms")
            if noted is None or not (self.log.shared or head > self.log.extent().origin):
                if noted != own:
                    self.log.set_note("transforms", own)
                return
        old = {name: Transform(Source(files), at) for name, (files, at) in noted.items()}
        try:
            require_same(transforms, old)
        except ModelError as error:
            raise StateError(f"{error}, or start with another {self._flag}") from None

    def placed(self, packed: Graph) -> Graph:
        """A bundle's graph, with the version that it has in this history."""
        return replace(packed, version=self._version_of(packed, _fingerprints(packed)))

    def replay(self, graph: Overlay, constraints: Constraints, last: int) -> None:
        """Bring an overlay up to a version."""
        if graph.version >= last:
            return
        constraints = constraints.for_replay()
        for version, steps in self.log.changes(graph.version, last):
            try:
                make_change(graph, steps, constraints)
            except RequestError as error:
                raise StateError(
                    f"this model cannot take change {version:,} of the log in {self.log.name}:"
                    f" {error}. Train and pack it on a newer snapshot"
                ) from None
            graph.version = version

    def write_checkpoint(self, folded: Graph) -> Graph:
        """Returns the same graph, mapped. The log may then be trimmed to its version."""
        with Folder.write(self._checkpoint, _CHECKPOINT) as folder:
            entry = write_graph(folder, "graph", folded)
            crc = self.log.crc_of(folded.version)  # before `extent` finds that nothing is lost
            folder.manifest |= {"log": self.log.extent().id, "last_crc": crc, "graph": entry}
            return map_graph(folder, entry)

    def write_snapshot(self, packed: Packed) -> Path:
        """The log knows its graph before it appears, so every snapshot belongs."""
        path = self._snapshots / f"{packed.graph.version}-{packed.model_version}.bundle"
        with Folder.write(path, BUNDLE) as folder:
            write_bundle(folder, packed)
            graph = map_graph(folder, folder.manifest["graph"])
            self.log.add_graph(_fingerprints(graph), graph.version)
        return path

    @property
    def _flag(self) -> str:
        return "--database" if self.log.shared else "--state-dir"

    def _read_checkpoint(self, extent: Extent) -> Graph:
        with Folder.read(self._checkpoint, _CHECKPOINT) as folder:
            graph = map_graph(folder, folder.manifest["graph"])
            # A database that was restored may have given the same version to another change.
            crcs = {folder.manifest.get("last_crc"), self.log.crc_of(graph.version)} - {None}
            if folder.manifest["log"] != extent.id or graph.version > extent.head or len(crcs) > 1:
                remedy = (
                    "Start with an empty --state-dir" if self.log.shared else _CHECKPOINT.remedy
                )
                raise StateError(f"{folder.root} does not go with the log. {remedy}")
        return graph

    def _version_of(self, packed: Graph, digests: list[str]) -> int:
        """Find the version of a bundle's graph, whatever float types its attributes have."""
        version = self.log.version_of(digests[0])
        if version is not None:
            return version
        # 0.1.0 cast every float to the model's type, which may have been float64.
        for dtype in (np.dtype(np.float32), np.dtype(np.float64)):
            version = self.log.version_of(fingerprint(packed, dtype))
            if version is not None:
                log.warning(
                    "The log in %s knows this graph only with %s as %s. Values that its checkpoint"
                    " and its earlier changes hold keep their precision until they are set again",
                    self.log.name,
                    ", ".join(_floats_other_than(packed, dtype)),
                    dtype,
                )
                return version
        raise StateError(
            f"this graph does not belong to the log in {self.log.name}: it is neither the one"
            " that the log began with nor one of its snapshots. Pack the model with the data"
            " and the ids of gnnserve.load_graph(snapshot), with no edge added or sorted and"
            " nothing scaled. To drop the log's changes and serve this graph instead, start"
            f" with another {self._flag}"
        )


def _fingerprints(graph: Graph) -> list[str]:
    """List a graph's own fingerprint, and then the one that it has in float32, if that differs.

    The next model may need other attributes cast than this one does. The second fingerprint is the
    same for both.
    """
    if _floats_other_than(graph, np.float32):
        return [fingerprint(graph), fingerprint(graph, np.float32)]
    return [fingerprint(graph)]


def _floats_other_than(graph: Graph, dtype: Any) -> list[str]:
    return sorted({name for (_, name), own in float_types(graph).items() if own != dtype})


def _open_log(file: Path, database: str | None) -> Log:
    if not database:
        return SqliteLog(file)
    if file.exists():
        with closing(SqliteLog(file)) as own:
            extent = own.extent()
        if extent.head > extent.origin:
            raise StateError(
                f"{file} holds changes, which --database would leave behind. Serve it without"
                " that, take a snapshot, and start every replica from the snapshot, with another"
                " --state-dir"
            )

    from gnnserve.storage.logs.postgres import PostgresLog  # psycopg is an extra

    return PostgresLog(database)
