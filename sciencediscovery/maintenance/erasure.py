"""The last step of a collection: clearing the database of what deleted rows have left in it.

`secure_delete` zeroes a deleted row. It misses the row's words in the full-text index, its pages in the write-ahead
log, and copies that SQLite left behind when it moved the row between pages. Only rewriting the database removes those.
"""

import os
from dataclasses import dataclass, field
from typing import cast

from django.db import connection

from cas.db import space, sql
from cas.db.errors import store_errors
from cas.db.sqlite.base import DatabaseWrapper
from cas.errors import NoSpace
from cas.holdings import logged_deletions
from cas.models import Job, Object
from cas.objects import current_store
from sciencediscovery.search import fulltext
from versioning.models import Run

# Writers wait while the database is rewritten, so a larger one is rewritten only when an operator asks.
LARGEST_SCHEDULED_REWRITE = 1 << 30
_WAIT_FOR_READERS_MS = 2_000  # Writers wait as long as we do.
_BYTES_IN_USE = """\
SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""


@dataclass
class Erased:
    is_complete: bool
    kept: list[str] = field(default_factory=list)


def erase(*, is_scheduled: bool) -> Erased:
    _forget_paths_of_deleted_runs()
    erased = _erase_sqlite(is_scheduled=is_scheduled) if connection.vendor == "sqlite" else Erased(is_complete=False)
    if copies := _quarantined_copies_of_collected_objects():
        erased.kept.append(
            f"Quarantine still has damaged copies of collected objects: {len(copies):,}, such as {copies[0]}. "
            "They may be all that is left of a file, so they are yours to delete."
        )
    return erased


def _erase_sqlite(*, is_scheduled: bool) -> Erased:
    _empty_log(wait_ms=0)  # This makes room.
    if not _has_unerased_deletion():
        return Erased(is_complete=True)
    obstacle = _rewrite(is_scheduled=is_scheduled)
    if not _empty_log(wait_ms=_WAIT_FOR_READERS_MS):
        obstacle = obstacle or "a backup or another long read is using its log, or the disk is full. Run `gc` later"
    if obstacle:
        return Erased(is_complete=False, kept=[f"Deleted text may remain in the database's files: {obstacle}."])
    return Erased(is_complete=True)


def _has_unerased_deletion() -> bool:
    deletions = logged_deletions()
    if last := Job.objects.filter(kind=Job.Kind.GC, result__erased=True).order_by("pk").last():
        deletions = deletions.filter(created_at__gte=last.started_at)
    return deletions.exists()


def _rewrite(*, is_scheduled: bool) -> str | None:
    """Returns what prevented it, if anything."""
    [(size,)] = sql.query(_BYTES_IN_USE)
    if is_scheduled and size > LARGEST_SCHEDULED_REWRITE:
        return "it is too large to rewrite on a schedule, since writers must wait. Run `gc` at a quiet time"
    no_room = f"rewriting it needs {size:,} free bytes, on its disk and in the temporary folder. Then run `gc` again"
    if not space.has_room_for(size):
        return no_room
    try:
        with store_errors():
            fulltext.compact()
            _empty_log(wait_ms=0)
            sql.query("VACUUM")
    except NoSpace:
        return no_room
    return None


def _empty_log(*, wait_ms: int) -> bool:
    return cast("DatabaseWrapper", connection).empty_log(wait_ms=wait_ms)


def _forget_paths_of_deleted_runs() -> None:
    """The result of a verify names the files that damage affected. Like the operators' log, it keeps the runs' ids."""
    for job in Job.objects.filter(kind=Job.Kind.VERIFY, result__faults__gt=0).iterator(chunk_size=1):
        has_changed = False
        for damage in job.result["damaged"]:
            for impact in damage["projects"]:
                runs = Run.objects.filter(project__name=impact["project"])
                if impact["paths"] and not all(runs.filter(name=name).exists() for name in impact["runs"]):
                    impact["paths"], has_changed = [], True
                    damage["paths"] = sorted({path for other in damage["projects"] for path in other["paths"]})
        if has_changed:
            job.save(update_fields=["result"])


def _quarantined_copies_of_collected_objects() -> list[str]:
    found = []
    for place in current_store().set_aside_copies():
        pool, _, rest = os.path.basename(place).partition(".")
        if not Object.objects.filter(pool=pool, digest=f"sha256:{rest.partition('.')[0]}").exists():
            found.append(place)
    return found
