"""Claiming, taking over and cancelling jobs."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from tests.support.helpers import refused

LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)


def test_many_workers_claim_each_job_once(local):
    from cas import jobs
    from cas.models import Job

    queued = [local.start_verify().id for _ in range(30)]

    def drain(_worker):
        return [job.pk for job in iter(lambda: local.backend.store.run(lambda: jobs.claim(Job.objects.all())), None)]

    with ThreadPoolExecutor(6) as workers:
        assert sorted(pk for claimed in workers.map(drain, range(6)) for pk in claimed) == queued


def test_a_silent_worker_is_replaced_and_the_job_goes_on_from_its_cursor(local, orm, monkeypatch):
    from cas import jobs
    from cas.models import Job, Object
    from sciencediscovery.maintenance.verify import verifier

    refs = [local.put(str(n)) for n in range(10)]
    number = local.start_verify(everything=True).id
    first = jobs.ClaimedJob(jobs.claim(Job.objects.all()), threading.Event())
    assert jobs.claim(Job.objects.all()) is None
    Job.objects.update(heartbeat_at=LONG_AGO, done=6, cursor=Object.objects.get(digest=refs[5].digest).pk)
    check, checked = verifier.check, []
    monkeypatch.setattr(verifier, "check", lambda task: checked.extend(task.blobs) or check(task))

    job = local.wait_for_job(number)
    assert (job.attempts, job.result["checked"]) == (2, 10)
    assert [stored[1] for stored in checked] == [ref.digest for ref in refs[6:]]
    first.fail("TOO_LATE", "The first worker was only slow.")
    assert local.get_job(number) == job


def test_a_worker_whose_heartbeat_only_waited_for_a_long_write_keeps_its_job(local, orm, monkeypatch):
    from cas import jobs
    from cas.models import Job

    def wait_for_the_beat(_seconds):
        with first.beating(lambda *_progress: has_beaten.set()):
            assert has_beaten.wait(60)

    number, has_beaten = local.start_gc().id, threading.Event()
    first = jobs.ClaimedJob(jobs.claim(Job.objects.all()), threading.Event())
    Job.objects.update(heartbeat_at=LONG_AGO)  # As a long rewrite of the database leaves it.
    with monkeypatch.context() as patch:
        patch.setattr(time, "sleep", wait_for_the_beat)
        assert jobs.claim(Job.objects.all()) is None
    assert local.get_job(number).attempts == 1


def test_a_job_that_keeps_killing_its_worker_fails(local, orm, monkeypatch):
    from cas import jobs
    from cas.models import Job

    monkeypatch.setattr(jobs, "HEARTBEAT_SECONDS", 0)
    number = local.start_gc().id
    while jobs.claim(Job.objects.all()):
        Job.objects.update(heartbeat_at=LONG_AGO)
    assert (local.get_job(number).error_code, local.get_job(number).attempts) == ("WORKER_LOST", jobs.MOST_ATTEMPTS)


def test_cancelling_stops_a_running_job(local, monkeypatch):
    def endless(progress, **_options):
        while True:
            progress.advance(1)
            time.sleep(0.01)

    monkeypatch.setattr("sciencediscovery.maintenance.collection.collect", endless)
    with refused("JOB_CANCELLED"):
        local.gc(on_progress=lambda done, _total: done and local.cancel_job(local.jobs()[0].id))
    assert [(job.status, job.done > 0) for job in local.jobs()] == [("cancelled", True)]
