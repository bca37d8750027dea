"""Keeping a process's memory bounded, whatever its threads are asked to read.

Code that builds values from input estimates their size first, and spends it from a `Budget`. That bounds one piece of
work. To bound them together, only one `task` of a process may be large at a time, and the others wait for it.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from cas import limits
from cas.errors import TooLarge, Unavailable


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
    """The bytes of memory that some values may take together. `what` names the values in a refusal."""

    def __init__(self, what: str, limit: int = limits.VALUE_MEMORY) -> None:
        self._what = what
        self.limit = limit
        self.spent = 0

    @property
    def left(self) -> int:
        return self.limit - self.spent

    def spend(self, size: int) -> None:
        """If it raises, nothing is spent."""
        if size > self.left:
            message = (
                f"{self._what} would take more than the limit of {self.limit // limits.MIB:,} MiB of memory. "
                "Split large data into smaller parts, or keep it in a file."
            )
            raise TooLarge("LIMIT_EXCEEDED", message, limit=self.limit)
        expect(self.spent + size)
        self.spent += size
