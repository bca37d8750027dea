"""The workspace lock: writers share it, and a snapshot takes it alone.

It is the `flock` of the directory itself, so it adds no file, a crash frees it, and a shell
script can take it with `flock --shared WORKSPACE COMMAND`.
"""

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from cas.durability import locked

_held: dict[tuple[int, ...], tuple[int, bool]] = {}


def _holder(workspace: str | os.PathLike[str]) -> tuple[int, ...]:
    status = os.stat(workspace)
    return os.getpid(), threading.get_ident(), status.st_dev, status.st_ino


@contextmanager
def workspace_lock(workspace: str | os.PathLike[str], *, exclusive: bool = False) -> Iterator[None]:
    """Wait for the lock and hold it. A thread that holds it may take it again, either way."""
    if (key := _holder(workspace)) not in _held:
        with locked(os.fspath(workspace), shared=not exclusive) as fd:
            _held[key] = (fd, exclusive)
            try:
                yield
            finally:
                del _held[key]
        return
    fd, was_exclusive = _held[key]
    if was_exclusive or not exclusive:
        yield
        return
    fcntl.flock(fd, fcntl.LOCK_EX)
    _held[key] = (fd, True)
    try:
        yield
    finally:
        _held[key] = (fd, False)
        fcntl.flock(fd, fcntl.LOCK_SH)


@contextmanager
def without_workspace_lock(workspace: str | os.PathLike[str]) -> Iterator[None]:
    """Let go of the lock, if this thread holds it, while waiting for a process that may need it."""
    fd, is_exclusive = _held.get(_holder(workspace), (None, False))
    if fd is not None:
        fcntl.flock(fd, fcntl.LOCK_UN)
    try:
        yield
    finally:
        if fd is not None:
            fcntl.flock(fd, fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH)
