"""The objects of the real OpenAI and Anthropic clients are recorded as those clients send them."""

import anthropic
import openai
import pydantic
from openai.types.responses import ResponseFunctionToolCall

CALL = {"type": "function_call", "call_id": "c", "name": "add", "arguments": "{}", "async": False}
BLOCK = {"type": "tool_use", "id": "t", "name": "add", "input": {"a": 1}}


class Answer(pydantic.BaseModel):
    total: int = 0


def test_a_fork_can_send_their_objects_back_with_no_field_added_or_renamed(local):
    messages = [ResponseFunctionToolCall.construct(**CALL), anthropic.types.ToolUseBlock.construct(**BLOCK)]
    with local.start_run("a") as run, run.turn({"input": messages}) as turn:
        turn.model_result(Answer())
    assert local.fork(run.id, 0).history == [CALL, BLOCK]
    assert local.read_turn(run.id, 0).model_result == {"total": 0}


def test_a_request_may_hold_omitted_arguments_and_the_class_of_its_answer(local):
    request = {"messages": [], "tools": openai.NOT_GIVEN, "system": anthropic.omit, "response_format": Answer}
    with local.start_run("a") as run, run.turn(request) as turn:
        turn.model_result("3")
    assert local.read_turn(run.id, 0).model_input == {"messages": [], "response_format": Answer.model_json_schema()}
