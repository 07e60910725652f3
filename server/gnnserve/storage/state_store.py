"""This module keeps what has happened to the graph since it was packed.

The record consists of the update log and the *state folder*, which belongs to one server. The
folder holds:

    log.sqlite   This is the log of changes since the checkpoint, unless the log is in PostgreSQL.
    graph/       This is the *checkpoint*, which is the graph as it was last compacted.
    snapshots/   These bundles were written on request. Only the user deletes them.
    layers/      These are the layered plan's saved layer outputs, which `saved_layers.py` manages.
                 Each further model has its own, in layers-NAME/.
"""

import fcntl
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path

from gnnserve.errors import ConfigError, ModelError, RequestError, StateError
from gnnserve.graph.changes import make_change
from gnnserve.graph.constraints import Constraints
from gnnserve.graph.editor import Editor
from gnnserve.graph.history import History
from gnnserve.graph.lineage import Origin
from gnnserve.graph.overlay import Overlay
from gnnserve.graph.selection import without_table_rows
from gnnserve.graph.store import Graph
from gnnserve.model.preprocessing import Transform, require_same
from gnnserve.model.source import Source
from gnnserve.storage.arrays import map_graph, write_graph
from gnnserve.storage.bundle import BUNDLE, write_bundle
from gnnserve.storage.folder import Folder, Format, remove_unfinished
from gnnserve.storage.logs.log import Extent, Log
from gnnserve.storage.logs.redaction import redacted_version
from gnnserve.storage.logs.sqlite import SqliteLog
from gnnserve.storage.origins import fingerprints_of, note_parts, origin_of
from gnnserve.storage.packed import Packed
from gnnserve.storage.saved_layers import layers_folder
from gnnserve_client.wire import DEFAULT_MODEL

log = logging.getLogger("gnnserve")

_CHECKPOINT = Format(
    "gnnserve-checkpoint",
    2,
    "checkpoint",
    "Restore the state folder from a backup, or serve a snapshot that is at least as new",
)


class StateStore(ExitStack):
    """A `StateStore` holds the log open and the state folder locked, until it is closed.

    Its methods raise StateError or BundleError if the log or the folder cannot be used.
    """

    def __init__(self, root: Path | None, database: str | None) -> None:
        """Lock the state folder and open the log. If `root` is None, use a temporary folder.

        Raises:
            ConfigError: The folder cannot be made, or another server is using it.
        """
        super().__init__()
        with ExitStack() as stack:
            if root is None:
                root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gnnserve-")))
            root = root.absolute()
            self.root = root
            self._checkpoint = root / "graph"
            self._snapshots = root / "snapshots"
            _make_and_lock(root, stack)
            self.log = stack.enter_context(closing(_open_log(root / "log.sqlite", database)))
            if not self.log.extent().id and self._checkpoint.exists():
                raise StateError(f"{root} has a checkpoint, but its log is lost. Restore it")
            for folder in (root, self._snapshots):
                remove_unfinished(folder)
            self.push(stack.pop_all())

    def base_for(self, packed: Graph, history: History) -> tuple[Graph, Origin]:
        """Return the graph to replay the log on, which is the packed graph or the checkpoint.

        The packed graph is the graph in the bundle, and the checkpoint is the graph as compaction
        last wrote it. A new log begins at the packed graph, and takes over its `history`. The
        result also says which version the packed graph comes from, and what it adds to that.

        StateError is raised if the packed graph does not belong to the log. It is also raised if
        both graphs are too old, because the log has deleted changes that would have to be replayed.
        """
        digests = fingerprints_of(packed)
        self.log.begin_at(digests, packed.version, history)
        origin = origin_of(self.log, packed, digests[0])
        origin.require_complete()
        note_parts(self.log, packed, digests[0])
        return self._newest_usable(origin.graph_from(packed)), origin

    def checkpoint_if_newer_than(self, graph: Graph) -> Graph:
        if not self._checkpoint.exists():
            return graph
        checkpoint = self._read_checkpoint(self.log.extent())
        return checkpoint if checkpoint.version > graph.version else graph

    def require_same_transforms(self, transforms: dict[str, Transform]) -> None:
        """Raise StateError if a bundle's transforms differ from those that the log has recorded.

        A transform preprocesses a node type's features, and the log stores features that are
        already transformed. A bundle with other transforms would not match those features, so the
        transforms are fixed once the log holds a change or is shared between replicas. Until then,
        or if none are recorded yet, this method records the bundle's transforms.
        """
        current = {
            node_type: [transform.source.files, transform.reference]
            for node_type, transform in transforms.items()
        }
        with self.log.lock_head() as head:
            noted = self.log.note("transforms")
            if noted is None or not (self.log.shared or head > self.log.extent().origin):
                if noted != current:
                    self.log.set_note("transforms", current)
                return
        recorded = {
            node_type: Transform(Source(files), reference)
            for node_type, (files, reference) in noted.items()
        }
        try:
            require_same(transforms, recorded)
        except ModelError as error:
            raise StateError(f"{error}, or start with another {self._flag}") from None

    def replay(self, graph: Overlay, constraints: Constraints, last: int) -> None:
        """Apply the log's changes to an overlay, until it is at version `last`."""
        if graph.version >= last:
            return
        editor = Editor(graph, constraints.for_replay())
        for version, steps in self.log.changes(graph.version, last):
            try:
                make_change(editor, steps)
            except RequestError as error:
                raise StateError(
                    f"this model cannot take change {version:,} of the log in {self.log.name}:"
                    f" {error}. Train and pack it on a newer snapshot"
                ) from None
            graph.version = version

    def write_checkpoint(self, folded: Graph) -> Graph:
        """Save a compacted graph as the checkpoint, and return it mapped from the new files.

        The checkpoint includes every change up to the graph's version, so the log may then delete
        those changes.
        """
        with Folder.write(self._checkpoint, _CHECKPOINT) as folder:
            entry = write_graph(folder, "graph", folded)
            # The checkpoint records the CRC of its last change, to tie it to this log. The CRC is
            # read before `extent` is called, because `extent` raises an error if a shared log has
            # lost changes. In this order, a CRC from a database that was just restored cannot be
            # saved unnoticed.
            crc = self.log.crc_of(folded.version)
            folder.manifest |= {"log": self.log.extent().id, "last_crc": crc, "graph": entry}
            return map_graph(folder, entry)

    def write_snapshot(self, packed: Packed) -> Path:
        """Write a bundle of the live graph to the snapshots folder, and return its path.

        The graph's fingerprint, which is the hash by which the log recognises it, is added to the
        log before the bundle is published. So even after a crash, the log recognises the graph of
        every snapshot.
        """
        path = self._snapshots / f"{packed.graph.version}-{packed.model_version}.bundle"
        with Folder.write(path, BUNDLE) as folder:
            write_bundle(folder, packed)
            graph = map_graph(folder, folder.manifest["graph"])
            digests = fingerprints_of(graph)
            self.log.add_graph(digests, graph.version)
            note_parts(self.log, graph, digests[0])
        return path

    def snapshots_before(self, version: int) -> list[Path]:
        """List what the snapshots folder holds, except snapshots from a version onwards."""
        paths = []
        for path in sorted(self._snapshots.glob("*")):
            prefix, _, _ = path.name.partition("-")
            if not (prefix.isdecimal() and int(prefix) >= version):
                paths.append(path)
        return paths

    def delete_layer_state(self, but_for: Iterable[str] = ()) -> None:
        """Delete the saved layer outputs of every model but the named ones."""
        kept = set(map(layers_folder, but_for))
        for path in (self.root / layers_folder(DEFAULT_MODEL), *self.root.glob(layers_folder("*"))):
            if path.name not in kept:
                _delete(path)

    @property
    def _flag(self) -> str:
        """Return the flag that says where the log is, for use in messages."""
        return "--database" if self.log.shared else "--state-dir"

    def _newest_usable(self, packed: Graph) -> Graph:
        extent = self.log.extent()
        # A server with its own log deletes the changes that its checkpoint includes. If that log
        # still has every change since the packed graph, the server can start from the packed graph,
        # and need not read the checkpoint. A shared log keeps its changes when one replica writes a
        # checkpoint. That checkpoint may then be newer than the packed graph, and starting from it
        # leaves fewer changes to replay.
        checkpoint_may_be_newer = self.log.shared and self._checkpoint.exists()
        if packed.version >= extent.trimmed and not checkpoint_may_be_newer:
            return packed
        if self._checkpoint.exists():
            checkpoint = self._read_checkpoint(extent)
            if checkpoint.version > packed.version:
                packed = checkpoint
            elif checkpoint.version < redacted_version(self.log) <= packed.version:
                # This replica has missed an erasure, and will not replay it either.
                self.delete_layer_state()
                _delete(self._checkpoint)
        if packed.version >= extent.trimmed:
            return packed
        if self.log.shared:
            raise self.log.snapshot_needed_error(packed.version)
        raise StateError(
            f"the log needs the graph at version {extent.trimmed:,}, and {self._checkpoint} is"
            f" missing or older. {_CHECKPOINT.remedy}"
        )

    def _read_checkpoint(self, extent: Extent) -> Graph:
        """Map the checkpoint's graph. Raise StateError if it was not made from this log."""
        with Folder.read(self._checkpoint, _CHECKPOINT) as folder:
            graph = map_graph(folder, folder.manifest["graph"])
            # After a restore from a backup, the log may have reused the checkpoint's version number
            # for a different change. Two different CRCs reveal that. A missing CRC is ignored.
            crcs = {folder.manifest.get("last_crc"), self.log.crc_of(graph.version)} - {None}
            if folder.manifest["log"] != extent.id or graph.version > extent.head or len(crcs) > 1:
                remedy = (
                    "Start with an empty --state-dir" if self.log.shared else _CHECKPOINT.remedy
                )
                raise StateError(f"{folder.root} does not go with the log. {remedy}")
        return without_table_rows(graph)  # An older checkpoint may hold its model's table rows.


def _delete(folder: Path) -> None:
    try:
        if folder.exists():
            shutil.rmtree(folder)
    except OSError as error:
        raise StateError(f"cannot delete {folder}: {error.strerror}") from None


def _make_and_lock(root: Path, stack: ExitStack) -> None:
    """Make the state folder and lock it until `stack` closes. Raise ConfigError if either fails."""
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


def _open_log(file: Path, database: str | None) -> Log:
    """Open the log in PostgreSQL if a database is given, and otherwise in the SQLite file.

    Raises:
        StateError: A database is given, but the SQLite file holds changes that would be lost.
    """
    if not database:
        return SqliteLog(file)
    if file.exists():
        with closing(SqliteLog(file)) as local_log:
            extent = local_log.extent()
        if extent.head > extent.origin:
            raise StateError(
                f"{file} holds changes, which --database would leave behind. Serve it without"
                " that, take a snapshot, and start every replica from the snapshot, with another"
                " --state-dir"
            )

    # This import is late because it needs psycopg, which is an optional dependency.
    from gnnserve.storage.logs.postgres import PostgresLog

    return PostgresLog(database)
