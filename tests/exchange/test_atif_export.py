import base64
import json

import atif
import pytest

from sciencediscovery.exchange.transcripts.atif_export import export_atif
from sciencediscovery.exchange.transcripts.importing import import_file
from tests.support.exports import ASK, PUBLIC
from tests.support.helpers import chat_turn, refused, shared

ARGUMENTS = {"seed": 2**64 + 1, "x": 1.0, "z": -0.0}
CHAT_CALL = {"id": "c", "type": "function", "function": {"name": "fit", "arguments": json.dumps(ARGUMENTS)}}
RESPONSES_CALL = {"type": "function_call", "call_id": "c", "name": "fit", "arguments": json.dumps(ARGUMENTS)}
ANTHROPIC_CALL = {"type": "tool_use", "id": "c", "name": "fit", "input": ARGUMENTS}
USAGE = {"input_tokens": 7, "output_tokens": 3}
# For each dialect: the request without its messages, their key, the first messages, a call, and a reply with it.
DIALECTS = {
    "chat": (
        {"tools": [{"type": "function", "function": {"name": "fit", "parameters": {"type": "object"}}}]},
        "messages",
        [{"role": "system", "content": "Be exact."}, ASK],
        CHAT_CALL,
        {
            "choices": [
                {
                    "message": {
                        "role": "assistant",
                        "content": "On it.",
                        "reasoning_content": "Hm.",
                        "tool_calls": [CHAT_CALL],
                    }
                }
            ]
        },
    ),
    "responses": (
        {"instructions": "Be exact.", "tools": [{"type": "function", "name": "fit", "parameters": {"type": "object"}}]},
        "input",
        [ASK],
        RESPONSES_CALL,
        {
            "output": [
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
                {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "On it."}]},
                RESPONSES_CALL,
            ]
        },
    ),
    "anthropic": (
        {"system": "Be exact.", "tools": [{"name": "fit", "input_schema": {"type": "object"}}]},
        "messages",
        [ASK],
        ANTHROPIC_CALL,
        {
            "stop_reason": "tool_use",
            "content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "On it."}, ANTHROPIC_CALL],
        },
    ),
}


def exported(project, run, folder):
    path = folder / f"{run}.json"
    export_atif(project, run, path)
    atif.Trajectory.model_validate_json(path.read_bytes())
    return json.loads(path.read_bytes())


def own_steps(trajectory):
    return [step for step in trajectory["steps"] if step["source"] == "agent" and "is_copied_context" not in step]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_dialect_exports_as_the_same_steps_with_exact_digits(project, work, dialect):
    settings, key, messages, call, reply = DIALECTS[dialect]
    with project.start_run("analyst") as run:
        for _ in range(2):
            with run.turn({**settings, key: messages}) as turn:
                turn.model_result(reply | {"usage": USAGE})
                turn.tool_result(call, {"n": 2**53 + 1, "p": float("nan")}, is_error=True)
            messages = messages + run.recorder.transcript.tail
    trajectory = exported(project, run.id, work)
    assert [(step["source"], step["message"]) for step in trajectory["steps"]] == [
        ("system", "Be exact."),
        ("user", ASK["content"]),
        *[("agent", "On it.")] * 2,
    ]
    for step in own_steps(trajectory):
        assert json.dumps(step["tool_calls"][0]["arguments"]) == json.dumps(ARGUMENTS)
        assert (step["reasoning_content"], step["metrics"]) == ("Hm.", {"prompt_tokens": 7, "completion_tokens": 3})
        assert step["observation"]["results"] == [
            {"source_call_id": "c", "extra": {"is_error": True}, "content": '{"n":9007199254740993,"p":NaN}'}
        ]
    assert trajectory["agent"]["tool_definitions"] == DIALECTS["chat"][0]["tools"]


@pytest.mark.parametrize("name", PUBLIC)
def test_an_imported_run_survives_a_round_trip(local, work, name):
    run = import_file(local, shared(f"runs/{name}")).runs[0]
    assert len(own_steps(exported(local, run, work))) == PUBLIC[name][0]
    [again] = import_file(local, work / f"{run}.json").runs

    def summary(run):
        turns = [(turn.said, turn.tools, turn.input_tokens, turn.started_at) for turn in local.log(run)]
        scores = [(one.name, one.score) for one in local.evaluations(run)]
        return turns, scores, local.get_run(run).input_tokens

    assert summary(again) == summary(run)


def test_a_fork_exports_with_its_inherited_turns_and_their_subagents(project, work):
    with project.start_run("lead") as run:
        with run.subagent("reader") as child:
            chat_turn(child, [ASK], "Read.")
        messages = [ASK]
        for said in "ABC":
            chat_turn(run, messages, said, result="fine")
    with project.fork(run.id, 0) as branch:
        chat_turn(branch, branch.messages, "D")
    trajectory = exported(project, branch.id, work)
    assert [step["message"] for step in trajectory["steps"]] == [ASK["content"], "A", "D"]
    assert trajectory["steps"][1]["observation"]["results"][1] == {
        "subagent_trajectory_ref": [{"trajectory_id": child.id}]
    }
    assert [inner["steps"][1]["message"] for inner in trajectory["subagent_trajectories"]] == ["Read."]
    assert trajectory["final_metrics"]["total_prompt_tokens"] == 30


def test_compaction_gives_the_same_histories_after_a_round_trip(local, work, scale):
    with local.start_run("analyst") as run:
        messages = [ASK]
        for turn in range(turns := scale(30, 600)):
            if turn % 12 == 11:
                messages[1:] = [{"role": "user", "content": f"Summary {turn}."}, *messages[-2:]]
            chat_turn(run, messages, f"Turn {turn}.", result=f"Result {turn}.")
    exported(local, run.id, work)
    [again] = import_file(local, work / f"{run.id}.json").runs
    for turn in (10, 11, 23, turns - 1):
        assert local.read_turn(again, turn).history == local.read_turn(run.id, turn).history


def test_images_are_files_beside_the_export_and_data_urls_over_http(remote, http, work):
    url = "data:image/png;base64," + base64.b64encode(b"\x89PNG plot").decode()
    with remote.start_run("analyst") as run:
        chat_turn(run, [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}])
    path = exported(remote, run.id, work)["steps"][0]["message"][0]["source"]["path"]
    assert (work / path).read_bytes() == b"\x89PNG plot"
    [again] = import_file(remote, work / f"{run.id}.json").runs
    assert http.get(f"runs/{again}/atif").json()["steps"][0]["message"][0]["source"]["path"] == url


def test_runs_of_no_known_dialect_are_valid_too(local, work):
    with local.start_run("odd") as run:
        assert len(exported(local, run.id, work / "empty")["steps"]) == 1
        with run.turn("Half a pair: \ud83d") as turn:
            turn.model_result({"answer": 42})
            turn.tool_result({"id": 7, "name": "f", "args": [1]}, local.put(b"bytes"))
        with run.turn({"other": 1}):
            pass
    user, first, _cut, second = exported(local, run.id, work)["steps"]
    assert (user["message"], first["message"], second["message"]) == ("Half a pair: \\ud83d", '{"answer":42}', "")
    assert first["tool_calls"] == [{"tool_call_id": "7", "function_name": "f", "arguments": {"input": [1]}}]


def test_export_replaces_no_file_and_stops_at_a_secret(project, work):
    with project.start_run("analyst") as run:
        chat_turn(run, [ASK], result="GITHUB_TOKEN=ghp_" + "a1B2c3D4e5F6" * 3)
    with refused("SECRETS_FOUND", "step 2"):
        export_atif(project, run.id, work)
    assert not list(work.iterdir())
    (work / "trajectory.json").write_text("mine")
    with refused("DESTINATION_EXISTS"):
        export_atif(project, run.id, work, allow_secrets=True)
    assert (work / "trajectory.json").read_text() == "mine"


def test_the_commands_import_a_folder_and_export_it(cli, work):
    [run] = cli.json("import", shared("runs/atif-v1.7-terminus2-continued"))["runs"]
    cli("export", run[:8], work / "out.json", "--format", "atif")
    assert len(own_steps(json.loads((work / "out.json").read_text()))) == 7
