"""Copying a data directory's store to PostgreSQL and a bucket. The directory is only read.

Objects go first, a page to a transaction, which is what a later attempt builds on. All other tables follow in
one transaction. Until that commits, the installation has no secret key, and nothing else will open the store.
"""

import sqlite3
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec
from django.db import connection, transaction

from cas.blobs import shown
from cas.db import sql
from cas.db.connections import current_store
from cas.errors import Conflict, Damaged
from cas.jobs import Progress
from cas.local.store import LocalStore
from cas.models import Installation, OperatorLogEntry
from cas.references import make_ref
from sciencediscovery.maintenance.backup import PROGRESS, database_errors, read_only
from sciencediscovery.maintenance.verify.verifier import Verifier
from sciencediscovery.store import setup

_PAGE = 1_000
_MOVING = int.from_bytes(b"sd-move!")
_OBJECTS = "SELECT id, pool, digest, size, state FROM cas_object WHERE id > {0} AND id <= {1} ORDER BY id"
_NOT_COPIED = {"cas_object", "cas_upload", "django_migrations"}


class Moved(msgspec.Struct):
    objects: int = 0
    copied: int = 0
    bytes: int = 0
    rows: int = 0
    was_moved_before: bool = False
    damaged: list[str] = []


def move(data_dir: Path, progress: Callable[[str], None]) -> Moved:
    """Into the current database and bucket, which must be empty or hold an earlier attempt. Then verify them."""
    source, report = LocalStore(data_dir), Moved()
    if sql.query("SELECT pg_try_advisory_lock(%s)", _MOVING) != [(True,)]:
        raise Conflict("MOVE_UNFINISHED", "Another move into this database is running.")
    with (
        database_errors(),
        closing(read_only(source)) as live,
        tempfile.NamedTemporaryFile() as file,
        closing(sqlite3.connect(file.name)) as snapshot,
    ):
        version = live.execute("PRAGMA data_version").fetchall()
        live.backup(snapshot)
        report.was_moved_before = _begin(snapshot, data_dir)
        [(reached,)] = snapshot.execute(PROGRESS)
        if report.was_moved_before and not OperatorLogEntry.objects.filter(action="move", key=str(reached)).exists():
            message = (
                f"{data_dir} was moved here, and has recorded more since. Move it to an empty database and prefix."
            )
            raise Conflict("DESTINATION_NOT_EMPTY", message)
        if not report.was_moved_before:
            _copy_objects(source, snapshot, report, progress)
            progress("Copying tables")
            with transaction.atomic():
                report.rows = _copy_tables(snapshot)
                OperatorLogEntry.objects.create(action="move", key=str(reached), actor="local", subject=shown(data_dir))
                if live.execute("PRAGMA data_version").fetchall() != version:
                    message = f"{data_dir} was written to meanwhile. Stop its server and runners, and move again."
                    raise Conflict("STORE_IN_USE", f"{message} What has been copied is not copied twice.")
            sql.query("ANALYZE")
    progress("Verifying")
    checked = Progress()
    report.damaged = [found.detail for found in Verifier(checked, quick=False, by="move").store()]
    report.objects = checked.total
    return report


def _begin(snapshot: sqlite3.Connection, data_dir: Path) -> bool:
    """Mark the target as this store's. Returns whether it has the whole store already."""
    [(store_id,)] = snapshot.execute("SELECT store_id FROM cas_installation")
    with setup.setup_lock(data_dir):
        setup.migrate()
        # The source may have more: the server's own tables, which hold sessions and are made again.
        ours, theirs = sql.query(applied := "SELECT app, name FROM django_migrations"), set(snapshot.execute(applied))
        if set(ours) != {row for row in theirs if row[0] in dict(ours)}:
            raise Conflict(
                "STORE_MISMATCH", f"{data_dir} was last used by another release. Open it with this one first."
            )
        target = Installation.objects.get_or_create(pk=1, defaults={"store_id": store_id, "secret_key": ""})[0]
        if target.store_id != store_id:
            raise Conflict("DESTINATION_NOT_EMPTY", "The database holds another store. Give an empty one.")
        setup.claim_blob_store(store_id)
    return bool(target.secret_key)


def _copy_objects(
    source: LocalStore, snapshot: sqlite3.Connection, report: Moved, progress: Callable[[str], None]
) -> None:
    """Rows keep their ids, so the two sides can be compared a range at a time."""
    ids = snapshot.execute(
        "SELECT id FROM (SELECT id, row_number() OVER (ORDER BY id) AS n FROM cas_object) WHERE n % ? = 0", [_PAGE]
    )
    after = 0
    for last in [*(pk for (pk,) in ids), 2**63 - 1]:
        wanted = set(snapshot.execute(_OBJECTS.format(after, last)))
        present = set(sql.query(_OBJECTS.format(after, last)))
        with transaction.atomic():  # Collected, quarantined or restored since an earlier attempt.
            dropping = "DELETE FROM cas_object WHERE id IN ({}) RETURNING pool, digest, size, key"
            current_store().release(sql.query_in(dropping, [row[0] for row in present - wanted]))
        _copy_page(source, sorted(wanted - present), report)
        progress(f"Copied {report.copied:,} objects ({report.bytes:,} bytes)")
        after = last


def _copy_page(source: LocalStore, rows: list[Any], report: Moved) -> None:
    refs = [make_ref(*row[1:4]) for row in rows if row[4] == "stored"]
    try:
        with current_store().batch() as batch:
            for blob in source.fetch(refs):
                batch.add(blob)
            with batch.sealed(), transaction.atomic():
                sql.insert_rows("INSERT INTO cas_object (id, pool, digest, size, state) VALUES {}", rows)
                batch.publish()
    except Damaged as error:
        advice = "Run `verify` on the data directory, restore or quarantine what it finds, and move again."
        raise Damaged(error.code, f"{error.message} {advice}", **error.facts) from None
    report.copied += len(refs)
    report.bytes += sum(ref.size for ref in refs)


def _copy_tables(snapshot: sqlite3.Connection) -> int:
    """Foreign keys are checked at the commit, so any order will do."""
    names, count = connection.introspection.table_names(), 0
    theirs = {name for (name,) in snapshot.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
    tables = sorted(theirs.intersection(names) - _NOT_COPIED)
    sql.query(f"TRUNCATE {', '.join(tables)}")
    for table in tables:
        rows = snapshot.execute(f"SELECT * FROM {table}")
        columns = ", ".join(f'"{column[0]}"' for column in rows.description)
        with connection.wrap_database_errors, connection.cursor() as cursor:
            with cursor.copy(f"COPY {table} ({columns}) FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)
            count += cursor.rowcount
    # Not the highest id that is left: the ids of deleted rows must not come again.
    for table, highest in snapshot.execute("SELECT name, seq FROM sqlite_sequence WHERE seq > 0"):
        if table in tables or table == "cas_object":
            sql.query("SELECT setval(pg_get_serial_sequence(%s, 'id'), %s)", table, highest)
    return count
