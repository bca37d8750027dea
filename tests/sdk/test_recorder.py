"""A run's lifecycle, embedded and over REST."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.helpers import chat_turn, refused, write_files

ASK = {"role": "user", "content": "Count the rows."}


def test_a_turn_reads_back_with_its_input_results_state_and_files(project, work, tmp_path):
    request = {"model": "m", "messages": [ASK], "tools": [{"type": "function", "function": {"name": "wc"}}]}
    call = {"id": "c1", "type": "function", "function": {"name": "wc", "arguments": '{"path": "a.csv"}'}}
    reply = {"choices": [{"message": {"role": "assistant", "content": "Counting.", "tool_calls": [call]}}]}
    with project.start_run(agent="analyst", workspace=work, behavior={"model": "m"}, session="s1") as run:
        run.permissions["network"] = False
        run.environments["python"] = "3.11"
        with run.turn(request) as turn:
            turn.model_result(reply)
            write_files(work, {"out/count.txt": "3\n"})
            turn.tool_result(call, {"rows": 3})
            turn.state["plan"] = ["count"]

    past = project.read_turn(run.id, 0)
    assert (past.model_input, past.model_result, past.state) == (request, reply, {"plan": ["count"]})
    [result] = past.tool_results
    assert (result.call, result.content) == ({"id": "c1", "name": "wc", "args": {"path": "a.csv"}}, {"rows": 3})
    assert past.before.state == {}
    assert past.after.runtime["toolState"]["visible"] == ["wc"]
    assert past.after.authorities["permissions"] == {"network": False}
    assert past.after.authorities["environments"] == {"python": "3.11"}
    assert [note.fidelity for note in past.fidelity] == ["restorable", "reference-only", "external-side-effect"]
    info = project.get_run(run.id)
    assert (info.status, info.turns, info.model, info.session) == ("completed", 1, "m", "s1")
    project.restore(run.id, tmp_path / "back")
    assert (tmp_path / "back/out/count.txt").read_text() == "3\n"
    assert project.validate_closure(run.id).count > 10


def test_the_input_is_durable_before_the_model_is_called(project):
    with project.start_run(agent="a") as run, run.turn({"messages": [ASK]}):
        [attempt] = project.read_attempts(run.id, 0)
        assert attempt.model_input == {"messages": [ASK]}
        assert project.get_run(run.id).head is None


def test_a_turn_that_raises_leaves_the_head_and_keeps_its_attempt(project):
    with project.start_run(agent="a") as run:
        messages = [ASK]
        head = chat_turn(run, messages).step
        with pytest.raises(TimeoutError), run.turn({"messages": messages}) as turn:  # noqa: PT012
            turn.model_result("half a thought")
            raise TimeoutError("the tool hung")
        assert project.get_run(run.id).head == head
        chat_turn(run, messages)

    failed, committed = project.read_attempts(run.id, 1)
    assert (failed.error["type"], failed.error["message"]) == ("TimeoutError", "the tool hung")
    assert failed.model_result == "half a thought"
    assert committed.error is None
    assert [turn.attempts for turn in project.log(run.id)] == [1, 2]
    assert project.read_turn(run.id, 1).transcript == messages


def test_an_error_that_leaves_the_run_fails_it(project):
    with pytest.raises(KeyError), project.start_run(agent="a") as run, run.turn([ASK]):
        raise KeyError("lost")
    info = project.get_run(run.id)
    assert (info.status, info.error, info.turns) == ("failed", "KeyError: 'lost'", 0)


def test_each_retry_roots_its_own_input(project):
    with project.start_run(agent="a") as run, run.turn({"messages": [ASK], "temperature": 1}) as turn:
        turn.retry(error=ConnectionError("429"))
        turn.retry({"messages": [ASK], "temperature": 0})
        turn.model_result("done")
    attempts = project.read_attempts(run.id, 0)
    assert [attempt.model_input["temperature"] for attempt in attempts] == [1, 1, 0]
    assert attempts[0].error["message"] == "429"
    assert project.read_turn(run.id, 0).model_input["temperature"] == 0


def test_parallel_results_are_kept_in_call_order(project, work):
    calls = [{"type": "tool_use", "id": f"t{n}", "name": "write", "input": {"n": n}} for n in range(6)]
    finished = [threading.Event() for _ in range(7)]
    finished[6].set()

    def write(n):
        assert finished[n + 1].wait(30)
        (work / f"{n}.txt").write_text("x")
        return 1 / n

    def run_tool(call):
        turn.run_tool(call, write)
        finished[call["input"]["n"]].set()

    with project.start_run(agent="a", workspace=work) as run, run.turn([ASK]) as turn, ThreadPoolExecutor(6) as pool:
        turn.model_result({"role": "assistant", "content": calls, "stop_reason": "tool_use"})
        list(pool.map(run_tool, calls))

    past = project.read_turn(run.id, 0)
    assert [result.call["id"] for result in past.tool_results] == [call["id"] for call in calls]
    assert [result.is_error for result in past.tool_results] == [True] + [False] * 5
    assert [event["type"] for event in past.events["tool:t3"]] == ["tool_start", "tool_end"]
    assert [block["type"] for block in past.transcript[-1]["content"]] == ["tool_result"] * 6
    assert project.log(run.id)[0].files_added == 6


def test_what_is_recorded_is_what_was_passed_even_if_changed_in_place(project):
    messages = [{"role": "user", "content": "x" * 50, "weight": 1, "n": n} for n in range(200)]
    edits = [
        lambda: None,
        lambda: messages[3].update(weight=1.0),
        lambda: messages[3].update(weight=True),
        lambda: messages[70].update(role=messages[70].pop("role")),
        lambda: messages[199].update(number=messages[199].pop("n")),
        lambda: messages.append({"role": "user", "content": ["a"]}),
        lambda: messages[200]["content"].append("b"),
        lambda: (messages[130].update(n=None), messages.append({"role": "user", "content": "c"})),
        lambda: messages.extend({"role": "user", "content": f"{n}"} for n in range(70)),
        messages.pop,
        lambda: messages.pop(0),
    ]
    passed = []
    with project.start_run(agent="a") as run:
        for edit in edits:
            edit()
            passed.append(copy.deepcopy(messages))
            with run.turn({"messages": messages}) as turn:
                turn.model_result("ok")
    for index, expected in enumerate(passed):
        assert repr(project.read_turn(run.id, index).model_input["messages"]) == repr(expected)


def test_a_failing_observer_does_not_fail_the_run(project, caplog):
    seen = []

    def observer(event):
        seen.append(event["type"])
        raise RuntimeError("the UI is gone")

    with project.start_run(agent="a", on_event=observer) as run:
        chat_turn(run, [ASK], result="3")
    assert seen == ["turn_start", "model_result", "tool_result", "turn_committed"]
    assert project.get_run(run.id).status == "completed"
    assert "the UI is gone" in caplog.text


def test_revealing_a_tool_changes_the_state_and_not_the_manifest(project):
    request = {"messages": [ASK], "tools": [{"name": "search"}, {"name": "blast", "defer_loading": True}]}
    with project.start_run(agent="a") as run, run.turn(request) as turn:
        turn.reveal_tool("blast")
    past = project.read_turn(run.id, 0)
    assert past.before.runtime["toolState"]["visible"] == ["search"]
    assert past.after.runtime["toolState"]["visible"] == ["search", "blast"]
    assert past.before.record.manifest == past.after.record.manifest


def test_subagents_are_child_trajectories(project):
    with project.start_run(agent="lead", session="s") as run:
        with run.turn([ASK]) as turn, run.subagent("checker") as child:
            last = chat_turn(child, [ASK]).step
        chat_turn(run, [ASK])
    first, second = (project.read_turn(run.id, index) for index in (0, 1))
    assert (first.step.child_trajectories, second.step.child_trajectories) == ([last], [])
    assert second.after.authorities["children"] == [
        {"id": child.id, "agent": "checker", "status": "completed", "head": last.digest}
    ]
    assert (project.get_run(child.id).parent, project.get_run(child.id).session) == (run.id, "s")
    assert turn.step == first.ref


def test_one_agent_has_many_runs_at_once(project):
    def record(number):
        with project.start_run(agent="same") as run:
            messages = [ASK]
            for _ in range(3):
                chat_turn(run, messages, said=str(number))
        return run.id

    with ThreadPoolExecutor(4) as pool:
        ids = list(pool.map(record, range(4)))
    assert [[turn.said for turn in project.log(run)] for run in ids] == [[str(n)] * 3 for n in range(4)]


@pytest.mark.parametrize(
    ("reply", "tokens"),
    [
        ({"choices": [{"message": {"content": "a"}}], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}, (7, 2)),
        (
            {
                "output": [],
                "usage": {"input_tokens": 9, "output_tokens": 4, "input_tokens_details": {"cached_tokens": 5}},
            },
            (9, 4),
        ),
        ({"content": [], "usage": {"input_tokens": 3, "cache_read_input_tokens": 100, "output_tokens": 1}}, (103, 1)),
        ({"usage": {"prompt_tokens": "many", "completion_tokens": -1}}, (0, 0)),
    ],
    ids=["chat", "responses", "anthropic", "nonsense"],
)
def test_token_usage_is_read_from_the_reply(local, reply, tokens):
    with local.start_run(agent="a") as run:
        for _ in range(2):
            with run.turn([ASK]) as turn:
                turn.model_result(reply)
    info = local.get_run(run.id)
    assert (info.input_tokens, info.output_tokens) == (2 * tokens[0], 2 * tokens[1])


def test_a_run_id_is_used_once(project):
    project.start_run(agent="a", run_id="trial:1")
    with refused("RUN_EXISTS"):
        project.start_run(agent="a", run_id="trial:1")
    with refused("INVALID_NAME"):
        project.start_run(agent="a", run_id="a/b")


def test_a_turn_is_used_only_while_it_is_open(local):
    with local.start_run(agent="a") as run:
        with run.turn([ASK]) as turn, refused("TURN_IN_PROGRESS"), run.turn([ASK]):
            pass
        with refused("TURN_NOT_OPEN"):
            turn.model_result("late")


def test_the_harness_digest_follows_its_source(local, tmp_path):
    def harness_digest():
        run = local.start_run(agent="a", harness=tmp_path / "agent")
        revision = local.read_record(local.read_record(run.id).value["revision"]).value
        return local.read_record(local.read_record(revision["manifest"]).value["harness"]).value["digest"]

    write_files(tmp_path, {"agent/loop.py": "one"})
    first, again = harness_digest(), harness_digest()
    write_files(tmp_path, {"agent/loop.py": "two"})
    assert first == again != harness_digest()


def test_a_tool_may_wait_for_subagents_that_share_its_workspace(local, work):
    def help_out(name):
        with run.subagent(name, workspace=work) as child:
            chat_turn(child, [])
        return child.turns

    with local.start_run("a", workspace=work) as run, run.turn("Share it out.") as turn, ThreadPoolExecutor() as pool:
        call = {"id": "1", "name": "delegate", "args": {}}
        assert turn.run_tool(call, lambda: list(pool.map(help_out, "bc", timeout=30))) == [1, 1]
