import numpy as np
import pytest

from tests.support.helpers import chat_turn, refused, stored_files
from versioning import records


def recorded(project, turns=2, **options):
    with project.start_run("analyst", **options) as run:
        messages = [{"role": "user", "content": "Go."}]
        for _ in range(turns):
            chat_turn(run, messages)
    return run.id


def scores(found):
    return [(one.turn, one.name, one.score, one.is_latest) for one in found]


def test_a_score_is_a_record_of_what_was_judged(project):
    run = recorded(project)
    added = project.evaluate(run, "accuracy", np.float32(0.5), evaluator="checker", rationale="Half\0.", turn=-2)
    assert project.evaluations(run) == [added]
    assert (added.turn, added.score, added.evaluator, added.rationale) == (0, 0.5, "checker", "Half\\u0000.")
    record = project.read_record(added.record)
    assert (record.value["score"], record.dependencies) == (0.5, [project.log(run)[0].step])


def test_a_later_score_supersedes_an_earlier_one_and_both_stay(project):
    run = recorded(project)
    for score in (0.5, 0.9, 0.5):
        project.evaluate(run, "accuracy", score)
    project.evaluate(run, "accuracy", True, turn=1)
    assert [one.is_latest for one in project.evaluations(run)] == [False, False, True, True]
    assert scores(project.evaluations(latest=True)) == [(None, "accuracy", 0.5, True), (1, "accuracy", 1, True)]
    assert scores(project.evaluations(run, turn=1)) == [(1, "accuracy", 1, True)]
    assert project.evaluations(name="other") == []


def test_a_retried_request_adds_nothing(remote, http, server):
    url = f"runs/{recorded(remote)}/evaluations"
    first = http.post(url, json={"name": "a", "score": 1, "key": "k"}).json()
    second = http.post(url, json={"name": "a", "score": 2}).json()
    before = stored_files(server.data_dir)
    assert http.post(url, json={"name": "a", "score": 2}).json() == second
    assert http.post(url, json={"name": "a", "score": 1, "key": "k"}).json() == first | {"is_latest": False}
    assert http.post(url, json={"name": "a", "score": 3, "key": "k"}).json()["code"] == "EVALUATION_CONFLICT"
    assert [one["score"] for one in http.get("evaluations").json()["results"]] == [1, 2]
    assert stored_files(server.data_dir) == before


def test_bad_scores_are_refused(project):
    run = recorded(project, 1)
    for score in (float("nan"), float("inf"), "0.5", None):
        with refused("INVALID_SCORE"):
            project.evaluate(run, "a", score)
    with refused("TURN_NOT_FOUND"):
        project.evaluate(run, "a", 1, turn=1)
    with refused("RUN_NOT_FOUND"):
        project.evaluate("absent", "a", 1)
    assert project.evaluations() == []


@pytest.mark.parametrize("score", [1e20, 5e-324, -0.1, 2**53])
def test_a_score_keeps_its_digits(local, score):
    added = local.evaluate(recorded(local, 0), "a", score)
    assert float(local.read_record(added.record).value["score"]) == local.evaluations()[0].score == score


def test_scores_stay_in_their_project_and_need_a_writer(remote, server, project_name):
    remote.evaluate(run := recorded(remote, 1), "a", 1)
    assert server.connect(project_name + "x").evaluations() == []
    with refused("ROLE_REQUIRED"):
        server.connect(project_name, "reader").evaluate(run, "a", 0)


def test_a_rationale_has_secrets_masked(project, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "s3cr3t-0123456789abcdef")
    added = project.evaluate(recorded(project, 0), "a", 1, rationale="Used s3cr3t-0123456789abcdef.")
    assert added.rationale == "Used [REDACTED:JUDGE_API_KEY]."


def test_runs_sort_by_their_latest_score(local, orm):
    from versioning.runs import evaluations, queries

    for name, given in {"a": [9, 1], "b": [5], "c": [0, 3]}.items():
        recorded(local, 1, run_id=name)
        local.evaluate(name, "reward", 100, turn=0)
        for score in given:
            local.evaluate(name, "reward", score)
    ranked = queries.runs_of(orm).annotate(score=evaluations.run_score("reward")).order_by("-score")
    assert [(run.name, run.score) for run in ranked] == [("b", 5), ("c", 3), ("a", 1)]


def test_installed_records_keep_their_digests_and_their_place_in_time(local, orm):
    from versioning.admission import writing
    from versioning.runs import evaluations, queries

    run, other = recorded(local), recorded(local)
    exported = [local.evaluate(run, "a", score).record for score in (1, 2)]
    evaluations.evaluations_of(orm).delete()
    local.evaluate(run, "a", 3)
    read = list(records.read_many(local.backend, exported))
    with writing(orm) as write:
        assert [evaluations.install(write, queries.get_run(orm, run), read) for _ in range(2)] == [2, 0]
        with refused("INVALID_RECORD"):
            evaluations.install(write, queries.get_run(orm, other), read)
    assert [one.record for one in local.evaluations(run)[1:]] == exported
    assert scores(local.evaluations(run, latest=True)) == [(None, "a", 3, True)]


def test_the_command_scores_a_run_or_a_turn(local, cli):
    recorded(local, run_id="trial")
    assert cli("evaluate", "tri", "energy", "-1.5", "--evaluator", "dft").stdout == "trial: energy = -1.5\n"
    assert cli.json("evaluate", "trial@0", "safe", "1", "--rationale", "No writes.")["turn"] == 0
    assert [one["name"] for one in cli.json("evaluations", "trial")] == ["energy", "safe"]
    assert "No writes." in cli("evaluations", "trial@0").stdout
