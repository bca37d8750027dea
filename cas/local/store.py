"""Writing and deleting the objects of a data directory: one loose file for each."""

import fcntl
import json
import os
import shutil
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from cas.local.layout import LocalLayout
from cas.local.staging import LocalBatch, StagingArea
from cas.references import Ref, make_ref
from cas.stores import Freed, OldVersions, Stored
from cas.system.durability import locked, make_directory, sync_directory, write_once

# The original system's writers take no lock, so only age can show that one of their temporary files is dead.
_STALE_SECONDS = 3600
_GATE_SECONDS = 1.0
_UNLINKING_THREADS = 3


class LocalStore(LocalLayout):
    """Reading creates nothing. The first write creates the layout."""

    def batch(self) -> "closing[LocalBatch]":
        return closing(LocalBatch(self, self._staging))

    def store_id(self) -> str | None:
        try:
            return (self.root / "store-id").read_text(errors="replace")
        except (FileNotFoundError, NotADirectoryError):
            return None

    def claim(self, store_id: str) -> str:
        self.create()
        return write_once(self.root / "store-id", store_id.encode()).decode()

    def ping(self) -> None:
        os.stat(self.root / "store-id")

    @contextmanager
    def sweeping(self) -> Iterator[None]:
        """Take the sweep lock exclusively.

        Writers that overlap could share it for ever, so while we wait we lock the gate, which each new writer must
        pass. After a second we unlock the gate and try again later. Otherwise a long holder of the sweep lock,
        such as a backup, would hold up every writer.
        """
        fd = os.open(self._staging.root, os.O_RDONLY)
        try:
            while not self._lock_behind_gate(fd):
                time.sleep(4 * _GATE_SECONDS)
            yield
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)
            os.close(fd)

    def _lock_behind_gate(self, fd: int) -> bool:
        with locked(self.gate):
            deadline = time.monotonic() + _GATE_SECONDS
            while not _try_lock(fd):
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.002)
            return True

    def mark_bare(self, ref: Ref) -> None:
        """Keep this object's file for ever, even if a project comes to hold the same bytes and then deletes them."""
        make_directory(self.bare)
        (self.bare / ref.hex).touch()
        sync_directory(self.bare)

    def release(self, objects: Sequence[Stored]) -> None:
        """List them in a file. Any other file without a row may be someone's only copy, and is never deleted."""
        self._released_list.write_text(json.dumps(objects))

    def released(self) -> list[Stored]:
        try:
            return list(map(tuple, json.loads(self._released_list.read_bytes())))
        except (FileNotFoundError, ValueError):  # If the list is cut short, the rows were not deleted.
            return []

    def remove(self, objects: Sequence[Stored]) -> Freed:
        """Unlink from several threads, since freeing a file's blocks may wait for the disk, and writers wait for us."""
        from concurrent.futures import Future, ThreadPoolExecutor

        bare = self._marked_bare(objects)
        pending = deque(self._path_of(stored) for stored in objects if stored not in bare)

        def unlink_all() -> None:
            with suppress(IndexError):  # Raised once `pending` is empty.
                while True:
                    with suppress(FileNotFoundError):
                        os.unlink(pending.popleft())

        futures: list[Future[None]] = []
        with ThreadPoolExecutor(_UNLINKING_THREADS) as threads:
            with suppress(RuntimeError):  # An interpreter that is shutting down starts no thread.
                futures += (threads.submit(unlink_all) for _ in range(_UNLINKING_THREADS))
            unlink_all()
        for future in futures:
            future.result()
        self._released_list.unlink(missing_ok=True)
        return Freed(len(bare), sum(size for _pool, _digest, size, _key in bare))

    def _marked_bare(self, objects: Sequence[Stored]) -> set[Stored]:
        if not self.bare.exists():
            return set()
        return {stored for stored in objects if (self.bare / make_ref(*stored[:3]).hex).exists()}

    def clear_old_versions(self, hidden: Freed) -> OldVersions:
        return OldVersions()

    def set_aside_copies(self) -> list[str]:
        return sorted(map(str, self.root.glob("quarantine/*")))

    def set_aside(self, stored: Stored) -> str:
        ref = make_ref(*stored[:3])
        if not os.path.lexists(self.path(ref)):
            return ""
        folder = self.root / "quarantine"
        aside = f"{folder}/{ref.pool}.{ref.hex}.{time.time_ns()}"
        make_directory(folder)
        os.rename(self.path(ref), aside)
        sync_directory(folder)
        sync_directory(self.folders[ref.pool])
        return aside

    def clear_leftovers(self, *, dry_run: bool) -> Freed:
        sizes = []
        with self.sweeping():  # A new writer's folder is unlocked for a moment, but never while we hold this.
            dead = [folder for folder in self._staging.root.iterdir() if _is_abandoned(folder)]
        for folder in dead:
            with suppress(FileNotFoundError):  # Another collector may be here too.
                sizes += [file.stat().st_size for file in folder.rglob("*") if file.is_file()]
            if not dry_run:
                shutil.rmtree(folder, ignore_errors=True)
        for blobs in self.folders.values():
            with os.scandir(blobs) as files:
                for temporary in (file for file in files if file.name.endswith(".tmp")):
                    with suppress(FileNotFoundError):
                        status = temporary.stat()
                        if status.st_mtime < time.time() - _STALE_SECONDS:
                            sizes.append(status.st_size)
                            if not dry_run:
                                os.unlink(temporary)
        return Freed(len(sizes), sum(sizes))

    @property
    def _released_list(self) -> Path:
        return self.root / "sweeping.json"

    @cached_property
    def _staging(self) -> StagingArea:
        self.create()
        make_directory(Path(self.gate))
        return StagingArea(self.root / "staging")


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_abandoned(folder: Path) -> bool:
    """A writer keeps its staging folder locked for as long as it lives."""
    try:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except (FileNotFoundError, NotADirectoryError):
        return False
    try:
        return _try_lock(fd)
    finally:
        os.close(fd)
