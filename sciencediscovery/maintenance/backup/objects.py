"""Bringing a backup's objects up to date. Each is re-hashed as it is copied, and then renamed to its address."""

import os
import sqlite3
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from cas.batching import batches
from cas.errors import Damaged
from cas.local.files import legacy_files, pool_files
from cas.local.layout import LocalLayout
from cas.local.store import LocalStore
from cas.references import Ref, make_ref
from cas.system import durability
from sciencediscovery.maintenance.backup.destination import Destination


class Lost(msgspec.Struct):
    digest: str
    detail: str
    copy_kept: bool = False  # The backup still has its earlier copy, and that is intact.


class BackedUp(msgspec.Struct):
    objects: int = 0
    copied: int = 0
    bytes: int = 0
    removed: int = 0
    damaged: list[Lost] = []
    not_copied: list[str] = []


class Copier:
    def __init__(self, source: LocalStore, target: Destination, progress: Callable[[str], None]) -> None:
        self._source, self._target, self._progress = source, target, progress
        self._lost: dict[tuple[str, str], Lost] = {}  # By pool and digest.
        self.rescued: list[Ref] = []  # Lost in the store, and intact in the backup.
        self.report = BackedUp()

    def copy_new_objects(self) -> None:
        self._copy_new(pool_files(self._source), LocalLayout.path)

    def copy_legacy_files(self) -> None:
        self._copy_new(legacy_files(self._source), lambda store, ref: store.legacy_path(ref.hex))

    def files_without_rows(self, snapshot: sqlite3.Connection, earlier: set[str]) -> set[str]:
        """The backup's files that the database does not know, but that the store has, or had at an earlier backup.

        Collection never deletes such a file. If the store no longer has it, it is lost, and ours is the only copy.
        """
        being_collected = {_name(make_ref(*stored[:3])) for stored in self._source.released()}
        unknown = (ref for ref in pool_files(self._target) if not _has_row(snapshot, ref))
        kept = {_name(ref) for ref in unknown if _name(ref) in earlier or os.path.exists(self._source.path(ref))}
        return kept - being_collected

    def report_lost(self, snapshot: sqlite3.Connection) -> None:
        """Report every object that has a row in the snapshot, but is damaged, quarantined or missing in the store."""
        for pool, digest, size, state in snapshot.execute("SELECT pool, digest, size, state FROM cas_object"):
            self.report.objects += 1
            ref = make_ref(pool, digest, size)
            if state != "stored" or not all(os.path.exists(store.path(ref)) for store in (self._source, self._target)):
                self._lost.setdefault((pool, digest), Lost(digest, f"The bytes of {digest} are gone or quarantined."))
            lost = self._lost.get((pool, digest))
            if lost and not any(self._target.inspect([(pool, digest, size, "")], quick=False)):
                lost.copy_kept = True
                self.rescued.append(ref)
        self.report.damaged = list(self._lost.values())

    def prune(self, installed: sqlite3.Connection, without_rows: set[str]) -> None:
        """Delete the files of collected objects. A file that the store has lost still has its row, and is kept."""
        for ref in pool_files(self._target):
            if not (os.path.exists(self._source.path(ref)) or _has_row(installed, ref) or _name(ref) in without_rows):
                os.unlink(self._target.path(ref))
                self.report.removed += 1

    def _copy_new(self, refs: Iterable[Ref], path_in: Callable[[LocalLayout, Ref], str]) -> None:
        # If the sizes differ, one of the two files is damaged. The store's replaces the backup's only if it verifies.
        for batch in batches(ref for ref in refs if _size_of(path_in(self._target, ref)) != ref.size):
            staged = self._stage([(ref, path_in(self._source, ref)) for ref in batch])
            addresses = {temporary: path_in(self._target, ref) for temporary, ref in staged.items()}
            folders = {os.path.dirname(address) for address in addresses.values()}
            for folder in folders:
                durability.make_directory(Path(folder))
            for temporary, address in addresses.items():
                os.replace(temporary, address)
            for folder in folders:
                durability.sync_directory(folder)
            self.report.copied += len(staged)
            self.report.bytes += sum(ref.size for ref in staged.values())
            self._progress(f"Backing up: {self.report.copied:,} files, {self.report.bytes:,} bytes")

    def _stage(self, files: list[tuple[Ref, str]]) -> dict[str, Ref]:
        """Copy the intact ones of the store's `files` durably. Returns each temporary file with its object."""
        staged = {}
        syncs_each = durability.syncs_each(len(files))
        folder = os.open(self._target.staging, os.O_RDONLY)
        try:
            for number, (ref, path) in enumerate(files):
                temporary = f"{self._target.staging}/{number}.tmp"
                if self._copy_file(ref, path, temporary, sync=syncs_each):
                    staged[temporary] = ref
                else:
                    os.unlink(temporary)
            if syncs_each:
                durability.flush_drive(folder)
            else:
                durability.sync_filesystem(folder)
        finally:
            os.close(folder)
        return staged

    def _copy_file(self, ref: Ref, path: str, temporary: str, *, sync: bool) -> bool:
        fd = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        try:
            durability.write_chunks(fd, self._source.open(ref, path).chunks(), ref.size)
            if sync:
                os.fsync(fd)
        except Damaged as error:
            if error.code != "OBJECT_MISSING":  # It may just have been collected. `report_lost` decides.
                self._lost[ref.pool, ref.digest] = Lost(ref.digest, error.message)
            return False
        finally:
            os.close(fd)
        return True


def _size_of(path: str) -> int | None:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return None


def _name(ref: Ref) -> str:
    return f"{ref.pool}/{ref.hex}"


def _has_row(database: sqlite3.Connection, ref: Ref) -> bool:
    query = "SELECT 1 FROM cas_object WHERE digest = ? AND pool = ?"
    return bool(database.execute(query, (ref.digest, ref.pool)).fetchall())
