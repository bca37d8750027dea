"""The current database's blob store, and further connections to that database."""

import threading
from collections.abc import Callable

from django.db import connection, connections

from cas.stores import BlobStore


def current_store() -> BlobStore:
    """The store that belongs with the current database connection."""
    store: BlobStore = connection.settings_dict["STORE"]
    return store


class DatabaseThreads:
    """Starts threads on the database that was current when this object was made.

    In the embedded SDK, a store's database is current only during a call, and a thread may be started after it.
    """

    def __init__(self) -> None:
        self._original = connections["default"]

    def start(self, work: Callable[[], object]) -> threading.Thread:
        """Call `work` in a new thread, which has a connection of its own."""

        def run_connected() -> None:
            database = type(self._original)(self._original.settings_dict)
            connections["default"] = database
            try:
                work()
            finally:
                database.close()

        thread = threading.Thread(target=run_connected)
        thread.start()
        return thread
