"""Adding objects to a data directory: write a temporary file, sync it, hard-link it to its address, sync the folder."""

import fcntl
import itertools
import os
import resource
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cas.blobs import CHUNK, Blob, verified, wrong_digest
from cas.local.layout import LocalLayout
from cas.references import Ref
from cas.system import durability, workers

# The first files of a batch start on their way to disk at once. Later small ones wait, because
# the batch may grow large enough for `syncfs`, which writes many files together more cheaply.
_WRITE_AT_ONCE = 24

# The files that all of this process's batches keep open to sync later. A batch that finds too many syncs its own.
_open_files: set[int] = set()


class StagingArea:
    """A folder of temporary files for each writing process, locked for as long as that process lives.

    The `flock` of `root` is the sweep lock: writers share it, and whoever deletes takes it exclusively.
    """

    def __init__(self, root: Path) -> None:
        durability.make_directory(root)
        self.root = root
        self._folders: dict[int, str] = {}
        self._names = itertools.count()

    def new_path(self) -> str:
        pid = os.getpid()
        if pid not in self._folders:
            # Until we have locked the new folder, `clear_leftovers` would take it for a dead writer's.
            with durability.locked(self.root, shared=True):
                folder = tempfile.mkdtemp(prefix=f"{pid}.", dir=self.root)
                fd = os.open(folder, os.O_RDONLY)
                fcntl.flock(fd, fcntl.LOCK_EX)
            workers.at_worker_exit(weakref.finalize(self, _remove_folder, pid, folder, fd))
            self._folders[pid] = folder
        # ext4 compares a new name with each one in its directory block. With long names, a block holds few.
        return f"{self._folders[pid]}/{next(self._names):060}.tmp"


def _remove_folder(pid: int, folder: str, fd: int) -> None:
    if pid == os.getpid():  # A forked child must leave its parent's folder alone.
        shutil.rmtree(folder, ignore_errors=True)
        os.close(fd)


class LocalBatch:
    """A data directory's `cas.stores.Batch`."""

    def __init__(self, layout: LocalLayout, area: StagingArea) -> None:
        self._layout = layout
        self._area = area
        self._root = os.open(area.root, os.O_RDONLY)
        self._staged: dict[str, str] = {}  # Address to temporary file.
        self._unsynced: list[int] = []  # Open temporary files that still need an fsync.

    def add(self, blob: Blob) -> None:
        address = self._layout.path(blob.ref)
        if address in self._staged:
            _check_sent_bytes(blob)
            return
        temporary = self._staged[address] = self._area.new_path()
        if os.access(address, os.F_OK):
            # With a link of our own, it does not matter if the collector unlinks the address before we publish.
            with suppress(FileNotFoundError):
                os.link(address, temporary)
                _check_sent_bytes(blob)
                self._layout.open(blob.ref, temporary).drain()
                return
        self._write(blob, temporary)

    def add_replacement(self, blob: Blob) -> None:
        durability.make_directory(Path(self._layout.folders[blob.ref.pool]))  # The whole folder may have been lost.
        temporary = self._staged[self._layout.path(blob.ref)] = self._area.new_path()
        self._write(blob, temporary)

    def _write(self, blob: Blob, temporary: str) -> None:
        fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        self._unsynced.append(fd)
        _open_files.add(fd)
        durability.write_chunks(fd, verified(blob.ref, blob.chunks(), wrong_digest), blob.ref.size)
        if not self._syncs_each():
            self._close_unsynced()
        elif len(self._unsynced) > durability.SYNC_EACH_UP_TO or len(_open_files) > _most_open_files():
            self._sync_each()
        elif len(self._unsynced) <= _WRITE_AT_ONCE or blob.ref.size > CHUNK:
            durability.start_writeback(fd)

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        for ref in refs:
            address = self._layout.path(ref)
            yield self._layout.open(ref, self._staged.get(address, address))

    @contextmanager
    def sealed(self) -> Iterator[None]:
        with durability.locked(self._layout.gate, shared=True):  # Let a collector that is waiting go first.
            pass
        if self._syncs_each():
            self._sync_each()
            durability.flush_drive(self._root)
        else:
            durability.sync_filesystem(self._root)
        with durability.locked(self._area.root, shared=True):
            yield

    def _syncs_each(self) -> bool:
        return durability.syncs_each(len(self._staged))

    def _sync_each(self) -> None:
        for fd in self._unsynced[_WRITE_AT_ONCE:]:
            durability.start_writeback(fd)
        for fd in self._unsynced:
            os.fsync(fd)
        self._close_unsynced()

    def _close_unsynced(self) -> None:
        while self._unsynced:
            fd = self._unsynced.pop()
            _open_files.discard(fd)
            os.close(fd)

    def publish(self) -> None:
        for address, temporary in self._staged.items():
            try:  # noqa: SIM105 - `suppress` would cost more than the link
                os.link(temporary, address)
            except FileExistsError:
                pass
        # Sync even if every link existed already: the writer that made one may not have synced yet.
        for folder in {address.rpartition("/")[0] for address in self._staged}:
            durability.sync_directory(folder)

    def close(self) -> None:
        os.close(self._root)
        self._close_unsynced()
        for temporary in self._staged.values():
            try:  # noqa: SIM105
                os.unlink(temporary)
            except FileNotFoundError:
                pass


def _most_open_files() -> int:
    """An eighth of what the process may open."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8


def _check_sent_bytes(blob: Blob) -> None:
    """A project holds only bytes that it has sent, even when the store has them already."""
    Blob(blob.ref, verified(blob.ref, blob.chunks(), wrong_digest)).drain()
