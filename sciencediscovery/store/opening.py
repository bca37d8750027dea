"""Opening a store in this process, for the embedded SDK, the command and the job worker.

Django expects one default database, named in its settings. Here a process may open any number of stores, from any
thread, and may fork. So each `Store` keeps a pool of connections, and for the length of a call it makes one of them
the calling thread's `connections["default"]`.
"""

import asyncio
import atexit
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from django.apps import apps
from django.conf import settings
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.utils import ConnectionHandler

from cas.db.errors import store_errors
from cas.errors import Invalid
from cas.system import parallel
from sciencediscovery import config

T = TypeVar("T")

# Guards every store's pool and `_busy_threads`. It is notified whenever a connection goes back to its pool.
_pools_lock = threading.Condition()
_busy_threads: list[int] = []  # For each connection that is in use, the id of its thread.
_open_stores: "weakref.WeakSet[Store]" = weakref.WeakSet()
_orphans: list[BaseDatabaseWrapper] = []  # Connections, yet to be closed, of stores that were garbage-collected.


class Store:
    def __init__(self, data_dir: Path, *, create: bool = True, prepared: bool = True) -> None:
        """Unless `prepared` is false, this migrates the store. If there is none, `create` says whether to make one."""
        self.data_dir = data_dir
        self.idle_connections: list[BaseDatabaseWrapper] = []
        with _pools_lock:
            set_up_django()
            _open_stores.add(self)
        self._handler = ConnectionHandler({"default": config.database_settings(data_dir)})
        weakref.finalize(self, _on_store_collected, self.idle_connections)
        from sciencediscovery.store.setup import prepare  # models need Django set up

        if prepared:
            self.run(lambda: prepare(data_dir, create=create))

    def run(self, work: Callable[[], T]) -> T:
        """Call `work` with this store's database as the default one. Disk and database failures become our errors."""
        if _in_event_loop():
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(self.run, work).result()
        with store_errors(), self.connected():
            return work()

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Make this store's database the default one, for this thread."""
        with _pools_lock:
            database = self.idle_connections.pop() if self.idle_connections else self._new_connection()
            _busy_threads.append(threading.get_ident())
        previous = connections["default"]
        connections["default"] = database
        try:
            yield
        finally:
            connections["default"] = previous
            if database.errors_occurred:
                database.close_if_unusable_or_obsolete()
            with _pools_lock:
                self.idle_connections.append(database)
                _busy_threads.remove(threading.get_ident())
                _pools_lock.notify_all()
            _close_orphans()

    def close(self) -> None:
        """Close the connections that are not in use. They open again when needed."""
        with _pools_lock:
            _close_all(self.idle_connections)

    def _new_connection(self) -> BaseDatabaseWrapper:
        database = self._handler.create_connection("default")
        database.inc_thread_sharing()  # The next thread to take it from the pool may be another.
        return database


def set_up_django() -> None:
    """Start Django with only the apps that a store needs, unless this process uses the server's settings."""
    if not settings.configured and os.environ.get("DJANGO_SETTINGS_MODULE") != "sciencediscovery.settings":
        settings.configure(
            INSTALLED_APPS=config.STORE_APPS,
            DEFAULT_AUTO_FIELD="django.db.models.BigAutoField",
            TIME_ZONE="UTC",
            USE_I18N=False,
        )
    if "sciencediscovery.access" not in settings.INSTALLED_APPS:
        raise Invalid(
            "EMBEDDED_IN_DJANGO", "This process runs another Django project. Connect to a server by its URL instead."
        )
    if not apps.ready:
        apps.populate(settings.INSTALLED_APPS)


def _in_event_loop() -> bool:
    """Django refuses to use or close a connection in a thread that runs an event loop, as a notebook's does."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _close_all(databases: list[BaseDatabaseWrapper]) -> None:
    still_open = [database for database in databases if database.connection is not None]
    if still_open and _in_event_loop():
        # Not an executor: submitting to one takes a lock that is held during a fork.
        thread = threading.Thread(target=_close_all, args=(still_open,))
        thread.start()
        thread.join()
    else:
        for database in still_open:
            database.close()


def _on_store_collected(idle_connections: list[BaseDatabaseWrapper]) -> None:
    _orphans.extend(idle_connections)
    _close_orphans()


@atexit.register
def _close_orphans() -> None:
    """Close the connections of garbage-collected stores, or leave them for a later call if that is not safe here.

    The garbage collector may call this at any point. Closing takes SQLite's write lock, so inside a transaction it
    would wait for its own thread. In an event loop it needs a new thread, and starting one takes locks too.
    """
    if not _orphans or threading.get_ident() in _busy_threads or _in_event_loop():
        return
    while True:
        try:
            database = _orphans.pop()
        except IndexError:  # Checking first would not do: another thread may take the last one.
            return
        database.close()


def _before_fork() -> None:
    """Wait until other threads have returned their connections, and close all that are idle.

    A child that inherits an open SQLite database believes that it holds locks which only its parent has. A child that
    inherits a connection to PostgreSQL would mix its messages with its parent's.
    """
    _pools_lock.acquire()  # Held across the fork, so that no thread takes a connection meanwhile.
    if parallel.is_forking_plain_worker:
        return
    _pools_lock.wait_for(lambda: set(_busy_threads) <= {threading.get_ident()})
    for store in _open_stores:
        _close_all(store.idle_connections)
    _close_all(_orphans)


def _after_fork_in_parent() -> None:
    _pools_lock.release()


def _after_fork_in_child() -> None:
    global _pools_lock  # noqa: PLW0603
    _pools_lock = threading.Condition()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
