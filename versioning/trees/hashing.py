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

# The fields of `stat` that show whether a file has changed, in the order that `stamp_of` gives.
Stamp = tuple[int, int, int, int, int, int]
Hashed = tuple[str, Stamp]

stamp_of: Callable[[os.stat_result], Stamp] = attrgetter(
    "st_size", "st_mode", "st_mtime_ns", "st_ctime_ns", "st_ino", "st_dev"
)

_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_SHARE = 12 << 20  # With less, workers often wait for a parent that is busy with `meanwhile`.


def hash_files(paths: Sequence[bytes], meanwhile: Callable[[], object] | None = None) -> list[Hashed]:
    """The digest of each file, and its stamp at the time."""
    # Sizes help to share out a few large files. Many files are worth spreading whatever their sizes.
    if len(paths) == 1 or len(paths) * parallel.FILE_WEIGHT >= parallel.WORTH_SPREADING:
        sizes = [0] * len(paths)
    else:
        sizes = [os.lstat(path).st_size for path in paths]
    hashed_shares = parallel.spread(_hash_share, parallel.shares_of(paths, sizes, _SHARE), meanwhile)
    return list(chain.from_iterable(hashed_shares))


def _hash_share(paths: Sequence[bytes]) -> list[Hashed]:
    return [_hash(path) for path in prefetched(paths)]


def _hash(path: bytes) -> Hashed:
    fd = os.open(path, _FLAGS)
    try:
        status = os.fstat(fd)
        stamp, left = stamp_of(status), status.st_size
        if not stat.S_ISREG(status.st_mode):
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
