"""The job queue. Every change of status is one conditional UPDATE, so any number of workers can share it."""

import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from django.db import DatabaseError
from django.db.models import F, Q, QuerySet
from django.db.models.functions import Coalesce, Now

from cas.db.connections import SecondConnection
from cas.models import Job, Project

Status = Job.Status
ACTIVE = (Status.QUEUED, Status.RUNNING)

HEARTBEAT_SECONDS = 0.5
# A running job that has been silent for this long has lost its worker. Times are the database's, not a server's.
SILENCE = timedelta(seconds=15)
MOST_ATTEMPTS = 10


class Stopped(Exception):
    """The job was cancelled or taken over, or its worker is shutting down."""


def submit(kind: str, project: Project | None, options: dict[str, Any], *, by: str, key: str | None = None) -> Job:
    """Queue a job, unless `by` has already asked for one with this key."""
    fields = {"kind": kind, "project": project, "options": options, "requested_by": by}
    return Job.objects.get_or_create(key=f"{by} {key or secrets.token_hex(16)}", defaults=fields)[0]


def cancel(job: Job) -> None:
    """Its worker learns of it at the next heartbeat. A job that has ended stays as it is."""
    Job.objects.filter(pk=job.pk, status__in=ACTIVE).update(status=Status.CANCELLED, finished_at=Now())


def claim(among: QuerySet[Job]) -> Job | None:
    """Take the oldest job that waits, or whose worker has gone silent."""
    is_free = Q(status=Status.QUEUED) | Q(status=Status.RUNNING, heartbeat_at__lt=Now() - SILENCE)
    for job in among.filter(is_free).select_related("project").order_by("pk")[:10]:
        unchanged = Job.objects.filter(is_free, pk=job.pk, attempts=job.attempts)
        if job.status == Status.RUNNING and job.attempts >= MOST_ATTEMPTS:
            message = f"Its worker died on attempt {job.attempts}. The server's log may say why."
            unchanged.update(status=Status.FAILED, error_code="WORKER_LOST", error=message, finished_at=Now())
        elif unchanged.update(
            status=Status.RUNNING,
            attempts=F("attempts") + 1,
            heartbeat_at=Now(),
            started_at=Coalesce("started_at", Now()),
        ):
            job.refresh_from_db()
            return job
    return None


class Progress:
    """How far some work has come. Moving it is also where the work learns that it must stop."""

    def __init__(self, done: int = 0, cursor: int = 0) -> None:
        self.position = (done, cursor)  # One value, so that a heartbeat never saves half a move.
        self.total = 0
        self.must_stop: Callable[[], bool] = lambda: False

    def advance(self, count: int = 0, cursor: int | None = None) -> None:
        done, before = self.position
        self.position = (done + count, before if cursor is None else cursor)
        if self.must_stop():
            raise Stopped


class Attempt:
    """One worker's hold on a claimed job. Once the job is cancelled or taken over, nothing here changes it."""

    def __init__(self, job: Job, shutdown: threading.Event) -> None:
        self.progress = Progress(job.done, job.cursor) if job.cursor else Progress()
        self.progress.must_stop = lambda: self._is_lost or shutdown.is_set()
        self._ours = Job.objects.filter(pk=job.pk, attempts=job.attempts, status=Status.RUNNING)
        self._is_lost = False

    @contextmanager
    def beating(self, watcher: Callable[[int, int], None] | None = None) -> Iterator[None]:
        """From another thread, since one large file or one lock can keep the work silent for long."""
        ended = threading.Event()

        def beat() -> None:
            while not ended.wait(HEARTBEAT_SECONDS):
                with suppress(DatabaseError):  # The next beat may get through.
                    self._is_lost = not self._save(heartbeat_at=Now())
                if watcher:
                    watcher(self.progress.position[0], self.progress.total)

        heart = SecondConnection().start(beat)
        try:
            yield
        finally:
            ended.set()
            heart.join()

    def succeed(self, result: Any) -> None:
        self.progress.total = self.progress.position[0]
        self._save(status=Status.SUCCEEDED, result=result, finished_at=Now())

    def fail(self, code: str, message: str) -> None:
        self._save(status=Status.FAILED, error_code=code, error=message, finished_at=Now())

    def hand_back(self) -> None:
        self._save(status=Status.QUEUED)

    def _save(self, **fields: Any) -> int:
        done, cursor = self.progress.position
        return self._ours.update(done=done, cursor=cursor, total=self.progress.total, **fields)
