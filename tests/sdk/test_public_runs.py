"""Public runs of real agents go through the SDK to gunicorn, and read back exactly."""

import json
from itertools import pairwise

from tests.support.helpers import shared


def split_at_replies(items):
    """(what the model saw, its reply, what followed), for each assistant message."""
    starts = [index for index, item in enumerate(items) if item.get("role") == "assistant"]
    return [(items[:start], items[start], items[start + 1 : end]) for start, end in pairwise([*starts, len(items)])]


def science_runs():
    for line in shared("runs/openai-responses-science-3runs.jsonl").read_text().splitlines():
        source, turns = json.loads(line), []
        settings = source["responses_create_params"]
        for seen, reply, rest in split_at_replies(settings["input"] + source["response"]["output"]):
            calls = {item["call_id"]: item for item in rest if item["type"] == "function_call"}
            outputs = [item for item in rest if item["type"] == "function_call_output"]
            results = [(calls.get(item["call_id"], {"id": item["call_id"]}), item["output"]) for item in outputs]
            turns.append(({**settings, "input": seen}, {"output": [reply, *calls.values()]}, results))
        yield turns


def swe_agent_run():
    history = json.loads(shared("runs/openai-chat-swe-agent.traj").read_text())["history"]
    return [
        (
            {"messages": seen},
            reply,
            [(call, result["content"]) for call, result in zip(reply["tool_calls"], rest, strict=True)],
        )
        for seen, reply, rest in split_at_replies(history)
    ]


def replay(project, turns):
    with project.start_run(agent="replay") as run:
        for request, reply, results in turns:
            with run.turn(request) as turn:
                turn.model_result(reply)
                for call, content in results:
                    turn.tool_result(call, content)
    return run.id


def test_public_runs_read_back_exactly_and_show_in_the_browser(remote, http, tab, project_name):
    runs = [*science_runs(), swe_agent_run()]
    assert [len(turns) for turns in runs] == [12, 17, 17, 11]
    for turns in runs:
        run = replay(remote, turns)
        for index, (request, reply, results) in enumerate(turns):
            past, over_rest = remote.read_turn(run, index), http.get(f"runs/{run}/turns/{index}").json()
            assert repr((past.model_input, past.model_result)) == repr((request, reply))
            assert repr((over_rest["model_input"], over_rest["model_result"])) == repr((request, reply))
            assert [result.content for result in past.tool_results] == [content for _call, content in results]
        assert past.transcript[: len(past.history)] == past.history
        assert remote.validate_closure(run).count > len(turns)
        tab.goto(f"/admin/p/{project_name}/runs/{run}/")
        tab.get_by_role("link", name="1", exact=True).first.click()
        assert remote.log(run)[1].tools[0] in tab.inner_text("main")
    assert tab.complaints == []
