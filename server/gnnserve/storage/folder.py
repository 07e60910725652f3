"""This module stores a folder of checksummed files, and replaces its contents atomically.

    manifest.json        This names the contents folder, and gives each file's size and SHA-256.
    contents-1f3a9c07/   This holds the files. It never changes once the manifest names it.

A writer fills a new contents folder and then renames a new manifest over the old one. A reader
therefore sees either the old contents or the new. The outer folder stays in place, so a bind mount
of it sees the new contents too.
"""

import fcntl
import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from gnnserve.errors import BundleError, summary
from gnnserve.progress import phase

MANIFEST = "manifest.json"

_CONTENTS = "contents-"


class Format(NamedTuple):
    """A `Format` describes one kind of stored folder, such as a bundle or a checkpoint.

    Attributes:
        name: The manifest gives this name as its "format".
        version: This version is the one that is written, and the newest that can be read.
        noun: Messages call the folder by this word.
        remedy: This sentence tells the user what to do if the folder is damaged.
    """

    name: str
    version: int
    noun: str
    remedy: str


class Folder:
    """A `Folder` gives access to a manifest and its files. Get one from `read` or `write`."""

    def __init__(self, root: Path, manifest: dict[str, Any]) -> None:
        self.root = root
        self.manifest = manifest
        self.contents: Path = root / manifest["contents"]

    @classmethod
    @contextmanager
    def read(cls, root: Path, kind: Format) -> Iterator[Self]:
        """Open a folder and check every file. Writers must wait until the `with` block ends.

        Raises:
            BundleError: The folder is missing, damaged, or of another or a newer format. If the
                `with` block raises an error such as KeyError, the manifest is taken to be
                malformed, and that error is turned into a BundleError too.
        """
        if not root.is_dir():
            raise BundleError(f"{root} is not a {kind.noun}: there is no such folder")
        try:
            with _locked(root, fcntl.LOCK_SH):
                folder = cls(root, _read_manifest(root / MANIFEST, kind))
                folder._verify(kind)
                yield folder
        except OSError as error:
            raise BundleError(f"cannot read {error.filename or root}: {error.strerror}") from None
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            how = f"it does not describe a {kind.noun} ({summary(error)})"
            raise _damaged(root / MANIFEST, kind, how) from error

    @classmethod
    @contextmanager
    def write(cls, root: Path, kind: Format) -> Iterator[Self]:
        """Yield an empty folder to fill, and publish it only if the `with` block succeeds.

        Raises:
            BundleError: `root` cannot be written, or holds something that is not of this format.
        """
        token = secrets.token_hex(4)
        is_new = not root.exists()
        if not is_new and not _may_replace(root, kind):
            raise BundleError(f"{root} exists and is not a {kind.noun}, so it will not be replaced")
        # A new folder is built under a hidden name, so that it never appears half written.
        staging = root.with_name(f".{root.name}.{token}") if is_new else root
        header = {"format": kind.name, "format_version": kind.version}
        folder = cls(staging, header | {"contents": _CONTENTS + token, "files": {}})
        # `litter` lists the folders to delete when this method ends. At first it holds the new
        # files, in case the write fails. Once those are published, it holds the old contents
        # instead.
        litter = [staging if is_new else folder.contents]
        try:
            staging.mkdir(parents=True, exist_ok=True)
            with _locked(staging, fcntl.LOCK_EX):
                folder.contents.mkdir()
                yield folder
                draft = folder._draft_manifest()
                if not is_new:
                    # Once the manifest is replaced below, readers may be using the new contents.
                    # `litter` is emptied first, so that a later failure cannot delete them.
                    litter = []
                draft.replace(staging / MANIFEST)
                _sync(staging)
                if is_new:
                    staging.rename(root)
                litter = _other_contents(root, token)
                _sync(root.parent)
        except OSError as error:
            raise BundleError(f"cannot write {root}: {error.strerror or summary(error)}") from None
        finally:
            for path in litter:
                shutil.rmtree(path, ignore_errors=True)

    def file(self, name: str) -> Path:
        """Return a file's path. Raise KeyError if the manifest has no checksum for that file."""
        if name not in self.manifest["files"]:
            raise KeyError(name)
        return self.contents / name

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        """Open a new file to write, and add its size and checksum to the manifest afterwards."""
        path = self.contents / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            yield file
        self.manifest["files"][name] = {"bytes": path.stat().st_size, "sha256": _sha256(path)}

    def _verify(self, kind: Format) -> None:
        """Raise BundleError unless every file has the size and the checksum in the manifest."""
        files = self.manifest["files"]
        total_bytes = sum(file["bytes"] for file in files.values())
        with phase(f"Checking the {kind.noun}", total_bytes) as advance:
            for name, expected in files.items():
                path = self.contents / name
                size = path.stat().st_size
                if size != expected["bytes"]:
                    raise _damaged(
                        path, kind, f"it has {size:,} bytes and should have {expected['bytes']:,}"
                    )
                if _sha256(path) != expected["sha256"]:
                    raise _damaged(path, kind, "its checksum is wrong")
                advance(size)

    def _draft_manifest(self) -> Path:
        """Write the manifest inside the contents folder, sync everything, and return its path."""
        draft = self.contents / MANIFEST
        with_checksum = self.manifest | {"sha256": _manifest_checksum(self.manifest)}
        draft.write_text(json.dumps(with_checksum, indent=2) + "\n")
        for path in (*self.contents.rglob("*"), self.contents, self.root):
            _sync(path)
        return draft


def remove_unfinished(parent: Path) -> None:
    """Remove the unfinished folders that killed writers left in `parent`.

    The caller must make sure that no writer is running there.
    """
    for path in parent.glob(".*"):
        if re.fullmatch(r"\..+\.[0-9a-f]{8}", path.name) and any(path.glob(_CONTENTS + "*")):
            shutil.rmtree(path, ignore_errors=True)


def _read_manifest(path: Path, kind: Format) -> dict[str, Any]:
    """Read a manifest, and raise BundleError if its format, version or checksum is wrong."""
    try:
        manifest = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise _damaged(path, kind, f"it is not JSON ({error})") from None
    if not isinstance(manifest, dict) or manifest.get("format") != kind.name:
        raise BundleError(f"{path} is not the manifest of a gnnserve {kind.noun}")
    version = manifest.get("format_version")
    if isinstance(version, int) and version > kind.version:
        raise BundleError(
            f"{path} has format version {version}, which is newer than this gnnserve reads"
            f" ({kind.version}). Upgrade gnnserve"
        )
    stored_checksum = manifest.pop("sha256", None)
    if stored_checksum != _manifest_checksum(manifest):
        raise _damaged(path, kind, "its checksum is wrong")
    return manifest


def _may_replace(root: Path, kind: Format) -> bool:
    """Return whether `root` is empty or was written by gnnserve, even if it is now damaged."""
    if not root.is_dir():
        return False
    names = {path.name for path in root.iterdir()}
    contents = {name for name in names if _is_contents(name)}
    others = names - contents
    if not others or (contents and others == {MANIFEST}):
        return True
    return MANIFEST in names and kind.name.encode() in (root / MANIFEST).read_bytes()


def _other_contents(root: Path, token: str) -> list[Path]:
    """List the contents folders in `root`, except the one that has `token` in its name."""
    return [path for path in root.iterdir() if _is_contents(path.name) and token not in path.name]


def _is_contents(name: str) -> bool:
    return bool(re.fullmatch(_CONTENTS + "[0-9a-f]{8}", name))


def _damaged(path: Path, kind: Format, how: str) -> BundleError:
    return BundleError(f"{path} is damaged: {how}. {kind.remedy}")


def _manifest_checksum(manifest: dict[str, Any]) -> str:
    """Hash a manifest's parsed contents, so that white space in its file does not matter.

    The keys are hashed in their stored order, and not sorted. The order of a model's inputs and of
    a graph's types matters, so a manifest with reordered keys must fail the check.
    """
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    with _opened(folder) as descriptor:
        with suppress(OSError):  # Some network file systems cannot lock a folder.
            fcntl.flock(descriptor, mode)
        yield


def _sync(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)
