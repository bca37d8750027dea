"""Verifying a store, a project or some closures, while others write and collect.

We take no lock, so the collector may remove an object while we check it. A fault is therefore reported
only if a second look finds both the fault and the object's row.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from django.db import transaction
from django.db.models import Count, Max, QuerySet

from cas import damage
from cas.batching import batches
from cas.db import sql
from cas.errors import Damaged, Error, Unavailable
from cas.jobs import Progress
from cas.limits import MIB
from cas.models import CorruptionReport, Holding, Object, Project
from cas.objects import current_store
from cas.stores import Stored
from cas.system import parallel, workers
from sciencediscovery.maintenance.verify.database_checks import check_database
from sciencediscovery.maintenance.verify.object_checks import Findings, Need, Task, check

_PAGE = 4_000
_MOST_REMEMBERED = 100_000
_TASK_OBJECTS, _TASK_BYTES = 1_000, 16 * MIB
_WORTH_PROCESSES = 4_000  # Objects enough to repay starting an interpreter for each core.

# The scans are raw SQL. The ORM adds almost a microsecond to each row, which is a tenth of `verify --quick`.
_OBJECTS = "SELECT id, pool, digest, size, key FROM cas_object WHERE id > %s AND id <= %s ORDER BY id LIMIT %s"
_HOLDINGS_OF_OBJECTS = "SELECT object_id, project_id, is_record FROM cas_holding WHERE object_id BETWEEN %s AND %s"
# An object that is held both as plain bytes and as a record is listed once, as a record.
_HOLDINGS_OF_PROJECT = """\
SELECT h.id, o.pool, o.digest, o.size, o.key, h.is_record FROM cas_holding h CROSS JOIN cas_object o
WHERE o.id = h.object_id AND h.project_id = %s AND h.id > %s AND h.id <= %s AND (h.is_record OR NOT EXISTS (
    SELECT 1 FROM cas_holding r WHERE r.object_id = h.object_id AND r.project_id = h.project_id AND r.is_record))
ORDER BY h.id LIMIT %s
"""
# Raw SQL, to make the database start from the digests: CROSS JOIN fixes the order for SQLite, and the subquery hides
# the project from PostgreSQL's planner. Otherwise either may read all of the project's holdings for each task.
_HELD_BY_DIGEST = """\
SELECT o.pool, o.digest, o.size, h.is_record, o.key FROM cas_object o CROSS JOIN cas_holding h
WHERE h.object_id = o.id AND h.project_id = (SELECT %s) AND o.digest IN ({})
"""

# An object to check: its position in the scan, the object, and the ids of the projects that hold it as a record.
Item = tuple[int, Stored, Iterable[int]]
# A `Need` that a project holds, followed by the object's storage key.
Held = tuple[str, str, int, bool, str]


class Verifier:
    """Each public method files a report on every fault in its scope, and returns that scope's unresolved reports."""

    def __init__(self, progress: Progress, *, quick: bool, by: str) -> None:
        self._progress = progress
        self._quick = quick
        self._by = by
        self._store = current_store()
        # Only `closures` follows dependencies. It keeps what it has reached, and what of that it has yet to check.
        self._reached: set[Need] | None = None
        self._next_level: list[Item] = []
        # By project, the holdings that a scan has just passed. Most dependencies are among them, and need no query.
        self._recent = defaultdict[int, set[Need]](set)

    def store(self) -> QuerySet[CorruptionReport]:
        """The database comes first: if it is damaged, we can neither trust its list of objects nor file reports."""
        check_database(self._progress, quick=self._quick)
        self._scan(Object.objects.all(), self._objects)
        return self._close_healed(damage.unresolved())

    def project(self, project: Project) -> QuerySet[CorruptionReport]:
        check_database(self._progress, quick=self._quick)
        self._scan(Holding.objects.filter(project=project), partial(self._holdings, project))
        return self._close_healed(damage.unresolved(Project.objects.filter(pk=project.pk)))

    def closures(self, project: Project, holding_ids: Iterable[int]) -> QuerySet[CorruptionReport]:
        """Check the given holdings and all that they depend on."""
        reached = self._reached = set()
        for ids in batches(sorted(set(holding_ids)), _PAGE):
            roots = Holding.objects.filter(project=project, pk__in=ids)
            rows = roots.values_list("object__pool", "object__digest", "object__size", "is_record", "object__key")
            self._follow(project.pk, rows)
        while self._next_level:
            level, self._next_level = self._next_level, []
            self._check_all(level, len(level))
        addresses = {need[:2] for need in reached}
        reports = damage.unresolved().values_list("pk", "pool", "digest").iterator()
        in_scope = [pk for pk, pool, digest in reports if (pool, digest) in addresses]
        return self._close_healed(damage.unresolved().filter(pk__in=in_scope))

    def _scan(self, rows: QuerySet[Any], items_up_to: Callable[[int], Iterator[Item]]) -> None:
        """Check the `rows` that exist at the start. Otherwise busy writers could keep the scan going for ever."""
        extent = rows.aggregate(count=Count("*"), last_id=Max("pk", default=0))
        self._progress.total = extent["count"]
        self._check_all(items_up_to(extent["last_id"]), extent["count"])

    def _objects(self, last_id: int) -> Iterator[Item]:
        for page in self._pages(partial(sql.query, _OBJECTS), last_id):
            by_id = {row[0]: row[1:] for row in page}
            holders, recent = defaultdict(list), self._recently_held()
            for object_id, project_id, is_record in sql.query(_HOLDINGS_OF_OBJECTS, page[0][0], page[-1][0]):
                if stored := by_id.get(object_id):
                    pool, digest, size, _key = stored
                    recent[project_id].add((pool, digest, size, is_record))
                if is_record:
                    holders[object_id].append(project_id)
            for object_id, stored in by_id.items():
                yield object_id, stored, holders.get(object_id, ())

    def _holdings(self, project: Project, last_id: int) -> Iterator[Item]:
        for page in self._pages(partial(sql.query, _HOLDINGS_OF_PROJECT, project.pk), last_id):
            recent = self._recently_held()[project.pk]
            for holding_id, pool, digest, size, key, is_record in page:
                recent.add((pool, digest, size, is_record))
                yield holding_id, (pool, digest, size, key), (project.pk,) if is_record else ()

    def _pages(self, query: Callable[[int, int, int], list[Any]], last_id: int) -> Iterator[list[Any]]:
        """The rows from the job's cursor up to `last_id`. The first column of each is its id."""
        _done, after = self._progress.position
        while page := query(after, last_id, _PAGE):
            yield page
            after = page[-1][0]

    def _recently_held(self) -> defaultdict[int, set[Need]]:
        if sum(map(len, self._recent.values())) > _MOST_REMEMBERED:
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
        confirmed = []
        for stored, fault, detail in findings.faults:
            if error := _confirm(stored, fault, detail):
                confirmed.append((stored, error))
        if confirmed:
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
        known_held = self._reached or self._recent[project_id]
        wanted = {need for _stored, needs in found for need in needs} - known_held
        rows = _held(project_id, wanted)
        self._follow(project_id, rows)
        if absent := wanted.difference(row[:4] for row in rows):
            for stored, needs in found:
                if absent.intersection(needs) and (error := _missing_dependency(project_id, stored, needs)):
                    damage.file(*stored[:3], error, self._by)

    def _follow(self, project_id: int, rows: Iterable[Held]) -> None:
        """If we are following dependencies, queue these objects to be checked next."""
        if self._reached is not None:
            for pool, digest, size, is_record, key in rows:
                self._reached.add((pool, digest, size, is_record))
                self._next_level.append((0, (pool, digest, size, key), (project_id,) if is_record else ()))

    def _close_healed(self, reports: QuerySet[CorruptionReport]) -> QuerySet[CorruptionReport]:
        """Close the earlier reports whose objects are intact again. Even a quick check re-hashes those objects."""
        after = 0
        while part := list(reports.exclude(found_by=self._by).filter(pk__gt=after).order_by("pk")[:_TASK_OBJECTS]):
            for report in part:
                if not damage.examine(report.pool, report.digest, report.size) and self._is_sound_record(report):
                    damage.close(report)
                self._progress.advance()
            after = part[-1].pk
        return reports

    def _is_sound_record(self, report: CorruptionReport) -> bool:
        """True also for an object that no project holds as a record."""
        row = Object.objects.filter(pool=report.pool, digest=report.digest).first()
        if not row:
            return True
        holders = Holding.objects.filter(object=row, is_record=True).values_list("project", flat=True)
        if not holders:
            return True
        stored = (row.pool, row.digest, row.size, row.key)
        faults, [needs] = check(Task(self._store, [], [stored], quick=False, holders=[]))
        return not faults and not any(_missing_dependency(project_id, stored, needs) for project_id in holders)


def _confirm(stored: Stored, fault: str, detail: str) -> Error | None:
    """Look a second time: the error, if the fault and the object's row are both still there."""
    if fault not in ("invalid-record", "unknown-schema"):
        return damage.examine(*stored[:3])
    return Damaged("INVALID_RECORD", detail, fault=fault) if _record_holdings(stored).exists() else None


def _held(project_id: int, needs: set[Need]) -> list[Held]:
    """Those of `needs` that the project holds."""
    rows = sql.query_in(_HELD_BY_DIGEST, sorted({need[1] for need in needs}), project_id)
    return [row for row in rows if row[:4] in needs]


def _record_holdings(stored: Stored) -> QuerySet[Holding]:
    return Holding.objects.filter(object__pool=stored[0], object__digest=stored[1], is_record=True)


def _missing_dependency(project_id: int, record: Stored, needs: list[Need]) -> Damaged | None:
    """The fault, if the project holds `record` but not all that it needs.

    The collector drops a record before its dependencies. So a missing one is a fault only if
    the same holding of the record exists both before and after we look for them.
    """
    holding = _record_holdings(record).filter(project=project_id).first()
    absent = set(needs).difference(row[:4] for row in _held(project_id, set(needs)))
    if absent and holding and Holding.objects.filter(pk=holding.pk).exists():
        message = f"Record {record[1]} depends on {min(absent)[1]}, which its project does not hold."
        return Damaged("MISSING_DEPENDENCY", message, fault="missing-dependency")
    return None
