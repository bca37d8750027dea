"""Reading and copying a data directory's database without changing it.

This uses `sqlite3`, because a connection of Django's would create files, take locks and turn on the write-ahead log.
"""

import os
import shutil
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

from cas.db.errors import database_damaged, store_errors
from cas.db.sqlite import integrity
from cas.errors import Conflict, NoSpace
from cas.limits import MIB
from cas.local.layout import LocalLayout
from cas.local.store import LocalStore
from cas.references import Ref
from cas.system import durability
from sciencediscovery import config
from sciencediscovery.maintenance.backup import marker

_CLOSE_REPORT = """
UPDATE cas_corruptionreport SET status = 'closed', closed_at = datetime('now')
WHERE digest = ? AND pool = ? AND status != 'closed'
"""


@contextmanager
def readable(store: LocalLayout) -> Iterator[str]:
    """A URI with which SQLite only reads the store's database, for the length of the block."""
    path = store.root / "refs.sqlite"
    integrity.require_file(path)
    uri, lock = integrity.read_only_uri(path), Path(f"{path}.lock")
    is_writable = os.access(store.root, os.W_OK) and shutil.disk_usage(store.root).free > MIB
    if (store.data_dir / marker.NAME).exists() or not is_writable:
        # Its disk may allow none of SQLite's locks and side files. With no write-ahead log, the one file is the whole
        # database and no process has it open. None can open it while we share the lock.
        with durability.locked(lock, shared=True) if lock.exists() else nullcontext():
            if not os.path.exists(f"{path}-wal"):
                yield f"{uri}&immutable=1"
                return
    yield uri


@contextmanager
def reading(store: LocalLayout) -> Iterator[sqlite3.Connection]:
    with readable(store) as uri, closing(connect(uri)) as database:
        yield database


def connect(uri: str) -> sqlite3.Connection:
    return sqlite3.connect(uri, uri=True, timeout=60, isolation_level=None)


def staged_uri(path: Path) -> str:
    """Only we use a staged file, so it needs no locks, which some SMB shares refuse."""
    return f"{path.as_uri()}?nolock=1"


def has_table(database: sqlite3.Connection, table: str, schema: str = "main") -> bool:
    return bool(database.execute(f"PRAGMA {schema}.table_info({table})").fetchall())


def applied_migrations(store: LocalStore) -> set[tuple[str, str]]:
    with reading(store) as database:
        if not has_table(database, "django_migrations"):
            return set()
        return set(database.execute("SELECT app, name FROM django_migrations"))


def check_source(source: LocalStore) -> str:
    """Refuse to copy from a store whose database is missing, damaged or another store's. Returns the store's id."""
    if not (store_id := source.store_id()):
        raise config.no_store(source.data_dir)
    with readable(source) as uri, closing(connect(uri)) as database:
        integrity.check(uri, quick=False)
        if not has_table(database, "cas_installation"):
            raise database_damaged("it has none of the store's tables")
        if database.execute("SELECT store_id FROM cas_installation").fetchall() != [(store_id,)]:
            message = f"The database in {source.data_dir} does not belong with its objects. Restore the two together."
            raise Conflict("STORE_MISMATCH", message)
    return store_id


def snapshot(source: LocalStore, staged: Path) -> sqlite3.Connection:
    """Copy the database to `staged`, and open the copy. VACUUM leaves out free space, and so deleted text."""
    staged.touch(0o600)
    try:
        with store_errors(), reading(source) as live:
            live.execute("VACUUM INTO ?", [staged_uri(staged)])
    except NoSpace as error:
        raise NoSpace(error.code, "The backup's disk is full. Free some space and try again.") from error
    return connect(staged_uri(staged))


def finish_snapshot(staged: Path, rescued: Iterable[Ref]) -> None:
    """Tidy the snapshot, check it and make it durable. The store has lost `rescued`, but the backup has them."""
    with closing(connect(staged_uri(staged))) as copy:
        copy.executescript("PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; PRAGMA secure_delete=ON; BEGIN")
        # Until it is merged, the search index keeps the words of deleted runs.
        copy.execute("INSERT INTO search_index (search_index) VALUES ('optimize')")
        for ref in rescued:
            address = (ref.digest, ref.pool)
            copy.execute("UPDATE cas_object SET state = 'stored' WHERE digest = ? AND pool = ?", address)
            copy.execute(_CLOSE_REPORT, address)
        copy.execute("COMMIT")
    integrity.check(staged_uri(staged), quick=False)
    with staged.open("r+b") as file:
        durability.sync(file.fileno())
