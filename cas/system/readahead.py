"""Reading many small files that may not be in the page cache, without waiting for the disk once for each."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import AnyStr

from cas.batching import batches

_GROUP, _FEWEST = 32, 4
_FIRST_BYTES = 256 << 10  # From there on, the kernel reads ahead by itself.
_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW


def prefetched(paths: Iterable[AnyStr]) -> Iterator[AnyStr]:
    """Yield `paths`. If the first file of a group is not cached, tell the kernel to start reading the whole group.

    This is only a hint. It keeps no file open, and leaves every fault for the reader to find.
    """
    for group in batches(paths, _GROUP):
        if sys.platform == "linux" and len(group) >= _FEWEST and _is_uncached(group[0]):
            for path in group:
                _start_reading(path)
        yield from group


def _is_uncached(path: str | bytes) -> bool:
    with suppress(OSError):
        fd = os.open(path, _FLAGS)
        try:
            os.preadv(fd, [bytearray(1)], 0, os.RWF_NOWAIT)
        except BlockingIOError:
            return True
        finally:
            os.close(fd)
    return False


def _start_reading(path: str | bytes) -> None:
    with suppress(OSError):
        fd = os.open(path, _FLAGS)
        try:
            os.posix_fadvise(fd, 0, _FIRST_BYTES, os.POSIX_FADV_WILLNEED)
        finally:
            os.close(fd)
