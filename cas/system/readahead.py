"""Reading many small files that may not be in the page cache, without waiting for the disk once for each."""

import os
import resource
import sys
from collections.abc import Iterable, Iterator, Sequence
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
        if sys.platform == "linux" and len(group) >= _FEWEST:
            _prefetch(group)
        yield from group


def _prefetch(group: Sequence[str | bytes]) -> None:
    before = _blocks_read()
    _start_reading(group[0])
    if _blocks_read() > before:
        for path in group[1:]:
            _start_reading(path)


def _blocks_read() -> int:
    """How many blocks this thread has requested from disks. A file in the page cache adds none."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock


def _start_reading(path: str | bytes) -> None:
    with suppress(OSError):
        fd = os.open(path, _FLAGS)
        try:
            os.posix_fadvise(fd, 0, _FIRST_BYTES, os.POSIX_FADV_WILLNEED)
        finally:
            os.close(fd)
