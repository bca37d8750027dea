"""Which earlier copies a backup replaces, what it leaves in them, and what it asks of their disk."""

import errno
import fcntl
import os
import shutil
import signal
import stat
import subprocess
import sys
import tarfile

import pytest

import sciencediscovery as sd
from cas.bare import CasStore
from sciencediscovery.maintenance.backup import back_up
from sciencediscovery.maintenance.backup.stand_in import must_stay_unchanged
from tests.support.databases import contents, database_of, query
from tests.support.harness import ROOT, Cli, environment
from tests.support.helpers import chat_turn, flip_byte, object_path, refused, stored_files

pytestmark = pytest.mark.local_files


def record(project, name, said="ok"):
    with project.start_run("a", run_id=name) as run:
        chat_turn(run, [], said)


def clone(project, folder):
    project.backend.store.close()
    return sd.connect(shutil.copytree(project.data_dir, folder))


def record_and_delete_more(project):
    for name in ("gone", "gone too"):
        record(project, name.replace(" ", "-"))
        project.delete_run(name.replace(" ", "-"))
    project.gc(ignore_leases=True)


@pytest.mark.parametrize(
    ("in_backup", "in_other"),
    [
        (lambda project: record(project, "new"), lambda project: None),
        (lambda project: project.put("new"), lambda project: None),
        (lambda project: project.delete_run("shared"), lambda project: None),
        (lambda project: record(project, "new"), lambda project: record(project, "new", "otherwise")),
        (lambda project: project.put("new"), lambda project: [project.put(text) for text in "abc"]),
        (lambda project: record(project, "new"), record_and_delete_more),
    ],
    ids=["older", "lacks a file", "lacks a deletion", "same run id", "other files", "went further and deleted"],
)
def test_an_older_or_diverged_copy_does_not_replace_a_backup(local, tmp_path, in_backup, in_other):
    record(local, "shared")
    other = clone(local, tmp_path / "other")
    in_backup(local)
    in_other(other)
    back_up(local.data_dir, tmp_path / "copy")
    before = contents(tmp_path / "copy")
    with refused("BACKUP_IS_NEWER", "back up to a new folder"):
        back_up(other.data_dir, tmp_path / "copy")
    assert contents(tmp_path / "copy") == before


def test_a_restored_store_goes_on_backing_up_and_deletions_are_backed_up(local, tmp_path):
    record(local, "first")
    record(local, "second")
    back_up(local.data_dir, tmp_path / "copy")
    Cli(data_dir=tmp_path / "copy")("backup", tmp_path / "restored")
    restored = sd.connect(tmp_path / "restored")
    record(restored, "third")
    for delete, left in [
        (lambda: restored.delete_run("first"), {"second", "third"}),
        (lambda: restored.delete_project("default"), set()),
    ]:
        delete()
        restored.gc(ignore_leases=True)
        assert back_up(restored.data_dir, tmp_path / "copy").removed
        assert {name for (name,) in query(tmp_path / "copy", "SELECT name FROM versioning_run")} == left


@pytest.fixture
def old_backup(tmp_path):
    """As 0.1.0 left one: the store's own files, and a marker with one number."""
    with tarfile.open(ROOT / "tests/released/0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path / "old", filter="data")
    folder = tmp_path / "old/store"
    counter = "SELECT total(seq) FROM sqlite_sequence WHERE name IN ('cas_holding', 'versioning_refentry')"
    (folder / "backup.json").write_text(f'{{"reached": {query(folder, counter)[0][0]}}}')
    return folder


def test_a_backup_of_the_first_release_is_updated_and_protected(old_backup, tmp_path):
    ahead, behind = (shutil.copytree(old_backup, tmp_path / name) for name in ("ahead", "behind"))
    query(behind, "UPDATE versioning_run SET turns = 5 WHERE name = 'main'")
    with refused("BACKUP_IS_NEWER", "turns of run main"):
        back_up(behind, old_backup)
    record(sd.connect(ahead), "new")
    Cli(data_dir=old_backup)("user", "create", "visitor", "--admin")  # As `serve` does, for a look at the backup.
    back_up(ahead, old_backup)
    assert sd.connect(old_backup).get_run("new").turns == 1


def test_verifying_or_restoring_a_backup_neither_migrates_nor_changes_it(old_backup, tmp_path):
    flip_byte(next(path for path in stored_files(old_backup) if "/data/" in str(path)))
    before, cli = contents(old_backup), Cli(data_dir=old_backup)
    found = cli.json("verify", status=1)
    assert (found["checked"] > 100, found["faults"]) == (True, 1)
    assert len(cli.json("backup", tmp_path / "restored", status=1)["damaged"]) == 1
    assert contents(old_backup) == before


def test_a_backup_that_has_become_a_store_is_verified_as_one(old_backup):
    assert must_stay_unchanged(old_backup)
    record(sd.connect(old_backup), "new")
    assert not must_stay_unchanged(old_backup)


def test_a_disk_without_links_or_directory_locks_and_syncs_takes_a_backup(local, tmp_path, monkeypatch):
    copy = tmp_path / "share/copy"

    def refuse_on_share(module, name, code, is_refused):
        def call(first, *rest, real=getattr(module, name)):  # noqa: B008
            path = os.readlink(f"/proc/self/fd/{first}") if isinstance(first, int) else str(first)
            if path.startswith(str(copy.parent)) and is_refused(first, *rest):
                raise OSError(code, os.strerror(code))
            return real(first, *rest)

        monkeypatch.setattr(module, name, call)

    def is_exclusive_and_read_only(fd, operation):
        return operation & fcntl.LOCK_EX and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY

    refuse_on_share(fcntl, "flock", errno.EBADF, is_exclusive_and_read_only)
    refuse_on_share(os, "link", errno.EPERM, lambda *_paths: True)
    refuse_on_share(os, "fsync", errno.EINVAL, lambda fd: stat.S_ISDIR(os.fstat(fd).st_mode))
    for name in ("first", "second"):
        record(local, name)
        back_up(local.data_dir, copy)
    assert database_of(copy).read_bytes()[18:20] == b"\x01\x01"  # These bytes are 2 with a write-ahead log.
    assert not list(copy.glob("versioning/refs.sqlite-*"))
    back_up(copy, tmp_path / "restored")
    assert len(sd.connect(tmp_path / "restored").runs()) == 2


_KILLED_AT_A_RENAME = """
import itertools, os, pathlib, signal, sys
from sciencediscovery.maintenance.backup import back_up
def replace(old, new, real=os.replace):
    if sys.argv[3] == "before" and str(new).endswith(sys.argv[4]): os.kill(os.getpid(), signal.SIGKILL)
    real(old, new)
    if str(new).endswith(sys.argv[4]): os.kill(os.getpid(), signal.SIGKILL)
os.replace = replace
back_up(pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2]))
"""


@pytest.mark.parametrize(
    ("moment", "left"),
    [("after ", "old"), ("before backup.json", "old"), ("before refs.sqlite", "old"), ("after refs.sqlite", "new")],
)
def test_a_killed_backup_leaves_a_whole_copy_and_the_next_one_works(local, tmp_path, moment, left):
    record(local, "old")
    back_up(local.data_dir, copy := tmp_path / "copy")
    local.delete_run("old")
    local.gc(ignore_leases=True)
    record(local, "new")
    command = [sys.executable, "-c", _KILLED_AT_A_RENAME, local.data_dir, copy, *moment.split(" ")]
    assert subprocess.run(command, env=environment(), check=False).returncode == -signal.SIGKILL
    restored = sd.connect(shutil.copytree(copy, tmp_path / "restored"))
    assert ([run.id for run in restored.runs()], restored.verify(everything=True).faults) == ([left], 0)
    back_up(local.data_dir, copy)
    assert {path.name for path in stored_files(copy)} == {path.name for path in stored_files(local.data_dir)}
    assert not os.listdir(copy / "versioning/staging")


@pytest.mark.parametrize("is_open", [False, True])
def test_the_database_of_a_backup_has_no_text_of_a_deleted_run(local, tmp_path, is_open):
    word = b"zymurgist"
    record(local, "private", f"{word.decode()} " * 5)
    assert local.search(word.decode())
    back_up(local.data_dir, copy := tmp_path / "copy")
    assert word in database_of(copy).read_bytes()
    browsing = sd.connect(copy)
    assert not is_open or browsing.runs()
    local.delete_run("private")
    query(local.data_dir, f"CREATE TABLE freed AS SELECT '{word.decode() * 2_000}'")
    local.backend.run(lambda _caller: _drop_without_erasing("freed"))
    for folder in (copy, tmp_path / "new"):
        back_up(local.data_dir, folder)
        assert word not in subprocess.check_output(["cat", *folder.glob("versioning/refs.sqlite*")])


def _drop_without_erasing(table):
    from cas.db import sql

    sql.query("PRAGMA secure_delete=OFF")
    sql.query(f"DROP TABLE {table}")


def test_what_the_store_has_lost_stays_readable_in_the_backup(local, tmp_path):
    quarantined, missing, lost_twice = (local.put(text) for text in ("quarantined", "missing", "lost twice"))
    bare = CasStore(local.data_dir).put("no row")
    back_up(local.data_dir, copy := tmp_path / "copy")
    flip_byte(object_path(local.data_dir, quarantined))
    local.quarantine(quarantined.digest)
    for ref in (missing, lost_twice):
        object_path(local.data_dir, ref).unlink()
    flip_byte(object_path(copy, lost_twice))
    (local.data_dir / "versioning/agent-state/blobs/sha256" / bare.hash).unlink()
    for _ in range(2):
        kept = {lost.digest: lost.copy_kept for lost in back_up(local.data_dir, copy).damaged}
    assert kept == {quarantined.digest: True, missing.digest: True, lost_twice.digest: False}
    assert CasStore(copy).read(bare.hash) == b"no row"
    restored = sd.connect(copy)
    assert (restored.read(quarantined), restored.read(missing)) == (b"quarantined", b"missing")
    assert restored.corruption_reports() == []
