"""The job queue. Every change of status is one conditional UPDATE, so any number of workers can share it."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from django.db import DatabaseError, transaction
from django.db.models import F, Q, QuerySet
from django.db.models.functions import Coalesce, Now
from django.utils import timezone

from cas.db.connections import DatabaseThreads
from cas.models import Job, Project

Status = Job.Status
ACTIVE = (Status.QUEUED, Status.RUNNING)

HEARTBEAT_SECONDS = 0.5
# A running job with no heartbeat for this long has lost its worker. All times come from the database's clock.
HEARTBEAT_TIMEOUT = timedelta(seconds=15)
MOST_ATTEMPTS = 10
SCHEDULE = "schedule"  # Who has requested a scheduled job.
# After a job has failed or been cancelled, the schedule waits at most this long before the next.
_RETRY_AFTER = timedelta(days=1)


class Stopped(Exception):
    """The job was cancelled or taken over, or its worker is shutting down."""


def submit(kind: str, project: Project | None, options: dict[str, Any], *, by: str, key: str | None = None) -> Job:
    """Queue a job, unless `by` has already asked for one with this key."""
    fields = {"kind": kind, "project": project, "options": options, "requested_by": by}
    return Job.objects.get_or_create(key=f"{by} {key or secrets.token_hex(16)}", defaults=fields)[0]


def schedule(kind: str, every: timedelta, completed: QuerySet[Job]) -> None:
    """Queue a plain job of the whole store if none is among `completed` for that long.

    Workers that ask at once share one job.
    """
    plain = Q(kind=kind, project=None, options={})
    attempt = Job.objects.filter(plain).defer("result").order_by("pk").last()
    if attempt and attempt.status in ACTIVE:
        return
    last = completed.filter(plain).defer("result").order_by("pk").last()
    due = (last or Project.objects.earliest("created_at")).created_at + every
    if attempt:
        due = max(due, attempt.created_at + min(every, _RETRY_AFTER))
    if due <= timezone.now():
        submit(kind, None, {}, by=SCHEDULE, key=f"{kind} after {attempt.pk if attempt else 0}")


def cancel(job: Job) -> None:
    """The job's worker notices at its next heartbeat. A job that has ended stays as it is."""
    Job.objects.filter(pk=job.pk, status__in=ACTIVE).update(status=Status.CANCELLED, finished_at=Now())


def is_stalled(job: Job) -> bool:
    """Whether the job has not ended, and no worker has worked on it lately."""
    rows = Job.objects.filter(pk=job.pk, status__in=ACTIVE).alias(seen_at=Coalesce("heartbeat_at", "created_at"))
    return rows.filter(seen_at__lt=Now() - HEARTBEAT_TIMEOUT).exists()


def claim(among: QuerySet[Job]) -> Job | None:
    """Take the oldest job that is queued, or whose worker's heartbeat has stopped."""
    is_free = Q(status=Status.QUEUED) | Q(status=Status.RUNNING, heartbeat_at__lt=Now() - HEARTBEAT_TIMEOUT)
    for job in among.filter(is_free).select_related("project").order_by("pk")[:10]:
        if job.status == Status.RUNNING:
            _wait_for_late_heartbeat()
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


def _wait_for_late_heartbeat() -> None:
    """On SQLite, a long write such as a rewrite of the database holds up the heartbeats of workers that are alive."""
    with transaction.atomic():  # It begins once that write has ended.
        pass
    time.sleep(2 * HEARTBEAT_SECONDS)


class Progress:
    """How far a job has come. `advance` raises `Stopped` when the job must stop, so long work calls it often."""

    def __init__(self, done: int = 0, cursor: int = 0) -> None:
        self.position = (done, cursor)  # One tuple, so that the heartbeat thread always reads a matching pair.
        self.total = 0
        self.must_stop: Callable[[], bool] = lambda: False

    @property
    def done(self) -> int:
        return self.position[0]

    def advance(self, count: int = 0, cursor: int | None = None) -> None:
        """Add `count` to the work done. `cursor` says where another worker would go on, if it took the job over."""
        done, old_cursor = self.position
        self.position = (done + count, old_cursor if cursor is None else cursor)
        if self.must_stop():
            raise Stopped


class ClaimedJob:
    """A job that this worker has claimed. Once it is cancelled or taken over, these methods leave its row alone."""

    def __init__(self, job: Job, shutdown: threading.Event) -> None:
        # A job with no cursor starts again from the beginning.
        self.progress = Progress(job.done, job.cursor) if job.cursor else Progress()
        self.progress.must_stop = lambda: self._has_lost_claim or shutdown.is_set()
        self._row_if_still_ours = Job.objects.filter(pk=job.pk, attempts=job.attempts, status=Status.RUNNING)
        self._has_lost_claim = False

    @contextmanager
    def beating(self, watcher: Callable[[int, int], None] | None = None) -> Iterator[None]:
        """Save a heartbeat and the progress while the block runs, and tell `watcher` the work done and its total.

        A thread does this, since the job itself may spend long on one large file or one lock.
        """
        ended = threading.Event()

        def beat() -> None:
            while not ended.wait(HEARTBEAT_SECONDS):
                with suppress(DatabaseError):  # The next beat may get through.
                    self._has_lost_claim = not self._save(heartbeat_at=Now())
                if watcher:
                    watcher(self.progress.done, self.progress.total)

        thread = DatabaseThreads().start(beat)
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def succeed(self, result: Any) -> None:
        self.progress.total = self.progress.done
        self._save(status=Status.SUCCEEDED, result=result, finished_at=Now())

    def fail(self, code: str, message: str) -> None:
        self._save(status=Status.FAILED, error_code=code, error=message, finished_at=Now())

    def hand_back(self) -> None:
        self._save(status=Status.QUEUED)

    def _save(self, **fields: Any) -> int:
        done, cursor = self.progress.position
        return self._row_if_still_ours.update(done=done, cursor=cursor, total=self.progress.total, **fields)
