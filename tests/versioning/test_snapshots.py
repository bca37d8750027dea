"""Workspace trees: snapshots, the lock, and restore."""

import os
import shutil
import subprocess
import sysconfig
import threading
import time
from pathlib import Path

import pytest

import sciencediscovery as sd
from sciencediscovery.recording.outbox import Outbox
from tests.support.harness import Cli
from tests.support.helpers import chat_turn, flip_byte, listing, object_path, refused, stored_files, write_files
from versioning.trees import scan
from versioning.trees.nodes import EMPTY_TREE, encode_name


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.fixture
def settled(monkeypatch):
    """`trust_stat` without the two-second wait."""
    monkeypatch.setattr(scan, "_SETTLED_NS", 20_000_000)
    return lambda: time.sleep(0.05)


def test_installed_packages_come_back_identical(project, tmp_path, scale):
    packages = Path(sysconfig.get_path("purelib"), scale("django", ""))
    # A copy, since Python may write bytecode into the original at any moment.
    source = shutil.copytree(packages, tmp_path / "packages", symlinks=True)
    project.restore(project.snapshot(source), tmp_path / "back")
    assert listing(tmp_path / "back") == listing(source)


def test_only_file_bytes_go_to_the_data_pool(local, work):
    write_files(work, {"a.txt": "file bytes"})
    with local.start_run(agent="a", workspace=work) as run:
        chat_turn(run, [], said="s" * 999, result="r" * 999)
    assert [path.read_text() for path in (local.data_dir / "versioning/data/blobs/sha256").iterdir()] == ["file bytes"]


def test_a_fifo_publishes_nothing(project, store_dir, work):
    write_files(work, {"a.txt": os.urandom(9)})
    os.mkfifo(work / "pipe")
    before = stored_files(store_dir)
    with refused("SPECIAL_FILE", "pipe"):
        project.snapshot(work)
    assert (stored_files(store_dir), project.refs()) == (before, {})
    assert project.snapshot(work, exclude=["pipe"])


def test_a_file_that_is_written_during_the_scan_publishes_nothing(project, store_dir, work):
    write_files(work, {"a.txt": os.urandom(9), "log": bytes(100 << 20)})
    before, started, stop = stored_files(store_dir), threading.Event(), threading.Event()

    def keep_writing():
        with open(work / "log", "ab", buffering=0) as log:
            while not stop.wait(0.001):
                log.write(b"x")
                started.set()

    writer = threading.Thread(target=keep_writing)
    writer.start()
    started.wait()
    try:
        with refused("FILE_CHANGED", "log"):
            project.snapshot(work)
    finally:
        stop.set()
        writer.join()
    assert (stored_files(store_dir), project.refs()) == (before, {})


@pytest.mark.parametrize(
    "change", [lambda path: path.write_bytes(b"otherwise"), lambda path: path.write_bytes(b""), Path.unlink]
)
def test_a_file_that_changes_between_scan_and_upload_publishes_nothing(project, store_dir, work, monkeypatch, change):
    write_files(work, {"a.txt": os.urandom(9)})
    before, send = stored_files(store_dir), Outbox.send

    def send_late(*arguments):
        change(work / "a.txt")
        return send(*arguments)

    monkeypatch.setattr(Outbox, "send", send_late)
    with refused("FILE_CHANGED", "a.txt"):
        project.snapshot(work)
    assert stored_files(store_dir) == before


def test_a_snapshot_waits_for_a_writer_in_another_process(local, work, tmp_path):
    script = "echo locked; printf half > out; sleep 0.4; printf ' and half' >> out"
    with subprocess.Popen(["flock", "--shared", work, "sh", "-c", script], cwd=work, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        local.restore(local.snapshot(work), tmp_path / "back")
    assert (tmp_path / "back/out").read_text() == "half and half"


def test_a_turn_waits_for_a_tool_that_holds_the_lock(local, work):
    holding = threading.Event()

    def slow_tool():
        with run.workspace_lock():
            holding.set()
            time.sleep(0.2)
            (work / "late").write_text("x")
            turn.tool_result({"id": "1", "name": "slow"}, "done")

    with local.start_run(agent="a", workspace=work) as run, run.turn([]) as turn:
        threading.Thread(target=slow_tool).start()
        holding.wait()
    assert [(row.files_added, row.tools) for row in local.log(run.id)] == [(1, ["slow"])]


def test_the_holder_of_the_lock_may_snapshot(local, work):
    with sd.workspace_lock(work):
        assert local.snapshot(work) == EMPTY_TREE.ref


@pytest.mark.parametrize("trust_stat", [False, True])
def test_an_edit_that_keeps_size_and_mtime_makes_a_new_tree(local, work, settled, trust_stat):
    path = write_files(work, {"a": "one"}) / "a"
    settled()
    first, times = local.snapshot(work, trust_stat=trust_stat), path.stat()
    path.write_text("two")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert local.snapshot(work, trust_stat=trust_stat) != first


def test_a_long_trusting_run_sees_every_kind_of_change(local, work, settled):
    write_files(work, {f"{folder}/{number}": "old" for folder in ("a", "b/c") for number in range(70)})
    changes = [
        lambda: (work / "b/c/69").write_text("new"),
        lambda: (work / "a/3").chmod(0o755),
        lambda: (work / "a/4").rename(work / "a/four"),
        lambda: (work / "a/link").symlink_to("5"),
        (work / "b/c/0").unlink,
        (work / "b/c/deeper").mkdir,
    ]
    with local.start_run(agent="a", workspace=work, trust_stat=True) as run:
        for change in changes:
            settled()
            chat_turn(run, []), chat_turn(run, [])
            change()
            assert local.read_turn(run.id, chat_turn(run, []).index).workspace == local.snapshot(work)


def test_trust_stat_and_exclude_spare_a_dataset_and_the_turn_says_so(local, work, settled, scale):
    size = scale(16 << 20, 1 << 30)
    write_files(work, {".venv/lib/big": bytes(size // 4), "dataset.bin": bytes(size)})
    settled()
    with local.start_run(agent="a", workspace=work, exclude=[".venv/"], trust_stat=True) as run:
        start = bytes_read()
        for _ in range(20):
            chat_turn(run, [])
        assert bytes_read() - start < size // 4
    notes = {note.fidelity: note.detail for note in local.read_turn(run.id, 19).fidelity}
    assert ".venv" in notes["excluded"]
    assert notes["trusted-stat"].endswith(": 1.")


def test_every_file_is_hashed_by_default(local, work, settled):
    write_files(work, {"dataset.bin": bytes(4 << 20)})
    settled()
    with local.start_run(agent="a", workspace=work) as run:
        start = bytes_read()
        chat_turn(run, [])
        assert bytes_read() - start >= 8 << 20


def test_a_store_inside_the_workspace_is_refused_before_any_write(work, tmp_path):
    (tmp_path / "link").symlink_to(work)
    for store in (work, work / "deep/store", tmp_path / "link/store"):
        for act in (lambda project: project.snapshot(work), lambda project: project.start_run("a", workspace=work)):
            with refused("STORE_INSIDE_WORKSPACE"):
                act(sd.connect(store))
    assert "STORE_INSIDE_WORKSPACE" in Cli(data_dir="store")("snapshot", ".", cwd=work, status=1).stderr
    assert not list(work.iterdir())


def test_a_servers_store_inside_the_workspace_is_refused_too(server, remote, work):
    write_files(work, {"data/versioning/store-id": (server.data_dir / "versioning/store-id").read_bytes()})
    with refused("STORE_INSIDE_WORKSPACE"):
        remote.start_run("a", workspace=work)
    assert remote.runs() == []


def test_a_symlinked_root_is_refused(local, work, tmp_path):
    (tmp_path / "link").symlink_to(work)
    with refused("INVALID_WORKSPACE", str(work)):
        local.snapshot(tmp_path / "link")


def test_a_very_deep_tree_comes_back(local, work, tmp_path):
    write_files(work, {"d/" * 600 + "leaf": "x"})
    local.restore(local.snapshot(work), tmp_path / "back")
    assert (tmp_path / "back" / ("d/" * 600) / "leaf").read_text() == "x"
    subprocess.run(["rm", "-r", work, tmp_path / "back"], check=True)  # Too deep for pytest's own cleanup.


@pytest.mark.parametrize("present", [{"sub/mine.txt": "unrecorded"}, {"sub/a.txt": "edited"}])
def test_restore_refuses_a_folder_with_other_files_and_deletes_nothing(project, work, tmp_path, present):
    tree = project.snapshot(write_files(work, {"sub/a.txt": "a", "b.txt": "b"}))
    before = listing(write_files(tmp_path / "back", present))
    with refused("DESTINATION_NOT_EMPTY", next(iter(present))):
        project.restore(tree, tmp_path / "back")
    assert listing(tmp_path / "back") == before


def test_restore_completes_a_folder_that_matches_so_far(project, work, tmp_path):
    tree = project.snapshot(write_files(work, {"sub/a.txt": "a", "b.txt": "b"}))
    project.restore(tree, write_files(tmp_path / "back", {"sub/a.txt": "a"}))
    assert listing(tmp_path / "back") == listing(work)


def test_a_restore_that_meets_damage_leaves_nothing(project, store_dir, work, tmp_path):
    tree = project.snapshot(write_files(work, {"a": "fine", "z/b": (content := os.urandom(9))}))
    flip_byte(object_path(store_dir, project.put(content, pool="data")))
    with refused("OBJECT_DAMAGED"):
        project.restore(tree, tmp_path / "back")
    assert not (tmp_path / "back").exists()


@pytest.mark.parametrize("names", [[b".."], [b"."], [b"a/b"], [b"a\0"], [b""], [b"a", b"a"], [b"b", b"a"]], ids=repr)
def test_a_tree_with_unsafe_names_is_not_restored(local, tmp_path, names):
    local.put_record("WorkspaceTree", {"entries": []})
    tree = local.put_record(
        "WorkspaceTree",
        {"entries": [{"type": "directory", "name": encode_name(name), "tree": EMPTY_TREE.ref} for name in names]},
    )
    with refused("INVALID_TREE"):
        local.restore(tree, tmp_path / "back")
    assert not (tmp_path / "back").exists()


def test_a_small_tree_that_expands_without_bound_is_not_restored(local, tmp_path):
    tree = local.put_record("WorkspaceTree", {"entries": []})
    for _ in range(40):
        tree = local.put_record(
            "WorkspaceTree", {"entries": [{"type": "directory", "name": name, "tree": tree} for name in ("YQ", "Yg")]}
        )
    with refused("LIMIT_EXCEEDED"):
        local.restore(tree, tmp_path / "back")
