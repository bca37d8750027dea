"""Deleting and collecting."""

import os
import subprocess
import sys
import time

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import sciencediscovery as sd
from cas.blobs import blob_of
from sciencediscovery.protocol.objects import FindMissing, Upload
from tests.support.harness import environment
from tests.support.helpers import chat_turn, flip_byte, object_path, refused, stored_files, write_files


def new_project(local, name):
    from sciencediscovery.access import accounts

    local.backend.store.run(lambda: accounts.create_project(name))
    return sd.connect(local.data_dir, project=name)


def record(project, turns, **options):
    with project.start_run("a", **options) as run:
        messages = []
        for number in range(turns):
            chat_turn(run, messages, f"{run.id} says {number}")
    return run.id


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr("sciencediscovery.maintenance.collection.BATCH", 7)


def test_a_dry_run_tells_what_collection_then_frees(local, data_dir, work, small_batches):
    kept = record(local, 2, workspace=write_files(work, {"shared": "both runs"}))
    needed = stored_files(data_dir)
    other = new_project(local, "other")
    for project in (local, other):
        project.delete_run(record(project, 3, workspace=write_files(work, {"own": "the deleted runs"})))
    before = stored_files(data_dir)

    planned = local.gc(dry_run=True)
    assert stored_files(data_dir) == before
    freed = local.gc()
    assert stored_files(data_dir) == needed
    expected = (len(before) - len(needed), sum(before.values()) - sum(needed.values()))
    assert (planned.objects, planned.bytes) == (freed.objects, freed.bytes) == expected
    assert local.verify(run=kept).checked == len(needed)


def test_two_projects_share_a_blob_and_one_is_deleted(local, cli, data_dir, work):
    other = new_project(local, "other")
    record(other, 1, workspace=write_files(work, {"f": "shared"}))
    other.artifacts.declare("f", workspace=work)
    own, ref = other.put("only theirs"), other.put("shared", pool="data")
    local.put("shared", pool="data")
    assert local.storage().shared_bytes == ref.size
    cli("delete", "project", "other", status=2)
    cli("delete", "project", "other", "--yes")
    assert cli.json("gc")["bytes"] > own.size
    assert (list(stored_files(data_dir)), local.verify(everything=True).damaged) == ([object_path(data_dir, ref)], [])
    logged = [(entry.action, entry.subject) for entry in local.audit_log()]
    assert logged == [("delete project", "other"), ("create project", "other")]
    with refused("PROJECT_NOT_FOUND"):
        other.put("more")


def test_the_default_project_comes_back_empty(local):
    record(local, 1)
    local.delete_project("default")
    assert local.runs() == []
    assert local.read(local.put("again")) == b"again"


def test_forks_outlive_their_origins(project):
    with project.start_run("a") as run:
        messages = []
        with pytest.raises(RuntimeError), run.turn({"messages": []}):
            raise RuntimeError
        for said in "ABC":
            chat_turn(run, messages, said)
    with project.fork(run.id, 1) as child:
        chat_turn(child, child.history, "D")
    grandchild, idle = project.fork(child.id, 2), project.fork(run.id, 0, behavior={"new": True})
    chat_turn(grandchild, [], "E")

    assert project.delete_run(run.id).held_by == sorted([child.id, idle.id, grandchild.id])
    assert project.delete_run(child.id).held_by == sorted([grandchild.id, idle.id])
    if project.data_dir:
        assert project.gc(ignore_leases=True).objects
    chat_turn(grandchild, [], "F")
    chat_turn(project.resume(idle.id), [], "G")
    assert ["".join(turn.said for turn in project.log(name)) for name in (grandchild.id, idle.id)] == ["ABDEF", "AG"]
    assert project.read_turn(grandchild.id, 1).model_result["choices"][0]["message"]["content"] == "B"
    assert [bool(attempt.error) for attempt in project.read_attempts(grandchild.id, 0)] == [True, False]
    assert project.verify().damaged == []
    assert not [name for name in project.refs() if run.id in name or child.id in name]
    with refused("RUN_NOT_FOUND"):
        project.delete_run(run.id)


def test_artifacts_outlive_their_session_until_they_are_deleted(local, data_dir, work):
    write_files(work, {"report.md": "findings"})
    with local.start_run("a", workspace=work, session="s") as run, run.turn({"messages": []}) as turn:
        turn.model_result("done")
        version = turn.declare_artifact("report.md")
    unrelated = record(local, 0)
    with refused("SESSION_NOT_FOUND"):
        local.delete_session("")
    assert local.delete_session("s").runs == [run.id]
    assert local.delete_run(unrelated).held_by == []
    local.gc(ignore_leases=True)
    local.artifacts.materialize(version.artifact_id, 1, "copy.md", workspace=work)
    assert (work / "copy.md").read_text() == "findings"
    assert local.delete_artifact(version.artifact_id).versions == 1
    local.gc()
    assert stored_files(data_dir) == {}


def test_deleting_over_rest_needs_a_maintainer_and_confirmation_and_is_safe_to_repeat(
    server, remote, http, project_name
):
    request = {"kind": "run", "id": record(remote, 1), "key": "once"}
    assert http.post("deletions", json=request).json()["code"] == "CONFIRMATION_REQUIRED"
    with refused("ROLE_REQUIRED"):
        server.connect(project_name, "writer").delete_run(request["id"])
    first, again = (http.post("deletions", json=request | {"confirm": True}) for _ in range(2))
    assert (first.status_code, first.json()) == (200, again.json())
    assert [entry.subject for entry in remote.audit_log() if entry.action != "create token"] == [request["id"]]


@pytest.mark.parametrize("ignore_leases", [False, True])
def test_an_old_orphan_that_a_client_was_told_of_is_kept_or_sent_again(local, orm, work, monkeypatch, ignore_leases):
    from cas.models import Holding

    write_files(work, {str(n): f"file {n}" for n in range(100)})
    local.backend.call(Upload(pin=False), [blob_of(b"file 7", "data")])
    Holding.objects.update(leased_until=0)
    call, freed = local.backend.call, []

    def collect_after_the_answer(operation, blobs=()):
        answer = call(operation, blobs)
        if isinstance(operation, FindMissing) and len(answer.missing) == 99 and not freed:
            freed.append(local.gc(ignore_leases=ignore_leases).objects)
        return answer

    monkeypatch.setattr(local.backend, "call", collect_after_the_answer)
    assert local.validate_closure(local.snapshot(work)).count == 101
    assert freed == [int(ignore_leases)]


@pytest.mark.parametrize("by", ["a new record", "a new root"])
def test_what_is_cited_between_marking_and_deleting_stays(local, monkeypatch, by):
    from sciencediscovery.maintenance import collection

    local.unpin(leaf := local.put("leaf"))
    local.unpin(orphan := local.put_record("K", 1, [leaf]))
    delete = collection._ProjectCollector._delete

    def cite_first(self, garbage):
        local.put_record("K", 2, [orphan]) if by == "a new record" else local.pin(orphan)
        delete(self, garbage)

    monkeypatch.setattr(collection._ProjectCollector, "_delete", cite_first)
    assert local.gc(ignore_leases=True).objects == 0
    assert local.validate_closure(orphan).count == 2


def test_collection_stops_at_a_kept_record_that_it_cannot_read(local, data_dir):
    local.unpin(leaf := local.put("leaf"))
    flip_byte(object_path(data_dir, root := local.put_record("K", 1, [leaf])))
    with refused("COLLECTION_INCOMPLETE", root.digest):
        local.gc(ignore_leases=True)
    assert (local.read(leaf), [item.digest for item in local.corruption_reports()]) == (b"leaf", [root.digest])
    local.unpin(root)
    assert (local.gc(ignore_leases=True).objects, local.corruption_reports()) == (2, [])


@pytest.mark.local_files
def test_only_dead_writers_leftovers_are_cleared(local, data_dir):
    local.put("a live writer")
    [live] = (data_dir / "versioning/staging").iterdir()
    blobs = "versioning/data/blobs/sha256"
    dead = {"versioning/staging/1.dead/0.tmp": "12345", f"{blobs}/old.tmp": "123"}
    kept = {
        f"{live}/slow.tmp": "x",
        f"{blobs}/fresh.tmp": "x",
        f"{blobs}/{'0' * 64}": "no row",
        "cas/sha256/ab/old.tmp": "x",
    }
    write_files(data_dir, dead | kept)
    for name in (dead | kept).keys() - {f"{blobs}/fresh.tmp"}:
        os.utime(data_dir / name, (0, 0))
    for dry_run in (True, False):
        freed = local.gc(dry_run=dry_run)
        assert (freed.temporary_files, freed.temporary_bytes) == (2, 8)
    assert {name for name in dead | kept if (data_dir / name).exists()} == set(kept)


WRITER = """
import pathlib, sys
import sciencediscovery as sd
from tests.support.helpers import chat_turn, write_files

name, work, turns = sys.argv[1], pathlib.Path(sys.argv[2]), int(sys.argv[3])
project, messages = sd.connect(), []
with project.start_run("writer", run_id=name, workspace=work) as run:
    for turn in range(turns):
        # Garbage that another writer is about to cite, or has just cited.
        project.unpin(project.put(f"common {turn + 1}", pool="data")) if name == "w0" else None
        write_files(work, {"common": f"common {turn}", f"own/{turn}": f"{name} {turn}"})
        chat_turn(run, messages, f"{name} {turn}")
        if turn % 5 == 1:
            with project.fork(name, turn, fork_id=f"{name}-{turn}") as fork:
                chat_turn(fork, list(messages), "a dead end")
            project.delete_run(fork.id)
"""


@pytest.mark.local_files
def test_eight_writers_lose_nothing_to_a_looping_collector_and_verify_stays_clean(
    local, orm, tmp_path, scale, small_batches
):
    from django.db import connection

    from tests.support.browsing import logged_in

    turns, client, freed = scale(7, 50), logged_in(), 0
    writers = [
        subprocess.Popen(
            [sys.executable, "-c", WRITER, f"w{n}", tmp_path / f"w{n}", str(turns)],
            env=environment(data_dir=local.data_dir),
        )
        for n in range(8)
    ]
    try:
        deadline = time.monotonic() + 900
        while any(writer.poll() is None for writer in writers) and time.monotonic() < deadline:
            freed += local.gc(ignore_leases=True).objects
            assert local.verify(everything=True).damaged == []
            assert client.get("/admin/maintenance/storage/").status_code == 200
    finally:
        for writer in writers:
            writer.kill()
    assert [writer.wait() for writer in writers] == [0] * 8
    assert freed
    for n in range(8):
        assert [turn.said for turn in local.log(f"w{n}")] == [f"w{n} {turn}" for turn in range(turns)]
        local.validate_closure(f"w{n}")
    assert local.corruption_reports(closed=True) == []
    with connection.cursor() as cursor:
        modes = [cursor.execute(f"PRAGMA {name}").fetchone()[0] for name in ("journal_mode", "synchronous")]
    assert (*modes, connection.transaction_mode) == ("wal", 2, "IMMEDIATE")


def test_any_order_of_put_commit_delete_collect_and_verify_keeps_just_what_is_rooted(
    local, data_dir, scale, small_batches
):
    projects = [local, new_project(local, "other")]
    sides, contents = st.integers(0, 1), st.sampled_from([b"a", b"b", b"c"])

    class Store(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.pins, self.runs = set(), {}

        @rule(side=sides, content=contents, wrap=st.booleans())
        def put(self, side, content, wrap):
            self.pins.add((side, ref := projects[side].put(content)))
            if wrap:
                self.pins.add((side, projects[side].put_record("Wrapper", 1, [ref])))

        @precondition(lambda self: self.pins)
        @rule(data=st.data())
        def unpin(self, data):
            self.pins.remove(pin := data.draw(st.sampled_from(sorted(self.pins, key=str))))
            projects[pin[0]].unpin(pin[1])

        @rule(side=sides)
        def start(self, side):
            self.runs[side, projects[side].start_run("a")] = []

        @precondition(lambda self: self.runs)
        @rule(index=st.integers(0, 9), content=contents, fork=st.booleans())
        def commit(self, index, content, fork):
            (side, run), said = list(self.runs.items())[index % len(self.runs)]
            chat_turn(run, [], content.decode())
            said.append(content.decode())
            if fork:
                turn = index % len(said)
                self.runs[side, projects[side].fork(run.id, turn)] = said[: turn + 1]

        @precondition(lambda self: self.runs)
        @rule(index=st.integers(0, 9))
        def delete(self, index):
            side, run = list(self.runs)[index % len(self.runs)]
            projects[side].delete_run(run.id)
            del self.runs[side, run]

        @rule(ignore_leases=st.booleans())
        def collect(self, ignore_leases):
            from versioning.records import closures

            planned = local.gc(dry_run=True, ignore_leases=ignore_leases)
            assert local.gc(ignore_leases=ignore_leases).bytes == planned.bytes
            needed = {
                object_path(data_dir, blob.ref)
                for side, project in enumerate(projects)
                for blob in closures.walk(
                    project.backend, [*project.roots(), *(ref for at, ref in self.pins if at == side)]
                )
            }
            assert needed == set(stored_files(data_dir)) or not ignore_leases

        @rule()
        def verify(self):
            assert local.verify(everything=True).damaged == []

        @invariant()
        def every_run_logs_its_turns(self):
            for (side, run), said in self.runs.items():
                assert [turn.said for turn in projects[side].log(run.id)] == said

        def teardown(self):
            for side, run in self.runs:
                projects[side].delete_run(run.id)
            for side, ref in self.pins:
                projects[side].unpin(ref)
            local.gc(ignore_leases=True)
            assert stored_files(data_dir) == {}

    run_state_machine_as_test(Store, settings=settings(max_examples=scale(8, 80), stateful_step_count=25))
