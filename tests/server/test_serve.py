"""`sciencediscovery serve`: the worker that it supervises, and shutdown."""

import os
import signal
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from cas.system.durability import locked
from tests.support.harness import Server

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


@pytest.mark.local_files
def test_serve_verifies_weekly_restarts_a_killed_worker_and_shuts_down_in_good_order(local, orm, data_dir):
    from cas.models import Job, Project

    local.unpin(local.put("garbage"))
    Project.objects.update(created_at=datetime.now(UTC) - timedelta(days=8))
    with Server(data_dir, "--gc-every=0") as server:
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
