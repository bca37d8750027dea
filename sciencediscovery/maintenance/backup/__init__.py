"""Copying a data directory while it is in use. The source is only read, and is not migrated.

First we check the store's database, and that it has everything that the earlier backup has. Most files are then copied
without any lock. Next we take the sweep lock, so that collection deletes nothing, while we snapshot the database and
copy the files that have arrived since. The snapshot is checked before it replaces the backup's database, and only
after that are old files deleted. So a refused or interrupted backup leaves the previous one whole.
"""

import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from cas.db.errors import store_errors
from cas.errors import Invalid
from cas.local.files import replace_file
from cas.local.store import LocalStore
from cas.system import durability
from sciencediscovery.maintenance.backup import database, marker
from sciencediscovery.maintenance.backup.destination import Destination
from sciencediscovery.maintenance.backup.objects import BackedUp, Copier


@store_errors()
def back_up(data_dir: Path, destination: Path, progress: Callable[[str], None] = lambda _text: None) -> BackedUp:
    """Make `destination` a copy of the store, or bring an earlier copy up to date."""
    source, target = LocalStore(data_dir.resolve()), Destination(destination.resolve())
    if target.data_dir.is_relative_to(source.data_dir) or source.data_dir.is_relative_to(target.data_dir):
        raise Invalid(
            "INVALID_DESTINATION", f"A backup must lie outside the data directory {data_dir}, not in or around it."
        )
    store_id = database.check_source(source)
    with target.claimed(store_id) as earlier:
        target.refuse_to_lose_work(source, earlier)
        target.prepare()
        copier = Copier(source, target, progress)
        copier.copy_legacy_files()
        copier.copy_new_objects()
        # Read before the snapshot, so that it claims no adoption that the snapshot lacks.
        adopted_up_to = source.watermark.read_bytes() if source.watermark.exists() else None
        staged = target.staging / "refs.sqlite"
        durability.make_directory(source.root / "staging")
        with (
            durability.locked(source.root / "staging", shared=True),
            closing(database.snapshot(source, staged)) as copy,
        ):
            without_rows = copier.files_without_rows(copy, earlier.without_rows)
            copier.copy_new_objects()
            copier.report_lost(copy)
        progress("Checking the copy of the database")
        database.finish_snapshot(staged, copier.rescued)
        target.install(staged, earlier, without_rows)
        if adopted_up_to:
            replace_file(target.watermark, adopted_up_to)
        with database.reading(target) as installed:
            copier.prune(installed, without_rows)
    copier.report.not_copied = sorted(
        set(os.listdir(source.data_dir)) - {"versioning", "cas", marker.NAME, marker.LOCK}
    )
    return copier.report
