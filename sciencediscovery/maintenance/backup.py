"""Copying a data directory while it is in use.

Most files are copied first, without any lock. Then we take the sweep lock, so that collection deletes nothing, while
we snapshot the database and copy the files that have arrived since. Only then is the backup's database replaced, and
only after that are its old files deleted. So an interrupted backup leaves the previous one whole.
"""

import json
import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from cas.batching import batches
from cas.blobs import CHUNK
from cas.errors import Conflict, Damaged, Invalid, NoSpace, Unavailable
from cas.local.files import legacy_files, pool_files, replace_file
from cas.local.store import LocalStore
from cas.references import Ref, make_ref
from cas.system import durability
from sciencediscovery.maintenance.adoption.original import WATERMARK, OriginalStore

MARKER = "backup.json"
# A number that rises whenever anything is recorded. A backup's marker file keeps it as `reached`. If the backup's
# database is ever past that number, someone has used the backup as a store, and we must not overwrite it.
PROGRESS = "SELECT total(seq) FROM sqlite_sequence WHERE name IN ('cas_holding', 'versioning_refentry')"


class Lost(msgspec.Struct):
    digest: str
    detail: str
    copy_kept: bool = False  # The backup still has its earlier copy.


class BackedUp(msgspec.Struct):
    objects: int = 0
    copied: int = 0
    bytes: int = 0
    removed: int = 0
    damaged: list[Lost] = []
    not_copied: list[str] = []


def back_up(data_dir: Path, destination: Path, progress: Callable[[str], None] = lambda _text: None) -> BackedUp:
    """Make `destination` a copy of the store, or bring an earlier copy up to date."""
    source, target = LocalStore(data_dir.resolve()), LocalStore(destination.resolve())
    if target.data_dir.is_relative_to(source.data_dir) or source.data_dir.is_relative_to(target.data_dir):
        raise Invalid(
            "INVALID_DESTINATION", f"A backup must lie outside the data directory {data_dir}, not in or around it."
        )
    durability.make_directory(target.data_dir)
    with durability.locked(target.data_dir), database_errors():
        reached = _claim(source, target)
        target.clear_leftovers(dry_run=False)
        copier = _Copier(source, target, progress)
        copier.copy_legacy_files()
        copier.copy_new_objects()
        with closing(OriginalStore(source)) as original:
            adopted_up_to = original.adopted_up_to
            awaits_adoption = original.has_refs and not adopted_up_to
        with (
            tempfile.TemporaryDirectory(dir=target.root / "staging") as folder,
            closing(sqlite3.connect(f"{folder}/db")) as snapshot,
        ):
            durability.make_directory(source.root / "staging")
            with durability.locked(source.root / "staging", shared=True):
                with closing(read_only(source)) as live:
                    live.backup(snapshot)
                copier.copy_new_objects()
            copier.report_missing(snapshot)
            _install(snapshot, target, reached)
            if adopted_up_to:
                replace_file(target.root / WATERMARK, str(adopted_up_to).encode())
            if not awaits_adoption:  # Before adoption, the original system's files have no rows but are needed.
                copier.prune(snapshot)
    copier.report.not_copied = sorted(set(os.listdir(source.data_dir)) - {"versioning", "cas"})
    return copier.report


class _Copier:
    def __init__(self, source: LocalStore, target: LocalStore, progress: Callable[[str], None]) -> None:
        self._source, self._target, self._progress = source, target, progress
        self._lost: dict[str, Lost] = {}
        self.report = BackedUp()

    def copy_new_objects(self) -> None:
        new = (ref for ref in pool_files(self._source) if self._is_needed(ref))
        for refs in batches(new):
            # A large file is streamed, so damage to it shows only part-way, and fails its batch. Give each its own.
            for ref in refs:
                if ref.size > CHUNK:
                    with self._reporting_damage(ref):
                        self._publish([ref])
            self._publish([ref for ref in refs if ref.size <= CHUNK])

    def copy_legacy_files(self) -> None:
        for ref in legacy_files(self._source):
            path = Path(self._target.legacy_path(ref.hex))
            if not path.exists():
                durability.make_directory(path.parent)
                with (
                    self._reporting_damage(ref),
                    tempfile.NamedTemporaryFile(dir=path.parent, suffix=".tmp") as temporary,
                ):
                    for chunk in self._source.open(ref, self._source.legacy_path(ref.hex)).chunks():
                        durability.write_all(temporary.fileno(), chunk)
                    os.fsync(temporary.fileno())
                    os.link(temporary.name, path)
                    self._count([ref])
                durability.sync_directory(path.parent)

    def report_missing(self, snapshot: sqlite3.Connection) -> None:
        """Report every object that has a row in the snapshot, but is quarantined or missing from the backup."""
        for pool, digest, size, state in snapshot.execute("SELECT pool, digest, size, state FROM cas_object"):
            self.report.objects += 1
            is_copied = os.path.exists(self._target.path(make_ref(pool, digest, size)))
            if state != "stored" or not is_copied:
                self._lost.setdefault(digest, Lost(digest, f"The bytes of {digest} are gone or quarantined."))
            if digest in self._lost:
                self._lost[digest].copy_kept = is_copied
        self.report.damaged = list(self._lost.values())

    def prune(self, snapshot: sqlite3.Connection) -> None:
        """Delete the files of collected objects. A file that the store has lost still has its row, and is kept."""
        has_row = "SELECT 1 FROM cas_object WHERE digest = ? AND pool = ?"
        for ref in pool_files(self._target):
            if os.path.exists(self._source.path(ref)):
                continue
            if not snapshot.execute(has_row, (ref.digest, ref.pool)).fetchall():
                os.unlink(self._target.path(ref))
                self.report.removed += 1

    def _is_needed(self, ref: Ref) -> bool:
        try:
            if os.stat(self._target.path(ref)).st_size == ref.size:
                return False
        except FileNotFoundError:
            return True
        # The sizes differ, so one of the two files is damaged. Replace the backup's only if the store's verifies.
        with self._reporting_damage(ref):
            next(self._source.fetch([ref])).drain()
            os.unlink(self._target.path(ref))
            return True
        return False

    def _publish(self, refs: list[Ref]) -> None:
        added = []
        with self._target.batch() as batch:
            for ref in refs:
                blob = None
                with self._reporting_damage(ref):
                    blob = next(self._source.fetch([ref]))
                if blob:
                    batch.add(blob)
                    added.append(ref)
            with batch.sealed():
                batch.publish()
        self._count(added)

    def _count(self, refs: list[Ref]) -> None:
        self.report.copied += len(refs)
        self.report.bytes += sum(ref.size for ref in refs)
        self._progress(f"Backing up: {self.report.copied:,} files, {self.report.bytes:,} bytes")

    @contextmanager
    def _reporting_damage(self, ref: Ref) -> Iterator[None]:
        try:
            yield
        except Damaged as error:
            if error.code != "OBJECT_MISSING":  # It may just have been collected. `report_missing` decides.
                self._lost[ref.digest] = Lost(ref.digest, error.message)


def _claim(source: LocalStore, target: LocalStore) -> float:
    """Refuse a folder that holds anything but an earlier backup of this store. Returns its marker's `reached`."""
    marker, store_id = target.data_dir / MARKER, (source.root / "store-id").read_text()
    if not marker.exists():
        if set(os.listdir(target.data_dir)) - {"lost+found"}:
            raise Conflict("DESTINATION_NOT_EMPTY", f"{target.data_dir} is neither empty nor an earlier backup.")
        replace_file(marker, b'{"reached": 0}')
    if (found := target.claim(store_id)) != store_id:
        raise Conflict("STORE_MISMATCH", f"{target.data_dir} is a backup of store {found}, and this is {store_id}.")
    reached: float = json.loads(marker.read_bytes())["reached"]
    if (target.root / "refs.sqlite").exists():
        with closing(read_only(target)) as earlier:
            _refuse_if_used(earlier, target, reached)
    return reached


def _refuse_if_used(database: sqlite3.Connection, target: LocalStore, reached: float) -> None:
    has_tables = database.execute("PRAGMA table_info(sqlite_sequence)").fetchall()
    if has_tables and database.execute(PROGRESS).fetchone()[0] > reached:
        message = f"{target.data_dir} has recorded work of its own, which a backup would erase. Choose another folder."
        raise Conflict("BACKUP_IN_USE", message)


def _install(snapshot: sqlite3.Connection, target: LocalStore, reached: float) -> None:
    """Replace the backup's database with `snapshot`, in one SQLite transaction.

    Renaming a file over it would be unsafe, since SQLite would apply the old database's write-ahead log to the new one.
    """
    path = target.root / "refs.sqlite"
    lock = Path(f"{path}.lock")
    [(now_reached,)] = snapshot.execute(PROGRESS)
    for file in (path, lock):
        if not file.exists():
            file.touch(0o600)
    with durability.locked(lock), closing(sqlite3.connect(path, timeout=60)) as database:
        _refuse_if_used(database, target, reached)
        replace_file(target.data_dir / MARKER, json.dumps({"reached": max(now_reached, reached)}).encode())
        database.execute("PRAGMA synchronous=FULL")
        snapshot.backup(database)
    durability.sync_directory(target.root)


def read_only(store: LocalStore) -> sqlite3.Connection:
    return sqlite3.connect(f"{(store.root / 'refs.sqlite').as_uri()}?mode=ro", uri=True, timeout=60)


@contextmanager
def database_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_FULL:
            raise NoSpace("DISK_FULL", "The backup's disk is full. Free some space and try again.") from error
        raise Unavailable("DATABASE_UNAVAILABLE", f"The database could not be copied: {error}.") from error
