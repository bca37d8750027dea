"""Verifying a backup, or a store on a read-only disk, without writing to it.

Opening a store migrates it, and a verify records its job and its reports. So we open a stand-in: a temporary data
directory with a copy of the database, and symbolic links to the pools.
"""

import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

from cas.db.errors import RESTORE_ADVICE, store_errors
from cas.errors import Damaged, Error
from cas.local.store import LocalStore
from cas.references import POOLS
from cas.system import durability
from sciencediscovery.maintenance.backup import database, marker


@store_errors()
def must_stay_unchanged(data_dir: Path) -> bool:
    """Whether this is a read-only store, or a backup that has recorded no work of its own."""
    store = LocalStore(data_dir)
    if not store.store_id():
        return False
    if not os.access(store.root, os.W_OK):
        return True
    if not (data_dir / marker.NAME).exists():
        return False
    with _advising_on_damage(data_dir), database.reading(store) as backed_up:
        return marker.work_counter(backed_up) <= marker.read(data_dir).reached


@contextmanager
def stand_in(data_dir: Path) -> Iterator[Path]:
    """A backup to `data_dir` waits until the block ends, since it would delete files that the stand-in needs."""
    store, lock = LocalStore(data_dir), data_dir / marker.LOCK
    with (
        durability.locked(lock, shared=True) if lock.exists() else nullcontext(),
        tempfile.TemporaryDirectory(prefix="sciencediscovery-verify-") as folder,
        _advising_on_damage(data_dir),
    ):
        root = LocalStore(folder).root
        root.mkdir()
        shutil.copyfile(store.root / "store-id", root / "store-id")
        for pool in POOLS:
            if (store.root / pool).exists():
                (root / pool).symlink_to(store.root / pool)
        with database.reading(store) as original, closing(sqlite3.connect(root / "refs.sqlite")) as copy:
            copy.execute("PRAGMA synchronous=OFF")
            original.backup(copy)
        yield Path(folder)


@contextmanager
def _advising_on_damage(data_dir: Path) -> Iterator[None]:
    try:
        with store_errors():
            yield
    except Error as error:
        if error.code != "DATABASE_DAMAGED" or not (data_dir / marker.NAME).exists():
            raise
        advice = f"{data_dir} is a backup: restore from another one, and back up the store again to a new folder."
        raise Damaged(error.code, error.message.replace(RESTORE_ADVICE, advice)) from error
