"""Copying a data directory's store to PostgreSQL and a bucket. The directory is only read.

Objects go first, a page in each transaction, so that an interrupted move can go on. All other tables follow in one
transaction. Until that commits, the target's `Installation` has no secret key, and nothing else will open the store.

The source is read with `sqlite3` and plain SQL, because Django's connection is to the target.
"""

import sqlite3
import tempfile
from collections.abc import Callable
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import msgspec
from django.db import connection, transaction

from cas.blobs import shown
from cas.db import sql
from cas.db.connections import current_store
from cas.errors import Conflict, Damaged
from cas.jobs import Progress
from cas.local.store import LocalStore
from cas.models import Installation, Object, OperatorLogEntry
from cas.references import make_ref
from sciencediscovery.maintenance.backup import database, marker
from sciencediscovery.maintenance.verify.verifier import Verifier
from sciencediscovery.store import setup

_PAGE = 1_000
_HIGHEST_ID = 2**63 - 1
_MOVE_LOCK_ID = int.from_bytes(b"sd-move!")
_OBJECT_COLUMNS = ("id", "pool", "digest", "size", "state")
_NOT_COPIED = {"cas_object", "cas_upload", "django_migrations"}


class Moved(msgspec.Struct):
    objects: int = 0
    copied: int = 0
    bytes: int = 0
    rows: int = 0
    was_moved_before: bool = False
    damaged: list[str] = []


def move(data_dir: Path, progress: Callable[[str], None]) -> Moved:
    """Copy the store to the current database and bucket, and verify the copy.

    They must be empty, or hold an earlier move of the same store.
    """
    source, report = LocalStore(data_dir), Moved()
    if sql.query("SELECT pg_try_advisory_lock(%s)", _MOVE_LOCK_ID) != [(True,)]:  # The ORM has no advisory locks.
        raise Conflict("MOVE_UNFINISHED", "Another move into this database is running.")
    database.check_source(source)
    with (
        database.reading(source) as live,
        tempfile.NamedTemporaryFile() as file,
        closing(sqlite3.connect(file.name)) as snapshot,
    ):
        source_version = _data_version(live)
        live.backup(snapshot)
        report.was_moved_before = _prepare_target(snapshot, data_dir)
        # A number that rises with everything that the source records. The move's log entry keeps it as its key.
        recorded = marker.work_counter(snapshot)
        if report.was_moved_before:
            if not OperatorLogEntry.objects.filter(action="move", key=str(recorded)).exists():
                message = f"{data_dir} was moved here, and has recorded more since."
                raise Conflict("DESTINATION_NOT_EMPTY", f"{message} Move it to an empty database and prefix.")
        else:
            _copy_objects(source, snapshot, report, progress)
            progress("Copying tables")
            with transaction.atomic():
                report.rows = _copy_tables(snapshot)
                OperatorLogEntry.objects.create(
                    action="move", key=str(recorded), actor="local", subject=shown(data_dir)
                )
                if _data_version(live) != source_version:
                    message = f"{data_dir} was written to meanwhile. Stop its server and runners, and move again."
                    raise Conflict("STORE_IN_USE", f"{message} What has been copied is not copied twice.")
            sql.query("ANALYZE")  # Gives the planner statistics on the new rows. The ORM has no such call.
    progress("Verifying")
    checked = Progress()
    report.damaged = [found.detail for found in Verifier(checked, quick=False, by="move").store()]
    report.objects = checked.total
    return report


def _data_version(live: sqlite3.Connection) -> int:
    """A number that changes whenever another connection commits."""
    [(version,)] = live.execute("PRAGMA data_version")
    return int(version)


def _prepare_target(snapshot: sqlite3.Connection, data_dir: Path) -> bool:
    """Create the target's tables, and give it the source's store id. Returns whether a move to it has finished."""
    [(store_id,)] = snapshot.execute("SELECT store_id FROM cas_installation")
    with setup.setup_lock(data_dir):
        setup.migrate()
        in_target = setup.applied_migrations()
        # The source may also have the apps that only a server installs, such as sessions. A server makes those again.
        apps = {app for app, _name in in_target}
        in_source = snapshot.execute("SELECT app, name FROM django_migrations")
        if in_target != {(app, name) for app, name in in_source if app in apps}:
            raise Conflict(
                "STORE_MISMATCH", f"{data_dir} was last used by another release. Open it with this one first."
            )
        target, _is_new = Installation.objects.get_or_create(pk=1, defaults={"store_id": store_id, "secret_key": ""})
        if target.store_id != store_id:
            raise Conflict("DESTINATION_NOT_EMPTY", "The database holds another store. Give an empty one.")
        setup.claim_blob_store(store_id)
    return bool(target.secret_key)


def _copy_objects(
    source: LocalStore, snapshot: sqlite3.Connection, report: Moved, progress: Callable[[str], None]
) -> None:
    """Rows keep their ids, so source and target can be compared one range of ids at a time."""
    page_ends = snapshot.execute(
        "SELECT id FROM (SELECT id, row_number() OVER (ORDER BY id) AS n FROM cas_object) WHERE n % ? = 0", [_PAGE]
    )
    select_page = f"SELECT {', '.join(_OBJECT_COLUMNS)} FROM cas_object WHERE id > ? AND id <= ?"
    for after, last in pairwise([0, *(pk for (pk,) in page_ends), _HIGHEST_ID]):
        in_source = set(snapshot.execute(select_page, [after, last]))
        in_target = set(Object.objects.filter(pk__gt=after, pk__lte=last).values_list(*_OBJECT_COLUMNS))
        # Since an interrupted move copied them, the source has collected, quarantined or restored these.
        outdated = Object.objects.filter(pk__in=[pk for pk, *_rest in in_target - in_source])
        with transaction.atomic():
            current_store().release(list(outdated.values_list("pool", "digest", "size", "key")))
            outdated.delete()
        rows = [Object(**dict(zip(_OBJECT_COLUMNS, row, strict=True))) for row in sorted(in_source - in_target)]
        _copy_page(source, rows, report)
        progress(f"Copied {report.copied:,} objects ({report.bytes:,} bytes)")


def _copy_page(source: LocalStore, rows: list[Object], report: Moved) -> None:
    refs = [make_ref(row.pool, row.digest, row.size) for row in rows if row.state == Object.State.STORED]
    try:
        with current_store().batch() as batch:
            for blob in source.fetch(refs):
                batch.add(blob)
            with batch.sealed(), transaction.atomic():
                Object.objects.bulk_create(rows)
                batch.publish()
    except Damaged as error:
        advice = "Run `verify` on the data directory, `repair` or `quarantine` what it finds, and move again."
        raise Damaged(error.code, f"{error.message} {advice}", **error.facts) from None
    report.copied += len(refs)
    report.bytes += sum(ref.size for ref in refs)


def _copy_tables(snapshot: sqlite3.Connection) -> int:
    """Returns the number of rows. Foreign keys are checked at the commit, so any order of tables will do.

    SQL, because not every table has a model, and the ORM has no TRUNCATE, COPY or way to set a sequence.
    """
    in_source = {name for (name,) in snapshot.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
    tables = sorted(in_source.intersection(connection.introspection.table_names()) - _NOT_COPIED)
    count = 0
    sql.query(f"TRUNCATE {', '.join(tables)}")
    for table in tables:
        rows = snapshot.execute(f"SELECT * FROM {table}")
        columns = ", ".join(f'"{column[0]}"' for column in rows.description)
        with connection.wrap_database_errors, connection.cursor() as cursor:
            with cursor.copy(f"COPY {table} ({columns}) FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)
            count += cursor.rowcount
    # Each sequence goes on from the highest id ever given, so that the id of a deleted row is not used again.
    for table, highest in snapshot.execute("SELECT name, seq FROM sqlite_sequence WHERE seq > 0"):
        if table in tables or table == "cas_object":
            sql.query("SELECT setval(pg_get_serial_sequence(%s, 'id'), %s)", table, highest)
    return count
