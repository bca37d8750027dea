"""Garbage collection, which runs while others write. It has two phases.

1. For each project, delete the holdings that no root or lease keeps. A record's dependencies have lower holding ids
   than the record. So we go through the holdings in batches from the newest, and mark the dependencies of each record
   that is kept. By the time that we come to a holding, all that could need it has been seen.
2. Sweep: delete the objects that no project holds, first their rows and then their bytes.

A lease protects an upload until its commit, and must not keep what was committed and then deleted. So the time of a
deletion is handed down from each deleted root to its dependencies, and ends the leases that were given before it.

A writer may cite a holding just after we found it unreached. So before each deletion we take the project's lock, mark
the dependencies of the records that have arrived since, and check the roots again.
"""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from typing import Any, NamedTuple

import msgspec
from django.db import models, transaction
from django.db.models import Exists, Max, OuterRef

from cas import damage, record_headers
from cas.db import sql
from cas.errors import Damaged, NotFound
from cas.holdings import LEASE_SECONDS
from cas.jobs import Progress
from cas.models import Holding, Object, Project
from cas.objects import current_store, project_lock
from cas.references import Ref
from cas.stores import NOTHING, Freed, Stored

BATCH = 2_000

# The first phase uses SQL to read every holding and look for its roots. Through the ORM, `gc` takes a third longer.
_HELD_OBJECTS = """\
SELECT h.id, h.is_record, h.leased_until, o.id, o.pool, o.digest, o.size, o.key
FROM cas_holding h CROSS JOIN cas_object o WHERE o.id = h.object_id AND h.project_id = %s
"""
_COUNT_HOLDINGS = "SELECT object_id, COUNT(*) FROM cas_holding WHERE object_id IN ({}) GROUP BY object_id"
# SQL, to make both databases start from the digests, as in `cas.holdings.held`. Unlike that function, it finds
# quarantined objects too: their holdings must stay, in case the bytes are restored.
_HOLDING_IDS = """\
SELECT o.pool, o.digest, h.is_record, h.id FROM cas_object o CROSS JOIN cas_holding h
WHERE h.object_id = o.id AND h.project_id = (SELECT %s) AND o.digest IN ({})
"""
# SQL, because the ORM would load each row and query every table that may point at it, and has no RETURNING.
_DELETE_HOLDINGS = "DELETE FROM cas_holding WHERE id IN ({})"
_DELETE_UNHELD_OBJECTS = """\
DELETE FROM cas_object WHERE NOT EXISTS (SELECT 1 FROM cas_holding h WHERE h.object_id = cas_object.id) AND id IN ({})
RETURNING pool, digest, size, key
"""

# What identifies a holding within a project: its object's pool and digest, and whether it is held as a record.
HoldingKey = tuple[str, str, bool]


class HeldObject(NamedTuple):
    """A `Holding` with its `Object`."""

    id: int
    is_record: bool
    leased_until: int
    object_id: int
    pool: str
    digest: str
    size: int
    key: str

    @property
    def stored(self) -> Stored:
        return self.pool, self.digest, self.size, self.key


@dataclass
class Tally:
    """What was freed, or in a dry run would be."""

    objects: int = 0
    bytes: int = 0
    holdings: int = 0
    leased: int = 0  # Holdings that were kept only because of a lease.
    leased_until: datetime | None = None  # When the last of those leases ends.
    temporary_files: int = 0
    temporary_bytes: int = 0
    hidden: Freed = NOTHING  # Objects that were deleted from a bucket which kept an old version of them.
    kept: list[str] = field(default_factory=list)  # Sentences about what was deleted, but is still somewhere.
    # By project name, the digest of a needed record that could not be read. Collection of that project stopped there.
    stopped: dict[str, str] = field(default_factory=dict)

    def count_leased(self, leased: list[HeldObject]) -> None:
        self.leased += len(leased)
        until = datetime.fromtimestamp(max(held.leased_until for held in leased), UTC)
        self.leased_until = max(until, self.leased_until or until)


def collect(progress: Progress, *, dry_run: bool = False, ignore_leases: bool = False) -> Tally:
    tally = Tally()
    would_delete = Counter[int]() if dry_run else None
    progress.total = Holding.objects.count()
    for project in Project.objects.order_by("pk"):
        try:
            _ProjectCollector(project, tally, would_delete, ignore_leases=ignore_leases).run(progress)
        except Damaged as error:
            tally.stopped[project.name] = error.facts["digest"]
        except NotFound:  # The project was deleted meanwhile, and its holdings with it.
            pass
    _sweep(tally, progress, dry_run=dry_run)
    tally.temporary_files, tally.temporary_bytes = current_store().clear_leftovers(dry_run=dry_run)
    if not dry_run:
        _clear_old_versions(tally)
    return tally


@cache
def root_fields() -> list["models.Field[Any, Any]"]:
    """Every foreign key that protects a holding, in whichever app."""
    relations = [
        found for found in Holding._meta.get_fields(include_hidden=True) if isinstance(found, models.ManyToOneRel)
    ]
    return [relation.field for relation in relations if relation.on_delete is models.PROTECT]


def records_after(project: Project, after: int) -> Iterator[list[HeldObject]]:
    """The project's records whose holding id is above `after`, in batches, dependencies first."""
    while batch := _held_objects(project, "h.is_record AND h.id > %s ORDER BY h.id LIMIT %s", after, BATCH):
        yield batch
        after = batch[-1].id


class _ProjectCollector:
    """The first phase, for one project."""

    def __init__(
        self, project: Project, tally: Tally, would_delete: Counter[int] | None, *, ignore_leases: bool
    ) -> None:
        self._project = project
        self._tally = tally
        # Only in a dry run, and shared by all projects: by object id, how many of its holdings would have been deleted.
        self._would_delete = would_delete
        self._now = 2**62 if ignore_leases else int(time.time())
        self._store = current_store()
        self._marked: set[int] = set()  # The ids of holdings that a kept record needs, until their batch is done.
        self._deleted_at: dict[HoldingKey, int] = {}  # For what a deleted record needed, until its batch is done.
        self._all_deleted_at = 0  # As `_deleted_at`, for every holding below a deleted record that cannot be read.
        self._newest_seen = Holding.objects.filter(project=project).aggregate(newest=Max("pk"))["newest"] or 0

    def run(self, progress: Progress) -> None:
        below = self._newest_seen + 1
        while batch := _held_objects(self._project, "h.id < %s ORDER BY h.id DESC LIMIT %s", below, BATCH):
            if garbage := self._unreached(batch, follow_deletions=True):
                if self._would_delete is None:
                    self._delete(garbage)
                else:
                    self._count_as_deleted(garbage, self._would_delete)
            self._marked.difference_update(held.id for held in batch)
            for held in batch:
                self._deleted_at.pop(_key_of(held), None)
            below = batch[-1].id
            progress.advance(len(batch))

    def _delete(self, garbage: list[HeldObject]) -> None:
        """Delete those of `garbage` that are still unreached under the project's lock."""
        self._mark_from_new_records()  # Once before the lock, so that little is left to do while writers wait.
        with project_lock(self._project):
            self._mark_from_new_records()
            ids = {held.id for held in garbage}
            # Read the rows again, since a lease may have been renewed.
            current = _held_objects(self._project, "h.id BETWEEN %s AND %s", min(ids), max(ids))
            deleted = self._unreached([held for held in current if held.id in ids])
            sql.query_in(_DELETE_HOLDINGS, [held.id for held in deleted])
        self._tally.holdings += len(deleted)

    def _count_as_deleted(self, garbage: list[HeldObject], would_delete: Counter[int]) -> None:
        """An object would be freed once all its holdings, in whichever projects, would have been deleted."""
        holding_counts = dict(sql.query_in(_COUNT_HOLDINGS, [held.object_id for held in garbage]))
        self._tally.holdings += len(garbage)
        for held in garbage:
            would_delete[held.object_id] += 1
            if would_delete[held.object_id] == holding_counts.get(held.object_id):
                del would_delete[held.object_id]
                self._tally.objects += 1
                self._tally.bytes += held.size

    def _unreached(self, batch: list[HeldObject], *, follow_deletions: bool = False) -> list[HeldObject]:
        """The holdings of `batch` that no mark, root or lease keeps. Marks what the kept ones need in older batches."""
        unreached = {_key_of(held): held for held in batch}
        in_batch = set(unreached)
        needed_elsewhere: set[HoldingKey] = set()

        def keep_with_dependencies(keys: list[HoldingKey]) -> None:
            while kept := [unreached.pop(key) for key in keys if key in unreached]:
                needed = set(map(_key_of, self._dependencies(kept)))
                keys = list(needed & in_batch)
                needed_elsewhere.update(needed - in_batch)

        rooted = _rooted_ids([held.id for held in batch])
        keep_with_dependencies([key for key, held in unreached.items() if held.id in rooted or held.id in self._marked])
        if follow_deletions:
            self._follow_deletions(list(unreached.values()))
        if leased := [held for held in unreached.values() if self._is_leased(held)]:
            self._tally.count_leased(leased)
            keep_with_dependencies(list(map(_key_of, leased)))
        self._mark(needed_elsewhere)
        return list(unreached.values())

    def _is_leased(self, held: HeldObject) -> bool:
        return held.leased_until > max(self._now, self._time_of_deletion(held) + LEASE_SECONDS)

    def _time_of_deletion(self, held: HeldObject) -> int:
        """When a root that reached this holding was last deleted, or 0."""
        return max(-held.leased_until, self._deleted_at.get(_key_of(held), 0), self._all_deleted_at)

    def _follow_deletions(self, unrooted: list[HeldObject]) -> None:
        """Hand the time of each recent deletion down to the dependencies of what was deleted."""
        records = {_key_of(held): held for held in unrooted if held.is_record}
        keys = list(records)
        while deleted := [records.pop(key) for key in keys if key in records and self._needs_following(records[key])]:
            keys = []
            for held, content in zip(deleted, self._store.read_ahead([held.stored for held in deleted]), strict=True):
                moment = self._time_of_deletion(held)
                try:
                    header = record_headers.parse(content or self._store.read(held.stored))
                except (Damaged, msgspec.DecodeError):  # Then any older holding might have been part of it.
                    self._all_deleted_at = max(self._all_deleted_at, moment)
                    continue
                for key in map(_key_of, header.dependencies):
                    self._deleted_at[key] = max(self._deleted_at.get(key, 0), moment)
                    keys.append(key)

    def _needs_following(self, held: HeldObject) -> bool:
        """Not if it was deleted over a day ago: the leases from before that have run out by themselves."""
        return self._time_of_deletion(held) > max(self._now - LEASE_SECONDS, self._all_deleted_at)

    def _mark_from_new_records(self) -> None:
        """Mark the dependencies of every record that has been admitted since the collection began."""
        for batch in records_after(self._project, self._newest_seen):
            self._mark({_key_of(ref) for ref in self._dependencies(batch)})
            self._newest_seen = batch[-1].id

    def _mark(self, keys: set[HoldingKey]) -> None:
        rows = sql.query_in(_HOLDING_IDS, list({digest for _pool, digest, _is_record in keys}), self._project.pk)
        self._marked.update(pk for pool, digest, is_record, pk in rows if (pool, digest, is_record) in keys)

    def _dependencies(self, batch: list[HeldObject]) -> Iterator[Ref]:
        records = [held for held in batch if held.is_record]
        for held, content in zip(records, self._store.read_ahead([held.stored for held in records]), strict=True):
            yield from self._dependencies_of(held, content)

    def _dependencies_of(self, record: HeldObject, content: bytes | None) -> list[Ref]:
        """Raises `Damaged` if the record cannot be read, since then any older holding might be needed."""
        try:
            return record_headers.parse(content or self._store.read(record.stored)).dependencies
        except (Damaged, msgspec.DecodeError) as error:
            if not Holding.objects.filter(pk=record.id).exists():  # Another collection has just deleted it.
                return []
            if isinstance(error, Damaged):
                damage.DamageReporter().report(error)
            raise Damaged("OBJECT_DAMAGED", f"{record.digest} cannot be read.", digest=record.digest) from error


def _held_objects(project: Project, condition: str, *params: Any) -> list[HeldObject]:
    return list(map(HeldObject._make, sql.query(f"{_HELD_OBJECTS} AND {condition}", project.pk, *params)))


def _key_of(item: Ref | HeldObject) -> HoldingKey:
    return item.pool, item.digest, item.is_record


def _rooted_ids(holding_ids: list[int]) -> set[int]:
    rooted: set[int] = set()
    for root in root_fields():
        table, column = root.model._meta.db_table, root.column
        rows = sql.query_in(f'SELECT DISTINCT "{column}" FROM "{table}" WHERE "{column}" IN ({{}})', holding_ids)
        rooted.update(pk for (pk,) in rows)
    return rooted


def _sweep(tally: Tally, progress: Progress, *, dry_run: bool) -> None:
    """The second phase."""
    unheld = Object.objects.filter(~Exists(Holding.objects.filter(object=OuterRef("pk")))).order_by("pk")
    after = 0
    if not dry_run:
        with current_store().sweeping():
            _finish_interrupted_sweep()
    while size_by_id := dict(unheld.filter(pk__gt=after).values_list("pk", "size")[:BATCH]):
        after = max(size_by_id)
        if dry_run:
            tally.objects += len(size_by_id)
            tally.bytes += sum(size_by_id.values())
        else:
            _delete_if_unheld(list(size_by_id), tally)
        progress.advance()


def _delete_if_unheld(object_ids: list[int], tally: Tally) -> None:
    """Rows go before bytes, so a crash leaves no row without its bytes."""
    store = current_store()
    with store.sweeping():
        _finish_interrupted_sweep()
        with transaction.atomic():
            # Lock the rows first, and skip any that a writer has locked. On PostgreSQL, a DELETE that had to wait
            # for a writer would not see the holding that the writer added.
            locked = Object.objects.filter(pk__in=object_ids).select_for_update(skip_locked=True)
            deleted = sql.query_in(_DELETE_UNHELD_OBJECTS, list(locked.values_list("pk", flat=True)))
            store.release(deleted)
        hidden = store.remove(deleted)
    tally.objects += len(deleted) - hidden.files
    tally.bytes += sum(size for _pool, _digest, size, _key in deleted) - hidden.size
    tally.hidden = Freed(tally.hidden.files + hidden.files, tally.hidden.size + hidden.size)


def _finish_interrupted_sweep() -> None:
    """Delete the bytes that a killed collector left, unless their rows stayed or have come back. Call it `sweeping`."""
    store = current_store()
    if left := store.released():
        with_rows = set(Object.objects.filter(digest__in=[stored[1] for stored in left]).values_list("pool", "digest"))
        store.remove([stored for stored in left if stored[:2] not in with_rows])


def _clear_old_versions(tally: Tally) -> None:
    found = current_store().clear_old_versions(tally.hidden)
    tally.objects += found.freed.files
    tally.bytes += found.freed.size
    if found.kept.files:
        tally.kept.append(
            f"The bucket keeps old versions of {found.kept.files:,} deleted objects, {found.kept.size:,} bytes, and "
            f"did not let them be deleted ({found.refusal}). Allow GetBucketVersioning, ListBucketVersions and "
            "DeleteObjectVersion or wait until their lock ends, and collect again. Or expire them by a lifecycle rule."
        )
