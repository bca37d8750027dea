"""Starting and performing jobs."""

import logging
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import msgspec
from django.db.models import QuerySet

from artifacts import catalog
from cas import damage, holdings, jobs
from cas.db import space
from cas.db.errors import store_errors
from cas.errors import Damaged, Error, Invalid
from cas.jobs import Progress
from cas.models import Job, Project
from sciencediscovery.maintenance import collection, erasure, impact
from sciencediscovery.maintenance.adoption.original import awaits_adoption
from sciencediscovery.maintenance.verify.database_checks import refuse_known_damage
from sciencediscovery.maintenance.verify.verifier import Verifier
from sciencediscovery.protocol import from_row
from sciencediscovery.protocol.maintenance import Collected, Verified
from versioning import refnames, refs
from versioning.models import RefEntry
from versioning.runs import queries, targets

logger = logging.getLogger("sciencediscovery")

_MOST_LISTED = 10_000
_OUTAGES = ("DATABASE_UNAVAILABLE", "BUCKET_UNAVAILABLE")


def start_verify(
    project: Project | None, *, run: str | None, artifact: str | None, quick: bool, by: str, key: str | None
) -> Job:
    """Queue a verify. A full one has empty options, which is how `last_verify` finds it."""
    options: dict[str, object] = {"quick": True} if quick else {}
    options |= verify_options(project, run, artifact)
    return jobs.submit(Job.Kind.VERIFY, project, options, by=by, key=key)


def verify_options(project: Project | None, run: str | None, artifact: str | None) -> dict[str, str]:
    """The options that narrow a verify to one run or artifact, which must exist."""
    if project and run is not None and artifact is None:
        return {"run": targets.find_run(project, run).name}
    if project and artifact is not None and run is None:
        return {"artifact": catalog.get_artifact(project, artifact).uid}
    if run is not None or artifact is not None:
        raise Invalid("INVALID_REQUEST", "Name a project, and either a run or an artifact of it.")
    return {}


def schedule_collection(every: timedelta) -> None:
    # The original system may need the file of an object that is garbage to us. Only adoption gives that a root.
    if not awaits_adoption():
        jobs.schedule(Job.Kind.GC, every, Job.objects.filter(status=Job.Status.SUCCEEDED))


def perform_one(number: int, watcher: Callable[[int, int], None] | None) -> bool:
    return perform_next(Job.objects.filter(pk=number), threading.Event(), watcher)


def perform_next(
    among: QuerySet[Job], shutdown: threading.Event, watcher: Callable[[int, int], None] | None = None
) -> bool:
    """Claim a job and perform it. Returns whether there was one."""
    if not (job := jobs.claim(among)):
        return False
    logger.info("Starting %s, attempt %s.", job, job.attempts)
    attempt = jobs.ClaimedJob(job, shutdown)
    try:
        with store_errors(), attempt.beating(watcher):
            result = _perform(job, attempt.progress)
    except jobs.Stopped:
        attempt.hand_back()
    except Error as error:
        if error.code in _OUTAGES and job.attempts < jobs.MOST_ATTEMPTS:
            attempt.hand_back()
            raise
        attempt.fail(error.code, error.message)
    except Exception:
        logger.exception("%s has crashed.", job)
        attempt.fail("INTERNAL_ERROR", "The job failed. The worker's log has the cause.")
    else:
        attempt.succeed(msgspec.to_builtins(result))
    logger.info("Leaving %s after %s objects.", job, attempt.progress.position[0])
    return True


def _perform(job: Job, progress: Progress) -> Verified | Collected:
    if job.kind == Job.Kind.VERIFY:
        return _verify(job, progress)
    return _collect(job, progress)


def _verify(job: Job, progress: Progress) -> Verified:
    verifier, project = Verifier(progress, quick=job.options.get("quick", False), by=str(job)), job.project
    if project is None:
        reports = verifier.store()
    elif "run" in job.options:
        reports = verifier.closures(project, _run_roots(project, job.options["run"]))
    elif "artifact" in job.options:
        versions = catalog.get_artifact(project, job.options["artifact"]).versions
        reports = verifier.closures(project, versions.values_list("holding", flat=True))
    else:
        reports = verifier.project(project)
    scope = None if project is None else Project.objects.filter(pk=project.pk)
    return Verified(
        progress.position[0], reports.count(), impact.describe(list(reports.order_by("pk")[:_MOST_LISTED]), scope)
    )


def _run_roots(project: Project, name: str) -> list[int]:
    """The holding ids of a run's refs, artifact versions, audit records, evaluations and steps.

    The steps are listed because an adopted run has no ref that reaches them.
    """
    run = queries.get_run(project, name)
    tables: list[QuerySet[Any]] = [
        *(RefEntry.objects.filter(refs.named_under(prefix), project=project) for prefix in refnames.run_prefixes(name)),
        run.artifact_versions.all(),
        run.audit_records.all(),
        run.evaluations.all(),
    ]
    steps = holdings.held(project, [run.start, *queries.turns_of(run).values_list("step", flat=True)])
    return [*steps.values(), *(pk for rows in tables for pk in rows.values_list("holding", flat=True))]


def _collect(job: Job, progress: Progress) -> Collected:
    refuse_known_damage()  # A database that has lost roots would make their objects look like garbage.
    tally, dry_run = collection.collect(progress, **job.options), job.options.get("dry_run", False)
    damage.close_collected()
    is_scheduled = job.requested_by == jobs.SCHEDULE
    erased = erasure.Erased(is_complete=False) if dry_run else erasure.erase(is_scheduled=is_scheduled)
    space.restore_reserve()
    if stopped := tally.stopped:
        places = ", ".join(f"{digest} in project {name}" for name, digest in list(stopped.items())[:10])
        raise Damaged(
            "COLLECTION_INCOMPLETE",
            f"Nothing older was collected below a record that cannot be read: {places}. Run `verify`, and restore "
            "it or delete what it affects. If it affects nothing, only a lease keeps it: run `gc --ignore-leases`. "
            f"Elsewhere, {tally.objects:,} objects were found to be garbage.",
        )
    return from_row(tally, Collected, dry_run=dry_run, kept=tally.kept + erased.kept, erased=erased.is_complete)
