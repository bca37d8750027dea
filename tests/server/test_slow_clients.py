"""Clients that stall hold up nobody else, and are dropped. Those that are merely slow are served."""

import os
import select
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import cycle, islice
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest

from cas import framing, limits
from cas.blobs import CHUNK, blob_of
from cas.references import RECORD
from tests.server.test_serve import eventually
from tests.support.harness import SHARED_STORES, Server
from tests.support.helpers import chat_turn, listing, write_files

API = "/api/v1/projects/default"
BATCH = f"Content-Type: {framing.MEDIA_TYPE}"
PUT_RECORD = f"PUT {API}/blobs/agent-state/sha256:{'0' * 64}"


class ServerAfter(Server):
    """`serve`, in a process that first runs a line of Python."""

    def __init__(self, line, *arguments):
        self._line = line
        super().__init__(*arguments)

    def command(self, bind, options):
        code = f"{self._line}; from sciencediscovery.cli import main; main()"
        return [sys.executable, "-c", code, "serve", "--bind", bind, *options]


def with_descriptors(count):
    return f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, ({count}, {count}))"


def head(request, token, *headers):
    lines = [f"{request} HTTP/1.1", "Host: localhost", f"Authorization: Bearer {token}", *headers, "\r\n"]
    return "\r\n".join(lines).encode()


def begin(server, sent):
    """A connection that has sent these bytes, and that takes little of a reply until it is read."""
    address, client = urlsplit(server.url), socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    client.settimeout(60)
    client.connect((address.hostname, address.port))
    client.sendall(sent)
    return client


def start_of_record(size):
    return f"{{}}\nagent-state sha256:{'0' * 64} {size} {RECORD}\n".encode()


def stalls(server):
    """What a client sends before it stalls, for each place where it can."""
    token, project = server.token(), server.connect()
    large = project.put(os.urandom(12 * CHUNK))
    with project.start_run("a") as run:
        chat_turn(run, [{"role": "user", "content": os.urandom(3 * CHUNK).hex()}])
    form = ["Content-Type: application/x-www-form-urlencoded", f"Cookie: sciencediscovery_csrf={'a' * 32}"]
    return {
        "header": b"GET /healthz HTTP/1.1\r\nHost: loc",
        "login": head("POST /admin/login/", "", *form, "Content-Length: 9999") + b"username=",
        "json": head(f"POST {API}/runs", token, "Content-Length: 9999") + b"{",
        "upload": head(f"PUT {API}/blobs/data/{large.digest}", token, f"Content-Length: {large.size}") + b"x",
        "large record": head(f"POST {API}/batch/upload", token, BATCH, f"Content-Length: {99 * CHUNK}")
        + start_of_record(20 * CHUNK).ljust(CHUNK),
        "one large record": head(PUT_RECORD, token, f"Content-Type: {RECORD}", f"Content-Length: {30 * CHUNK}") + b"{",
        "download": head(f"GET {API}/blobs/{large.pool}/{large.digest}", token),
        "reply": head(f"GET {API}/runs/{run.id}/turns/0?transcript=true", token),
    }


IDLE = {
    "silent": b"",
    "keep-alive": head("GET /healthz", ""),
    "never hangs up": head("GET /healthz", "", "Connection: close"),
}


def still_serves(server, work):
    assert httpx.get(f"{server.url}/healthz", timeout=60).status_code == 200
    write_files(work, {"small": "1", "large": os.urandom(3 * CHUNK)})
    project = server.connect()
    with project.start_run("a", workspace=work) as run:
        chat_turn(run, [])
    with server.http() as http:  # It needs the turn that one request with much memory has at a time.
        assert http.post("runs", content=b'{"agent": "a"}'.ljust(limits.SMALL_MEMORY + 1)).status_code == 200
    project.restore(run.id, work.parent / "back")
    assert listing(work.parent / "back") == listing(work)


def test_stalled_clients_hold_up_nobody_and_keep_no_database_connection(data_dir, work, scale):
    with Server(data_dir, "--workers=1") as server, ExitStack() as clients:
        for kind, sent in islice(cycle((stalls(server) | IDLE).items()), scale(110, 900)):
            client = clients.enter_context(begin(server, sent))
            if kind in ("download", "reply"):  # These stall only after the server has done its work for them.
                assert client.recv(12) == b"HTTP/1.1 200"
        still_serves(server, work)
        if data_dir in SHARED_STORES:
            count = "SELECT count(*) FROM pg_stat_activity WHERE datname = %s"
            with server.store.connected():
                from django.db import connection

                from cas.db import sql

                [(connections,)] = sql.query(count, connection.settings_dict["NAME"])
            assert connections <= 8 + 6 + 1  # The slots, the job worker and this test.
        else:
            for child in children(server):
                assert sum(path.endswith("refs.sqlite.lock") for path in open_files(child)) <= 8
        assert "Traceback" not in server.output


def children(server):
    return Path(f"/proc/{server.process.pid}/task/{server.process.pid}/children").read_text().split()


def open_files(pid):
    with suppress(FileNotFoundError):  # The process may have ended,
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):  # or closed the file.
                yield os.readlink(link)


def is_dropped(client, trickle=b""):
    """Wait until the server hangs up, and read nothing meanwhile."""
    poller = select.poll()
    poller.register(client, select.POLLRDHUP)
    for _ in range(600):
        if poller.poll(100):
            return True
        with suppress(ConnectionError):
            client.sendall(trickle)
    return False


def test_a_client_that_stalls_or_trickles_is_dropped_and_a_slow_one_finishes(data_dir):
    impatient = "from cas import limits; limits.HEADER_SECONDS = limits.STALL_SECONDS = 2"
    with ServerAfter(impatient, data_dir) as server, server.http() as http, ThreadPoolExecutor(12) as threads:
        kinds = stalls(server)
        cases = [(sent, b"") for sent in kinds.values()] + [(kinds[name], b"x") for name in ("header", "login")]

        def dropped(case):
            with begin(server, case[0]) as client:
                return is_dropped(client, trickle=case[1])

        def slowly(content):
            for start in range(0, len(content), 4096):
                time.sleep(0.2)
                yield content[start : start + 4096]

        def download_slowly():
            with begin(server, kinds["download"]) as client, client.makefile("rb") as reply:
                while reply.readline().strip():
                    pass
                return sum(len(time.sleep(0.1) or reply.read(CHUNK // 4)) for _ in range(48))

        outcomes, downloaded = threads.map(dropped, cases), threads.submit(download_slowly)
        blob = blob_of(os.urandom(25 * 4096), "data")
        assert http.put(f"blobs/data/{blob.ref.digest}", content=slowly(blob.read())).status_code == 201
        assert downloaded.result() == 12 * CHUNK
        assert list(outcomes) == [True] * len(cases)
        assert "Traceback" not in server.output


@pytest.mark.local_files
def test_a_large_body_waits_on_disk_and_not_in_memory(data_dir):
    def has_spool():
        files = [path for child in children(server) for path in open_files(child)]
        return any(path.endswith("(deleted)") and "wgunicorn" not in path for path in files)  # Not its heartbeat file.

    upload, length = f"POST {API}/batch/upload", f"Content-Length: {11 * CHUNK}"
    with Server(data_dir, "--workers=1") as server:  # Its own, in which no other test has left a temporary file.
        token = server.token()
        for start in (
            head(upload, token, length),  # JSON.
            head(upload, token, BATCH, length),  # A batch's first line.
            head(upload, token, BATCH, length) + start_of_record(10 * CHUNK),
            head(PUT_RECORD, token, f"Content-Type: {RECORD}", length),
        ):
            eventually(lambda: not has_spool())
            with begin(server, start + b" " * 9 * CHUNK):
                eventually(has_spool)


@pytest.mark.parametrize("media_type", ["application/x-www-form-urlencoded", "multipart/form-data; boundary=b"])
def test_a_large_form_is_not_read_from_someone_who_is_not_logged_in(server, media_type):
    form = f"Content-Type: {media_type}", f"Cookie: sciencediscovery_csrf={'a' * 32}", f"Content-Length: {2 * CHUNK}"
    with begin(server, head("POST /admin/login/", "", *form)) as client:
        assert client.recv(12) == b"HTTP/1.1 302"


@pytest.mark.local_files
def test_many_uploads_at_once_fit_in_256_descriptors(data_dir):
    with ServerAfter(with_descriptors(256), data_dir, "--workers=1") as server, ExitStack() as stack:
        token, clients = server.token(), []
        for _ in range(12):
            blobs = [blob_of(os.urandom(12_000), "data") for _ in range(120)]
            body = b"".join(framing.write_frames(blobs, b"{}\n"))
            headers = BATCH, f"Content-Length: {len(body)}"
            sent = head(f"POST {API}/batch/upload", token, *headers) + body
            clients.append((stack.enter_context(begin(server, sent[:-1])), sent[-1:]))
        for client, last_byte in clients:
            client.sendall(last_byte)
        assert [client.recv(12) for client, _ in clients] == [b"HTTP/1.1 200"] * len(clients)


@pytest.mark.parametrize("public_url", ["", "https://runs.example.org"])
def test_only_healthz_answers_to_any_host(data_dir, public_url):
    with Server(data_dir, public_url=public_url) as server, httpx.Client(base_url=server.url, timeout=60) as balancer:
        balancer.headers["Host"] = "192.0.2.7:8000"
        assert balancer.get("/healthz").json()["status"] == "ok"
        for path in ("/metrics", "/admin/login/", "/api/v1/whoami", "/healthz/", "/"):
            assert balancer.get(path).status_code == 400
        with begin(server, b"OPTIONS /healthz HTTP/1.0\r\n\r\n") as client:
            assert client.recv(12).endswith(b" 200")
