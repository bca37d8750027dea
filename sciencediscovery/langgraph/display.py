"""What a checkpoint's channels look like to a person: a conversation in the OpenAI chat dialect, and a JSON state."""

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
_TRIGGERS = ("branch:", "join:", "start:", TASKS, START)
_ARRAY_BYTES = 64 * 1024
_ROLES = {"human": "user", "ai": "assistant"}
# Providers repeat a message's tool calls among its content blocks.
_CALL_BLOCKS = ("tool_use", "tool_call", "function_call")


def is_internal(channel: str) -> bool:
    return channel.startswith((*_TRIGGERS, "__pregel"))


def conversation_channel(values: Mapping[str, Any], replayed: list[str]) -> str | None:
    if "messages" in replayed or type(values.get("messages")) is list:
        return "messages"
    lists = ((name, value) for name, value in values.items() if type(value) is list and not is_internal(name))
    return next((name for name, value in lists if value and isinstance(value[-1], BaseMessage)), None)


def has_more_to_do(checkpoint: Checkpoint) -> bool:
    """Whether a node is due. A join that was only partly reached has other triggers beside it, or is never due."""
    return any(
        name.startswith(_TRIGGERS) and not name.startswith("join:") and value != []
        for name, value in checkpoint["channel_values"].items()
    ) or any(name.startswith("join:") for name in checkpoint.get("updated_channels") or ())


def shown(value: Any, depth: int = 0) -> Any:
    """A JSON value. What has no such form is named by its type: the checkpoint has the value itself."""
    if isinstance(size := getattr(value, "nbytes", None), int) and size > _ARRAY_BYTES:
        return f"<{type(value).__name__} of {size:,} bytes>"
    if not (type(value) is dict and depth < 2):  # Arrays are mostly found in dicts.
        with suppress(Error, TypeError, ValueError):
            return plain(value, "state")
    if isinstance(value, Mapping) and depth < 8:
        return {str(key): shown(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset) and depth < 8:
        return [shown(item, depth + 1) for item in value]
    return f"<{type(value).__name__}>"


def message_of(item: Any) -> Json:
    if isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str):
        return {"role": _ROLES.get(item[0], item[0]), "content": shown(item[1])}
    if not isinstance(item, BaseMessage):
        body = shown(item)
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
    message: Json = shown({"role": role, "content": content, **{key: part for key, part in extras.items() if part}})
    return message


def with_writes(messages: list[Json], writes: list[Any]) -> list[Json]:
    """The conversation after writes to its DeltaChannel. The graph's reducer is unknown, so act as `add_messages`."""
    by_id = {_id_of(message) or index: message for index, message in enumerate(messages)}
    unnamed = itertools.count(len(messages))
    for write in writes:
        if is_overwrite := type(write).__name__ == "Overwrite":
            by_id.clear()
        items = write.value if is_overwrite else write
        for message in map(message_of, items if isinstance(items, list) else [items]):
            if message["role"] != "remove":
                by_id[_id_of(message) or next(unnamed)] = message
            elif _id_of(message) == "__remove_all__":
                by_id.clear()
            else:
                by_id.pop(_id_of(message), None)
    return list(by_id.values())


def _id_of(message: Json) -> str:
    return name if isinstance(name := message.get("id"), str) else ""


class Exchange(NamedTuple):
    """A step, as if it had been one model call and its tools."""

    history: list[Json]
    reply: Json | None
    results: list[tuple[Json, Any, bool]]  # Call, content, and whether it is an error.


def exchange(old: list[Json], new: list[Json]) -> Exchange:
    """The reply and results are the last messages that the conversation has gained. The rest are its history."""
    has_only_grown = new[: len(old)] == old

    def is_gained(end: int, role: str) -> bool:
        return (
            end > 0 and new[end - 1]["role"] == role and (end > len(old) if has_only_grown else new[end - 1] not in old)
        )

    end = len(new)
    while is_gained(end, "tool"):
        end -= 1
    asked = dialects.calls_in(next((message for message in reversed(new[:end]) if message["role"] != "tool"), None))
    results = []
    for message in new[end:]:
        unasked = {"id": message.get("tool_call_id"), "name": message.get("name")}
        call = next((call for call in asked if call.get("id") == unasked["id"]), unasked)
        results.append((dialects.normal_call(call), message.get("content"), message.get("is_error") is True))
    if not is_gained(end, "assistant"):
        return Exchange(new[:end], None, results)
    return Exchange(new[: end - 1], new[end - 1], results)
