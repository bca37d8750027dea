"""When every byte was last checked, and when to check again.

Only a full verify that ran to its end counts. It stands for what was stored when it began, so that is its time.
"""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from django.db.models import OuterRef, Q, QuerySet, Subquery

from cas import damage, jobs
from cas.local.store import LocalStore
from cas.models import Job, Project
from cas.objects import current_store
from sciencediscovery.maintenance.backup.marker import NAME as BACKUP_MARKER
from sciencediscovery.maintenance.scope import Scope


class LastVerify(NamedTuple):
    began_at: datetime
    found_damage: bool


class _Summary(NamedTuple):
    project_id: int | None
    began_at: datetime
    ended_at: datetime
    found_damage: bool


def of(scope: Scope) -> LastVerify | None:
    """For several projects, the time is that of the one verified longest ago. None if one has never been verified."""
    completed = _completed().order_by("-started_at")
    of_store = next(_summaries(completed.filter(project=None)[:1]), None)
    if scope is None:
        return of_store and LastVerify(of_store.began_at, of_store.found_damage)
    latest_ids = scope.annotate(latest=Subquery(completed.filter(project=OuterRef("pk")).values("pk")[:1]))
    of_project = {each.project_id: each for each in _summaries(completed.filter(pk__in=latest_ids.values("latest")))}
    found, covered_by_store = [], []
    for project_id, created_at in scope.values_list("pk", "created_at"):
        own = of_project.get(project_id)
        if of_store and of_store.began_at > (own.began_at if own else created_at):
            covered_by_store.append(project_id)
        elif own:
            found.append(LastVerify(own.began_at, own.found_damage))
        else:
            return None
    if of_store and covered_by_store:
        found.append(LastVerify(of_store.began_at, _found_damage_in(covered_by_store, of_store)))
    if not found:
        return None
    return LastVerify(min(each.began_at for each in found), any(each.found_damage for each in found))


def has_seen_known_damage() -> bool:
    """Whether damage is known, and a verify of the whole store has ended since the last of it was found."""
    newest = damage.unresolved().order_by("found_at").last()
    return newest is not None and _completed().filter(project=None, finished_at__gte=newest.found_at).exists()


def schedule(every: timedelta) -> None:
    jobs.schedule(Job.Kind.VERIFY, every, _completed())


def _summaries(completed: QuerySet[Any]) -> Iterator[_Summary]:
    """A job's result can list 10,000 damaged objects, so only their number is read."""
    for project_id, began_at, ended_at, faults in completed.values_list(
        "project", "started_at", "finished_at", "result__faults"
    ):
        yield _Summary(project_id, began_at, ended_at, bool(faults))


def _found_damage_in(project_ids: list[int], of_store: _Summary) -> bool:
    """Whether a verify of the store found damage in these projects. Their maintainers must not learn of any other."""
    if not of_store.found_damage:
        return False
    was_open = Q(found_at__lte=of_store.ended_at) & (Q(closed_at=None) | Q(closed_at__gt=of_store.ended_at))
    return damage.reports(Project.objects.filter(pk__in=project_ids)).filter(was_open).exists()


def _completed() -> QuerySet[Job]:
    """The full verifies that ran to their end. One that is quick, or of one run or artifact, has options."""
    found = Job.objects.filter(kind=Job.Kind.VERIFY, options={}, status=Job.Status.SUCCEEDED, started_at__isnull=False)
    store = current_store()
    # A backup's database comes with the jobs of its source, which checked the source's files and not these.
    if isinstance(store, LocalStore) and (marker := store.data_dir / BACKUP_MARKER).exists():
        return found.filter(started_at__gt=datetime.fromtimestamp(marker.stat().st_mtime, UTC))
    return found
