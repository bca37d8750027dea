"""Servers, the database and the bucket go down, and nothing that was acknowledged is lost."""

import multiprocessing
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest

import sciencediscovery as sd
from tests.support.harness import Server
from tests.support.helpers import chat_turn, refused
from tests.support.services import ACCESS_KEY, PASSWORD, SECRET_KEY, free_ports

pytestmark = pytest.mark.local_files  # They bring their own stores.

RUNNERS = 8


@contextmanager
def down(service):
    service.stop()
    try:
        yield
    finally:
        service.start()


@pytest.mark.parametrize(("name", "code"), [("database", "DATABASE_UNAVAILABLE"), ("bucket", "BUCKET_UNAVAILABLE")])
def test_an_outage_is_a_503_that_the_sdk_waits_out(services, shared_store, name, code):
    with Server(shared_store.scratch, "--workers=1") as server, server.http() as http, ThreadPoolExecutor() as threads:
        project = server.connect()
        ref = project.put("before")
        assert project.verify().faults == 0  # So the worker has started.
        with down(getattr(services, name)):
            waiting = threads.submit(project.put, "during")
            answers = [
                http.get(f"blobs/{ref.pool}/{ref.digest}", timeout=10),
                http.put(f"blobs/data/{ref.digest}", content="before", timeout=10),
                httpx.get(f"{server.url}/healthz", timeout=10),
            ]
            assert [(answer.status_code, answer.json()["code"]) for answer in answers] == [(503, code)] * 3
            if name == "database":
                page = httpx.get(f"{server.url}/admin/", cookies={"sciencediscovery_session": "x" * 32})
                assert page.status_code == 503
            else:
                job = project.start_verify()
                server.wait_for("The worker cannot use the store: BUCKET_UNAVAILABLE")
        assert project.read(waiting.result()) == b"during"
        assert name == "database" or project.wait_for_job(job.id).status == "succeeded"
        # With no retry: the connections from before the restart cost no request.
        assert {http.get(f"blobs/{ref.pool}/{ref.digest}").text for _ in range(20)} == {"before"}
        assert project.corruption_reports(closed=True) == []
        said = server.output + "".join(answer.text for answer in answers)
        assert not [secret for secret in (PASSWORD, ACCESS_KEY, SECRET_KEY, "postgres://") if secret in said]


def test_a_bucket_that_hangs_is_given_up_on(services, shared_store):
    project = sd.connect(shared_store.scratch)
    ref = project.put("before")
    services.bucket.process.send_signal(signal.SIGSTOP)
    try:
        with refused("BUCKET_UNAVAILABLE", "ReadTimeout"):
            project.read(ref)
    finally:
        services.bucket.process.send_signal(signal.SIGCONT)
    assert project.read(ref) == b"before"


def record(url, token, work, acknowledged, stop):
    """Every runner also stores and drops the same few files, so that writers and the collector meet on them."""
    project, messages = sd.connect(url, token=token, retry_seconds=180), []
    with project.start_run("chaos", run_id=work.name, workspace=work) as run:
        while not stop.is_set():
            number = acknowledged.value
            (work / "notes.txt").write_text(f"{work.name} {number}")
            chat_turn(run, messages, said=f"turn {number}", result=f"result {number}")
            project.artifacts.declare("notes.txt", workspace=work, name="notes.txt")
            acknowledged.value += 1
            try:
                project.unpin(project.put(f"garbage {number % 3}"))
            except sd.Error as error:
                if error.code != "OBJECT_NOT_FOUND":  # Another runner has dropped it, and the collector was quick.
                    raise


def test_eight_runners_lose_nothing_to_a_killed_server_and_restarts(services, shared_store, tmp_path, scale):
    context = multiprocessing.get_context("spawn")
    counts, stop = [context.Value("i", 0) for _ in range(RUNNERS)], context.Event()
    binds = [f"127.0.0.1:{port}" for port in free_ports(2)]
    with ExitStack() as running, ThreadPoolExecutor() as threads:

        def serve(bind):
            return running.enter_context(Server(shared_store.scratch, "--workers=1", bind=bind))

        servers = list(threads.map(serve, binds))
        tokens = [servers[0].token(name) for name in ("left", "right")]
        operator = sd.connect(servers[0].url, token=servers[0].token(role="operator"), retry_seconds=180)
        runners = [
            context.Process(target=record, args=(servers[n % 2].url, tokens[n // 4], tmp_path / f"r{n}", count, stop))
            for n, count in enumerate(counts)
        ]
        for runner in runners:
            runner.start()
            running.callback(runner.kill)
        running.callback(stop.set)

        def collect():
            freed = 0
            while not stop.is_set():
                freed += operator.gc(ignore_leases=True).objects
            return freed

        def everyone_gets_on():
            goals, deadline = [count.value + scale(1, 10) for count in counts], time.monotonic() + 240
            while any(count.value < goal for count, goal in zip(counts, goals, strict=True)):
                assert all(runner.is_alive() for runner in runners), servers[0].output + servers[1].output
                assert not collector.done(), collector.exception()
                assert time.monotonic() < deadline
                time.sleep(0.05)

        collector = threads.submit(collect)
        try:
            everyone_gets_on()
            servers[1].kill()
            servers[1] = serve(binds[1])
            for service in (services.database, services.bucket):
                everyone_gets_on()
                with down(service):
                    pass
            everyone_gets_on()
        finally:
            stop.set()
        for runner in runners:
            runner.join()
        assert [runner.exitcode for runner in runners] == [0] * RUNNERS
        assert collector.result() + operator.gc(ignore_leases=True).objects > 0

        projects = [sd.connect(servers[1].url, token=token) for token in tokens]

        def read_back(n):
            project, count = projects[n // 4], counts[n].value
            assert project.get_run(f"r{n}").turns == count
            for number in range(count):
                assert (
                    project.read_turn(f"r{n}", number).model_result["choices"][0]["message"]["content"]
                    == f"turn {number}"
                )
                project.restore(f"r{n}@{number}", back := tmp_path / f"back-{n}-{number}")
                assert (back / "notes.txt").read_text() == f"r{n} {number}"
            return {f"r{n} {number}".encode() for number in range(count)}

        published = list(threads.map(read_back, range(RUNNERS)))
        for project, wanted in zip(projects, (published[:4], published[4:]), strict=True):
            versions = range(1, sum(map(len, wanted)) + 1)
            assert {project.artifacts.read("notes.txt", version) for version in versions} == set().union(*wanted)
        verified = operator.verify(everything=True)
        assert (verified.faults, operator.corruption_reports(closed=True)) == (0, [])
        assert verified.checked == shared_store.query("SELECT count(*) FROM cas_object")[0][0]
        assert "Traceback" not in servers[0].output + servers[1].output
