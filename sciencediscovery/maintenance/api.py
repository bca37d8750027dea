"""Jobs, damage, deletion and the size of the store."""

from cas import damage, jobs, limits, repairs
from cas.db import space
from cas.errors import Invalid, NotFound
from cas.models import Job
from cas.objects import no_project
from cas.references import BYTES, RECORD, make_ref
from sciencediscovery.maintenance import deletion, impact, job_runner, last_verify, scope, usage
from sciencediscovery.maintenance.verify.database_checks import refuse_known_damage
from sciencediscovery.protocol import Page, from_row
from sciencediscovery.protocol import maintenance as ops
from sciencediscovery.web import paging
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.handlers import handles


def _info(job: Job, **overrides: None) -> ops.JobInfo:
    return from_row(job, ops.JobInfo, project=job.project.name if job.project else None, **overrides)


def _find(caller: Caller, number: int) -> Job:
    if job := scope.jobs(scope.of(caller)).filter(pk=number).first():
        return job
    raise NotFound("JOB_NOT_FOUND", f"There is no job {number}, or it is not yours.")


@handles
def start_verify(op: ops.StartVerify, caller: Caller) -> ops.JobInfo:
    visible, project = scope.of(caller), None
    if op.project is not None:
        if not (project := scope.projects(visible).filter(name=op.project).first()):
            raise no_project(op.project)
    elif visible is not None:  # Only an operator may verify the whole store.
        project, *others = visible[:2]
        if others:
            raise Invalid("PROJECT_REQUIRED", "You maintain several projects. Name the one to verify.")
    return _info(
        job_runner.start_verify(project, run=op.run, artifact=op.artifact, quick=op.quick, by=caller.name, key=op.key)
    )


@handles
def start_collection(op: ops.StartCollection, caller: Caller) -> ops.JobInfo:
    options = {name: True for name in ("dry_run", "ignore_leases") if getattr(op, name)}
    return _info(jobs.submit(Job.Kind.GC, None, options, by=caller.name, key=op.key))


@handles
def list_jobs(op: ops.ListJobs, caller: Caller) -> Page[ops.JobInfo]:
    return paging.listed(op, scope.jobs(scope.of(caller)).defer("result"), "-id", lambda job: _info(job, result=None))


@handles
def get_job(op: ops.GetJob, caller: Caller) -> ops.JobInfo:
    job = _find(caller, op.job)
    if jobs.is_stalled(job):
        space.check_room_for_jobs()  # Otherwise the caller would wait for ever.
    return _info(job)


@handles
def cancel_job(op: ops.CancelJob, caller: Caller) -> ops.JobInfo:
    jobs.cancel(_find(caller, op.job))
    return _info(_find(caller, op.job))


@handles
def list_damage(op: ops.ListDamage, caller: Caller) -> Page[ops.Damage]:
    refuse_known_damage()  # An empty list would say that no damage is known.
    visible = scope.of(caller)
    reports = damage.reports(visible) if op.closed else damage.unresolved(visible)
    found = paging.by_cursor(reports, "id", op.cursor, op.limit)
    return Page(impact.describe(found.results, visible), found.next)


@handles
def quarantine(op: ops.Quarantine, caller: Caller) -> list[ops.Damage]:
    return impact.describe(damage.quarantine(op.digest, caller.name), None)


@handles
def find_damaged_objects(op: ops.FindDamagedObjects, caller: Caller) -> ops.DamagedObjects:
    repairs.look_for_damage(op.examine, caller.name)
    found = paging.by_cursor(repairs.repairable(), "id", op.cursor, limits.PAGE_ITEMS)
    refs = [make_ref(row.pool, row.digest, row.size, RECORD if row.is_record else BYTES) for row in found.results]
    return ops.DamagedObjects(refs, found.next, last_verify.has_seen_known_damage())


@handles
def repair(op: ops.Repair, caller: Caller) -> ops.RepairOutcome:
    return ops.RepairOutcome(*repairs.repair(caller.blobs, caller.name))


@handles
def delete(op: ops.Delete, caller: Caller) -> ops.Deleted:
    if not op.confirm:
        raise Invalid("CONFIRMATION_REQUIRED", f"Deleting a {op.kind} cannot be undone. Send `confirm` as true.")
    return deletion.delete(caller.project, op.kind, op.id, actor=caller.name, key=op.key)


@handles
def list_log_entries(op: ops.ListAuditEntries, caller: Caller) -> Page[ops.LogEntryInfo]:
    return paging.listed(op, scope.log_entries(scope.of(caller)), "-id", lambda row: from_row(row, ops.LogEntryInfo))


@handles
def get_storage(op: ops.GetStorage, caller: Caller) -> ops.Storage:
    return usage.storage(scope.of(caller))
