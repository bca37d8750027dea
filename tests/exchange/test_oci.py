import gzip
import json
import os
import shutil
import tarfile

import pytest

from sciencediscovery.exchange.oci import layers
from sciencediscovery.protocol.exchange import CommitImport, GetContents
from tests.support.exports import edit_contents, everything, record, repack
from tests.support.harness import Cli
from tests.support.helpers import chat_turn, flip_byte, object_path, refused, stored_files, write_files


def go_on(project, run_id, said):
    with project.resume(run_id) as run:
        chat_turn(run, run.messages, said)


def is_empty(project):
    return (project.runs(), project.refs(), stored_files(project.data_dir)) == ([], {}, {})


@pytest.mark.parametrize("name", ["layout", "run.tar"])
def test_a_run_arrives_with_every_digest_attempt_subagent_and_score(project, elsewhere, work, tmp_path, name):
    write_files(work, {"big.bin": os.urandom(2_500_000), "empty": "", "zeros": bytes(3_000_000)})
    with project.start_run("lead", workspace=work, session="s") as run:
        messages = [{"role": "user", "content": "go"}]
        with pytest.raises(TimeoutError), run.turn({"messages": messages}):
            raise TimeoutError
        with run.subagent("checker") as child:
            chat_turn(child, [], "checked")
        chat_turn(run, messages, "done", result="p = 0.03")
        with run.subagent("never linked") as late:
            chat_turn(late, [])
    project.evaluate(run.id, "accuracy", 0.93, evaluator="checker")
    record(project, tmp_path / "other")

    exported = project.export_run(run.id, tmp_path / name)
    imported = elsewhere.import_path(tmp_path / name)
    assert (imported.runs, imported.subagents) == ([run.id], [child.id, late.id])
    assert {info.id for info in elsewhere.runs()} == set(exported.runs) == {run.id, child.id, late.id}
    for run_id in exported.runs:
        assert everything(elsewhere, run_id) == everything(project, run_id)
        assert elsewhere.validate_closure(run_id) == project.validate_closure(run_id)
    assert elsewhere.read_attempts(run.id, 0)[0].error["type"] == "TimeoutError"
    assert elsewhere.export_run(run.id, tmp_path / "again").digest == exported.digest


def test_importing_again_or_an_ancestor_changes_nothing_and_a_descendant_fast_forwards(local, remote, work, tmp_path):
    run = record(local, work)
    local.export_run(run, tmp_path / "short")
    go_on(local, run, "more")
    local.export_run(run, tmp_path / "long")

    assert remote.import_path(tmp_path / "short").outcomes == {run: "created"}
    stale = remote.resume(run)
    assert remote.import_path(tmp_path / "long").outcomes == {run: "fast-forwarded"}
    with refused("STALE_RUNNER"):
        chat_turn(stale, stale.messages)
    for name in ("long", "short"):
        assert remote.import_path(tmp_path / name).outcomes == {run: "unchanged"}
        assert everything(remote, run) == everything(local, run)


def test_damage_to_a_step_that_is_already_there_does_not_stop_a_fast_forward(local, elsewhere, work, tmp_path):
    run = record(local, work)
    local.export_run(run, tmp_path / "short")
    go_on(local, run, "more")
    local.export_run(run, tmp_path / "long")
    elsewhere.import_path(tmp_path / "short")
    flip_byte(object_path(elsewhere.data_dir, elsewhere.log(run)[0].step))
    assert elsewhere.import_path(tmp_path / "long").outcomes == {run: "fast-forwarded"}


def test_a_run_that_was_exported_before_it_ended_ends_with_the_next_import(local, elsewhere, tmp_path):
    with local.start_run("a") as run:
        local.export_run(run.id, tmp_path / "open")
    local.export_run(run.id, tmp_path / "ended")
    for name, status in [("open", "running"), ("ended", "completed"), ("open", "completed")]:
        elsewhere.import_path(tmp_path / name)
        assert elsewhere.get_run(run.id).status == status


def test_a_run_that_went_another_way_conflicts_and_nothing_changes(local, elsewhere, work, tmp_path):
    run = record(local, work)
    local.export_run(run, tmp_path / "shared")
    elsewhere.import_path(tmp_path / "shared")
    go_on(local, run, "left")
    go_on(elsewhere, run, "right")
    local.export_run(run, tmp_path / "left")
    before = everything(elsewhere, run), stored_files(elsewhere.data_dir)
    with refused("RUN_CONFLICT", "from turn 3"):
        elsewhere.import_path(tmp_path / "left")
    assert (everything(elsewhere, run), stored_files(elsewhere.data_dir)) == before


def test_a_clash_of_one_subagent_keeps_the_whole_family_out(local, elsewhere, tmp_path):
    with local.start_run("lead") as run, run.subagent("child", run_id="taken"):
        pass
    elsewhere.start_run("someone else", run_id="taken")
    local.export_run(run.id, tmp_path / "out")
    with refused("RUN_CONFLICT", "taken"):
        elsewhere.import_path(tmp_path / "out")
    assert [info.id for info in elsewhere.runs()] == ["taken"]


@pytest.mark.parametrize("own_turns", [0, 1])
def test_a_fork_arrives_without_its_origin_and_resumes_and_forks_there(local, remote, work, tmp_path, own_turns):
    with local.fork(record(local, work), 1, behavior={"model": "other"}) as branch:
        for _ in range(own_turns):
            chat_turn(branch, branch.messages, "own")
    local.export_run(branch.id, tmp_path / "fork")
    remote.import_path(tmp_path / "fork")
    assert [(info.id, info.forked_from, info.model) for info in remote.runs()] == [(branch.id, None, "other")]
    assert remote.log(branch.id) == local.log(branch.id)

    with remote.resume(branch.id, workspace=tmp_path / "resumed") as again:
        chat_turn(again, again.messages, "there")
    assert sorted(os.listdir(tmp_path / "resumed/out")) == ["0.csv", "1.csv"]
    with remote.fork(branch.id, 0) as twig:
        chat_turn(twig, twig.messages, "twig")
    assert [turn.said for turn in remote.log(twig.id)] == ["said 0", "twig"]

    remote.export_run(branch.id, tmp_path / "back")
    assert local.import_path(tmp_path / "back").outcomes == {branch.id: "fast-forwarded"}
    assert [turn.said for turn in local.log(branch.id)] == ["said 0", "said 1", *["own"] * own_turns, "there"]


def test_a_fork_finds_its_origin_if_that_came_first(local, elsewhere, work, tmp_path):
    origin = record(local, work)
    branch = local.fork(origin, 1)
    for run in (origin, branch.id):
        local.export_run(run, tmp_path / run)
        elsewhere.import_path(tmp_path / run)
    assert everything(elsewhere, branch.id) == everything(local, branch.id)


def test_objects_spread_over_many_layers(local, elsewhere, work, tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "LAYER_BYTES", 10_000)
    local.export_run(run := record(local, work), tmp_path / "out")
    assert len(os.listdir(tmp_path / "out/blobs/sha256")) > 5
    elsewhere.import_path(tmp_path / "out")
    assert elsewhere.validate_closure(run) == local.validate_closure(run)


@pytest.mark.parametrize("harm", [os.unlink, flip_byte, lambda path: os.truncate(path, 10)])
def test_an_import_with_any_blob_missing_or_damaged_publishes_nothing(local, elsewhere, work, tmp_path, harm):
    local.export_run(record(local, work), tmp_path / "whole")
    for name in os.listdir(tmp_path / "whole/blobs/sha256"):
        harm(shutil.copytree(tmp_path / "whole", tmp_path / name) / "blobs/sha256" / name)
        with refused("INVALID_EXPORT", name):
            elsewhere.import_path(tmp_path / name)
    assert is_empty(elsewhere)


def a_file(files):
    return next(name for name in files if name.startswith("data/"))


@pytest.mark.parametrize(
    ("change", "code", "naming"),
    [
        (lambda files, _config: files.pop(a_file(files)), "INVALID_EXPORT", "lacks the object"),
        (lambda files, _config: files.update({a_file(files): b"x"}), "INVALID_EXPORT", "do not match"),
        (lambda files, _config: files.update({"../x": b""}), "INVALID_EXPORT", "not an object"),
        (lambda files, _config: files.update({a_file(files): bytes(10**7)}), "INVALID_EXPORT", "expand to more"),
        (lambda _files, config: config.update(bytes=2**50), "LIMIT_EXCEEDED", "expands to"),
        (lambda _files, config: config.update(schemaVersion=2), "UNKNOWN_SCHEMA_VERSION", ""),
        (lambda _files, config: config.pop("contents"), "INVALID_EXPORT", "malformed"),
    ],
)
def test_a_wrong_layer_with_right_digests_publishes_nothing(local, elsewhere, work, tmp_path, change, code, naming):
    local.export_run(record(local, work), tmp_path / "out")
    repack(tmp_path / "out", change)
    with refused(code, naming):
        elsewhere.import_path(tmp_path / "out")
    assert is_empty(elsewhere)


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda runs: runs[0]["steps"].pop(1), "INVALID_STEP"),
        (lambda runs: runs[0]["steps"].reverse(), "INVALID_STEP"),
        (lambda runs: runs[0].update(id="another"), "INVALID_EXPORT"),
        (lambda runs: runs[0].update(start=runs[0]["steps"][0]), "WRONG_RECORD_KIND"),
        (lambda runs: runs[0].update(evaluations=runs[0]["steps"]), "WRONG_RECORD_KIND"),
        (lambda runs: runs[0].update(attempts=runs[0]["steps"]), "WRONG_RECORD_KIND"),
        (lambda runs: runs[0].update(failures=runs[0]["attempts"]), "WRONG_RECORD_KIND"),
        (lambda runs: runs[0].update(catalog=runs[0]["steps"]), "WRONG_RECORD_KIND"),
        (lambda runs: runs[0].update(started_at="0001-01-01T00:00:00+05:00"), "INVALID_EXPORT"),
        (lambda runs: runs.append(runs[0]), "INVALID_EXPORT"),
    ],
)
def test_contents_that_do_not_fit_the_records_store_nothing(local, elsewhere, work, tmp_path, change, code):
    local.export_run(record(local, work), tmp_path / "out")
    edit_contents(tmp_path / "out", change)
    with refused(code):
        elsewhere.import_path(tmp_path / "out")
    assert is_empty(elsewhere)


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda run: run.steps.pop(1), "INVALID_STEP"),
        (lambda run: run.steps.reverse(), "INVALID_STEP"),
        (lambda run: setattr(run, "id", "another"), "INVALID_EXPORT"),
        (lambda run: setattr(run, "evaluations", run.steps), "WRONG_RECORD_KIND"),
        (lambda run: setattr(run, "attempts", run.steps), "WRONG_RECORD_KIND"),
        (lambda run: setattr(run, "failures", run.attempts), "WRONG_RECORD_KIND"),
        (lambda run: setattr(run, "catalog", run.steps), "WRONG_RECORD_KIND"),
    ],
)
def test_the_store_checks_the_contents_too(local, work, change, code):
    contents = local.backend.call(GetContents(record(local, work)))
    for run in contents.runs:
        local.delete_run(run.id)  # Its objects stay until a collection.
    change(contents.runs[0])
    with refused(code):
        local.backend.call(CommitImport(contents))
    assert local.runs() == []


def test_a_score_for_a_turn_that_the_export_lacks_stores_nothing(local, elsewhere, work, tmp_path):
    run = record(local, work)
    local.evaluate(run, "accuracy", 1, turn=2)
    local.export_run(run, tmp_path / "out")
    edit_contents(tmp_path / "out", lambda runs: runs[0]["steps"].pop())
    with refused("INVALID_RECORD", "Evaluation"):
        elsewhere.import_path(tmp_path / "out")
    assert is_empty(elsewhere)


@pytest.mark.parametrize("name", ["../x", "/x", "a\\b", "C:x", "file:///x"])
def test_an_archive_with_an_unsafe_name_is_refused(local, elsewhere, tmp_path, name):
    local.export_run(local.start_run("a").id, tmp_path / "run.tar")
    with tarfile.open(tmp_path / "run.tar", "a") as archive:
        archive.addfile(tarfile.TarInfo(name))
    with refused("INVALID_EXPORT", "unsafe name"):
        elsewhere.import_path(tmp_path / "run.tar")


def test_a_link_out_of_the_folder_is_not_followed(local, elsewhere, tmp_path):
    local.export_run(local.start_run("a").id, tmp_path / "out")
    (tmp_path / "out/index.json").rename(tmp_path / "outside.json")
    (tmp_path / "out/index.json").symlink_to(tmp_path / "outside.json")
    with refused("INVALID_EXPORT", "inside the folder"):
        elsewhere.import_path(tmp_path / "out")


def test_a_layout_that_was_resaved_and_packed_by_other_tools_imports(local, elsewhere, work, tmp_path):
    local.export_run(run := record(local, work), tmp_path / "out")
    index = json.dumps(json.loads((tmp_path / "out/index.json").read_text()), indent=2)
    (tmp_path / "out/index.json").write_text(index, encoding="utf-8-sig", newline="\r\n")
    assert elsewhere.import_path(shutil.make_archive(tmp_path / "packed", "tar", tmp_path / "out")).runs == [run]


def test_an_export_overwrites_nothing_and_leaves_nothing_when_it_fails(local, data_dir, work, tmp_path):
    run = record(local, work)
    with refused("DESTINATION_EXISTS"):
        local.export_run(run, work)
    with refused("INVALID_DESTINATION"):
        local.export_run(run, data_dir / "versioning/data")
    with refused("RUN_NOT_FOUND"):
        local.export_run("absent", tmp_path / "exports/out")
    flip_byte(object_path(data_dir, local.log(run)[0].workspace))
    with refused("OBJECT_DAMAGED"):
        local.export_run(run, tmp_path / "exports/out.tar")
    assert os.listdir(tmp_path / "exports") == []


def test_plain_http_exports_and_imports(server, http, remote, work, project_name, tmp_path):
    run = record(remote, work)
    response = http.get(f"runs/{run}/oci")
    assert response.headers["Content-Type"] == "application/x-tar"
    remote.export_run(run, tmp_path / "sdk.tar")
    archive = response.content
    assert archive == (tmp_path / "sdk.tar").read_bytes()

    other = f"{project_name}-b"
    with server.http(other, "writer") as writer, server.http(other, "reader") as reader:
        assert writer.get(f"runs/{run}/oci").json()["code"] == "RUN_NOT_FOUND"
        assert reader.post("imports/oci").status_code == 403
        for body in (b"", b"not a tar", archive[: len(archive) // 2], gzip.compress(archive)):
            assert writer.post("imports/oci", content=body).json()["code"] == "INVALID_EXPORT"
        assert writer.post("imports/oci", content=iter([archive[:700], archive[700:]])).json()["runs"] == [run]
        assert reader.get(f"runs/{run}/oci").content == archive


def test_the_commands_move_a_run(local, cli, elsewhere, work, tmp_path):
    run = record(local, work)
    assert "exported whole" in cli("export", f"{run}@1", tmp_path / "out", status=2).stderr
    assert cli.json("export", run[:6], tmp_path / "out", "--format", "oci")["runs"] == [run]
    there = Cli(data_dir=elsewhere.data_dir)
    assert there.json("import", tmp_path / "out")["runs"] == [run]
    again = there("import", tmp_path / "out")
    assert (again.stdout, again.stderr) == (f"{run}\n", f"Note: Run {run} is unchanged.\n")


def test_the_commands_hand_other_formats_to_the_transcript_reader_and_writer(local, cli, elsewhere, work, tmp_path):
    cli("export", record(local, work), tmp_path / "run.json", "--format", "ATIF")
    [run] = Cli(data_dir=elsewhere.data_dir).json("import", tmp_path / "run.json")["runs"]
    assert [turn.said for turn in elsewhere.log(run)] == ["said 0", "said 1", "said 2"]
    assert "absent.tar" in cli("import", tmp_path / "absent.tar", status=1).stderr


def test_artifacts_arrive_with_their_ids_and_a_clash_keeps_everything_out(local, remote, work, tmp_path):
    def publish(project, folder, text, **options):
        return project.artifacts.declare("report.md", workspace=write_files(folder, {"report.md": text}), **options)

    with local.start_run("a", workspace=work) as run, run.turn({"messages": []}) as turn:
        write_files(work, {"report.md": "first"})
        first = turn.declare_artifact("report.md")
    local.export_run(run.id, tmp_path / "one")
    for _ in range(2):
        remote.import_path(tmp_path / "one")
    remote.artifacts.materialize(first.artifact_id, 1, "got.md", workspace=write_files(tmp_path / "far", {"x": ""}))
    assert (tmp_path / "far/got.md").read_text() == "first"

    assert publish(remote, tmp_path / "far", "theirs").version == 2
    with local.resume(run.id, workspace=work) as again, again.turn({"messages": []}) as turn:
        write_files(work, {"report.md": "ours"})
        turn.declare_artifact("report.md")
    local.export_run(run.id, tmp_path / "two")
    with refused("DESTRUCTIVE_OVERWRITE"):
        remote.import_path(tmp_path / "two")
    assert remote.get_run(run.id).turns == 1


def test_an_import_outlasts_a_collection_and_is_rooted_after_it(local, elsewhere, work, tmp_path):
    local.export_run(run := record(local, work), tmp_path / "out")
    freed = []

    def collect_once(text):
        if text == "Indexing turns" and not freed:
            freed.append(elsewhere.gc(ignore_leases=True).objects)

    elsewhere.import_path(tmp_path / "out", progress=collect_once)
    assert freed[0] > 0
    assert elsewhere.gc(ignore_leases=True).objects == 0
    assert elsewhere.validate_closure(run) == local.validate_closure(run)
