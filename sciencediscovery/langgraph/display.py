"""Converting channel values for display: messages to the OpenAI chat dialect, and everything else to JSON."""

import itertools
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langgraph.checkpoint.base import Checkpoint
from langgraph.checkpoint.serde.types import TASKS

from cas.errors import Error
from versioning.conversations import dialects
from versioning.payloads.values import plain

Json = dict[str, Any]

START = "__start__"
# The prefixes of the channels that LangGraph uses to schedule nodes.
_TRIGGERS = ("branch:", "join:", "start:", TASKS, START)
_ARRAY_BYTES = 64 * 1024
_ROLES = {"human": "user", "ai": "assistant"}
# Providers repeat a message's tool calls among its content blocks.
_CALL_BLOCKS = ("tool_use", "tool_call", "function_call")


def is_internal(channel: str) -> bool:
    return channel.startswith((*_TRIGGERS, "__pregel"))


def conversation_channel(values: Mapping[str, Any], replayed: list[str]) -> str | None:
    """`messages`, or else the first list of LangChain messages. `replayed` names the DeltaChannels without a value."""
    if "messages" in replayed or type(values.get("messages")) is list:
        return "messages"
    for name, value in values.items():
        if type(value) is list and value and isinstance(value[-1], BaseMessage) and not is_internal(name):
            return name
    return None


def has_node_due(checkpoint: Checkpoint) -> bool:
    """Whether the graph has another step to run after this checkpoint."""
    for name, value in checkpoint["channel_values"].items():
        if name.startswith(_TRIGGERS) and not name.startswith("join:") and value != []:
            return True
    # A join that only some of its branches reached keeps its value, so it counts only if this step wrote to it.
    return any(name.startswith("join:") for name in checkpoint.get("updated_channels") or ())


def as_json(value: Any, depth: int = 0) -> Any:
    """A large array, or a value with no JSON form, becomes the name of its type. The checkpoint keeps the value."""
    size = getattr(value, "nbytes", None)
    if isinstance(size, int) and size > _ARRAY_BYTES:
        return f"<{type(value).__name__} of {size:,} bytes>"
    # The outer dicts are converted entry by entry, because that is where large arrays usually are.
    if not (type(value) is dict and depth < 2):
        with suppress(Error, TypeError, ValueError):
            return plain(value, "state")
    if isinstance(value, Mapping) and depth < 8:
        return {str(key): as_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset) and depth < 8:
        return [as_json(item, depth + 1) for item in value]
    return f"<{type(value).__name__}>"


def message_of(item: Any) -> Json:
    """A LangChain message, a `(role, content)` pair or any other value, as a chat message."""
    if isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str):
        return {"role": _ROLES.get(item[0], item[0]), "content": as_json(item[1])}
    if not isinstance(item, BaseMessage):
        body = as_json(item)
        return body if isinstance(body, dict) and "role" in body else {"role": "user", "content": body}
    content = item.content
    if isinstance(item, AIMessage) and item.tool_calls and isinstance(content, list):
        content = [block for block in content if dialects.mapping(block).get("type") not in _CALL_BLOCKS]
    role = "assistant" if isinstance(item, AIMessage) else getattr(item, "role", _ROLES.get(item.type, item.type))
    extras: Json = {"id": item.id, "name": item.name}
    if isinstance(item, AIMessage):
        calls = [*item.tool_calls, *item.invalid_tool_calls]
        extras["tool_calls"] = [{"id": call["id"], "name": call["name"], "args": call["args"]} for call in calls]
        extras["model"] = item.response_metadata.get("model_name") or item.response_metadata.get("model")
        extras["usage"] = item.usage_metadata
    elif isinstance(item, ToolMessage):
        extras |= {"tool_call_id": item.tool_call_id, "is_error": item.status == "error"}
    message: Json = as_json({"role": role, "content": content, **{key: part for key, part in extras.items() if part}})
    return message


def with_writes(messages: list[Json], writes: list[Any]) -> list[Json]:
    """The conversation after writes to its DeltaChannel. We cannot see the reducer, and assume `add_messages`."""
    by_id = {_id_of(message) or index: message for index, message in enumerate(messages)}
    spare_keys = itertools.count(len(messages))  # For messages without an id.
    for write in writes:
        items = write
        if type(write).__name__ == "Overwrite":
            by_id.clear()
            items = write.value
        for message in map(message_of, items if isinstance(items, list) else [items]):
            if message["role"] != "remove":
                by_id[_id_of(message) or next(spare_keys)] = message
            elif _id_of(message) == "__remove_all__":
                by_id.clear()
            else:
                by_id.pop(_id_of(message), None)
    return list(by_id.values())


def _id_of(message: Json) -> str:
    message_id = message.get("id")
    return message_id if isinstance(message_id, str) else ""


class TurnMessages(NamedTuple):
    """The conversation after a step of the graph, divided as if the step had been one model call and its tools."""

    history: list[Json]
    reply: Json | None
    results: list[tuple[Json, Any, bool]]  # Call, content, and whether it is an error.


def split_turn(old: list[Json], new: list[Json]) -> TurnMessages:
    """Divide `new`, the conversation after a step, by comparing it with `old`, the conversation before.

    New tool messages at its end are the results, and a new AI message before them is the reply. The rest is history.
    """
    has_only_grown = new[: len(old)] == old

    def is_gained(index: int, role: str) -> bool:
        if index < 0 or new[index]["role"] != role:
            return False
        return index >= len(old) if has_only_grown else new[index] not in old

    first_result = len(new)
    while is_gained(first_result - 1, "tool"):
        first_result -= 1
    before_results = new[:first_result]
    caller = next((message for message in reversed(before_results) if message["role"] != "tool"), None)
    calls = dialects.calls_in(caller)
    results = []
    for message in new[first_result:]:
        stand_in = {"id": message.get("tool_call_id"), "name": message.get("name")}
        call = next((call for call in calls if call.get("id") == stand_in["id"]), stand_in)
        results.append((dialects.normal_call(call), message.get("content"), message.get("is_error") is True))
    if is_gained(first_result - 1, "assistant"):
        return TurnMessages(before_results[:-1], before_results[-1], results)
    return TurnMessages(before_results, None, results)
