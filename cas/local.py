"""Both pools as OCI image layouts in a data directory: one loose file for each object."""

import errno
import fcntl
import os
import shutil
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from cas.blobs import CHUNK, Blob, checked, damaged
from cas.durability import LARGE, locked, make_directory, release_cache, sync_directory, write_once
from cas.errors import Damaged, Error
from cas.readahead import prefetched
from cas.references import POOLS, Ref, digest_of, make_ref
from cas.staging import LocalBatch, StagingArea
from cas.stores import Freed, Stored

MARKERS = {
    "oci-layout": b'{"imageLayoutVersion":"1.0.0"}',
    "index.json": b'{"schemaVersion":2,"manifests":[]}',
}

# The original system's writers take no lock, so only age can show that one of their temporary files is dead.
_STALE_SECONDS = 3600
_GATE_SECONDS = 1.0
_UNLINKING_HELPERS = 3


class LocalStore:
    """Reading creates nothing. The first write creates the layout."""

    def __init__(self, data_dir: str | os.PathLike[str]) -> None:
        self.data_dir = Path(data_dir).absolute()
        self.root = self.data_dir / "versioning"
        self.gate = f"{self.root}/sweep-gate"
        self.folders: dict[str, str] = {pool: f"{self.root}/{pool}/blobs/sha256" for pool in POOLS}

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalStore, (self.data_dir,)

    def path(self, ref: Ref) -> str:
        return f"{self.folders[ref.pool]}/{ref.hex}"

    def _path_of(self, stored: Stored) -> str:
        return f"{self.folders[stored[0]]}/{stored[1][7:]}"

    def legacy_path(self, bare_hash: str) -> str:
        return f"{self.data_dir}/cas/sha256/{bare_hash[:2]}/{bare_hash}"

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        return map(self.open, refs, prefetched(map(self.path, refs)))

    def open(self, ref: Ref, path: str) -> Blob:
        """The object `ref`, verified, from the file at `path`."""
        if ref.size <= CHUNK:
            try:
                if len(content := _read_small(path, ref.size)) == ref.size and digest_of(content) == ref.digest:
                    return Blob(ref, content)
            except OSError:
                pass  # The slower way knows how to name the fault.
        return checked(ref, _stored_chunks(ref, path))

    def batch(self) -> "closing[LocalBatch]":
        return closing(_YieldingBatch(self, self._staging))

    def claim(self, store_id: str) -> str:
        self.create()
        return write_once(self.root / "store-id", store_id.encode()).decode()

    def create(self) -> None:
        for pool, folder in self.folders.items():
            make_directory(Path(folder))
            for name, content in MARKERS.items():
                if write_once(self.root / pool / name, content) != content:
                    raise Damaged("LAYOUT_DAMAGED", f"{self.root / pool / name} must hold exactly {content.decode()}.")

    def ping(self) -> None:
        os.stat(self.root / "store-id")

    def read_ahead(self, objects: Sequence[Stored]) -> Iterator[bytes | None]:
        return (None for _path in prefetched(map(self._path_of, objects)))

    def read(self, stored: Stored) -> bytes:
        ref = make_ref(*stored[:3])
        return self.open(ref, self.path(ref)).read()

    def inspect(self, objects: Sequence[Stored], *, quick: bool) -> Iterator[tuple[int, Error]]:
        is_intact = _has_size if quick else _has_hash
        paths = map(self._path_of, objects)
        for position, path in enumerate(paths if quick else prefetched(paths)):
            pool, digest, size, _key = objects[position]
            try:
                if is_intact(path, digest, size):
                    continue
            except OSError:
                pass
            try:  # The slower way knows how to name the fault.
                self.open(make_ref(pool, digest, size), path).drain()
            except Damaged as error:
                yield position, error

    @contextmanager
    def sweeping(self) -> Iterator[None]:
        """Overlapping writers would hold the sweep lock for ever, so new ones are stopped at the gate.

        The gate opens again after a moment: writers must not wait for as long as, say, a backup shares the lock.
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
            while not (is_locked := _try_lock(fd)) and time.monotonic() < deadline:
                time.sleep(0.002)
            return is_locked

    def release(self, objects: Sequence[Stored]) -> None:
        """A file that a crash leaves with no row is found again by the next put."""

    def remove(self, objects: Sequence[Stored]) -> None:
        """With the help of threads, since freeing a file's blocks may wait for the disk, and writers wait for us."""
        from concurrent.futures import Future, ThreadPoolExecutor

        pending = deque(map(self._path_of, objects))

        def unlink_all() -> None:
            with suppress(IndexError):
                while True:
                    with suppress(FileNotFoundError):
                        os.unlink(pending.popleft())

        helpers: list[Future[None]] = []
        with ThreadPoolExecutor(_UNLINKING_HELPERS) as threads:
            with suppress(RuntimeError):  # An interpreter that is shutting down starts no thread.
                helpers += (threads.submit(unlink_all) for _ in range(_UNLINKING_HELPERS))
            unlink_all()
        for helper in helpers:
            helper.result()

    def set_aside(self, stored: Stored) -> str:
        ref = make_ref(*stored[:3])
        if not os.path.lexists(self.path(ref)):
            return ""
        make_directory(folder := self.root / "quarantine")
        os.rename(self.path(ref), aside := f"{folder}/{ref.pool}.{ref.hex}.{time.time_ns()}")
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
                        if (status := temporary.stat()).st_mtime < time.time() - _STALE_SECONDS:
                            sizes.append(status.st_size)
                            if not dry_run:
                                os.unlink(temporary)
        return Freed(len(sizes), sum(sizes))

    @cached_property
    def _staging(self) -> StagingArea:
        self.create()
        make_directory(Path(self.gate))
        return StagingArea(self.root / "staging")


class _YieldingBatch(LocalBatch):
    """Lets a sweeper that is waiting go first."""

    @contextmanager
    def sealed(self) -> Iterator[None]:
        with locked(self._store.gate, shared=True):
            pass
        with super().sealed():
            yield


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_abandoned(folder: Path) -> bool:
    try:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except (FileNotFoundError, NotADirectoryError):
        return False
    try:
        return _try_lock(fd)
    finally:
        os.close(fd)


def _has_size(path: str, digest: str, size: int) -> bool:
    return os.stat(path).st_size == size


def _read_small(path: str, size: int) -> bytes:
    """Asking for one byte more shows a file that has grown, with no further call."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.read(fd, size + 1)
    finally:
        os.close(fd)


def _has_hash(path: str, digest: str, size: int) -> bool:
    """False also for a large file, which is left to be streamed."""
    return size <= CHUNK and len(content := _read_small(path, size)) == size and digest_of(content) == digest


def _stored_chunks(ref: Ref, path: str) -> Iterator[bytes]:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            if (left := os.fstat(fd).st_size) != ref.size:
                raise damaged(ref, "", left)
            while left and (chunk := os.read(fd, min(left, CHUNK))):
                left -= len(chunk)
                yield chunk
                if (ref.size - left) % LARGE == 0:
                    release_cache(fd, ref.size - left)
        finally:
            os.close(fd)
    except FileNotFoundError:
        raise Damaged(
            "OBJECT_MISSING", f"The bytes of {ref.digest} are gone.", ref=ref.to_json(), fault="missing"
        ) from None
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # The reader's trouble, not the object's.
            raise
        message = f"The bytes of {ref.digest} cannot be read: {error.strerror}."
        raise Damaged("OBJECT_DAMAGED", message, ref=ref.to_json(), fault="unreadable") from error
