"""What a default collection frees and erases after a deletion, and when it runs."""

import sqlite3
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from cas.blobs import blob_of
from sciencediscovery.langgraph import Checkpointer
from sciencediscovery.protocol.objects import FindMissing, Upload
from tests.released.story import THREAD, graph
from tests.support.harness import Server
from tests.support.helpers import chat_turn, flip_byte, object_path, refused, stored_files, write_files

SECRET = "zqxjpatient"


def record(project, work, text, turns=3, **options):
    write_files(work, {f"folder/{text}.csv": f"{text} in a file"})
    with project.start_run("a", workspace=work, **options) as run:
        messages = [{"role": "user", "content": f"{text} asks"}]
        for number in range(turns):
            chat_turn(run, messages, f"{text}{number} says", result=f"{text} " * 300)
    return run.id


def files_with_the_secret(data_dir):
    return [path.name for path in data_dir.rglob("*") if path.is_file() and SECRET.encode() in read_elsewhere(path)]


def read_elsewhere(path):
    """Closing one of SQLite's files in this process would drop its locks."""
    return subprocess.check_output(["cat", path]) if "sqlite" in path.name else path.read_bytes()


def test_a_deletion_ends_its_own_leases_and_spares_an_upload_that_awaits_its_commit(
    local, cli, data_dir, work, monkeypatch
):
    monkeypatch.setattr("sciencediscovery.maintenance.collection.BATCH", 7)
    local.backend.call(Upload(pin=False), [waiting := blob_of(b"sent before the run", "data")])
    run = record(local, work, SECRET)
    local.evaluate(run, "accuracy", score=1)
    local.delete_run(run)
    freed = local.gc()
    assert (list(stored_files(data_dir)), freed.leased) == ([object_path(data_dir, waiting.ref)], 1)
    assert freed.leased_until > datetime.now(UTC)
    assert f"A collection after {freed.leased_until:%F %T} UTC frees them" in cli("gc").stdout


def test_deleting_a_session_or_a_thread_frees_all_of_it(local, data_dir, work):
    with local.start_run("a", workspace=work, session="s") as run, run.turn({"messages": []}) as turn:
        turn.model_result("done")
        turn.execute("echo 1 > out", echo=False)
    graph(saver := Checkpointer(local)).invoke({"notes": [SECRET]}, THREAD)
    local.delete_session("s")
    saver.delete_thread("thread")
    assert (local.gc().leased, stored_files(data_dir)) == (0, {})


def test_what_is_sent_again_after_a_deletion_is_leased_anew(local, orm, work):
    from django.db.models import F

    from cas.models import Holding

    local.delete_run(record(local, work, SECRET))
    Holding.objects.filter(leased_until__lt=0).update(leased_until=F("leased_until") + 60)  # A minute earlier.
    local.backend.call(Upload(pin=False), [again := blob_of(f"{SECRET} in a file".encode(), "data")])
    Holding.objects.filter(leased_until__gt=0).exclude(object__digest=again.ref.digest).update(
        leased_until=F("leased_until") - 60
    )
    assert local.gc().leased == 1
    assert local.has(again.ref)


def test_what_a_client_is_told_exists_after_a_deletion_is_leased_anew(local, work, monkeypatch):
    local.delete_run(record(local, work, SECRET))
    shared, later = blob_of(f"{SECRET} in a file".encode(), "data").ref, time.time() + 5
    monkeypatch.setattr("cas.holdings.time", SimpleNamespace(time=lambda: later))
    assert local.backend.call(FindMissing([shared])).missing == []
    assert local.gc().leased == 1
    assert local.has(shared)


@pytest.mark.parametrize("is_quarantined", [False, True])
def test_a_damaged_run_that_is_deleted_is_collected_and_its_reports_close(local, data_dir, work, is_quarantined):
    from versioning.records import closures

    run = record(local, work, SECRET)
    refs = [blob.ref for blob in closures.walk(local.backend, [local.get_run(run).head])]
    for ref in refs[::3]:
        flip_byte(object_path(data_dir, ref))
    damaged = local.verify().damaged
    if is_quarantined:
        local.quarantine(damaged[0].digest)
    local.delete_run(run)
    freed = local.gc()
    assert (stored_files(data_dir), local.corruption_reports(), freed.leased) == ({}, [], 0)
    assert ["yours to delete" in sentence for sentence in freed.kept] == [True] * is_quarantined


@pytest.mark.local_files
@pytest.mark.parametrize("secure_delete", ["ON", "OFF"])
def test_no_file_has_the_text_of_a_run_that_was_deleted_and_collected(
    local, orm, data_dir, work, tmp_path, secure_delete
):
    """With OFF, the rows are deleted as an earlier release may have deleted them."""
    from cas.db import sql

    record(local, tmp_path / "other", "kept")
    run = record(local, work, SECRET, turns=12)
    assert local.search(SECRET)
    flip_byte(object_path(data_dir, blob_of(f"{SECRET} in a file".encode(), "data").ref))
    assert local.verify().damaged[0].paths == [f"folder/{SECRET}.csv"]
    local.backend.store.run(lambda: sql.query(f"PRAGMA secure_delete={secure_delete}"))
    local.delete_run(run)
    assert files_with_the_secret(data_dir)
    freed = local.gc()
    assert (files_with_the_secret(data_dir), freed.erased, freed.kept) == ([], True, [])
    assert local.search("kept")


@pytest.mark.local_files
def test_collection_says_when_text_may_remain_and_erases_it_later(local, orm, data_dir, work, monkeypatch):
    from sciencediscovery.maintenance import erasure, job_runner

    monkeypatch.setattr(erasure, "_WAIT_FOR_READERS_MS", 10)
    monkeypatch.setattr(erasure, "LARGEST_SCHEDULED_REWRITE", 0)
    local.delete_run(record(local, work, SECRET))
    job_runner.schedule_collection(timedelta(0))
    with monkeypatch.context() as patch:
        patch.setattr(erasure.fulltext, "compact", lambda: pytest.fail("Writers would wait for the index's rewrite."))
        assert "too large" in local.wait_for_job(local.jobs()[0].id).result["kept"][0]
    with closing(sqlite3.connect(data_dir / "versioning/refs.sqlite")) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM cas_project").fetchall()
        assert "another long read" in local.gc().kept[0]
    assert (local.gc().kept, files_with_the_secret(data_dir)) == ([], [])
    monkeypatch.setattr(erasure, "_rewrite", lambda **_options: pytest.fail("Nothing has been deleted since."))
    assert local.gc().erased


@pytest.mark.local_files
def test_the_files_that_a_killed_collector_left_go_with_the_next_collection(local, data_dir, work, monkeypatch):
    local.delete_run(record(local, work, SECRET))
    with monkeypatch.context() as patch, refused("INTERNAL_ERROR"):
        patch.setattr("cas.local.store.LocalStore.remove", lambda *_arguments: 1 / 0)
        local.gc()
    again = local.put(f"{SECRET} in a file", pool="data")
    local.gc()
    assert list(stored_files(data_dir)) == [object_path(data_dir, again)]


def test_workers_share_one_scheduled_collection_for_each_interval(local, orm):
    from cas.models import Project
    from sciencediscovery.maintenance import job_runner, last_verify

    def ask(kind):
        schedule = job_runner.schedule_collection if kind == "gc" else last_verify.schedule
        local.backend.store.run(lambda: schedule(timedelta(days=1)))

    ask("gc")
    assert local.jobs() == []
    Project.objects.update(created_at=datetime(2020, 1, 1, tzinfo=UTC))
    with ThreadPoolExecutor(6) as workers:
        list(workers.map(ask, ["gc", "verify"] * 6))
    assert sorted(local.wait_for_job(job.id).kind for job in local.jobs()) == ["gc", "verify"]
    ask("gc")
    assert len(local.jobs()) == 2


@pytest.mark.local_files
def test_no_collection_is_scheduled_while_work_of_the_original_system_awaits_adoption(local, orm, data_dir):
    from cas.db import sql
    from sciencediscovery.maintenance import job_runner

    sql.query("CREATE TABLE history_refs AS SELECT 7 AS id")
    job_runner.schedule_collection(timedelta(0))
    assert local.jobs() == []
    (data_dir / "versioning/adopted-up-to").write_text("7")
    job_runner.schedule_collection(timedelta(0))
    assert len(local.jobs()) == 1


def test_a_server_collects_by_default(local, orm, data_dir, work):
    from cas.models import Project

    pinned = local.put("pinned")
    local.delete_run(record(local, work, SECRET))
    Project.objects.update(created_at=datetime.now(UTC) - timedelta(days=2))
    with Server(data_dir, "--workers=1") as server:
        server.wait_for("Leaving gc job")
    assert list(stored_files(data_dir)) == [object_path(data_dir, pinned)]
