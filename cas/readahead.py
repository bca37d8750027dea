"""Reading many small files that may not be in the page cache, without waiting for the disk once for each."""

import os
import sys
from collections import deque
from collections.abc import Generator, Iterable

_AHEAD = 16
_FIRST_BYTES = 256 << 10  # From there on, the kernel reads ahead by itself.


def opened(paths: Iterable[str | bytes], flags: int = 0) -> Generator[int | OSError, None, None]:
    """For each path, a descriptor that lasts until the next is taken, or why there is none.

    Meanwhile the disk is fetching the files that follow.
    """
    window = deque[int | OSError]()
    try:
        for path in paths:
            window.append(_open(path, flags))
            if len(window) > _AHEAD:
                yield window[0]
                _close(window.popleft())
        while window:
            yield window[0]
            _close(window.popleft())
    finally:
        for file in window:
            _close(file)


def _open(path: str | bytes, flags: int) -> int | OSError:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | flags)  # A FIFO in a file's place must not hang us.
    except OSError as error:
        return error
    if sys.platform == "linux":
        try:  # noqa: SIM105 - `suppress` would cost more than the call
            os.posix_fadvise(fd, 0, _FIRST_BYTES, os.POSIX_FADV_WILLNEED)
        except OSError:
            pass
    return fd


def _close(file: int | OSError) -> None:
    if type(file) is int:
        os.close(file)
