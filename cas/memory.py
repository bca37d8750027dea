"""Keeping a process's memory bounded, whatever its threads are asked to read.

Code that builds values from input estimates their size first, and spends it from a `Budget`. That bounds one piece of
work. To bound them together, only one `task` of a process may be large at a time, and the others wait for it.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from cas import limits
from cas.errors import Invalid, TooLarge, Unavailable

_SETTING = "SCIENCEDISCOVERY_MEMORY_GB"
_USUAL_GB = 2


@cache
def _gigabytes() -> int:
    given = os.environ.get(_SETTING, "").strip() or str(_USUAL_GB)
    if not given.isdecimal() or int(given) < _USUAL_GB:
        raise Invalid("INVALID_SETTING", f"{_SETTING} must be a whole number of at least {_USUAL_GB}, not {given!r}.")
    return int(given)


def scaled(limit: int) -> int:
    """A limit that suits a process of 2 GB, raised in step with the memory that this one has been allowed."""
    return limit * _gigabytes() // _USUAL_GB


class _Tasks(threading.local):
    depth = 0  # How many tasks this thread is inside.
    is_large = False  # Whether it holds `_large_task`.
    wait_seconds: float = -1  # As for `Lock.acquire`, -1 means without end.


_tasks = _Tasks()
_large_task = threading.Lock()


@contextmanager
def task(wait_seconds: float | None = None) -> Iterator[None]:
    """A piece of work, such as a request, whose values are let go when it ends.

    If it turns out large, it waits up to `wait_seconds` for another thread's large task. By default it waits as long
    as the task around it would, and for ever if there is none.
    """
    was_large, outer_wait = _tasks.is_large, _tasks.wait_seconds
    _tasks.depth += 1
    if wait_seconds is not None:
        _tasks.wait_seconds = wait_seconds
    try:
        yield
    finally:
        _tasks.depth -= 1
        _tasks.wait_seconds = outer_wait
        if _tasks.is_large and not was_large:
            _tasks.is_large = False
            _large_task.release()


def is_large() -> bool:
    """Whether this thread's task is the process's large one."""
    return _tasks.is_large


def expect(size: int) -> None:
    """Call this before building about `size` bytes of values. It may wait, or raise `SERVER_BUSY`."""
    if size <= limits.SMALL_MEMORY or _tasks.is_large or not _tasks.depth:
        return
    if not _large_task.acquire(timeout=_tasks.wait_seconds):
        raise Unavailable("SERVER_BUSY", "Another request that needs much memory is under way. Try again shortly.")
    _tasks.is_large = True


class Budget:
    """The bytes of memory that some values may take together. `what` names the values in a refusal.

    The default is the limit on one value.
    """

    def __init__(self, what: str, limit: int | None = None) -> None:
        self._what = what
        self.limit = limit or scaled(limits.VALUE_MEMORY)
        self.spent = 0

    @property
    def left(self) -> int:
        return self.limit - self.spent

    def spend(self, size: int) -> None:
        """If it raises, nothing is spent."""
        if size > self.left:
            message = (
                f"{self._what} would take more than the limit of {self.limit // limits.MIB:,} MiB of memory. "
                f"Split the data, or set {_SETTING} above {_gigabytes()} for the process that reads it."
            )
            raise TooLarge("LIMIT_EXCEEDED", message, limit=self.limit)
        expect(self.spent + size)
        self.spent += size
