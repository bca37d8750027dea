"""What follows from the current database: its blob store, and further connections to it."""

import threading
from collections.abc import Callable

from django.db import connection, connections

from cas.stores import BlobStore


def current_store() -> BlobStore:
    """The store that belongs with the current database connection."""
    store: BlobStore = connection.settings_dict["STORE"]
    return store


def unlocked(select: str) -> str:
    """A SELECT that locks its rows, and passes over those that others have locked. It can be part of no deadlock."""
    return f"{select} FOR UPDATE SKIP LOCKED" if connection.features.has_select_for_update else select


class SecondConnection:
    """Remembers the current database, which in the embedded SDK is current only for the length of a call."""

    def __init__(self) -> None:
        self._first = connections["default"]

    def start(self, work: Callable[[], object]) -> threading.Thread:
        """Call `work` in a new thread, whose default connection is a new one to that database."""

        def connected() -> None:
            connections["default"] = second = type(self._first)(self._first.settings_dict)
            try:
                work()
            finally:
                second.close()

        (thread := threading.Thread(target=connected)).start()
        return thread
