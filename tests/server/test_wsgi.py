"""`sciencediscovery.wsgi` under plain gunicorn and under `manage.py runserver`."""

import os
import re
import socket
import subprocess
import time
from functools import partial
from urllib.parse import urlsplit

import httpx
import pytest

from cas.blobs import CHUNK, blob_of
from tests.server.launchers import Gunicorn, Runserver, manage
from tests.support.harness import COMMAND, environment
from tests.support.helpers import chat_turn, flip_byte, listing, object_path, stored_files, write_files

pytestmark = pytest.mark.local_files  # They bring their own stores.

PASSWORD = "a long enough password"

every_server = pytest.mark.parametrize(
    "start",
    [Gunicorn, lambda data_dir: Gunicorn(data_dir, "--preload", "--threads=4"), Runserver],
    ids=["gunicorn", "preload", "runserver"],
)


def log_in(browser, url):
    page = browser.get(f"{url}/admin/login/")
    form = {"username": "ada", "password": PASSWORD, "csrfmiddlewaretoken": browser.cookies["sciencediscovery_csrf"]}
    assert browser.post(f"{url}/admin/login/", data=form).status_code == 302
    return page


def counted_health_checks(server):
    headers = {"Authorization": f"Bearer {server.token(role='operator')}"}
    text = httpx.get(f"{server.url}/metrics", headers=headers).raise_for_status().text
    assert "sciencediscovery_damaged_objects 0.0" in text
    return float(re.search(r'sciencediscovery_requests_total{.*route="healthz".*} (\S+)', text)[1])


@every_server
def test_it_creates_a_store_serves_it_and_keeps_logins_over_a_restart(start, fresh_dir, work, tmp_path, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(write_files(tmp_path / "counters", {"unrelated": ""})))
    write_files(work, {f"f{number}": str(number) for number in range(50)} | {"large": os.urandom(20 * CHUNK)})
    with httpx.Client(headers={"Connection": "close"}, timeout=60) as browser:
        with start(fresh_dir) as server:
            manage(fresh_dir, "createsuperuser", "--username=ada", "--email=", "--noinput")
            manage(fresh_dir, "changepassword", "ada", typed=f"{PASSWORD}\n" * 2)
            static_files = re.findall(r'"(/static/[^"]+)"', log_in(browser, server.url).text)
            assert {browser.get(server.url + path).status_code for path in static_files} == {200}
            with server.connect().start_run("a", workspace=work) as run:
                chat_turn(run, [])
            assert [browser.get(f"{server.url}/healthz").status_code for _ in range(9)] == [200] * 9
            assert counted_health_checks(server) == 10
            assert not re.search("Traceback|ERROR|unapplied", server.output)

        with start(fresh_dir) as server:
            assert {browser.get(f"{server.url}/admin/p/default/runs/").status_code for _ in range(6)} == {200}
            assert listing(server.connect().fork(run.id, 0, workspace=tmp_path / "fork").workspace) == listing(work)


def put_raw_chunks(http, route, body):
    """Send `body` with no encoding of ours, and hang up. Returns the whole answer."""
    address = urlsplit(f"{http.base_url}{route}")
    head = f"PUT {address.path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: {http.headers['Authorization']}\r\n"
    with socket.create_connection((address.hostname, address.port), timeout=60) as raw:
        raw.sendall(f"{head}Transfer-Encoding: chunked\r\n\r\n".encode() + body)
        raw.shutdown(socket.SHUT_WR)
        return b"".join(iter(partial(raw.recv, 4096), b""))


@every_server
def test_a_chunked_upload_is_stored_unless_it_is_cut_short(start, data_dir):
    blob = blob_of(content := os.urandom(3 * CHUNK + 5))
    route = f"blobs/{blob.ref.pool}/{blob.ref.digest}"
    with start(data_dir) as server, server.http() as http:
        bad_trailer = b"2\r\nab\r\n0\r\nno name\n"
        for body in (b"5\r\nab", b"2\r\nab\r\n", b"zz\r\nab\r\n", b"2;a\rb\r\nab\r\n0\r\n", bad_trailer):
            assert b"UPLOAD_INCOMPLETE" in put_raw_chunks(http, route, body)
        assert stored_files(data_dir) == {}

        assert http.put(route, content=iter([content[:7], content[7:]])).status_code == 201
        assert http.get(route).content == content
        assert "Traceback" not in server.output


def test_runserver_refuses_malformed_chunks_and_skips_those_that_the_view_did_not_read(data_dir):
    route = f"blobs/data/{blob_of(b'ab').ref.digest}"
    with Runserver(data_dir, "--noreload") as server, server.http() as writer, server.http(role="reader") as reader:
        for body in (b"2\r\nabc\r\n0\r\n\r\n", b"+2\r\nab\r\n0\r\n\r\n", b"2\r\nab\r\n0\r\n"):
            assert b"UPLOAD_INCOMPLETE" in put_raw_chunks(writer, route, body)
        assert b"201 Created" in put_raw_chunks(writer, route, b"2;name=value\r\nab\r\n0\r\nTrailer: 1\r\n\r\n")
        assert reader.put(route, content=iter([b"a", b"b"])).status_code == 403
        assert reader.get("runs").status_code == 200


@every_server
def test_its_logs_hold_no_query_no_token_and_no_message_of_a_crash(start, local, data_dir):
    damaged = local.put(os.urandom(3 * CHUNK))
    flip_byte(object_path(data_dir, damaged))
    with start(data_dir) as server, server.http() as http:
        token = http.headers["Authorization"].split()[1]
        assert http.get(f"runs/{token}?q=patient").status_code >= 400
        with pytest.raises(httpx.RemoteProtocolError):
            http.get(f"blobs/{damaged.pool}/{damaged.digest}?q=patient")
        server.wait_for(r"(?m)^Damaged: OBJECT_DAMAGED$")
        assert "patient" not in server.output
        assert token not in server.output


def test_jobs_wait_for_a_worker_beside_the_server(fresh_dir):
    with Gunicorn(fresh_dir) as server:
        project = server.connect()
        project.put("something")
        job = project.start_verify()
        assert project.get_job(job.id).status == "queued"
        with subprocess.Popen([*COMMAND, "worker"], env=environment(data_dir=fresh_dir)) as worker:
            try:
                assert project.wait_for_job(job.id).result["checked"] == 1
            finally:
                worker.terminate()
        assert worker.returncode == 0


def test_runserver_counts_its_requests_and_restarts_when_a_module_changes(data_dir, tmp_path):
    module = write_files(tmp_path, {"mine.py": "from sciencediscovery.settings import *"}) / "mine.py"
    with Runserver(data_dir, "--settings=mine", f"--pythonpath={tmp_path}") as server:
        assert counted_health_checks(server) == 1
        deadline = time.monotonic() + 60
        while "mine.py changed, reloading" not in server.output:  # It misses a change before its first look.
            assert time.monotonic() < deadline, server.output
            module.touch()
            time.sleep(0.2)
        url = server.wait_for(f"(?s)reloading.*{server.url_pattern}")[1]
        assert httpx.get(f"{url}/healthz").status_code == 200
