"""SQLite before 3.51.3 can lose a WAL commit when one process writes while another checkpoints.

Checkpoints run inside commits and on close, so one `flock` around those removes the race. It also
queues writers in the kernel, where SQLite would have them sleep, poll and at last time out.
"""

import fcntl
import os
import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from django.db.backends.sqlite3 import base

from cas.errors import Invalid

_READS = ("SELECT", "EXPLAIN")


@lru_cache(maxsize=128)
def _with_question_marks(sql: str) -> str:
    return re.sub("(?<!%)%s", "?", sql).replace("%%", "%")


class DatabaseWrapper(base.DatabaseWrapper):
    _lock: int | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.execute_wrappers.append(self._execute)

    def get_new_connection(self, conn_params: dict[str, Any]) -> sqlite3.Connection:
        path = conn_params["database"]
        if sqlite3.sqlite_version_info < (3, 35):  # For RETURNING.
            raise Invalid(
                "SQLITE_TOO_OLD", f"A data directory needs SQLite 3.35. This Python has {sqlite3.sqlite_version}."
            )
        self._lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        with self._writing():
            # Closing any descriptor of the database would drop this process's POSIX locks on it,
            # so it is opened here only when it does not exist yet.
            if not os.path.exists(path):
                os.close(os.open(path, os.O_CREAT, 0o600))
            connection: sqlite3.Connection = super().get_new_connection(conn_params)
        return connection

    def is_in_plain_transaction(self) -> bool:
        """Whether Django's cursor would add nothing to a statement: the lock is held, and nobody is watching."""
        is_watched = self.queries_logged or len(self.execute_wrappers) > 1
        return self.in_atomic_block and not (is_watched or self.needs_rollback or self.connection is None)

    def rows(self, sql: str, params: Sequence[Any]) -> list[Any]:
        with self.wrap_database_errors:
            return list(self.connection.execute(_with_question_marks(sql), params))

    def _execute(self, execute: Callable[..., Any], sql: str, params: Any, many: bool, context: dict[str, Any]) -> Any:
        if self.connection.in_transaction or sql.startswith(_READS):
            return execute(sql, params, many, context)
        with self._writing():
            result = execute(sql, params, many, context)
            if "RETURNING" in sql and not self.connection.in_transaction:
                # The statement commits only when its last row is read, and that must happen under the lock.
                context["cursor"].cursor = _Rows(context["cursor"].cursor)
            return result

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Hold the lock for the block, and for as long afterwards as a transaction stays open."""
        assert self._lock is not None
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            if self.connection is None or not self.connection.in_transaction:
                fcntl.flock(self._lock, fcntl.LOCK_UN)

    def _commit(self) -> None:
        with self._writing(), self.wrap_database_errors:
            self.connection.commit()

    def _rollback(self) -> None:
        if self.connection is not None:
            with self._writing(), self.wrap_database_errors:
                self.connection.rollback()

    def _close(self) -> None:
        if self.connection is not None and self._lock is not None:
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            try:
                self.connection.close()
            finally:
                fcntl.flock(self._lock, fcntl.LOCK_UN)
                os.close(self._lock)
                self._lock = None


class _Rows:
    """A cursor whose rows have all been read already."""

    def __init__(self, cursor: sqlite3.Cursor) -> None:
        self._rows = iter(cursor.fetchall())
        self._cursor = cursor

    def fetchone(self) -> Any:
        return next(self._rows, None)

    def fetchall(self) -> list[Any]:
        return list(self._rows)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)
