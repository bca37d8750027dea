"""Jobs, the worker that `serve` supervises, metrics, logs and shutdown."""

import logging
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from cas.system.durability import locked
from tests.support.harness import Server
from tests.support.helpers import refused

LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)


def eventually(look, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def job_workers(server):
    children = Path(f"/proc/{server.process.pid}/task/{server.process.pid}/children").read_text().split()
    return [int(pid) for pid in children if b"--supervised" in Path(f"/proc/{pid}/cmdline").read_bytes()]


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
    from sciencediscovery.maintenance.verify import object_checks

    refs = [local.put(str(n)) for n in range(10)]
    number = local.start_verify(everything=True).id
    first = jobs.Attempt(jobs.claim(Job.objects.all()), threading.Event())
    assert jobs.claim(Job.objects.all()) is None
    Job.objects.update(heartbeat_at=LONG_AGO, done=6, cursor=Object.objects.get(digest=refs[5].digest).pk)
    check, checked = object_checks.check, []
    monkeypatch.setattr(object_checks, "check", lambda task: checked.extend(task.blobs) or check(task))

    job = local.wait_for_job(number)
    assert (job.attempts, job.result["checked"]) == (2, 10)
    assert [stored[1] for stored in checked] == [ref.digest for ref in refs[6:]]
    first.fail("TOO_LATE", "The first worker was only slow.")
    assert local.get_job(number) == job


def test_a_job_that_keeps_killing_its_worker_fails(local, orm):
    from cas import jobs
    from cas.models import Job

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


@pytest.mark.local_files
def test_serve_verifies_weekly_restarts_a_killed_worker_and_shuts_down_in_good_order(local, orm, data_dir):
    from cas.models import Job, Project

    local.unpin(local.put("garbage"))
    Project.objects.update(created_at=datetime.now(UTC) - timedelta(days=8))
    with Server(data_dir) as server:
        eventually(lambda: [job.status for job in local.jobs()] == ["succeeded"])
        operator = server.connect(role="operator")
        with locked(data_dir / "versioning/staging", shared=True):  # As a backup does. The sweep must wait for it.
            number = operator.start_gc(ignore_leases=True).id
            eventually(lambda: operator.get_job(number).status == "running")
            [killed] = job_workers(server)
            os.kill(killed, signal.SIGKILL)
            server.wait_for("has died")
            Job.objects.update(heartbeat_at=LONG_AGO)  # Spares the test the wait.
        job = operator.wait_for_job(number)
        assert (job.status, job.attempts, job.result["objects"]) == ("succeeded", 2, 1)
        assert [job.requested_by for job in operator.jobs() if job.kind == "verify"] == ["schedule"]

        def slow_body():
            yield b'{"kind": "K", '
            time.sleep(0.5)
            server.process.terminate()
            time.sleep(0.5)
            yield b'"value": 1}'

        [worker] = job_workers(server)
        with server.http() as http:
            assert http.post("records", content=slow_body()).status_code == 200
        assert server.process.wait(20) == 0  # Though `operator` still has an idle connection.
        with pytest.raises(ProcessLookupError):
            os.kill(worker, 0)


def test_metrics_need_an_operator_and_add_up_all_processes(server):
    def scrape(token):
        return httpx.get(f"{server.url}/metrics", headers={"Authorization": f"Bearer {token}"} if token else {})

    def health_checks():
        samples = [sample for family in text_string_to_metric_families(scrape(token).text) for sample in family.samples]
        assert "sciencediscovery_damaged_objects" in {sample.name for sample in samples}
        return sum(
            s.value for s in samples if s.name == "sciencediscovery_requests_total" and s.labels["route"] == "healthz"
        )

    assert [scrape(token).status_code for token in (None, "wrong", server.token())] == [401, 401, 403]
    token = server.token(role="operator")
    before = health_checks()
    with httpx.Client(headers={"Connection": "close"}) as client, ThreadPoolExecutor(8) as threads:
        list(threads.map(client.get, [f"{server.url}/healthz"] * 60))
    assert [health_checks() for _ in range(3)] == [before + 60] * 3


def test_logs_hold_no_payload_and_no_token(capsys):
    from sciencediscovery.server import logs

    logs.protect("private")
    payload, secret = "patient " + "4711", "sdt_0123abcd_" + "f" * 64
    try:
        try:
            {}[payload]
        except KeyError as error:
            raise ValueError(payload) from error
    except ValueError:
        logging.getLogger("private").exception("GET /search?q=%s with %s and Bearer %s", "patient", secret, "other")
    written = capsys.readouterr().err
    assert all(part in written for part in ("KeyError", "ValueError", "test_jobs.py", "sdt_0123abcd", "/search"))
    assert not any(part in written for part in ("patient", "ffff", "other"))
