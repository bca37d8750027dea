"""Where a data directory keeps each object, and reading it from there. Each pool is an OCI image layout."""

import errno
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cas.blobs import CHUNK, Blob, checked, damaged
from cas.errors import Damaged, Error
from cas.references import POOLS, Ref, digest_of, make_ref
from cas.stores import Stored
from cas.system.durability import LARGE, make_directory, release_cache, write_once
from cas.system.readahead import prefetched

MARKERS = {
    "oci-layout": b'{"imageLayoutVersion":"1.0.0"}',
    "index.json": b'{"schemaVersion":2,"manifests":[]}',
}


class LocalLayout:
    """The paths of a data directory, and the reading half of `BlobStore`. `LocalStore` adds the writing half."""

    def __init__(self, data_dir: str | os.PathLike[str]) -> None:
        self.data_dir = Path(data_dir).absolute()
        self.root = self.data_dir / "versioning"
        # A collector locks this folder while it waits for the sweep lock, which holds up new writers.
        self.gate = f"{self.root}/sweep-gate"
        # This file holds the id of the last of the original system's history rows that a finished adoption saw.
        self.watermark = self.root / "adopted-up-to"
        # An empty file here, named by a hash, says that `CasStore` was given that object. Collection then leaves it.
        self.bare = self.root / "bare"
        self.folders: dict[str, str] = {pool: f"{self.root}/{pool}/blobs/sha256" for pool in POOLS}

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker process gets only the directory, and none of our open files."""
        return type(self), (self.data_dir,)

    def path(self, ref: Ref) -> str:
        return f"{self.folders[ref.pool]}/{ref.hex}"

    def _path_of(self, stored: Stored) -> str:
        pool, digest, _size, _key = stored
        return f"{self.folders[pool]}/{digest.removeprefix('sha256:')}"

    def legacy_path(self, bare_hash: str) -> str:
        return f"{self.data_dir}/cas/sha256/{bare_hash[:2]}/{bare_hash}"

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        return map(self.open, refs, prefetched(map(self.path, refs)))

    def open(self, ref: Ref, path: str) -> Blob:
        """The object `ref`, verified, from the file at `path`."""
        if ref.size <= CHUNK:
            try:
                content = _read_small(path, ref.size)
                if len(content) == ref.size and digest_of(content) == ref.digest:
                    return Blob(ref, content)
            except OSError:
                pass  # Reading it as a stream, below, raises the right error.
        return checked(ref, _stored_chunks(ref, path))

    def create(self) -> None:
        for pool, folder in self.folders.items():
            make_directory(Path(folder))
            for name, content in MARKERS.items():
                if write_once(self.root / pool / name, content) != content:
                    raise Damaged("LAYOUT_DAMAGED", f"{self.root / pool / name} must hold exactly {content.decode()}.")

    def read_ahead(self, objects: Sequence[Stored]) -> Iterator[bytes | None]:
        """Returns no bytes. It only has the kernel start reading the files that come next."""
        return (None for _path in prefetched(map(self._path_of, objects)))

    def read(self, stored: Stored) -> bytes:
        ref = make_ref(*stored[:3])
        return self.open(ref, self.path(ref)).read()

    def read_from(self, ref: Ref, start: int) -> Iterator[bytes]:
        return _stored_chunks(ref, self.path(ref), start)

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
            try:  # It is large or damaged. Reading it through `open` says which, and names the fault.
                self.open(make_ref(pool, digest, size), path).drain()
            except Damaged as error:
                yield position, error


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
    if size > CHUNK:
        return False
    content = _read_small(path, size)
    return len(content) == size and digest_of(content) == digest


def _stored_chunks(ref: Ref, path: str, start: int = 0) -> Iterator[bytes]:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            left = os.fstat(fd).st_size
            if left != ref.size:
                raise damaged(ref, "", left)
            left -= os.lseek(fd, start, os.SEEK_SET)
            while left and (chunk := os.read(fd, min(left, CHUNK))):
                left -= len(chunk)
                yield chunk
                if (ref.size - left) % LARGE < len(chunk):  # This chunk crossed a multiple of LARGE.
                    release_cache(fd, ref.size - left)
        finally:
            os.close(fd)
    except FileNotFoundError:
        raise Damaged(
            "OBJECT_MISSING", f"The bytes of {ref.digest} are gone.", ref=ref.to_json(), fault="missing"
        ) from None
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # We ran short. The object may be fine.
            raise
        message = f"The bytes of {ref.digest} cannot be read: {error.strerror}."
        raise Damaged("OBJECT_DAMAGED", message, ref=ref.to_json(), fault="unreadable") from error
