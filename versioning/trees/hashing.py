"""Hashing a workspace's files, and noticing when one changes under us."""

import hashlib
import os
import stat
from collections.abc import Callable, Sequence
from itertools import chain
from operator import attrgetter

from cas.blobs import CHUNK, file_changed
from cas.system import parallel
from cas.system.readahead import prefetched

Stamp = tuple[int, int, int, int, int, int]
Hashed = tuple[str, Stamp]

stamp_of: Callable[[os.stat_result], Stamp] = attrgetter(
    "st_size", "st_mode", "st_mtime_ns", "st_ctime_ns", "st_ino", "st_dev"
)

_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


def hash_files(paths: Sequence[bytes], meanwhile: Callable[[], object] | None = None) -> list[Hashed]:
    """The digest of each file, and its stamp at the time."""
    # Many files are worth spreading whatever their sizes. Among few, the large ones must be found.
    is_many = len(paths) * parallel.FILE_WEIGHT >= parallel.WORTH_SPREADING
    sizes = [0] * len(paths) if is_many or len(paths) == 1 else [os.lstat(path).st_size for path in paths]
    shares = parallel.spread(
        lambda share: [*map(_hash, prefetched(share))], parallel.shares_of(paths, sizes), meanwhile
    )
    return list(chain.from_iterable(shares))


def _hash(path: bytes) -> Hashed:
    fd = os.open(path, _FLAGS)
    try:
        left, mode, *_rest = stamp = stamp_of(os.fstat(fd))
        if not stat.S_ISREG(mode):
            raise file_changed(path)
        hasher = hashlib.sha256()
        while left and (chunk := os.read(fd, min(left, CHUNK // 4))):
            hasher.update(chunk)
            left -= len(chunk)
        if left or stamp != stamp_of(os.fstat(fd)):
            raise file_changed(path)
    finally:
        os.close(fd)
    return "sha256:" + hasher.hexdigest(), stamp
