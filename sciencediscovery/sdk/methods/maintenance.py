"""Verifying, deleting and collecting."""

import secrets
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import msgspec

from cas.errors import Conflict, Error
from sciencediscovery.protocol import every
from sciencediscovery.protocol import maintenance as ops
from sciencediscovery.protocol.backend import ProjectConnection
from sciencediscovery.sdk.embedded import EmbeddedBackend

if TYPE_CHECKING:
    from sciencediscovery.sdk.remote import RemoteBackend

# Told now and then how many objects are done, and of how many. A total of 0 is not known yet.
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
        """Re-hash this project, or one run or artifact of it. Returns how many were `checked`, and the `damaged`.

        `everything` is the whole store, for an operator. `quick` checks structure, presence and size alone.
        """
        job = self.start_verify(run=run, artifact=artifact, everything=everything, quick=quick)
        return msgspec.convert(self._see_through(job, on_progress), ops.Verified)

    def start_verify(
        self, *, run: str | None = None, artifact: str | None = None, everything: bool = False, quick: bool = False
    ) -> ops.JobInfo:
        """Only queue it."""
        project = None if everything else self._name()
        return self.backend.call(ops.StartVerify(project, run, artifact, quick, secrets.token_hex(16)))

    def gc(self, *, dry_run: bool = False, ignore_leases: bool = False, on_progress: Watcher = None) -> ops.Collected:
        """Free what no root in any project reaches. Returns how many `objects` and `bytes`."""
        job = self.start_gc(dry_run=dry_run, ignore_leases=ignore_leases)
        return msgspec.convert(self._see_through(job, on_progress), ops.Collected)

    def start_gc(self, *, dry_run: bool = False, ignore_leases: bool = False) -> ops.JobInfo:
        """Only queue it."""
        return self.backend.call(ops.StartCollection(dry_run, ignore_leases, secrets.token_hex(16)))

    def jobs(self) -> list[ops.JobInfo]:
        """Newest first, without their results."""
        return list(every(self.backend.call, ops.ListJobs(limit=2_000)))

    def get_job(self, job_id: int) -> ops.JobInfo:
        return self.backend.call(ops.GetJob(job_id))

    def cancel_job(self, job_id: int) -> ops.JobInfo:
        return self.backend.call(ops.CancelJob(job_id))

    def wait_for_job(self, job_id: int, *, on_progress: Watcher = None) -> ops.JobInfo:
        """The job once it has ended. On a data directory, this process does the work unless a worker has begun."""
        pause = 0.02
        while (job := self.get_job(job_id)).status in ("queued", "running"):
            if on_progress:
                on_progress(job.done, job.total)
            if not (isinstance(self.backend, EmbeddedBackend) and self.backend.perform_job(job_id, on_progress)):
                time.sleep(pause := min(pause * 1.2, 1))
        return job

    def corruption_reports(self, *, closed: bool = False) -> list[ops.Damage]:
        """The unresolved reports that you may see, with what each affects now. With `closed`, the others too."""
        return list(every(self.backend.call, ops.ListDamage(closed, limit=2_000)))

    def quarantine(self, digest: str) -> list[ops.Damage]:
        """Move a damaged object aside, so that any upload or snapshot of the right bytes restores it."""
        return self.backend.call(ops.Quarantine(digest))

    def delete_run(self, run_id: str) -> ops.Deleted:
        """Its forks and artifacts stay. `held_by` names what still holds some of its turns."""
        return self.delete("run", run_id)

    def delete_session(self, session: str) -> ops.Deleted:
        """Its runs and audit records. Its artifacts stay."""
        return self.delete("session", session)

    def delete_artifact(self, artifact: str) -> ops.Deleted:
        """All its versions. Give its id or its name."""
        return self.delete("artifact", artifact)

    def delete_project(self, name: str) -> ops.Deleted:
        """Everything in this project, with its tokens. `name` must be its name, as a confirmation."""
        return self.delete("project", name)

    def delete(self, kind: ops.Deletable, name: str) -> ops.Deleted:
        return self.backend.call(ops.Delete(kind, name, confirm=True, key=secrets.token_hex(16)))

    def audit_log(self) -> list[ops.LogEntryInfo]:
        """Deletions and quarantines, newest first."""
        return list(every(self.backend.call, ops.ListAuditEntries(limit=2_000)))

    def storage(self) -> ops.Storage:
        return self.backend.call(ops.GetStorage())

    def _name(self) -> str:
        return cast("EmbeddedBackend | RemoteBackend", self.backend).project

    def _see_through(self, job: ops.JobInfo, on_progress: Watcher) -> object:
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
