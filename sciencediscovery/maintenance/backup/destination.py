"""The folder that a backup writes to.

It may be on NFS, SMB or exFAT. So, unlike a store in use, it gets no hard links and no write-ahead log, and we take an
exclusive `flock` only on a regular file that is open for writing.
"""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from cas.db.errors import store_errors
from cas.errors import Conflict, Damaged
from cas.local.files import replace_file
from cas.local.layout import MARKERS, LocalLayout
from cas.local.store import LocalStore
from cas.system import durability
from sciencediscovery.maintenance.backup import database, history, marker
from sciencediscovery.maintenance.backup.marker import Marker


class Destination(LocalLayout):
    def __init__(self, data_dir: Path) -> None:
        super().__init__(data_dir)
        self.staging = self.root / "staging"
        self._database = self.root / "refs.sqlite"

    @contextmanager
    def claimed(self, store_id: str) -> Iterator[Marker]:
        """Keep other backups out. Refuses a folder that holds anything but an earlier backup of this store."""
        durability.make_directory(self.data_dir)
        names = set(os.listdir(self.data_dir))
        # A first backup that was killed before it had written the marker leaves the lock, and maybe a temporary file.
        others = {name for name in names if not (marker.LOCK in names and name.endswith(".tmp"))}
        if marker.NAME not in names and others - {"lost+found", marker.LOCK}:
            raise Conflict("DESTINATION_NOT_EMPTY", f"{self.data_dir} is neither empty nor an earlier backup.")
        with durability.locked_file(self.data_dir / marker.LOCK):
            if not (self.data_dir / marker.NAME).exists():
                marker.write(self.data_dir, Marker())
            _write_if_absent(self.root / "store-id", store_id.encode())
            if (found := LocalStore(self.data_dir).store_id()) != store_id:
                message = f"{self.data_dir} is a backup of store {found}, and this is {store_id}."
                raise Conflict("STORE_MISMATCH", message)
            yield marker.read(self.data_dir)

    def refuse_to_lose_work(self, source: LocalStore, earlier: Marker) -> None:
        with database.reading(source) as live:
            if self._has_database():
                with self._naming_damage(), database.readable(self) as uri:
                    with closing(database.connect(uri)) as backed_up:
                        self._refuse_if_used(backed_up, earlier)
                    live.execute("ATTACH ? AS backup", [uri])
                    live.execute("BEGIN")  # The comparison must see the store at one moment.
                    lost = history.only_in_backup(live, earlier.logged)
            else:
                lost = "work" if marker.work_counter(live) < earlier.reached else None
        if lost:
            raise Conflict(
                "BACKUP_IS_NEWER",
                f"{self.data_dir} has {lost} that {source.data_dir} never had, and a backup would erase them. The "
                "store is an older copy, or has taken another course. Check --data-dir, or back up to a new folder.",
            )

    def prepare(self) -> None:
        """Create the layout, and delete what an interrupted backup left."""
        for pool, folder in self.folders.items():
            durability.make_directory(Path(folder))
            for name, content in MARKERS.items():
                _write_if_absent(self.root / pool / name, content)
        shutil.rmtree(self.staging, ignore_errors=True)
        durability.make_directory(self.staging)

    def install(self, staged: Path, earlier: Marker, without_rows: set[str]) -> None:
        """Make the snapshot at `staged` the backup's database, in one step."""
        with closing(database.connect(database.staged_uri(staged))) as snapshot:
            [(logged,)] = snapshot.execute("SELECT coalesce(max(id), 0) FROM cas_auditentry")
            reached = max(marker.work_counter(snapshot), earlier.reached)
        # Under this lock, no store opens the database or writes to it.
        with durability.locked_file(f"{self._database}.lock"), self._naming_damage():
            may_be_open = self._has_database() and os.path.exists(f"{self._database}-wal")
            if self._has_database():
                uri = self._database.as_uri() + ("" if may_be_open else "?immutable=1")
                with closing(database.connect(uri)) as backed_up:
                    self._refuse_if_used(backed_up, earlier)
            marker.write(self.data_dir, Marker(reached, logged, without_rows))
            if may_be_open:
                self._overwrite_database(staged)
            else:
                for leftover in ("wal", "shm", "journal"):  # SQLite would apply these to the new file.
                    Path(f"{self._database}-{leftover}").unlink(missing_ok=True)
                os.replace(staged, self._database)
            durability.sync_directory(self.root)

    def _overwrite_database(self, staged: Path) -> None:
        """In one transaction. After a rename, a process that is browsing the backup would go on with the old file."""
        with (
            closing(database.connect(database.staged_uri(staged))) as snapshot,
            closing(database.connect(self._database.as_uri())) as backed_up,
        ):
            backed_up.executescript("PRAGMA fullfsync=ON; PRAGMA synchronous=FULL")
            snapshot.backup(backed_up)
            backed_up.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        staged.unlink()

    def _has_database(self) -> bool:
        return self._database.exists() and self._database.stat().st_size > 0

    def _refuse_if_used(self, backed_up: sqlite3.Connection, earlier: Marker) -> None:
        if marker.work_counter(backed_up) > earlier.reached:
            message = (
                f"{self.data_dir} has recorded work of its own, which a backup would erase. Choose another folder."
            )
            raise Conflict("BACKUP_IN_USE", message)

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        """The store's database has just been checked, so any damage that the block meets is the backup's."""
        try:
            with store_errors():
                yield
        except Damaged as error:
            raise Conflict(
                "BACKUP_DAMAGED",
                f"{self._database} is damaged, so we cannot tell whether it has work that the store lacks. Check its "
                "disk. Then back up to a new folder, or delete that file and back up again.",
            ) from error


def _write_if_absent(path: Path, content: bytes) -> None:
    if not path.exists():
        durability.make_directory(path.parent)
        replace_file(path, content)
