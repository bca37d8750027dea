import base64
import json
import sqlite3
import tarfile
from contextlib import closing
from html import escape

import pytest

import sciencediscovery as sd
from cas.references import as_ref
from tests.support.browsing import logged_in
from tests.support.harness import Cli
from tests.support.helpers import chat_turn, flip_byte, object_path, refused, shared


@pytest.fixture
def expected():
    return json.loads(shared("vectors/expected.json").read_text())


@pytest.fixture
def original(tmp_path):
    with tarfile.open(shared("vectors/store-small.tar.gz")) as archive:
        archive.extractall(tmp_path / "original")
    return tmp_path / "original"


def adopt(project, progress=lambda _text: None):
    from sciencediscovery.maintenance import adoption

    return project.backend.run(lambda caller: adoption.adopt(caller.project, project.data_dir, progress))


@pytest.fixture
def adopted(original):
    project = sd.connect(original)
    assert not adopt(project).damaged
    return project


def object_files(data_dir):
    found = [*data_dir.glob("versioning/*/blobs/sha256/*"), *data_dir.glob("cas/sha256/*/*")]
    return {path: (path.read_bytes(), path.stat().st_ino, path.stat().st_mtime_ns) for path in found}


def original_sql(data_dir, query, *parameters):
    with closing(sqlite3.connect(data_dir / "versioning/refs.sqlite")) as database, database:
        return database.execute(query, parameters).fetchall()


def check_refs(project, expected):
    assert {name: ref.to_json() for name, ref in project.refs().items()} == expected["heads"]
    for name, targets in expected["history"].items():
        assert [ref.to_json() for ref in project.ref_history(name)] == targets
        assert project.validate_closure(name).count == expected["closureCounts"][name]
    assert len(project.roots()) == expected["rootCount"]


def test_the_command_adopts_heads_history_and_closures_and_changes_no_object(original, expected):
    (original / "catalog.sqlite").write_bytes(b"the original's catalog")
    before, rows, cli = (
        object_files(original),
        original_sql(original, "SELECT * FROM history_refs"),
        Cli(data_dir=original),
    )
    report = cli.json("adopt")
    assert (report["objects"], report["pinned"], report["legacy"]) == (expected["reachableObjects"], 1, 2)
    assert report["not_read"] == ["catalog.sqlite"]
    check_refs(sd.connect(original), expected)
    assert before.items() <= object_files(original).items()
    assert original_sql(original, "SELECT * FROM history_refs") == rows
    assert "Writing a cleaned copy." in cli("log", "run-child-1").stdout
    assert "Replicate 6 of inlet" in cli("show", "run-main-1@3").stdout
    for legacy in expected["legacy"]:
        assert cli("cat", legacy["hash"], text=False).stdout == base64.b64decode(legacy["contentBase64"])

    assert "0 runs, 0 ref moves.\nNewly pinned: 0 that no ref reaches, 0 of" in cli("adopt").stdout
    check_refs(sd.connect(original), expected)


def test_each_run_of_a_chain_is_listed_and_reads_back(adopted, expected):
    assert {run.id: (run.turns, run.status, run.parent, run.session) for run in adopted.runs()} == {
        "run-main-1": (6, "completed", None, "s-7f3a"),
        "run-child-1": (6, "completed", "run-main-1", "s-7f3a"),
        "run-main-2": (2, "completed", None, "s-7f3a"),
        "run-main-3": (0, "failed", None, "s-7f3a"),
    }
    for step in (step for agent in expected["agents"].values() for step in agent["steps"]):
        past = adopted.read_turn(step["trajectoryId"], step["turn"])
        assert (past.ref.digest, past.workspace.digest) == (step["digest"], step["workspaceAfter"])
        assert (len(past.transcript), len(past.history)) == (step["transcriptLength"], step["historyLength"])
        assert len(past.tool_results) == step["actions"] - 1
    assert len(adopted.read_attempts("run-main-1", 4)) == adopted.log("run-main-1")[4].attempts == 2


def test_an_adopted_run_forks(adopted, work):
    with adopted.fork("run-main-2", 0, workspace=work) as branch:
        assert len(branch.transcript) == 12
        chat_turn(branch, branch.messages, "another way")
    assert (work / "data/nitrate.csv").read_text().startswith("site,replicate")
    assert [turn.said for turn in adopted.log(branch.id)][1:] == ["another way"]


@pytest.mark.parametrize("run", ["run-main-1", "run-main-3"])
def test_an_adopted_run_resumes_and_survives_another_adoption(adopted, run):
    turns = adopted.get_run(run).turns
    with adopted.resume(run) as again:
        chat_turn(again, again.messages, "later")
    assert not adopt(adopted).damaged
    assert adopted.log(run)[turns].said == "later"


def test_a_repeat_takes_what_the_original_has_added(original, expected):
    later = original_sql(original, "SELECT * FROM history_refs WHERE id > 9")
    live = original_sql(original, "SELECT * FROM live_refs")
    original_sql(original, "DELETE FROM history_refs WHERE id > 9")
    original_sql(original, "DELETE FROM live_refs")
    project = sd.connect(original)
    adopt(project)
    assert [(run.id, run.turns, run.status) for run in project.runs()] == [("run-main-1", 2, "failed")]
    for row in later:
        original_sql(original, "INSERT INTO history_refs VALUES (?, ?, ?)", *row)
    for row in live:
        original_sql(original, "INSERT INTO live_refs VALUES (?, ?)", *row)
    adopt(project)
    check_refs(project, expected)
    assert (project.get_run("run-main-1").turns, project.get_run("run-main-1").status) == (6, "completed")


def test_a_move_to_the_same_target_stays_in_the_history(original):
    original_sql(original, "INSERT INTO history_refs (name, target) SELECT name, target FROM history_refs WHERE id = 3")
    project = sd.connect(original)
    adopt(project)
    adopt(project)
    assert len(project.ref_history("attempts/run-main-1/0")) == 2


def test_damage_is_reported_and_the_rest_is_adopted(original, expected):
    step = as_ref(expected["history"]["agents/main%3As-7f3a/head"][1])
    file = next(original.glob("versioning/data/blobs/sha256/*"))
    legacy = next(original.glob("cas/sha256/*/*"))
    flip_byte(object_path(original, step))
    flip_byte(legacy)
    content = file.read_bytes()
    file.unlink()
    original_sql(original, "INSERT INTO history_refs (name, target) VALUES ('broken', '{')")

    report = Cli(data_dir=original).json("adopt", status=1)
    assert {(fault["subject"].removeprefix("sha256:"), fault["code"]) for fault in report["damaged"]} == {
        (step.hex, "OBJECT_DAMAGED"),
        (legacy.name, "OBJECT_DAMAGED"),
        (file.name, "OBJECT_MISSING"),
        ("broken", "INVALID_REF"),
    }
    project = sd.connect(original)
    assert [turn.turn for turn in project.log("run-main-1")] == [0, 2, 3, 4, 5]
    assert {name: ref.to_json() for name, ref in project.refs().items()} == expected["heads"]

    flip_byte(object_path(original, step))
    file.write_bytes(content)
    adopt(project)
    check_refs(project, expected)
    assert [turn.turn for turn in project.log("run-main-1")] == [0, 1, 2, 3, 4, 5]
    assert project.get_run("run-main-1").turns == 6


def test_a_store_that_the_original_never_wrote_is_refused(local, tmp_path):
    local.put(b"ours")
    with refused("NOTHING_TO_ADOPT"):
        adopt(local)
    assert "STORE_NOT_FOUND" in Cli(data_dir=tmp_path / "typo")("adopt", status=1).stderr
    assert not (tmp_path / "typo").exists()


def test_an_adopted_run_moves_to_another_store(adopted, local, tmp_path):
    for run in ("run-main-2", "run-main-1", "run-main-3"):
        adopted.export_run(run, tmp_path / run)
        local.import_path(tmp_path / run)
        assert set(adopted.import_path(tmp_path / run).outcomes.values()) == {"unchanged"}
    for run in adopted.runs():
        assert (local.get_run(run.id), local.log(run.id)) == (run, adopted.log(run.id))


def test_a_backup_has_the_legacy_objects_and_can_be_taken_before_adoption(original, expected, tmp_path):
    Cli(data_dir=original)("backup", tmp_path / "copy")
    report = adopt(copy := sd.connect(tmp_path / "copy"))
    assert (report.pinned, report.legacy, report.damaged) == (1, 2, [])
    check_refs(copy, expected)


def test_every_adopted_run_and_turn_has_its_page(adopted):
    with adopted.backend.store.connected():
        client = logged_in()

        def page(path):
            response = client.get(f"/admin/p/default/{path}")
            assert response.status_code == 200, path
            return response.getvalue().decode()

        for run in adopted.runs():
            assert run.id in page("runs/")
            assert run.agent in page(f"runs/{run.id}/")
            for turn in adopted.log(run.id):
                assert escape(turn.said[:15]) in page(f"runs/{run.id}/turns/{turn.turn}/")


def test_collection_takes_nothing_that_was_adopted(adopted, original, expected):
    before, cli = object_files(original), Cli(data_dir=original)
    assert cli.json("gc", "--ignore-leases")["objects"] == 0
    assert object_files(original) == before
    assert cli.json("verify")["damaged"] == []
    check_refs(adopted, expected)


def test_a_collector_between_any_two_batches_takes_nothing(original, expected, monkeypatch):
    from sciencediscovery.maintenance.adoption import objects

    before, project, flush = object_files(original), sd.connect(original), objects.ObjectAdopter.flush
    collected = []

    def flush_and_collect(adopter):
        flush(adopter)
        collected.append(project.gc(ignore_leases=True).objects)

    monkeypatch.setattr(objects, "_AT_ONCE", 7)
    monkeypatch.setattr(objects.ObjectAdopter, "flush", flush_and_collect)
    assert not adopt(project).damaged
    assert len(collected) > 20 and not any(collected)
    assert before.items() <= object_files(original).items()
    check_refs(project, expected)


def test_a_repeat_does_not_revive_a_deleted_run(adopted, original):
    Cli(data_dir=original)("delete", "run", "run-main-3", "--yes")
    assert adopted.gc(ignore_leases=True).objects > 0
    assert not adopt(adopted).damaged
    assert "run-main-3" not in [run.id for run in adopted.runs()]


def test_verify_names_the_runs_that_adopted_damage_touches(original, expected):
    step = as_ref(expected["history"]["agents/subagent%3Aqc-1/head"][2])
    flip_byte(object_path(original, step))
    before, project = object_files(original), sd.connect(original)
    adopt(project)
    [damage] = project.verify().damaged
    assert damage.digest == step.digest and "run-child-1" in damage.runs

    flip_byte(object_path(original, step))
    adopt(project)
    project.gc(ignore_leases=True)
    assert before.keys() <= object_files(original).keys()
    check_refs(project, expected)


def test_a_deleted_run_leaves_its_agents_refs_and_names_the_runs_that_follow_it(adopted, expected):
    head = "agents/main%3As-7f3a/head"
    assert adopted.delete_run("run-main-2").held_by == ["run-main-3"]
    assert [ref.to_json() for ref in adopted.ref_history(head)] == expected["history"][head][:6]
    assert adopted.refs()[head] == adopted.get_run("run-main-1").head
    for run in adopted.runs():
        adopted.delete_run(run.id)
    adopt(adopted)
    adopted.gc(ignore_leases=True)
    assert not [name for name in adopted.refs() if not name.startswith("workspaces/")]
    assert not object_path(adopted.data_dir, as_ref(expected["history"][head][0])).exists()


def test_a_run_that_counts_from_one_has_as_many_turns_as_steps(original):
    from versioning import records

    parents = {}
    for (text,) in original_sql(
        original, "SELECT target FROM history_refs WHERE name LIKE 'agents/subagent%/head' ORDER BY id"
    ):
        old = as_ref(json.loads(text))
        step = json.loads(object_path(original, old).read_bytes())["value"]
        parent = step["parent"] and parents[step["parent"]["digest"]]
        new = records.encode("TrajectoryStep", step | {"turn": step["turn"] + 1, "parent": parent})
        object_path(original, new.ref).write_bytes(new.content)
        parents[old.digest] = new.ref.to_json()
        for table in ("history_refs", "live_refs"):
            original_sql(
                original, f"UPDATE {table} SET target = ? WHERE target = ?", json.dumps(new.ref.to_json()), text
            )
    project = sd.connect(original)
    assert not adopt(project).damaged
    assert project.get_run("run-child-1").turns == len(project.log("run-child-1")) == 6
    with project.backend.store.connected():
        assert "All turns <b>6</b>" in logged_in().get("/admin/p/default/runs/run-child-1/").getvalue().decode()
    with project.fork("run-child-1", 2) as branch, project.resume("run-child-1") as again:
        chat_turn(branch, branch.messages, "another way")
        chat_turn(again, again.messages, "later")
    assert [project.get_run(run.id).turns for run in (branch, again)] == [3, 7]
    assert project.diff(branch.id, again.id).divergence == 3
    assert project.diff("run-main-1", again.id).divergence == 1
