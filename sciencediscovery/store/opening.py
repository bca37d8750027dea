"""A data directory, opened in this process. Any number may be open, in any thread, and across `fork`."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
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

_changed = threading.Condition()
_busy: list[int] = []  # The thread of each connection that is in use.
_abandoned: list[BaseDatabaseWrapper] = []
_stores: "weakref.WeakSet[Store]" = weakref.WeakSet()


class Store:
    def __init__(self, data_dir: Path, *, prepared: bool = True) -> None:
        with _changed:
            _set_up_django()
            _stores.add(self)
        self.data_dir = data_dir
        self.idle: list[BaseDatabaseWrapper] = []
        self._handler = ConnectionHandler({"default": config.database_settings(data_dir)})
        weakref.finalize(self, _abandon, self.idle)
        from sciencediscovery.store.setup import prepare  # models need Django set up

        if prepared:
            self.run(lambda: prepare(data_dir))

    def run(self, work: Callable[[], T]) -> T:
        """Call `work` while connected. Django refuses to run inside an event loop, such as a notebook's."""
        if asyncio._get_running_loop() is not None:  # noqa: SLF001 - the public form raises, which is slow
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(self.run, work).result()
        with store_errors(), self.connected():
            return work()

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Make this store's database the default one, for this thread."""
        with _changed:
            database = self.idle.pop() if self.idle else self._new_connection()
            _busy.append(threading.get_ident())
        outer, connections["default"] = connections["default"], database
        try:
            yield
        finally:
            connections["default"] = outer
            if database.errors_occurred:
                database.close_if_unusable_or_obsolete()
            with _changed:
                self.idle.append(database)
                _busy.remove(threading.get_ident())
                _changed.notify_all()
            _abandon([])

    def close(self) -> None:
        """Close the connections that are not in use. They open again when needed."""
        with _changed:
            _close(self.idle)

    def _new_connection(self) -> BaseDatabaseWrapper:
        database = self._handler.create_connection("default")
        database.inc_thread_sharing()
        return database


def _set_up_django() -> None:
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


def _close(databases: list[BaseDatabaseWrapper]) -> None:
    for database in databases:
        if database.connection is not None:
            # Not `close`, which refuses to run in an event loop.
            database._close()  # type: ignore[attr-defined]  # noqa: SLF001
            database.connection = None


def _abandon(databases: list[BaseDatabaseWrapper]) -> None:
    """The garbage collector may call this inside a transaction, whose lock closing would wait for."""
    _abandoned.extend(databases)
    if _abandoned and threading.get_ident() not in _busy:
        with suppress(IndexError):  # Another thread may be here too.
            while True:
                _close([_abandoned.pop()])


def _before_fork() -> None:
    """A child that inherits an open SQLite database believes it holds locks that only its parent has.

    One that inherits a connection to PostgreSQL would talk over its parent.
    """
    _changed.acquire()
    if parallel.is_forking_plain_worker:
        return
    _changed.wait_for(lambda: set(_busy) <= {threading.get_ident()})
    for store in _stores:
        _close(store.idle)
    _close(_abandoned)


def _in_child() -> None:
    global _changed  # noqa: PLW0603
    _changed = threading.Condition()


os.register_at_fork(before=_before_fork, after_in_parent=lambda: _changed.release(), after_in_child=_in_child)  # noqa: PLW0108
