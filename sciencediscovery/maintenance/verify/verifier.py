"""Verifying a store, a project or some closures, while others write and collect.

No lock is taken. A fault is reported only if it is still there on a second look, and its row is too.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from django.db import transaction
from django.db.models import QuerySet

from cas import damage
from cas.db import sql
from cas.errors import Damaged, Error, Unavailable
from cas.jobs import Progress
from cas.limits import MIB
from cas.models import CorruptionReport, Holding, Object, Project
from cas.objects import current_store
from cas.stores import Stored
from cas.system import parallel, workers
from sciencediscovery.maintenance.verify.object_checks import Findings, Need, Task, check

_PAGE = 4_000
_REMEMBERED = 100_000
_TASK_OBJECTS, _TASK_BYTES = 1_000, 16 * MIB
_WORTH_PROCESSES = 4_000

_STORE = """\
SELECT id, pool, digest, size, key FROM cas_object WHERE id > %s AND id <= %s ORDER BY id LIMIT %s
"""
_STORE_HOLDINGS = "SELECT object_id, project_id, is_record FROM cas_holding WHERE object_id BETWEEN %s AND %s"
# An object that is held both ways comes once, as a record.
_PROJECT = """\
SELECT h.id, o.pool, o.digest, o.size, o.key, h.is_record FROM cas_holding h CROSS JOIN cas_object o
WHERE o.id = h.object_id AND h.project_id = %s AND h.id > %s AND h.id <= %s AND (h.is_record OR NOT EXISTS (
    SELECT 1 FROM cas_holding r WHERE r.object_id = h.object_id AND r.project_id = h.project_id AND r.is_record))
ORDER BY h.id LIMIT %s
"""
_HELD = """\
SELECT o.pool, o.digest, o.size, h.is_record, o.key FROM {}
WHERE h.object_id = o.id AND h.project_id = (SELECT %s) AND {} IN ({{}})
"""
_HELD_BY_DIGEST = _HELD.format("cas_object o CROSS JOIN cas_holding h", "o.digest")
_HELD_BY_ID = _HELD.format("cas_holding h CROSS JOIN cas_object o", "h.id")

# Its position in the scan, the object, and the projects that hold it as a record.
Item = tuple[int, Stored, Iterable[int]]


class Verifier:
    """Each method files a report on every fault in its scope, and returns that scope's unresolved reports."""

    def __init__(self, progress: Progress, *, quick: bool, by: str) -> None:
        self._progress = progress
        self._quick = quick
        self._by = by
        self._store = current_store()
        self._seen: set[Need] | None = None  # Only where dependencies are followed.
        self._next: list[Item] = []
        # By project, what a scan has lately seen held. Most dependencies are among it, and need no query.
        self._recent = defaultdict[int, set[Need]](set)

    def store(self) -> QuerySet[CorruptionReport]:
        self._progress.total, top = sql.query("SELECT COUNT(*), MAX(id) FROM cas_object")[0]
        self._check_all(self._objects(top or 0), self._progress.total)
        return self._settle(damage.unresolved())

    def project(self, project: Project) -> QuerySet[CorruptionReport]:
        counting = "SELECT COUNT(*), MAX(id) FROM cas_holding WHERE project_id = %s"
        self._progress.total, top = sql.query(counting, project.pk)[0]
        self._check_all(self._holdings(project, top or 0), self._progress.total)
        return self._settle(damage.unresolved(Project.objects.filter(pk=project.pk)))

    def closures(self, project: Project, holding_ids: Iterable[int]) -> QuerySet[CorruptionReport]:
        """All that the given holdings depend on."""
        seen = self._seen = set()
        self._follow(project.pk, sql.query_in(_HELD_BY_ID, list(set(holding_ids)), project.pk))
        while self._next:
            level, self._next = self._next, []
            self._check_all(level, len(level))
        digests = {need[:2] for need in seen}
        known = damage.unresolved().values_list("pk", "pool", "digest").iterator()
        return self._settle(damage.unresolved().filter(pk__in=[row[0] for row in known if row[1:] in digests]))

    def _objects(self, top: int) -> Iterator[Item]:
        after = self._progress.position[1]
        while rows := sql.query(_STORE, after, top, _PAGE):
            holders, by_id, recent = defaultdict(list), {row[0]: row for row in rows}, self._recently_held()
            for object_id, project_id, is_record in sql.query(_STORE_HOLDINGS, rows[0][0], after := rows[-1][0]):
                if row := by_id.get(object_id):
                    recent[project_id].add((row[1], row[2], row[3], is_record))
                if is_record:
                    holders[object_id].append(project_id)
            yield from [(row[0], row[1:], holders.get(row[0], ())) for row in rows]

    def _holdings(self, project: Project, top: int) -> Iterator[Item]:
        after = self._progress.position[1]
        while rows := sql.query(_PROJECT, project.pk, after, top, _PAGE):
            after = rows[-1][0]
            self._recently_held()[project.pk].update([(row[1], row[2], row[3], row[5]) for row in rows])
            yield from [(row[0], row[1:5], (project.pk,) if row[5] else ()) for row in rows]

    def _recently_held(self) -> defaultdict[int, set[Need]]:
        if sum(map(len, self._recent.values())) > _REMEMBERED:
            self._recent.clear()
        return self._recent

    def _check_all(self, items: Iterable[Item], count: int) -> None:
        """Tasks are finished in order, so that everything up to the cursor has been checked."""
        cores = parallel.cores()
        # A job always has a heartbeat thread, so it must not fork.
        start_worker = workers.spawn if count >= _WORTH_PROCESSES and cores > 1 else None
        tasks = self._tasks(items)
        try:
            with parallel.pooled(check, tasks, size=cores, start_worker=start_worker, ahead=16 * cores) as results:
                for task, findings in results:
                    self._finish(task, findings)
        except ChildProcessError:
            raise Unavailable("CHECKER_DIED", "A process that was checking objects died. Verify again.") from None

    def _tasks(self, items: Iterable[Item]) -> Iterator[Task]:
        task, cursor, weight = Task(self._store, [], [], self._quick, []), 0, 0
        for cursor, stored, projects in items:
            weight += _TASK_BYTES // _TASK_OBJECTS
            if projects:
                task.records.append(stored)
                task.holders.append(projects)
                weight += 16 * stored[2]  # Parsing is that much slower than hashing.
            else:
                task.blobs.append(stored)
                weight += 0 if self._quick else stored[2]
            if weight >= _TASK_BYTES:
                yield task._replace(cursor=cursor)
                task, weight = Task(self._store, [], [], self._quick, []), 0
        if weight:
            yield task._replace(cursor=cursor)

    def _finish(self, task: Task, findings: Findings) -> None:
        if confirmed := [(found[0], error) for found in findings.faults if (error := _confirm(*found))]:
            with transaction.atomic():  # One sync for all: a lost folder is a great many faults.
                for stored, error in confirmed:
                    damage.file(*stored[:3], error, self._by)
        by_project = defaultdict(list)
        for stored, projects, needs in zip(task.records, task.holders, findings.needs, strict=True):
            for project_id in projects:
                by_project[project_id].append((stored, needs))
        for project_id, found in by_project.items():
            self._check_needs(project_id, found)
        self._progress.advance(len(task.blobs) + len(task.records), task.cursor)

    def _check_needs(self, project_id: int, found: list[tuple[Stored, list[Need]]]) -> None:
        """Whoever holds a record must hold its dependencies, at their stated sizes."""
        wanted = set[Need]().union(*(needs for _stored, needs in found)) - (self._seen or self._recent[project_id])
        rows = _held(project_id, wanted)
        self._follow(project_id, rows)
        if absent := wanted.difference(row[:4] for row in rows):
            for stored, needs in found:
                if absent.intersection(needs) and (error := _unheld(project_id, stored, needs)):
                    damage.file(*stored[:3], error, self._by)

    def _follow(self, project_id: int, rows: list[Any]) -> None:
        if self._seen is not None:
            for pool, digest, size, is_record, key in rows:
                self._seen.add((pool, digest, size, is_record))
                self._next.append((0, (pool, digest, size, key), (project_id,) if is_record else ()))

    def _settle(self, reports: QuerySet[CorruptionReport]) -> QuerySet[CorruptionReport]:
        """Close the earlier reports whose objects verify now. These few are re-hashed even by a quick check."""
        after = 0
        while part := list(reports.exclude(found_by=self._by).filter(pk__gt=after).order_by("pk")[:_TASK_OBJECTS]):
            for report in part:
                if not damage.examine(report.pool, report.digest, report.size) and self._is_sound_record(report):
                    damage.close(report)
                self._progress.advance()
            after = part[-1].pk
        return reports

    def _is_sound_record(self, report: CorruptionReport) -> bool:
        row = Object.objects.filter(pool=report.pool, digest=report.digest).first()
        holders = Holding.objects.filter(object=row, is_record=True).values_list("project", flat=True) if row else []
        if not row or not holders:
            return True
        stored = (row.pool, row.digest, row.size, row.key)
        faults, [needs] = check(Task(self._store, [], [stored], quick=False, holders=[]))
        return not faults and not any(_unheld(project_id, stored, needs) for project_id in holders)


def _confirm(stored: Stored, fault: str, detail: str) -> Error | None:
    if fault not in ("invalid-record", "unknown-schema"):
        return damage.examine(*stored[:3])
    return Damaged("INVALID_RECORD", detail, fault=fault) if _record_holdings(stored).exists() else None


def _held(project_id: int, needs: set[Need]) -> list[Any]:
    rows = sql.query_in(_HELD_BY_DIGEST, sorted({need[1] for need in needs}), project_id)
    return [row for row in rows if row[:4] in needs]


def _record_holdings(stored: Stored) -> QuerySet[Holding]:
    return Holding.objects.filter(object__pool=stored[0], object__digest=stored[1], is_record=True)


def _unheld(project_id: int, record: Stored, needs: list[Need]) -> Damaged | None:
    """The collector drops a record before its dependencies, so one holding of it must span the look at them."""
    holding = _record_holdings(record).filter(project=project_id).first()
    absent = set(needs).difference(row[:4] for row in _held(project_id, set(needs)))
    if absent and holding and Holding.objects.filter(pk=holding.pk).exists():
        message = f"Record {record[1]} depends on {min(absent)[1]}, which its project does not hold."
        return Damaged("MISSING_DEPENDENCY", message, fault="missing-dependency")
    return None
