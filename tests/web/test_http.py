"""The REST API as a runner in any language meets it, against real gunicorn."""

import base64
import hashlib
import json
import os
import socket
import threading
from contextlib import contextmanager
from itertools import takewhile
from urllib.parse import urlsplit

import httpx
import pytest

import sciencediscovery as sd
from benchmarks.measure import peak_mib
from cas import framing
from cas.blobs import blob_of
from tests.support.harness import SHARED_STORES, Server
from tests.support.helpers import (
    chat_turn,
    cut_off,
    flip_byte,
    listing,
    object_path,
    refused,
    stored_files,
    write_files,
)
from tests.support.relays import relay

ASK = {"role": "user", "content": "Plot it."}


def problem(response):
    assert response.headers["Content-Type"] == "application/problem+json", response.text
    assert response.json()["status"] == response.status_code
    return response.status_code, response.json()["code"]


def test_a_blob_goes_up_and_down(http):
    ref = blob_of(content := b"<script>alert(1)</script>" + os.urandom(9), "data").ref
    route = f"blobs/data/{ref.digest}"
    assert (http.head(route).status_code, problem(http.get(route))) == (404, (404, "OBJECT_NOT_FOUND"))
    created = http.put(route, content=content)
    assert (created.status_code, created.json()) == (201, ref.to_json())
    assert http.put(route, content=iter([content[:5], content[5:]])).status_code == 200  # Chunked.
    assert http.head(route).headers["Content-Length"] == str(len(content))
    response = http.get(route, headers={"Accept": "image/png"})
    assert response.content == content
    assert response.headers["Content-Disposition"].startswith("attachment")
    assert (response.headers["X-Content-Type-Options"], response.headers["Content-Security-Policy"]) == (
        "nosniff",
        "sandbox",
    )
    assert problem(http.delete(route)) == (405, "METHOD_NOT_ALLOWED")
    assert problem(http.get("blobs/data/")) == (404, "ROUTE_NOT_FOUND")
    assert problem(http.put(route, content=b"other")) == (400, "DIGEST_MISMATCH")


def test_a_cut_upload_leaves_nothing_and_its_retry_succeeds_in_flat_memory(data_dir, scale):
    piece, count = os.urandom(1 << 20), scale(160, 1024)
    hasher = hashlib.sha256()
    for _ in range(count):
        hasher.update(piece)
    route, length = f"blobs/data/sha256:{hasher.hexdigest()}", {"Content-Length": str(count << 20)}
    with Server(data_dir) as server, server.http() as http:
        assert "UPLOAD_INCOMPLETE" in cut_off(http, "PUT", route, length, [piece] * (count // 2))
        assert not [*stored_files(data_dir), *data_dir.rglob("*.tmp")]
        assert http.put(route, content=iter([piece] * count), headers=length).status_code == 201
        with http.stream("GET", route) as response:
            assert sum(map(len, response.iter_bytes())) == count << 20
        assert peak_mib(server.process.pid) < (260 if data_dir in SHARED_STORES else 150)  # boto3, and a few parts


@pytest.mark.parametrize("how", ["between frames", "chunked"])
def test_a_cut_batch_stores_none_of_its_objects(server, http, how):
    blob = blob_of(os.urandom(9))
    body = b"".join(framing.write_frames([blob], b"{}\n"))
    length, sent = {"Content-Length": len(body) + 99}, body
    if how == "chunked":
        length, sent = {"Transfer-Encoding": "chunked"}, b"%x\r\n%s\r\n" % (len(body), body)
    assert "UPLOAD_INCOMPLETE" in cut_off(
        http, "POST", "batch/upload", {"Content-Type": framing.MEDIA_TYPE, **length}, [sent]
    )
    assert not object_path(server.data_dir, blob.ref).exists()


def test_a_damaged_download_never_looks_complete(server, remote, http):
    small, large = remote.put(os.urandom(9)), remote.put(os.urandom(3 << 20))
    for ref in (small, large):
        flip_byte(object_path(server.data_dir, ref))
    assert problem(http.get(f"blobs/agent-state/{small.digest}")) == (500, "OBJECT_DAMAGED")
    with pytest.raises(httpx.RemoteProtocolError):
        http.get(f"blobs/agent-state/{large.digest}")


def test_a_turn_is_recorded_with_plain_json(http, remote, tmp_path):
    dataset = remote.put(b"big", pool="data").to_json()
    run = http.post("runs", json={"agent": "curl", "files": {"in/a.csv": "1\n", "old.txt": "x"}}).json()["id"]
    call = {"id": "c1", "type": "function", "function": {"name": "plot", "arguments": "{}"}}
    body = {
        "turn": 0,
        "request": {"messages": [ASK], "api_key": "anything"},
        "reply": {"role": "assistant", "content": "Plotting.", "tool_calls": [call]},
        "tool_results": [{"call": call, "content": {"r": float("nan")}}],
        "state": {"n": 2**64 + 1},
        "files": {
            "old.txt": None,
            "out/p.png": {"base64": base64.b64encode(b"\x89PNG").decode()},
            "big": {"ref": dataset},
        },
    }
    first, again = (http.post(f"runs/{run}/turns", content=json.dumps(body)).json() for _ in range(2))
    assert first == again
    assert (first["files_added"], first["files_removed"], first["tools"]) == (2, 1, ["plot"])
    assert problem(http.post(f"runs/{run}/turns", content=json.dumps({**body, "reply": "other"}))) == (
        409,
        "STALE_HEAD",
    )
    assert http.post(f"runs/{run}/finish").json()["status"] == "completed"
    assert problem(http.post(f"runs/{run}/turns", json={"request": [], "reply": ""})) == (409, "RUN_FINISHED")

    past = remote.read_turn(run, 0)
    assert (past.model_input["api_key"], past.state) == ("[REDACTED:api_key]", {"n": 2**64 + 1})
    expected = write_files(tmp_path / "expected", {"in/a.csv": "1\n", "out/p.png": b"\x89PNG", "big": "big"})
    assert remote.restore(run, tmp_path / "back") == remote.snapshot(expected)
    assert listing(tmp_path / "back") == listing(expected)


def test_plain_json_roots_the_input_first_and_keeps_the_transcript(http, remote):
    run, messages = http.post("runs", json={"agent": "curl"}).json()["id"], [ASK]
    assert problem(http.post(f"runs/{run}/turns", json={"reply": "early"})) == (409, "NO_ATTEMPT")
    for number in range(3):
        assert http.post(f"runs/{run}/attempts", json={"request": {"messages": messages}}).json()["turn"] == number
        messages.append({"role": "assistant", "content": str(number)})
        assert http.post(f"runs/{run}/turns", json={"reply": messages[-1]}).json()["attempts"] == 1
    assert http.get(f"runs/{run}/turns/-1", params={"transcript": True}).json()["transcript"] == messages
    http.post(f"runs/{run}/attempts", json={"request": messages})
    assert http.post(f"runs/{run}/failures", json={"error": "timed out"}).status_code == 204
    assert http.get(f"runs/{run}/turns/3/attempts").json()[0]["error"]["message"] == "timed out"
    branch = http.post(f"runs/{run}/turns/0/fork", json={}).json()
    assert (branch["forked_from"], branch["turns"]) == (run, 1)


def test_the_server_never_masks_with_its_own_environment(data_dir):
    with Server(data_dir, some_secret=(value := "only-the-server-knows-this")) as server, server.http() as http:
        run = http.post("runs", json={"agent": "curl"}).json()["id"]
        assert http.post(f"runs/{run}/turns", json={"request": [], "reply": value}).json()["said"] == value


@pytest.mark.parametrize(
    ("route", "body", "expected"),
    [
        ("runs", b"{", (400, "INVALID_JSON")),
        ("runs", b"\xff\xfe\xfd", (400, "INVALID_JSON")),
        ("runs", b"[]", (400, "INVALID_REQUEST")),
        ("runs", b'{"agent": "a", "agent": "b"}', (400, "INVALID_JSON")),
        ("runs", b'{"agent": "a", "behaviour": {}}', (400, "INVALID_REQUEST")),
        ("runs", b'{"agent": "a\\u0000"}', (400, "INVALID_REQUEST")),
        ("runs", b'{"agent": "a", "files": {"../x": ""}}', (400, "INVALID_PATH")),
        ("runs", b'{"agent": "a", "files": {"x": "", "x/y": ""}}', (400, "INVALID_PATH")),
        ("runs", b'{"agent": "a", "behavior": %s}' % (b"[" * 500 + b"]" * 500), (413, "LIMIT_EXCEEDED")),
        ("runs", b"[" * 100_000, (413, "LIMIT_EXCEEDED")),
        ("records", b'{"kind": "K", "value": 1e999}', (400, "INVALID_RECORD")),
        ("runs/absent/turns", b'{"reply": 1}', (404, "RUN_NOT_FOUND")),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_input_is_a_problem_document(http, route, body, expected):
    assert problem(http.post(route, content=body)) == expected


def test_a_body_as_windows_saves_it_is_read(http):
    for encoding in ("utf-8-sig", "utf-16"):
        assert http.post("runs", content='{\r\n"agent": "é"\r\n}\r\n'.encode(encoding)).json()["agent"] == "é"


def test_an_oversized_body_is_refused_unread(http):
    assert "LIMIT_EXCEEDED" in cut_off(http, "POST", "runs", {"Content-Length": 1 << 40}, [])


def test_lists_are_paged_by_cursor(http):
    made = [http.post("runs", json={"agent": "a"}).json()["id"] for _ in range(3)]
    first = http.get("runs", params={"limit": 2}).json()
    second = http.get("runs", params={"limit": 2, "cursor": first["next"]}).json()
    assert ([run["id"] for run in first["results"] + second["results"]], second["next"]) == (made[::-1], None)
    assert problem(http.get("runs", params={"cursor": "x"})) == (400, "INVALID_REQUEST")


@contextmanager
def losing_replies(server):
    """A proxy that passes every request on, and drops the connection instead of every other reply."""
    replies = iter(range(10_000))

    def is_kept(chunk):
        return not (chunk.startswith(b"HTTP/") and next(replies) % 2)

    with relay(server, lambda chunks: takewhile(is_kept, chunks)) as url:
        yield url
    assert next(replies) > 10


def test_lost_replies_are_retried_and_add_nothing(server, remote, project_name, work):
    with (
        losing_replies(server) as url,
        sd.connect(url, token=server.token(project_name)).start_run("a", workspace=work) as run,
    ):
        for number in range(3):
            write_files(work, {"n": str(number)})
            chat_turn(run, [ASK], result="r")
    assert [(info.turns, info.status) for info in remote.runs()] == [(3, "completed")]
    assert [len(remote.ref_history(name)) for name in remote.refs()] == [1, 1, 1, 3, 1]


def test_a_run_outlives_a_restart_of_the_server(data_dir):
    with Server(data_dir) as server:
        run = (project := server.connect()).start_run("a")
        chat_turn(run, messages := [ASK])
    runner = threading.Thread(target=chat_turn, args=(run, messages))
    runner.start()
    with Server(data_dir, bind=urlsplit(server.url).netloc):
        runner.join()
        assert project.read_turn(run.id, 1).transcript == messages


def test_a_wrong_address_is_refused_soon():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with refused("SERVER_UNREACHABLE"):
            sd.connect(f"http://127.0.0.1:{unused.getsockname()[1]}", retry_seconds=0.1).runs()
    with refused("INVALID_URL"):
        sd.connect("localhost:8000")
