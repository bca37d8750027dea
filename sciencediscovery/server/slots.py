"""The few requests that a server process works on at once, out of the many that may be open."""

from collections.abc import Iterator
from contextlib import contextmanager
from queue import LifoQueue

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper


class WorkSlots:
    """A thread needs a slot to run the application. Each slot has a database connection, which its holder uses.

    The slots therefore bound the process's working memory and its connections, however many threads it has.
    """

    def __init__(self, count: int) -> None:
        # The slot that was freed last is taken first, so a quiet server opens few connections.
        self._free = LifoQueue[BaseDatabaseWrapper]()
        for _ in range(count):
            database = connections.create_connection("default")
            database.inc_thread_sharing()
            self._free.put(database)

    @contextmanager
    def held(self) -> Iterator[None]:
        self._take()
        try:
            yield
        finally:
            self._give_back()

    @contextmanager
    def released(self) -> Iterator[None]:
        """Inside `held`, let others have the slot for the block. The thread may then get a different one."""
        if connections["default"].in_atomic_block:
            raise RuntimeError("A request's body must be read before its transaction begins.")
        self._give_back()
        try:
            yield
        finally:
            self._take()

    def _take(self) -> None:
        connections["default"] = self._free.get()

    def _give_back(self) -> None:
        database = connections["default"]
        del connections["default"]
        self._free.put(database)
