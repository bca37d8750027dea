"""Verify, corruption reports, quarantine and healing."""

import shutil
import uuid

import httpx
import pytest

import sciencediscovery as sd
from cas.blobs import CHUNK, blob_of
from tests.support.helpers import chat_turn, flip_byte, object_path, refused, stored_files, write_files


def unique(size=64):
    return uuid.uuid4().bytes + b"x" * size


def ref_of(content):
    return blob_of(content, "data").ref


@pytest.fixture
def operator(project, request):
    return project if project.data_dir else request.getfixturevalue("server").connect(role="operator")


def test_a_flipped_byte_fails_reads_and_verify_names_runs_turns_paths_and_versions(project, store_dir, work, tmp_path):
    content, messages = unique(), []
    with project.start_run("a", workspace=work) as run:
        chat_turn(run, messages)
        write_files(work, {"deep/er/table.csv": content})
        chat_turn(run, messages)
        version = project.artifacts.declare("deep/er/table.csv", workspace=work)
        (work / "deep/er/table.csv").unlink()
        chat_turn(run, messages)
        chat_turn(run, messages)
    fork = project.fork(run.id, 1)
    with project.start_run("unrelated") as other:
        chat_turn(other, [])
    assert project.verify().damaged == []

    flip_byte(object_path(store_dir, ref := ref_of(content)))
    with refused("OBJECT_DAMAGED"):
        project.read(ref)
    with refused("OBJECT_DAMAGED"):
        project.restore(f"{run.id}@1", tmp_path / "back")
    [found] = project.verify().damaged
    assert (found.digest, found.fault, found.runs) == (ref.digest, "wrong-hash", [run.id, fork.id])
    assert found.turns == {run.id: [1], fork.id: [1]}
    assert (found.paths, found.artifacts) == (["deep/er/table.csv"], [version.artifact_id])
    assert [item.version_id for item in found.projects[0].versions] == [version.version_id]
    assert "sciencediscovery repair" in found.next_step
    assert [project.verify(run=name).faults for name in (run.id, fork.id, other.id)] == [1, 1, 0]
    assert (
        project.verify(artifact=version.artifact_id).checked,
        project.verify(artifact=version.artifact_id).faults,
    ) == (2, 1)


@pytest.mark.local_files
def test_verify_reports_every_fault_and_checks_each_object_once(local, orm, data_dir):
    from cas.models import Holding

    refs = {name: local.put(name) for name in ("wrong-hash", "wrong-size", "missing", "unreadable")}
    refs["unknown-schema"] = local.put(b'{"dependencies":[],"kind":"K","schemaVersion":2,"value":1}')
    refs["invalid-record"] = local.put(b"[]")
    refs["missing-dependency"] = local.put_record("K", 1, [dropped := local.put("dropped")])
    local.put(local.read(local.put_record("Twice", 1)))
    local.unpin(dropped)
    Holding.objects.filter(object__digest=dropped.digest).delete()
    Holding.objects.filter(
        object__digest__in=[refs[name].digest for name in ("unknown-schema", "invalid-record")]
    ).update(is_record=True)
    flip_byte(object_path(data_dir, refs["wrong-hash"]))
    object_path(data_dir, refs["wrong-size"]).write_text("wrong-size and more")
    for name in ("missing", "unreadable"):
        object_path(data_dir, refs[name]).unlink()
    object_path(data_dir, refs["unreadable"]).symlink_to(refs["unreadable"].hex)
    expected = {ref.digest: fault for fault, ref in refs.items()}

    quick = {item.digest: item.fault for item in local.verify(quick=True).damaged}
    assert quick == {digest: fault for digest, fault in expected.items() if fault != "wrong-hash"}
    for everything, count in ((False, 8), (True, 9)):
        found = local.verify(everything=everything)
        assert ({item.digest: item.fault for item in found.damaged}, found.checked) == (expected, count)
    assert len(local.corruption_reports(closed=True)) == len(expected)


def test_helper_processes_find_the_same_faults(local, data_dir, work, monkeypatch):
    monkeypatch.setattr("sciencediscovery.maintenance.verify.verifier._WORTH_PROCESSES", 0)
    monkeypatch.setattr("sciencediscovery.maintenance.verify.verifier._TASK_OBJECTS", 20)
    monkeypatch.setattr("sciencediscovery.maintenance.verify.verifier._PAGE", 50)
    local.snapshot(write_files(work, {f"{n % 7}/{n}": str(n) for n in range(200)}))
    for n in range(0, 200, 40):
        flip_byte(object_path(data_dir, ref_of(str(n).encode())))
    found = local.verify(everything=True)
    assert found.checked == len(stored_files(data_dir))
    assert sorted(item.paths for item in found.damaged) == sorted([f"{n % 7}/{n}"] for n in range(0, 200, 40))


def test_a_worker_process_that_dies_fails_the_job(local, monkeypatch):
    monkeypatch.setattr("sciencediscovery.maintenance.verify.verifier._WORTH_PROCESSES", 0)
    monkeypatch.setattr("cas.system.parallel.cores", lambda: 2)
    monkeypatch.setattr("sys.executable", shutil.which("false"))
    local.put("something to check")
    with refused("CHECKER_DIED"):
        local.verify()


@pytest.mark.parametrize("size", [10, 3 * CHUNK])
def test_a_read_that_finds_damage_files_one_report(project, store_dir, size):
    flip_byte(object_path(store_dir, ref := project.put(unique(size))))
    for _ in range(2):
        with refused("OBJECT_DAMAGED"):
            project.read(ref)
    assert [(item.digest, item.projects[0].others) for item in project.corruption_reports()] == [
        (ref.digest, ["1 pin"])
    ]


def test_a_download_that_is_cut_short_files_a_report(remote, http, server):
    flip_byte(object_path(server.data_dir, ref := remote.put(unique(3 * CHUNK))))
    with pytest.raises(httpx.RemoteProtocolError):
        http.get(f"blobs/{ref.pool}/{ref.digest}")
    assert [item.digest for item in remote.corruption_reports()] == [ref.digest]


@pytest.mark.local_files
def test_damage_is_not_overwritten_and_heals_by_upload_after_quarantine(project, operator, store_dir):
    ref = project.put(content := unique())
    with refused("OBJECT_INTACT"):
        operator.quarantine(ref.digest)
    flip_byte(path := object_path(store_dir, ref))
    bad = path.read_bytes()
    with refused("OBJECT_DAMAGED"):
        project.put(content)
    assert (path.read_bytes(), len(project.corruption_reports())) == (bad, 1)

    for _ in range(2):
        assert [item.status for item in operator.quarantine(ref.hex[:16])] == ["quarantined"]
    [entry] = [entry for entry in operator.audit_log() if entry.subject == ref.digest]
    assert (store_dir / entry.details["moved_to"]).read_bytes() == bad
    with refused("OBJECT_NOT_FOUND", "quarantined"):
        project.read(ref)

    assert project.verify().faults == 1

    project.put(content)
    assert (project.read(ref), project.verify().damaged) == (content, [])
    assert [item.status for item in project.corruption_reports(closed=True)] == ["closed"]


@pytest.mark.parametrize("lost", ["file", "tree", "both"])
def test_an_unchanged_snapshot_restores_what_was_lost(project, operator, store_dir, work, lost):
    write_files(work, {"a/b/lost": (content := unique()), **{f"more/{n}": str(n) for n in range(80)}})
    tree = project.snapshot(work)
    inner = project.snapshot(work / "a")
    for ref in {"file": [ref_of(content)], "tree": [inner], "both": [ref_of(content), inner]}[lost]:
        flip_byte(object_path(store_dir, ref))
        operator.quarantine(ref.digest)
    assert project.snapshot(work) == tree
    assert project.validate_closure(tree).count > 80
    assert project.verify().damaged == []


def test_a_run_in_progress_restores_its_own_file(project, operator, store_dir, work):
    write_files(work, {"data/input": (content := unique())})
    with project.start_run("a", workspace=work, trust_stat=True) as run:
        chat_turn(run, messages := [])
        object_path(store_dir, ref_of(content)).unlink()
        operator.quarantine(ref_of(content).digest)
        chat_turn(run, messages)
    assert project.verify(run=run.id).damaged == []


def test_a_commit_that_needs_a_lost_object_says_so_and_others_go_on(project, operator, store_dir, work):
    write_files(work, {"data/input": (content := unique())})
    with project.start_run("a", workspace=work) as run:
        chat_turn(run, messages := [])
        fork = project.fork(run.id, 0)
        (work / "data/input").unlink()
        flip_byte(object_path(store_dir, ref := ref_of(content)))
        operator.quarantine(ref.digest)
        chat_turn(run, messages)
    with refused("MISSING_DEPENDENCY", f"needs {ref.digest}, which was damaged"):
        chat_turn(fork, [])
    with refused("MISSING_DEPENDENCY", "quarantined"):
        project.put_record("K", 1, [ref])
    assert (project.get_run(run.id).turns, project.get_run(fork.id).turns) == (2, 1)


@pytest.mark.local_files
def test_a_damaged_file_with_no_row_can_be_moved_out_of_an_uploads_way(local, data_dir):
    local.put("creates the layout")
    object_path(data_dir, ref := blob_of(b"right").ref).write_bytes(b"wrong")
    with refused("OBJECT_DAMAGED"):
        local.put(b"right")
    assert f"quarantine {ref.digest}" in local.corruption_reports()[0].next_step
    local.quarantine(ref.digest)
    assert local.read(local.put(b"right")) == b"right"


def test_a_maintainer_sees_only_their_own_project(server, remote, project_name):
    other, content = server.connect(f"{project_name}-other"), unique()
    private, ref = other.put(unique()), other.put(content)
    remote.put(content)
    for damaged in (private, ref):
        flip_byte(object_path(server.data_dir, damaged))
    assert other.verify().faults == 2

    for found in (remote.verify(everything=True).damaged, remote.corruption_reports()):
        assert [(item.digest, [impact.project for impact in item.projects]) for item in found] == [
            (ref.digest, [project_name])
        ]
    assert (
        {job.project for job in remote.jobs()} == {size.project for size in remote.storage().projects} == {project_name}
    )
    for job in (other.jobs()[0].id, 10**9):
        for ask in (remote.get_job, remote.cancel_job):
            with refused("JOB_NOT_FOUND"):
                ask(job)
    with refused("PROJECT_NOT_FOUND"):
        sd.connect(server.url, token=server.token(project_name), project=f"{project_name}-other").verify()
    writer = server.connect(project_name, "writer")
    for forbidden in (remote.gc, lambda: remote.quarantine(ref.digest), writer.verify, writer.corruption_reports):
        with refused("ROLE_REQUIRED"):
            forbidden()


def test_the_command_line_walks_from_damage_to_a_clean_verify(cli, local, data_dir, work):
    write_files(work, {"result.txt": "42"})
    with local.start_run("a", workspace=work) as run:
        chat_turn(run, messages := [])
        chat_turn(run, messages)
    flip_byte(object_path(data_dir, ref := ref_of(b"42")))
    found = cli.json("verify", status=1)
    assert found["checked"] == len(stored_files(data_dir))
    assert [(item["digest"], item["runs"], item["artifacts"]) for item in found["damaged"]] == [
        (ref.digest, [run.id], [])
    ]
    assert f"run {run.id}, turns 0-1\n  default: file result.txt" in cli("quarantine", ref.digest).stdout
    cli("snapshot", work)
    assert "no damage" in cli("verify", "--quick").stdout
