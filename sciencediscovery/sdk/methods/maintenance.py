"""Verifying, deleting and collecting."""

import os
import secrets
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import msgspec

from cas.errors import Conflict, Error, Invalid
from sciencediscovery.protocol import every
from sciencediscovery.protocol import maintenance as ops
from sciencediscovery.protocol.backend import ProjectConnection
from sciencediscovery.sdk.embedded import EmbeddedBackend

if TYPE_CHECKING:
    from sciencediscovery.sdk.remote import RemoteBackend

# Called from time to time with the number of objects done and the total. The total is 0 until it is known.
Watcher = Callable[[int, int], None] | None


class Maintenance(ProjectConnection):
    def verify(
        self,
        *,
        run: str | None = None,
        artifact: str | None = None,
        everything: bool = False,
        quick: bool = False,
        on_progress: Watcher = None,
    ) -> ops.Verified:
        """Re-hash the objects of this project, or of one run or artifact in it, and wait for the result.

        The result says how many objects were `checked`, and lists the `damaged` ones. `everything` checks the whole
        store, which only an operator may do. `quick` reads only records, and checks other objects' presence and size.
        """
        job = self.start_verify(run=run, artifact=artifact, everything=everything, quick=quick)
        return msgspec.convert(self._result_of(job, on_progress), ops.Verified)

    def start_verify(
        self, *, run: str | None = None, artifact: str | None = None, everything: bool = False, quick: bool = False
    ) -> ops.JobInfo:
        """Queue the job of `verify`, and return at once. `wait_for_job` waits for it."""
        project = None if everything else self._project_name()
        return self.backend.call(ops.StartVerify(project, run, artifact, quick, secrets.token_hex(16)))

    def gc(self, *, dry_run: bool = False, ignore_leases: bool = False, on_progress: Watcher = None) -> ops.Collected:
        """Delete the objects that nothing in any project needs. The result counts the `objects` and `bytes` freed.

        `dry_run` only counts them. An upload that awaits its commit is spared for a day, unless you `ignore_leases`.
        The result's `kept` says what was deleted, but could not be freed or erased.
        """
        job = self.start_gc(dry_run=dry_run, ignore_leases=ignore_leases)
        return msgspec.convert(self._result_of(job, on_progress), ops.Collected)

    def start_gc(self, *, dry_run: bool = False, ignore_leases: bool = False) -> ops.JobInfo:
        """Queue the job of `gc`, and return at once. `wait_for_job` waits for it."""
        return self.backend.call(ops.StartCollection(dry_run, ignore_leases, secrets.token_hex(16)))

    def jobs(self) -> list[ops.JobInfo]:
        """The jobs, newest first and without their results. `get_job` gives a job's result."""
        return list(every(self.backend.call, ops.ListJobs(limit=2_000)))

    def get_job(self, job_id: int) -> ops.JobInfo:
        """A job's status and progress, and its result once it has one."""
        return self.backend.call(ops.GetJob(job_id))

    def cancel_job(self, job_id: int) -> ops.JobInfo:
        return self.backend.call(ops.CancelJob(job_id))

    def wait_for_job(self, job_id: int, *, on_progress: Watcher = None) -> ops.JobInfo:
        """Wait until a job has ended, and return it.

        On a data directory, this process runs the job itself, unless a worker has already taken it.
        """
        pause = 0.02
        while (job := self.get_job(job_id)).status in ("queued", "running"):
            if on_progress:
                on_progress(job.done, job.total)
            if isinstance(self.backend, EmbeddedBackend) and self.backend.perform_job(job_id, on_progress):
                continue
            pause = min(pause * 1.2, 1)
            time.sleep(pause)
        return job

    def corruption_reports(self, *, closed: bool = False) -> list[ops.Damage]:
        """The open reports of damaged objects that you may see, with what each affects. `closed` adds closed ones."""
        return list(every(self.backend.call, ops.ListDamage(closed, limit=2_000)))

    def quarantine(self, digest: str) -> list[ops.Damage]:
        """Move a damaged object aside, so that it counts as missing. `repair` does this by itself."""
        return self.backend.call(ops.Quarantine(digest))

    def repair(
        self,
        *sources: str | os.PathLike[str],
        verify: bool | None = None,
        progress: Callable[[str], None] = lambda _text: None,
    ) -> ops.Repaired:
        """Restore damaged objects from good copies in files, folders, backups or OCI exports. It needs an operator.

        No project gains an object. The result lists what was `repaired`, and what is still `damaged`.

        A read reports only the first damage that it meets. So, given a folder or an export, this goes on to verify the
        store and to repair what that finds, unless a full verify has seen the known damage. `verify` overrules that.
        """
        from sciencediscovery.sdk.repairing import Repairer

        if not sources:
            raise Invalid("INVALID_REQUEST", "Name at least one file or folder that has good copies.")
        repairer = Repairer(self.backend, [os.fspath(source) for source in sources], progress)
        seen_by_full_verify = repairer.examine_files()
        repairer.repair_known_damage()
        if verify is None:
            verify = repairer.has_many_copies and not seen_by_full_verify
        if verify:
            self.verify(everything=True, on_progress=lambda done, _total: progress(f"Verifying: {done:,} objects"))
            repairer.repair_known_damage()
        repairer.skip_unused_files()
        return ops.Repaired(repairer.repaired, self.corruption_reports(), list(repairer.skipped.values()), verify)

    def delete_run(self, run_id: str) -> ops.Deleted:
        """Delete a run for good. Its forks and artifacts stay, and the next `gc` frees the space.

        The result's `held_by` names the forks, parent runs and refs that still keep some of its turns.
        """
        return self.delete("run", run_id)

    def delete_session(self, session: str) -> ops.Deleted:
        """Delete a session's runs and audit records for good. Its artifacts stay."""
        return self.delete("session", session)

    def delete_artifact(self, artifact: str) -> ops.Deleted:
        """Delete an artifact and all its versions for good. Give its id or its name."""
        return self.delete("artifact", artifact)

    def delete_project(self, name: str) -> ops.Deleted:
        """Delete this project for good, with everything in it and its tokens. To confirm, give its name."""
        return self.delete("project", name)

    def delete(self, kind: ops.Deletable, name: str) -> ops.Deleted:
        """Delete a run, a session, an artifact or this project, as the `delete_*` method for that `kind` does."""
        return self.backend.call(ops.Delete(kind, name, confirm=True, key=secrets.token_hex(16)))

    def audit_log(self) -> list[ops.LogEntryInfo]:
        """The operators' log: who deleted or quarantined what, newest first."""
        return list(every(self.backend.call, ops.ListAuditEntries(limit=2_000)))

    def storage(self) -> ops.Storage:
        """The size of the store, by project and by pool. A maintainer sees only their own project."""
        return self.backend.call(ops.GetStorage())

    def _project_name(self) -> str:
        return cast("EmbeddedBackend | RemoteBackend", self.backend).project

    def _result_of(self, job: ops.JobInfo, on_progress: Watcher) -> object:
        """Wait for a job and return its result, or raise its error. Ctrl-C cancels the job."""
        try:
            job = self.wait_for_job(job.id, on_progress=on_progress)
        except KeyboardInterrupt:
            self.cancel_job(job.id)
            raise
        if job.status == "cancelled":
            raise Conflict("JOB_CANCELLED", f"Job {job.id} was cancelled.", job=job.id)
        if job.status == "failed":
            raise Error(job.error_code, job.error, job=job.id)
        return job.result
