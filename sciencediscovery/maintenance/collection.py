"""Collection while writers write: drop the holdings that no root reaches, then the objects that nobody holds.

Age decides nothing. `docs/operations.md` gives the protocol.
"""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import msgspec
from django.db import models, transaction

from cas import damage, record_headers
from cas.db import sql
from cas.db.connections import unlocked
from cas.errors import Damaged, NotFound
from cas.jobs import Progress
from cas.models import Holding, Project
from cas.objects import current_store, lock_project
from cas.references import Ref
from cas.stores import Stored

BATCH = 2_000

_HOLDINGS = """\
SELECT h.id, h.is_record, h.leased_until, o.id, o.pool, o.digest, o.size, o.key
FROM cas_holding h CROSS JOIN cas_object o WHERE o.id = h.object_id AND h.project_id = %s
"""
# Quarantined objects too: their holdings must stay, for the day that the bytes come back.
_HOLDING_IDS = """\
SELECT o.pool, o.digest, h.is_record, h.id FROM cas_object o CROSS JOIN cas_holding h
WHERE h.object_id = o.id AND h.project_id = (SELECT %s) AND o.digest IN ({})
"""
_OBJECT_IDS = "SELECT id FROM cas_object WHERE id IN ({})"
_UNHELD = "NOT EXISTS (SELECT 1 FROM cas_holding h WHERE h.object_id = cas_object.id)"

Key = tuple[str, str, bool]


class Held(NamedTuple):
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
    leased: int = 0  # Holdings that nothing but a lease has spared.
    temporary_files: int = 0
    temporary_bytes: int = 0
    stopped: dict[str, str] = field(default_factory=dict)  # For a project, the kept record that could not be read.


@cache
def root_fields() -> list["models.Field[Any, Any]"]:
    """Every foreign key that protects a holding, in whichever app."""
    relations = [
        found for found in Holding._meta.get_fields(include_hidden=True) if isinstance(found, models.ManyToOneRel)
    ]
    return [relation.field for relation in relations if relation.on_delete is models.PROTECT]


def holdings_where(project: Project, condition: str, *params: Any) -> list[Held]:
    return list(map(Held._make, sql.query(f"{_HOLDINGS} AND {condition}", project.pk, *params)))


def records_after(project: Project, after: int) -> Iterator[list[Held]]:
    """In batches, dependencies first."""
    while batch := holdings_where(project, "h.is_record AND h.id > %s ORDER BY h.id LIMIT %s", after, BATCH):
        yield batch
        after = batch[-1].id


def key_of(item: Ref | Held) -> Key:
    return item.pool, item.digest, item.is_record


def collect(progress: Progress, *, dry_run: bool = False, ignore_leases: bool = False) -> Tally:
    tally, doomed = Tally(), Counter[int]()
    progress.total = Holding.objects.count()
    for project in Project.objects.order_by("pk"):
        try:
            _Pass(project, tally, doomed if dry_run else None, ignore_leases=ignore_leases).run(progress)
        except Damaged as error:
            tally.stopped[project.name] = error.facts["digest"]
        except NotFound:  # The project was deleted meanwhile, and its holdings with it.
            pass
    _sweep(tally, progress, dry_run=dry_run)
    tally.temporary_files, tally.temporary_bytes = current_store().clear_leftovers(dry_run=dry_run)
    return tally


class _Pass:
    """One project's holdings, newest first. Only the marks below the current batch are kept in memory."""

    def __init__(self, project: Project, tally: Tally, doomed: Counter[int] | None, *, ignore_leases: bool) -> None:
        self._project = project
        self._tally = tally
        self._doomed = doomed  # In a dry run, how many holdings of each shared object would go.
        self._now = 2**62 if ignore_leases else int(time.time())
        self._store = current_store()
        self._marked: set[int] = set()
        self._noted = Holding.objects.filter(project=project).aggregate(top=models.Max("pk"))["top"] or 0

    def run(self, progress: Progress) -> None:
        below = self._noted + 1
        while batch := holdings_where(self._project, "h.id < %s ORDER BY h.id DESC LIMIT %s", below, BATCH):
            if (garbage := self._unreached(batch)) and self._doomed is not None:
                self._count(garbage, self._doomed)
            elif garbage:
                self._delete(garbage)
            self._marked.difference_update(held.id for held in batch)
            below = batch[-1].id
            progress.advance(len(batch))

    def _delete(self, garbage: list[Held]) -> None:
        self._mark_from_newer()  # Most of this work need not keep writers waiting.
        with transaction.atomic():
            lock_project(self._project)
            self._mark_from_newer()
            ids = {held.id for held in garbage}
            fresh = holdings_where(self._project, "h.id BETWEEN %s AND %s", min(ids), max(ids))
            gone = self._unreached([held for held in fresh if held.id in ids])
            sql.query_in("DELETE FROM cas_holding WHERE id IN ({})", [held.id for held in gone])
        self._tally.holdings += len(gone)

    def _mark_from_newer(self) -> None:
        for batch in records_after(self._project, self._noted):
            self._mark({key_of(ref) for ref in self._dependencies(batch)})
            self._noted = batch[-1].id

    def _unreached(self, batch: list[Held]) -> list[Held]:
        """Those of `batch` that no mark, root or lease keeps. What the others need is marked."""
        rooted, rest, outside = _rooted([held.id for held in batch]), {key_of(held): held for held in batch}, set[Key]()
        inside = set(rest)

        def keep(pending: list[Key]) -> None:
            while level := [rest.pop(key) for key in pending if key in rest]:
                needed = set(map(key_of, self._dependencies(level)))
                pending = list(needed & inside)
                outside.update(needed - inside)

        keep([key for key, held in rest.items() if held.id in rooted or held.id in self._marked])
        leased = [key for key, held in rest.items() if held.leased_until > self._now]
        self._tally.leased += len(leased)
        keep(leased)
        self._mark(outside)
        return list(rest.values())

    def _mark(self, keys: set[Key]) -> None:
        rows = sql.query_in(_HOLDING_IDS, list({digest for _pool, digest, _is_record in keys}), self._project.pk)
        self._marked.update(row[3] for row in rows if row[:3] in keys)

    def _dependencies(self, batch: list[Held]) -> Iterator[Ref]:
        records = [held for held in batch if held.is_record]
        for held, content in zip(records, self._store.read_ahead([held.stored for held in records]), strict=True):
            yield from self._links(held, content)

    def _links(self, held: Held, content: bytes | None) -> list[Ref]:
        try:
            return record_headers.parse(content or self._store.read(held.stored)).dependencies
        except (Damaged, msgspec.DecodeError) as error:
            if not Holding.objects.filter(pk=held.id).exists():  # Another collector was here first.
                return []
            if isinstance(error, Damaged):
                damage.DamageReporter().saw(error)
            raise Damaged("OBJECT_DAMAGED", f"{held.digest} cannot be read.", digest=held.digest) from error

    def _count(self, garbage: list[Held], doomed: Counter[int]) -> None:
        counting = "SELECT object_id, COUNT(*) FROM cas_holding WHERE object_id IN ({}) GROUP BY object_id"
        holders = dict(sql.query_in(counting, [held.object_id for held in garbage]))
        self._tally.holdings += len(garbage)
        for held in garbage:
            doomed[held.object_id] += 1
            if doomed[held.object_id] == holders.get(held.object_id):
                del doomed[held.object_id]
                self._tally.objects += 1
                self._tally.bytes += held.size


def _rooted(ids: list[int]) -> set[int]:
    return {
        row[0]
        for root in root_fields()
        for row in sql.query_in(
            f'SELECT DISTINCT "{root.column}" FROM "{root.model._meta.db_table}" WHERE "{root.column}" IN ({{}})', ids
        )
    }


def _sweep(tally: Tally, progress: Progress, *, dry_run: bool) -> None:
    """Rows go before bytes, so that a crash between the two leaves no row without its bytes."""
    store, after = current_store(), 0
    while found := sql.query(
        f"SELECT id, size FROM cas_object WHERE id > %s AND {_UNHELD} ORDER BY id LIMIT %s", after, BATCH
    ):
        after, sizes = found[-1][0], [size for _pk, size in found]
        if not dry_run:
            deleting = f"DELETE FROM cas_object WHERE {_UNHELD} AND id IN ({{}}) RETURNING pool, digest, size, key"
            with store.sweeping():
                with transaction.atomic():
                    # Locked first: a DELETE that waited for a writer would not see the holding that it added.
                    locked = sql.query_in(unlocked(_OBJECT_IDS), [pk for pk, _size in found])
                    store.release(gone := sql.query_in(deleting, [pk for (pk,) in locked]))
                store.remove(gone)
            sizes = [size for _pool, _digest, size, _key in gone]
        tally.objects += len(sizes)
        tally.bytes += sum(sizes)
        progress.advance()
