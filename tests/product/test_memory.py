"""Limits bound memory: every input is served or refused, and nothing large is read while a project is locked."""

import json
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from django.db import connection

from cas import framing, limits, memory, objects
from sciencediscovery.checkpoints.kinds import LEAF
from tests.support import graphs
from tests.support.excesses import folders, sparse, stored_chain
from tests.support.harness import Cli, Server, environment
from tests.support.helpers import chat_turn, cut_off, refused, write_files
from tests.support.oversized import repeated, stand_in
from versioning import records
from versioning.trees.nodes import EMPTY_TREE, Symlink, encode_name, encode_tree
from versioning.trees.reader import ChangeCounts, TreeReader

CALL = {"id": "1", "name": "tool", "args": {}}


def enormous(project):
    """A few kilobytes that stand for 25 million empty objects."""
    return repeated(project, json.dumps([{}] * 60), 700, 600)


def record_enormous(project, name="big"):
    """A run whose first turn has an enormous reply, call, result and state. Its second turn is ordinary."""
    with project.start_run("analyst", run_id=name) as run:
        value = stand_in(run, enormous(project))
        with run.turn([{"role": "user", "content": "question"}]) as turn:
            message = {"role": "assistant", "content": "the answer", "logprobs": value}
            turn.model_result({"choices": [{"message": message}], "model": "m", "usage": {"prompt_tokens": 7}})
            turn.tool_result({**CALL, "args": {"rows": value}}, {"rows": value, "note": "the small part"})
        chat_turn(run, [{"role": "user", "content": "afterwards"}])


class CappedServer(Server):
    def command(self, bind, options):
        return ["prlimit", "--as=2000000000", *super().command(bind, options)]

    def children(self):
        return Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split()

    def peak_bytes(self):
        reports = (Path(f"/proc/{child}/status").read_text() for child in self.children())
        return max(int(re.search(r"VmHWM:\s+(\d+)", report)[1]) * 1024 for report in reports)


@pytest.fixture(scope="module")
def capped(tmp_path_factory, empty_store):
    with CappedServer(shutil.copytree(empty_store, tmp_path_factory.mktemp("capped") / "s"), "--workers", "1") as it:
        yield it


def test_json_of_many_small_values_is_refused_before_it_is_built(capped):
    many = "[" + "{}," * (16 * limits.MIB // 3) + "{}]"
    record = '{"dependencies":[],"kind":"K","schemaVersion":1,"value":%s}' % many  # noqa: UP031
    requests = [
        ("POST", "runs", '{"agent": "a", "behavior": %s}' % many, {}),  # noqa: UP031
        ("POST", "records", '{"kind": "K", "value": %s}' % many, {}),  # noqa: UP031
        ("POST", "transcripts", many, {}),
        ("PUT", f"blobs/agent-state/{records.digest_of(record.encode())}", record, {"Content-Type": records.RECORD}),
    ]
    with capped.http() as http, ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda it: http.request(it[0], it[1], content=it[2], headers=it[3]), requests * 2)
        assert [(it.status_code, it.json()["code"]) for it in answers] == [(413, "LIMIT_EXCEEDED")] * 8
    assert capped.peak_bytes() < 600 * limits.MIB


def test_eight_large_requests_take_the_memory_of_one(capped, scale):
    count = scale(500_000, 1_800_000)
    body = '{"agent": "a", "behavior": [' + "{}," * count + "{}]}"
    with capped.http() as http, ThreadPoolExecutor(8) as pool:
        assert http.post("runs", content=body).status_code == 200
        alone = capped.peak_bytes()
        statuses = set(pool.map(lambda _: http.post("runs", content=body).status_code, range(8)))
    assert 200 in statuses and statuses <= {200, 503}
    assert capped.peak_bytes() < alone + 200 * count


def test_an_enormous_turn_harms_no_process_of_a_server(capped):
    project, children = capped.connect("enormous"), capped.children()
    record_enormous(project)
    assert [hit.turn for hit in project.search("afterwards")] == [1]
    with capped.http("enormous") as http:
        assert http.get("runs/big/turns/0").json()["code"] == "LIMIT_EXCEEDED"
        assert http.get("search", params={"q": "answer"}).json()["unreadable_reasons"] == {"too-large": 1}
    assert capped.children() == children


def test_what_users_really_bring_is_stored_read_and_found(capped, scale):
    text = "😀 " + " ".join(f"w{number}" for number in range(scale(600_000, 5_600_000))) + " " * 20 * limits.MIB
    results = [text[:50_000_000], [number / 7 for number in range(scale(50_000, 1_000_000))]]
    with capped.http("real") as http:
        http.post("runs", json={"agent": "a", "id": "r"}).raise_for_status()
        for number, result in enumerate(results):
            turn = {"request": [], "reply": "", "tool_results": [{"call": CALL, "content": result}]}
            http.post("runs/r/turns", json=turn).raise_for_status()
            assert http.get(f"runs/r/turns/{number}").json()["tool_results"][0]["content"] == result
    project = capped.connect("real")
    assert [hit.turn for hit in project.search("w599999")] == [0]
    assert project.search("w599999x") == []


def test_a_summary_has_its_fields_however_large_the_payloads_around_them(project):
    record_enormous(project)
    first = project.log("big")[0]
    assert (first.said, first.tools, first.input_tokens) == ("the answer", ["tool"], 7)
    assert project.get_run("big").model == "m"


def test_an_enormous_behavior_is_not_expanded(local):
    with local.start_run("analyst", run_id="r") as run:
        chat_turn(run, [])
        run.recorder.fork(
            local.get_run("r"),
            run="fork",
            behavior={"notes": stand_in(run, enormous(local)), "model": "m2"},
            harness=records.kinds.HarnessBuild("digest", "runtime"),
        )
    assert local.get_run("fork").model == "m2"


def test_an_enormous_turn_is_refused_to_readers_and_kept_by_all_else(local, tmp_path):
    record_enormous(local)
    with refused("LIMIT_EXCEEDED", "320 MiB"):
        _ = local.read_turn("big", 0).tool_results
    assert {fault.part for fault in local.diff("big@0", "big@1").faults} == {"reply", "tool_results"}
    record_enormous(local, "twin")
    assert local.diff("big", "twin").verdict == "Turn 0 could not be compared in full."
    with refused("LIMIT_EXCEEDED"):
        local.export_run("big", tmp_path / "big.json", format="atif")
    local.export_run("big", tmp_path / "big.tar")
    local.delete_run("big")
    local.gc(ignore_leases=True)
    local.import_path(tmp_path / "big.tar")
    assert local.log("big")[0].said == "the answer"


def test_a_process_that_is_allowed_more_memory_reads_forks_and_exports_more(local, data_dir, tmp_path):
    with local.start_run("analyst", run_id="r") as run:
        # Each comma in a node counts as an item, so this is past the limit and yet quick to read.
        chat_turn(run, [], result=stand_in(run, repeated(local, json.dumps("," * 1_000), 100, 70)))
    with refused("LIMIT_EXCEEDED", "SCIENCEDISCOVERY_MEMORY_GB above 2"):
        _ = local.read_turn("r", 0).tool_results
    program = f"""import sciencediscovery as sd
project = sd.connect()
assert project.read_turn("r", 0).tool_results[0].content == [["," * 1_000] * 100] * 70
assert project.fork("r", 0).messages
project.export_run("r", {str(tmp_path / "r.json")!r}, format="atif")
"""
    subprocess.run([sys.executable, "-c", program], env=environment(data_dir=data_dir, memory_gb=8), check=True)


def test_a_transcript_file_may_be_larger_with_more_memory(data_dir, tmp_path):
    file = sparse(tmp_path / "t.json", limits.TRANSCRIPT_BYTES * 2 + 1)
    assert "limit of 512 MiB" in Cli(data_dir=data_dir, memory_gb=4)("import", file, status=1).stderr
    assert "INVALID_SETTING" in Cli(data_dir=data_dir, memory_gb="4G")("import", file, status=1).stderr


def test_a_page_shows_what_it_can_of_an_enormous_turn(local, visit):
    record_enormous(local)
    page = visit("runs/big/turns/0/")
    assert "too large to show whole" in page and "the answer" in page
    assert "too large to show whole" not in visit("runs/big/turns/1/")
    assert "LIMIT_EXCEEDED" in visit("compare/", a="big@0", b="big@1")
    assert "the answer" in visit("runs/big/")


def test_a_stored_record_that_is_too_large_to_decode_is_verified_and_walked(local, monkeypatch):
    inner = local.put(b"inner")
    ref = local.put_record("K", {"inner": inner, "rest": [{}] * 200_000})
    monkeypatch.setattr(limits, "RECORD_MEMORY", limits.SMALL_MEMORY)
    with refused("LIMIT_EXCEEDED"):
        local.read_record(ref)
    assert [blob.ref for blob in records.closures.walk(local.backend, [ref])] == [ref, inner]
    assert not local.verify().damaged


def test_repeated_folders_are_counted_but_not_listed(local):
    leaf = encode_tree({b"link": Symlink(encode_name(b"link"), encode_name(b"target"))})
    many = stored_chain(local, leaf, folders(*(b"%d" % number for number in range(100))), 3)
    long = stored_chain(local, leaf, folders(b"a" * 50_000, b"b" * 50_000), 12)
    reader = TreeReader(local.backend)
    assert reader.count_changes(EMPTY_TREE.ref, many) == ChangeCounts(added=1_000_000)
    assert reader.count_changes(long, EMPTY_TREE.ref) == ChangeCounts(removed=4_096)
    for listing in (reader.changes(EMPTY_TREE.ref, many), reader.changes(EMPTY_TREE.ref, long), reader.walk(long)):
        with refused("LIMIT_EXCEEDED"):
            all(listing)


def test_nothing_is_read_while_a_commit_holds_the_lock(local, work, monkeypatch):
    from sciencediscovery.langgraph import Checkpointer

    in_transaction = []
    read = objects.Staged.read
    monkeypatch.setattr(
        objects.Staged, "read", lambda *given: in_transaction.append(connection.in_atomic_block) or read(*given)
    )
    with local.start_run("analyst", workspace=work, behavior={"prompt": "p" * 5_000}) as run:
        with pytest.raises(KeyError), run.turn([]):
            raise KeyError
        write_files(work, {"folder/file": "new"})
        chat_turn(run, [], said="s" * 5_000, result="r" * 5_000)
    local.snapshot(work)
    graphs.say(graphs.echo(Checkpointer(local)), "hello")
    assert set(in_transaction) == {False}


def test_a_write_does_not_wait_for_memory_while_it_holds_the_lock(orm):
    from versioning.admission import writing

    began, may_end = threading.Event(), threading.Event()

    def large_task():
        with memory.task():
            memory.expect(limits.VALUE_MEMORY)
            began.set()
            may_end.wait(30)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(large_task)
        began.wait(30)
        with refused("SERVER_BUSY"), writing(orm):
            memory.expect(limits.VALUE_MEMORY)
        may_end.set()
    with writing(orm):
        memory.expect(limits.VALUE_MEMORY)


def test_a_checkpoint_of_repeated_lists_is_refused(local):
    from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

    from sciencediscovery.langgraph.decoding import Decoder, ObjectCache

    kind, content = JsonPlusSerializer().dumps_typed(b"x" * limits.MIB)
    leaf = local.put(content, media_type=f"{LEAF}{kind}", pool="agent-state")
    with refused("LIMIT_EXCEEDED"):
        Decoder(JsonPlusSerializer(), ObjectCache(local.backend)).load_many([repeated(local, leaf, 1_000, 1_000)])


@pytest.mark.parametrize("is_batch", [False, True])
def test_a_stalled_upload_of_a_large_record_holds_up_no_large_request(capped, is_batch):
    size, digest = 100 * limits.MIB, "sha256:" + "0" * 64
    if is_batch:
        request = "POST", "batch/upload", {"Content-Type": framing.MEDIA_TYPE, "Content-Length": 2 * size}
        start = f"{{}}\nagent-state {digest} {size} {records.RECORD}\n".encode()
    else:
        request = "PUT", f"blobs/agent-state/{digest}", {"Content-Type": records.RECORD, "Content-Length": size}
        start = b""

    def pieces():
        yield start + b" " * 20 * limits.MIB  # More than the sockets buffer, so the server has begun to read it.
        assert other.post("runs", json={"agent": "a", "behavior": [{}] * 200_000}).status_code == 200

    with capped.http("stalled") as http, capped.http("other") as other:
        assert "UPLOAD_INCOMPLETE" in cut_off(http, *request, pieces())


def test_an_import_reads_nothing_under_the_lock_and_has_no_limit_on_turns(local, work, tmp_path, monkeypatch):
    with local.start_run("analyst", run_id="r", workspace=work) as run:
        for _ in range(12):
            chat_turn(run, [])
        with run.turn([]) as turn:
            turn.execute("echo 1 > f.txt")
            turn.declare_artifact("f.txt")
    local.evaluate("r", "reward", 1)
    local.export_run("r", tmp_path / "r.tar")
    local.delete_run("r")
    monkeypatch.setattr(objects.Write, "fetch", lambda *_: pytest.fail("A record was read under the lock."))
    monkeypatch.setattr(limits, "RECORD_MEMORY", 60_000)  # The steps together take more.
    local.import_path(tmp_path / "r.tar")
    assert (len(local.log("r")), len(local.evaluations("r"))) == (13, 1)
