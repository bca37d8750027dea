"""Checking a SQLite database for damage."""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from cas.db.errors import database_damaged

_STEPS_BETWEEN_CALLS = 1_000_000
# The columns of our own tables that can hold long text. `axes` stores whatever a login form was sent.
_TEXT_COLUMNS = """
SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c
WHERE t.type = 'table' AND t.name NOT LIKE 'axes%' AND lower(c.type) IN ('text', 'varchar(2048)')
"""


def require_file(path: str | Path) -> None:
    """For the database of a store that exists. SQLite would take a missing or empty file for a new database."""
    if not os.path.exists(path) or not os.path.getsize(path):
        raise database_damaged("versioning/refs.sqlite is missing or empty, beside the objects of a store")


def read_only_uri(path: str | Path) -> str:
    return f"{Path(path).as_uri()}?mode=ro"


def check(uri: str, *, quick: bool, must_stop: Callable[[], bool] = lambda: False) -> None:
    """Raise `DATABASE_DAMAGED` at the first fault. This has a connection of its own, whose cache can hide nothing.

    `quick` checks the structure of every page. A full check also compares indexes with tables, and looks for lost rows
    and zeroed text. Pages have no checksums, so neither finds a value that has changed into another valid one.
    """
    with closing(sqlite3.connect(uri, uri=True, timeout=60)) as database:
        database.execute("PRAGMA cache_size=-16000")
        database.set_progress_handler(must_stop, _STEPS_BETWEEN_CALLS)
        try:
            finding = next(_findings(database, quick=quick), None)
        except sqlite3.OperationalError:
            if must_stop():
                return
            raise
    if finding:
        raise database_damaged(finding)


def _findings(database: sqlite3.Connection, *, quick: bool) -> Iterator[str]:
    [(result,)] = database.execute("PRAGMA quick_check(1)" if quick else "PRAGMA integrity_check(1)")
    if result != "ok":
        yield f'SQLite reports "{result.splitlines()[-1]}"'
    if quick:
        return
    if orphan := database.execute("PRAGMA foreign_key_check").fetchone():
        table, _row, parent, _key = orphan
        yield f"{parent} has lost a row that {table} refers to"
    # The last page of a long value has no structure for SQLite to check. We store no NUL in text, so we see it zeroed.
    for table, column in database.execute(_TEXT_COLUMNS).fetchall():
        zeroed = f'SELECT 1 FROM "{table}" WHERE substr(CAST("{column}" AS BLOB), -256) = zeroblob(256)'
        if database.execute(zeroed).fetchone():
            yield f"a text in {table} ends in zeros"
