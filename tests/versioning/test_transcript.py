"""The transcript keeps what compaction takes from the history."""

from tests.support.helpers import chat_turn

SYSTEM = {"role": "system", "content": "Be exact."}


def user(text):
    return {"role": "user", "content": text}


def said(project, run):
    return [message.get("content") for message in project.read_turn(run.id, -1).transcript]


def test_the_latest_reply_and_results_stand_once_at_its_end(local):
    messages = [user("go")]
    with local.start_run(agent="a") as run:
        for number in range(3):
            sent = list(messages)
            chat_turn(run, messages, f"a{number}", f"r{number}")
            past = local.read_turn(run.id, number)
            assert (past.history, past.transcript) == (sent, messages)


def test_compaction_shortens_the_history_and_not_the_transcript(local):
    with local.start_run(agent="a") as run:
        chat_turn(run, messages := [SYSTEM, user("go")], "a0", "r0")
        chat_turn(run, messages, "a1", "r1")
        chat_turn(run, [SYSTEM, user("summary")], "a2")
    assert said(local, run) == ["Be exact.", "go", "a0", "r0", "a1", "r1", "summary", "a2"]
    assert local.read_turn(run.id, 2).history == [SYSTEM, user("summary")]
    assert [turn.messages_dropped for turn in local.log(run.id)] == [0, 0, 3]


def test_a_repeated_message_counts_each_time_in_a_sliding_window(local):
    messages = []
    with local.start_run(agent="a") as run:
        for number in range(5):
            messages[:] = [*messages, user("continue")][-3:]
            chat_turn(run, messages, f"a{number}")
    assert said(local, run) == [text for number in range(5) for text in ("continue", f"a{number}")]


def test_a_reply_that_the_runner_rewords_is_kept_once(local):
    with local.start_run(agent="a") as run:
        with run.turn([user("go")]) as turn:
            turn.model_result({"choices": [{"message": {"role": "assistant", "content": "ls", "refusal": None}}]})
            turn.tool_result({"id": "1", "name": "shell"}, "a.csv")
        chat_turn(run, [user("go"), {"role": "assistant", "content": "ls"}, user("Observation: a.csv")], "done")
    assert said(local, run) == ["go", "ls", "Observation: a.csv", "done"]


def test_requests_that_hold_only_what_is_new_add_up(local):
    call = {"type": "function_call", "call_id": "c1", "name": "ls", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "c1", "output": "a.csv"}
    with local.start_run(agent="a") as run:
        with run.turn({"input": "go"}) as turn:
            turn.model_result({"id": "r1", "output": [call]})
            turn.tool_result(call, "a.csv")
        with run.turn({"input": [output], "previous_response_id": "r1"}) as turn:
            turn.model_result({"id": "r2", "output": []})
    assert local.read_turn(run.id, 1).transcript == [user("go"), call, output]


def test_a_caller_may_pass_its_own(local):
    own = [user("everything")]
    with local.start_run(agent="a") as run, run.turn([user("little")], transcript=own) as turn:
        turn.model_result("reply")
        own.append(user("and more"))
    past = local.read_turn(run.id, 0)
    assert (past.before.transcript, past.transcript, past.history) == (own[:1], own, [user("little")])
