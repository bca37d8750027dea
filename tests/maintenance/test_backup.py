import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import sciencediscovery as sd
from cas.blobs import CHUNK
from tests.support.harness import Cli, Server
from tests.support.helpers import chat_turn, flip_byte, object_path, refused, stored_files, write_files


def back_up(data_dir, destination, **options):
    from sciencediscovery.maintenance import backup

    return backup.back_up(data_dir, destination, **options)


def check_whole(project):
    for root in project.roots():
        project.validate_closure(root)


def test_the_copy_serves_as_it_is_and_shares_no_file(local, data_dir, cli, work, tmp_path):
    with local.start_run("a", workspace=write_files(work, {"big": os.urandom(2 * CHUNK)})) as run:
        chat_turn(run, [], "kept")
    token = cli.json("token", "create", "--project", "default", "--role", "reader")["token"]
    report = cli.json("backup", tmp_path / "copy")
    assert report["copied"] == report["objects"] == len(stored_files(data_dir))
    assert {path.stat().st_nlink for path in stored_files(tmp_path / "copy")} == {1}
    assert (tmp_path / "copy/versioning/refs.sqlite").stat().st_mode & 0o777 == 0o600
    with Server(tmp_path / "copy", "--workers", "1") as server:
        copy = sd.connect(server.url, token=token)
        assert copy.log(run.id)[0].said == "kept"
        assert copy.validate_closure(run.id) == local.validate_closure(run.id)


def test_a_second_backup_copies_only_what_is_new(local, data_dir, tmp_path):
    local.put(b"old")
    back_up(data_dir, tmp_path / "copy")
    assert sd.connect(tmp_path / "copy").runs() == []
    new = local.put(b"newer")
    report = back_up(data_dir, tmp_path / "copy")
    assert (report.objects, report.copied, report.bytes) == (2, 1, 5)
    assert sd.connect(tmp_path / "copy").read(new) == b"newer"


@pytest.mark.parametrize("size", [10, 2 * CHUNK])
@pytest.mark.parametrize("harm", [flip_byte, os.unlink, lambda path: os.truncate(path, 3)])
def test_damage_never_replaces_a_good_copy_and_is_never_copied(local, data_dir, tmp_path, size, harm):
    early = local.put(content := os.urandom(size))
    back_up(data_dir, tmp_path / "copy")
    late, intact = local.put(os.urandom(size)), local.put(os.urandom(size))
    for ref in (early, late):
        harm(object_path(data_dir, ref))
    report = back_up(data_dir, tmp_path / "copy")
    assert [lost.digest for lost in report.damaged if not lost.copy_kept] == [late.digest]
    assert object_path(tmp_path / "copy", early).read_bytes() == content
    assert not object_path(tmp_path / "copy", late).exists()
    assert sd.connect(tmp_path / "copy").has(intact)


def test_a_truncated_copy_is_made_again(local, data_dir, tmp_path):
    ref = local.put(b"whole")
    back_up(data_dir, tmp_path / "copy")
    os.truncate(object_path(tmp_path / "copy", ref), 2)
    assert back_up(data_dir, tmp_path / "copy").copied == 1
    assert object_path(tmp_path / "copy", ref).read_bytes() == b"whole"


def test_an_interrupted_backup_leaves_the_one_before(local, data_dir, tmp_path):
    with local.start_run("a") as run:
        chat_turn(run, messages := [])
        back_up(data_dir, tmp_path / "copy")
        chat_turn(run, messages)

    def interrupt(_text):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        back_up(data_dir, tmp_path / "copy", progress=interrupt)
    copy = sd.connect(tmp_path / "copy")
    assert copy.get_run(run.id).turns == 1
    check_whole(copy)
    back_up(data_dir, tmp_path / "copy")
    assert copy.get_run(run.id).turns == 2


def test_a_backup_overwrites_nothing_but_an_unused_backup_of_the_same_store(local, data_dir, tmp_path):
    local.put(b"x")
    with refused("INVALID_DESTINATION"):
        back_up(data_dir, data_dir / "inside")
    with refused("DESTINATION_NOT_EMPTY"):
        back_up(data_dir, write_files(tmp_path / "home", {"thesis.tex": "mine"}))
    assert os.listdir(tmp_path / "home") == ["thesis.tex"]

    back_up(data_dir, tmp_path / "copy")
    with refused("DESTINATION_NOT_EMPTY"):
        back_up(tmp_path / "copy", data_dir)
    Cli(data_dir=tmp_path / "other")("put", __file__)
    with refused("STORE_MISMATCH"):
        back_up(tmp_path / "other", tmp_path / "copy")
    own = sd.connect(tmp_path / "copy").put(b"recorded after a failover")
    with refused("BACKUP_IN_USE"):
        back_up(data_dir, tmp_path / "copy")
    assert sd.connect(tmp_path / "copy").has(own)


def test_every_backup_is_whole_while_runners_write_and_the_collector_runs(data_dir, work, tmp_path, scale):
    stop = threading.Event()

    def record(project):
        with project.start_run("a", workspace=work, run_id="busy") as run:
            messages = []
            while not stop.is_set() and run.turns < 2_000:
                write_files(work, {"f": os.urandom(100)})
                chat_turn(run, messages)

    def collect(project):
        freed = 0
        while not (stop.wait(0.01) and freed):
            project.unpin(project.put(os.urandom(100)))
            freed += project.gc(ignore_leases=True).objects

    with Server(data_dir, "--workers", "1") as server, ThreadPoolExecutor() as threads:
        project = server.connect()
        busy = [threads.submit(record, project), threads.submit(collect, sd.connect(data_dir))]
        try:
            for _ in range(scale(4, 30)):
                acknowledged = sum(run.turns for run in project.runs())
                assert not back_up(data_dir, tmp_path / "copy").damaged
                copy = sd.connect(tmp_path / "copy")
                assert sum(run.turns for run in copy.runs()) >= acknowledged
                for run in copy.runs():
                    copy.validate_closure(run.id)
        finally:
            stop.set()
        for future in busy:
            future.result()


def test_what_was_collected_leaves_the_copy_and_what_was_quarantined_stays(local, data_dir, tmp_path):
    garbage, harmed = local.put(b"garbage"), local.put(b"precious")
    back_up(data_dir, tmp_path / "copy")
    local.unpin(garbage)
    local.gc(ignore_leases=True)
    flip_byte(object_path(data_dir, harmed))
    local.verify()
    local.quarantine(harmed.digest)
    report = back_up(data_dir, tmp_path / "copy")
    assert (report.removed, [(lost.digest, lost.copy_kept) for lost in report.damaged]) == (1, [(harmed.digest, True)])
    assert [path.read_bytes() for path in stored_files(tmp_path / "copy")] == [b"precious"]
