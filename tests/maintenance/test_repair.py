"""Repair restores damaged bytes from wherever a copy is, and gives no project anything."""

import os
import shutil
import socket
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile

import sciencediscovery as sd
from cas.blobs import CHUNK, Blob, blob_of
from sciencediscovery.protocol.maintenance import Repair
from tests.support.browsing import logged_in, text_of
from tests.support.harness import SHARED_STORES, Cli
from tests.support.helpers import chat_turn, flip_byte, listing, object_path, refused, stored_files, write_files


def unique(size=64):
    return uuid.uuid4().bytes + b"x" * size


def ref_of(content):
    return blob_of(content, "data").ref


def rights_in(store):
    """Every holding with its lease, every pin, and every object's row."""
    from cas.models import Holding, Object, Pin

    return store.run(
        lambda: (set(Holding.objects.values_list()), set(Pin.objects.values_list()), Object.objects.count())
    )


def record_run(project, work, files):
    with project.start_run("a", workspace=write_files(work, files)) as run:
        chat_turn(run, messages := [], result="A long result. " * 500)
        chat_turn(run, messages)
    return run


def lose_everything(local):
    from cas.models import Object
    from cas.references import make_ref

    rows = local.backend.store.run(lambda: list(Object.objects.values_list("pool", "digest", "size")))
    for number, row in enumerate(rows):
        path = object_path(local.data_dir, make_ref(*row))
        path.unlink() if number % 2 else path.write_bytes(b"garbage")
    return len(rows)


@pytest.mark.parametrize("harm", ["flipped", "cut", "missing", "quarantined"])
def test_an_operators_token_repairs_a_private_file_and_no_project_gains_anything(server, remote, work, harm):
    small, large = unique(), unique(2 * CHUNK)
    record_run(remote, work, {"small": small, "deep/large": large, "intact": unique()})
    operator, refs = server.connect(role="operator"), [ref_of(small), ref_of(large)]
    for ref in refs:
        path = object_path(server.data_dir, ref)
        {"cut": lambda path: path.write_bytes(b"x"), "missing": type(path).unlink}.get(harm, flip_byte)(path)
        if harm == "quarantined":
            operator.quarantine(ref.digest)
    assert remote.verify().faults == 2
    before = rights_in(server.store)

    done = operator.repair(work, verify=False)
    assert {(item.digest, item.source) for item in done.repaired} == {
        (refs[0].digest, str(work / "small")),
        (refs[1].digest, str(work / "deep/large")),
    }
    assert rights_in(server.store) == before
    assert remote.corruption_reports() == []
    assert [remote.read(ref) for ref in refs] == [small, large]
    with refused("OBJECT_NOT_FOUND"):
        server.connect("default", "reader").read(refs[0])
    assert operator.repair(work, verify=False).repaired == []


def test_a_projects_token_cannot_repair_or_ask_what_is_damaged(server, remote, work):
    ref = remote.put(content := unique())
    object_path(server.data_dir, ref).unlink()
    with refused("ROLE_REQUIRED", "operator"):
        remote.repair(write_files(work, {"copy": content}) / "copy")
    with refused("ROLE_REQUIRED"):
        remote.backend.call(Repair(), [blob_of(content)])
    assert not object_path(server.data_dir, ref).exists()


def test_a_named_file_repairs_both_pools_before_any_report_and_keeps_the_bad_bytes(local, data_dir, work):
    refs = [local.put(b"right", pool=pool) for pool in ("agent-state", "data")]
    for ref in refs:
        object_path(data_dir, ref).write_bytes(b"wrong")
    done = local.repair(write_files(work, {"any name": "right"}) / "any name")
    assert (sorted(item.pool for item in done.repaired), done.damaged) == (["agent-state", "data"], [])
    assert ([local.read(ref) for ref in refs], local.jobs()) == ([b"right", b"right"], [])
    moved = [entry.details["moved_to"] for entry in local.audit_log() if entry.action == "quarantine"]
    assert [local_or_bucket_bytes(data_dir, place) for place in moved] == [b"wrong", b"wrong"]


def local_or_bucket_bytes(data_dir, place):
    if data_dir not in SHARED_STORES:
        return (data_dir / place).read_bytes()
    bucket_file = object_path(data_dir, blob_of(b"right").ref)
    return type(bucket_file)(bucket_file.s3, place.split("/", 3)[3]).read_bytes()


@pytest.mark.parametrize("source", [pytest.param("backup", marks=pytest.mark.local_files), "export", "export.tar"])
def test_one_command_repairs_all_the_records_behind_the_one_that_a_read_met(cli, local, work, tmp_path, source):
    run = record_run(local, work, {"a/b/c": unique(), "empty": b"", "large": unique(2 * CHUNK)})
    local.gc(ignore_leases=True)
    (copies := tmp_path / "copies").mkdir()
    cli("backup", copies / source) if source == "backup" else local.export_run(run.id, copies / source)
    count = lose_everything(local)
    with pytest.raises(sd.Error):
        local.restore(run.id, tmp_path / "fails")
    assert len(local.corruption_reports()) < count

    done = cli.json("repair", copies if source == "export" else copies / source)
    assert (len(done["repaired"]), done["damaged"], done["skipped"], done["verified"]) == (count, [], [], True)
    local.restore(run.id, tmp_path / "back")
    assert listing(tmp_path / "back") == listing(work)
    assert local.verify(everything=True).faults == 0


def test_a_workspace_rebuilds_the_records_of_its_folders(local, data_dir, work):
    root = local.snapshot(write_files(work, {"results/fit.csv": "1,2", "results/deep/notes": "text"}))
    for ref in (root, local.snapshot(work / "results"), ref_of(b"1,2")):
        object_path(data_dir, ref).unlink()
    os.mkfifo(work / "pipe")
    done = local.repair(work)
    assert (len(done.repaired), len(done.damaged)) == (1, 2)
    assert [item.path for item in done.skipped if "pipe is a FIFO" in item.reason] == [str(work)]
    (work / "pipe").unlink()
    assert {item.source for item in local.repair(work).repaired} == {str(work), str(work / "results")}
    assert local.verify().faults == 0


@pytest.mark.local_files
def test_after_a_verify_only_the_wanted_files_are_read(cli, local, data_dir, work, tmp_path, monkeypatch):
    from sciencediscovery.exchange import copies

    local.snapshot(write_files(work, {f"{n % 3}/{n}": "x" * n for n in range(40)}))
    cli("backup", backup := tmp_path / "backup")
    ref, lost_for_good = ref_of(b"x" * 7), local.put("y" * 100)
    object_path(data_dir, lost_for_good).unlink()
    monkeypatch.setattr(copies, "_read", read := Mock(wraps=copies._read))
    monkeypatch.setattr(os, "scandir", scandir := Mock(wraps=os.scandir))
    for source, copy in ((backup, object_path(backup, ref)), (work, work / "1/7")):
        flip_byte(object_path(data_dir, ref))
        local.verify(everything=True)
        done = local.repair(source)
        assert ([item.source for item in done.repaired], done.verified) == ([str(copy)], False)
    assert [call.args[0] for call in read.call_args_list] == [str(object_path(backup, ref)), str(work / "1/7")]
    assert "sha256" not in str(scandir.call_args_list)


@pytest.mark.local_files
def test_a_damaged_copy_is_named_and_the_next_backup_is_used(cli, local, data_dir, tmp_path):
    ref = local.put("content")
    for name in ("monday", "tuesday"):
        cli("backup", tmp_path / name)
    flip_byte(object_path(tmp_path / "tuesday", ref))
    shutil.rmtree(object_path(data_dir, ref).parent)
    said = cli("repair", tmp_path / "tuesday", status=1).stdout
    assert f"Skipped {object_path(tmp_path / 'tuesday', ref)}: This copy is damaged too." in said
    assert f"Still damaged:\n{ref.digest}" in said and said.endswith("Repaired 0 objects: 1 still damaged.\n")
    assert [item.digest for item in local.repair(tmp_path / "tuesday", tmp_path / "monday").repaired] == [ref.digest]


def test_an_untidy_folder_is_searched_to_its_end(server, remote, work, tmp_path, monkeypatch):
    contents = [unique() for _ in range(3)]
    refs = [remote.put(content) for content in contents]
    for ref in refs:
        flip_byte(object_path(server.data_dir, ref))
    remote.verify()
    write_files(work, {os.fsdecode(b"caf\xe9/\x1b"): contents[0], "same size": unique(), "cut.tar": "no archive"})
    write_files(tmp_path, {"elsewhere/linked": contents[1]})
    for name, target in {
        "file": tmp_path / "elsewhere/linked",
        "folder": work,
        "broken": "none",
        "loop": "loop",
    }.items():
        (work / name).symlink_to(target)
    os.mkfifo(work / "pipe")
    monkeypatch.chdir(work)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    cli = Cli(url=server.url, token=server.token(role="operator"))

    done = cli.json("repair", ".", "same size", "--no-verify", status=1)
    assert {item["source"] for item in done["repaired"]} == {"./caf\\xe9/\x1b", "./file"}
    assert {item["digest"] for item in done["damaged"]} & {ref.digest for ref in refs} == {refs[2].digest}
    assert {item["path"]: item["reason"][:18] for item in done["skipped"]} == {
        "./folder": "It is a link to a ",
        "./loop": "It cannot be read:",
        "./cut.tar": "It cannot be read ",
        "same size": "It is not a copy o",
    }
    operator = server.connect(role="operator")
    for source, code in (("pipe", "SPECIAL_FILE"), ("typo", "FILE_ERROR")):
        with refused(code, source):
            operator.repair(source)


@pytest.mark.parametrize("size", [10, 2 * CHUNK])
def test_wrong_or_unwanted_bytes_change_nothing(local, data_dir, size):
    ref, intact = local.put(content := unique(size)), local.put("intact")
    flip_byte(object_path(data_dir, ref))
    before = stored_files(data_dir), object_path(data_dir, ref).read_bytes()
    with refused("DIGEST_MISMATCH"):
        local.backend.call(Repair(), [Blob(ref, content[::-1])])
    outcome = local.backend.call(Repair(), [blob_of(b"intact"), new := blob_of(b"new")])
    assert (outcome.repaired, outcome.not_damaged) == ([], [intact, new.ref])
    assert (stored_files(data_dir), object_path(data_dir, ref).read_bytes()) == before
    assert ([item.status for item in local.corruption_reports()], local.audit_log()) == (["open"], [])


def test_a_file_that_changes_after_it_was_hashed_gives_way_to_another_copy(local, data_dir, work):
    flip_byte(object_path(data_dir, ref := local.put(content := unique(2 * CHUNK))))
    write_files(work, {"first": content, "second": content})

    def change_first(text):
        if text == f"Sending {work / 'first'}":
            flip_byte(work / "first")

    done = local.repair(work / "first", work / "second", progress=change_first)
    assert [item.source for item in done.repaired] == [str(work / "second")]
    assert ([item.path for item in done.skipped], local.read(ref)) == ([str(work / "first")], content)


@pytest.mark.parametrize("dies_in", ["cas.damage.log", "cas.damage.close"])
def test_an_interrupted_repair_is_finished_by_the_next(local, data_dir, work, monkeypatch, dies_in):
    flip_byte(object_path(data_dir, ref := local.put("content")))
    copy = write_files(work, {"copy": "content"}) / "copy"
    with monkeypatch.context() as patch:
        patch.setattr(dies_in, lambda *_args, **_options: sys.exit())
        with pytest.raises(SystemExit):
            local.repair(copy)
    assert [item.digest for item in local.verify().damaged] == [ref.digest]
    assert (len(local.repair(copy).repaired), local.read(ref), local.verify().faults) == (1, b"content", 0)


def test_repairs_at_the_same_time_restore_each_object_once(local, data_dir, work, monkeypatch):
    monkeypatch.setattr("cas.limits.REPAIR_OBJECTS", 4)
    monkeypatch.setattr("cas.limits.PAGE_ITEMS", 5)
    local.snapshot(write_files(work, {str(n): f"file {n}" for n in range(12)}))
    for n in range(12):
        flip_byte(object_path(data_dir, ref_of(f"file {n}".encode())))
    local.verify(everything=True)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda source: local.repair(source, verify=False), [work] * 3))
    assert (local.corruption_reports(), local.verify().faults) == ([], 0)
    assert sorted(entry.action for entry in local.audit_log()) == ["quarantine"] * 12 + ["repair"] * 12


def test_a_quarantine_and_a_repair_are_in_the_log_of_each_project_that_they_hit(server, project_name, work):
    first, second, third = (server.connect(f"{project_name}-{n}") for n in range(3))
    operator, content = server.connect(role="operator"), unique()
    ref = first.put(content)
    second.put(content)
    flip_byte(object_path(server.data_dir, ref))

    def logs():
        return [
            [(entry.action, entry.project_name) for entry in project.audit_log() if entry.subject == ref.digest]
            for project in (first, second, third)
        ]

    operator.quarantine(ref.digest)
    assert logs() == [[("quarantine", f"{project_name}-0")], [("quarantine", f"{project_name}-1")], []]
    operator.repair(write_files(work, {"copy": content}) / "copy")
    assert [[action for action, _name in log] for log in logs()] == [["repair", "quarantine"]] * 2 + [[]]


def test_the_reports_page_takes_a_good_copy_from_an_operator(visit, local, data_dir):
    flip_byte(object_path(data_dir, ref := local.put("content")))
    [report] = local.verify().damaged
    url, operator, maintainer = (
        f"/admin/maintenance/damage/{report.id}/repair/",
        logged_in("operator"),
        logged_in("maintainer"),
    )
    for page in ("/admin/maintenance/damage/", f"/admin/maintenance/damage/{report.id}/"):
        assert url in visit(page, client=operator) and url not in visit(page, client=maintainer)

    def upload(content, client=operator):
        return client.post(url, {"copy": SimpleUploadedFile("<i>copy", content)}, follow=True)

    assert (upload(b"content", maintainer).status_code, operator.post(url).status_code) == (403, 400)
    for wrong in (b"", b"CONTENT", b"content\r\n"):
        answer = upload(wrong)
        assert answer.status_code == 400 and "<i>copy is not a copy of this object" in text_of(answer.text)
    assert [item.status for item in local.corruption_reports()] == ["open"]
    assert f"Repaired {ref.digest}" in upload(b"content").text
    assert "was not needed" in upload(b"content").text
    assert (local.read(ref), local.corruption_reports()) == (b"content", [])
