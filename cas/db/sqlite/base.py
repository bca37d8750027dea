"""Django's SQLite back end, with every write under one file lock.

Before 3.51.3, SQLite can lose a WAL commit when one process writes while another checkpoints. Checkpoints happen
only inside a commit and when a connection closes. So this back end holds an `flock` on `DATABASE.lock`:

- from the start of a transaction to its end,
- during a write outside a transaction,
- and while it opens or closes a connection.

The lock also makes writers queue in the kernel. SQLite would have them sleep, poll and at last time out.
Whoever holds it may use the disk space of the `Reserve`.
"""

import fcntl
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.db.backends.sqlite3 import base

from cas.db.sqlite import integrity
from cas.db.sqlite.reserve import Reserve, no_room_at_all
from cas.errors import Invalid

_READ_STATEMENTS = ("SELECT", "EXPLAIN")


class DatabaseWrapper(base.DatabaseWrapper):
    _lock_fd: int | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.execute_wrappers.append(self._lock_writes)
        self.reserve = Reserve(self.settings_dict["NAME"])

    def get_new_connection(self, conn_params: dict[str, Any]) -> sqlite3.Connection:
        path = conn_params["database"]
        if sqlite3.sqlite_version_info < (3, 35):  # For RETURNING.
            raise Invalid(
                "SQLITE_TOO_OLD", f"A data directory needs SQLite 3.35. This Python has {sqlite3.sqlite_version}."
            )
        # Django's commands, such as `showmigrations`, may connect before the store exists. Only the first connection
        # may create its folder: if that is missing later, it was moved or its disk was unmounted.
        if self.settings_dict.pop("CREATE_FOLDER", False) and not os.path.isdir(os.path.dirname(path)):
            self.settings_dict["STORE"].create()
        if self.settings_dict["STORE"].store_id():
            integrity.require_file(path)
        self._lock_fd = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            with self._write_lock():
                # We create the file so that only its owner can read it. We must not open one that exists:
                # closing any descriptor of it would drop the POSIX locks that SQLite holds for this process.
                if not os.path.exists(path):
                    os.close(os.open(path, os.O_CREAT, 0o600))
                connection: sqlite3.Connection = super().get_new_connection(conn_params)
        except BaseException as error:  # With a damaged database, a server comes here on every request.
            os.close(self._lock_fd)
            self._lock_fd = None
            # SQLite calls it an I/O error when its shared memory does not fit.
            if isinstance(error, sqlite3.OperationalError) and self.reserve.is_spent():
                raise no_room_at_all() from error
            raise
        return connection

    def _lock_writes(
        self, execute: Callable[..., Any], sql: str, params: Any, many: bool, context: dict[str, Any]
    ) -> Any:
        """Wraps every statement. BEGIN counts as a write, so inside a transaction the lock is already held."""
        if self.connection.in_transaction or sql.startswith(_READ_STATEMENTS):
            return execute(sql, params, many, context)
        with self._write_lock():
            result = execute(sql, params, many, context)
            if "RETURNING" in sql and not self.connection.in_transaction:
                # The statement commits only when its last row is read, and that must happen under the lock.
                context["cursor"].cursor = _PrefetchedCursor(context["cursor"].cursor)
            return result

    @contextmanager
    def _write_lock(self) -> Iterator[None]:
        """Hold the lock for the block. If the block leaves a transaction open, keep it until that ends."""
        assert self._lock_fd is not None
        fcntl.flock(self._lock_fd, fcntl.LOCK_EX)  # Returns at once if this connection holds it already.
        try:
            if not self._is_in_transaction():
                self.reserve.lend()
            yield
        finally:
            if not self._is_in_transaction():
                if self.reserve.is_lent:
                    self._take_back_reserve()
                fcntl.flock(self._lock_fd, fcntl.LOCK_UN)

    def _is_in_transaction(self) -> bool:
        return self.connection is not None and self.connection.in_transaction

    def _take_back_reserve(self) -> None:
        if self.connection is not None:
            _empty_log(self.connection, wait_ms=0)  # The space that was lent is now in the log.
        self.reserve.take_back()

    def empty_log(self, *, wait_ms: int) -> bool:
        """Move the write-ahead log into the database. Returns false if a reader needs it, or the disk is full."""
        self.ensure_connection()
        with self._write_lock():
            return _empty_log(self.connection, wait_ms=wait_ms)

    # The next three are the hooks that Django gives a back end for `commit`, `rollback` and `close`.

    def _commit(self) -> None:
        with self._write_lock(), self.wrap_database_errors:
            self.connection.commit()

    def _rollback(self) -> None:
        if self.connection is not None:
            with self._write_lock(), self.wrap_database_errors:
                self.connection.rollback()

    def _close(self) -> None:
        if self.connection is not None and self._lock_fd is not None:
            fcntl.flock(self._lock_fd, fcntl.LOCK_EX)
            try:
                self.connection.close()
            finally:
                fcntl.flock(self._lock_fd, fcntl.LOCK_UN)
                os.close(self._lock_fd)
                self._lock_fd = None


def _empty_log(connection: sqlite3.Connection, *, wait_ms: int) -> bool:
    [(usual_wait,)] = connection.execute("PRAGMA busy_timeout")
    connection.execute(f"PRAGMA busy_timeout = {wait_ms}").fetchall()
    try:
        [(is_busy, *_pages)] = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    except sqlite3.Error:
        return False
    finally:
        connection.execute(f"PRAGMA busy_timeout = {usual_wait}").fetchall()
    return not is_busy


class _PrefetchedCursor:
    """Reads all of a cursor's rows at once, and then stands in for it."""

    def __init__(self, cursor: sqlite3.Cursor) -> None:
        self._rows = iter(cursor.fetchall())
        self._cursor = cursor

    def fetchone(self) -> Any:
        return next(self._rows, None)

    def fetchall(self) -> list[Any]:
        return list(self._rows)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)
