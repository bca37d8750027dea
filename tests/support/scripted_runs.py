"""Runs that follow one script, in any of three dialects, for tests that compare or search them."""

import json
import uuid

from tests.support.helpers import write_files


def fresh():
    return uuid.uuid4().hex


def exchange(dialect, said, args, result):
    """A reply, its call and what they add to the history, with new ids throughout, as a provider would give."""
    call_id, usage = fresh(), {"input_tokens": uuid.uuid4().int % 1000}
    if dialect == "anthropic":
        call = {"type": "tool_use", "id": call_id, "name": "fit", "input": args}
        blocks = [{"type": "thinking", "thinking": "hm", "signature": fresh()}, {"type": "text", "text": said}, call]
        answer = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": result}]}
        reply = {"id": fresh(), "role": "assistant", "content": blocks, "stop_reason": "tool_use", "usage": usage}
        return reply, call, [{"role": "assistant", "content": blocks}, answer]
    function = {"name": "fit", "arguments": json.dumps(args)}
    if dialect == "responses":
        call = {"type": "function_call", "id": fresh(), "call_id": call_id, **function}
        text = {"type": "message", "id": fresh(), "role": "assistant", "content": [{"type": "text", "text": said}]}
        answer = {"type": "function_call_output", "call_id": call_id, "output": result}
        return {"id": fresh(), "output": [text, call], "usage": usage}, call, [text, call, answer]
    call = {"id": call_id, "type": "function", "function": function}
    message = {"role": "assistant", "content": said, "tool_calls": [call]}
    reply = {"id": fresh(), "choices": [{"message": message}], "usage": usage}
    return reply, call, [message, {"role": "tool", "tool_call_id": call_id, "content": result}]


def record(project, name, *, turns=6, dialect="chat", workspace=None, behavior=None, **at_4):
    """A run of a fixed script. `at_4` changes a part of turn 4."""
    messages = [{"role": "user", "content": "Fit the curve."}]
    with project.start_run("analyst", run_id=name, workspace=workspace, behavior=behavior) as run:
        for number in range(turns):
            usual = {"said": f"step {number}", "args": {"id": number}, "result": f"r{number} " * 90, "state": number}
            part = usual | {"temperature": 0, "file": f"a\n{number}\n", "edit": len} | (at_4 if number == 4 else {})
            part["edit"](messages)
            with run.turn({"model": "m", "temperature": part["temperature"], "messages": messages}) as turn:
                reply, call, added = exchange(dialect, part["said"], part["args"], part["result"])
                turn.model_result(reply)
                turn.tool_result(call, part["result"])
                turn.state["n"] = part["state"]
                if workspace:
                    write_files(workspace, {"out/fit.txt": part["file"]})
            messages += added
    return name
