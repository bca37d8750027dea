"""What we need to know about the shapes of OpenAI chat, OpenAI Responses and Anthropic messages.

Everything here takes any plain JSON value, and finds nothing in a shape that it does not know.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cas.errors import Invalid, TooLarge
from cas.memory import Budget
from versioning.records import jsontext

Json = dict[str, Any]

_HISTORY_KEYS = ("messages", "input", "history", "contents")
_CALL_TYPES = ("function_call", "custom_tool_call", "tool_use")
_RESULT_TYPES = ("function_call_output", "custom_tool_call_output", "tool_result")


def mapping(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def mappings(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def history_key(request: Json) -> str | None:
    """The key under which a request has its list of messages."""
    return next((key for key in _HISTORY_KEYS if isinstance(request.get(key), list)), None)


def history_of(request: Any) -> list[Any]:
    if isinstance(request, list):
        return request
    if key := history_key(mapping(request)):
        return list(request[key])
    prompt = request if isinstance(request, str) else mapping(request).get("input", mapping(request).get("prompt"))
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else []


def tool_names(request: Any) -> list[str]:
    """The tools that the model can see. One that is marked for deferred loading is not among them."""
    tools = [tool for tool in mappings(mapping(request).get("tools")) if not tool.get("defer_loading")]
    names = (mapping(tool.get("function")).get("name") or tool.get("name") or tool.get("type") for tool in tools)
    return [name for name in names if isinstance(name, str)]


def reply_messages(reply: Any) -> list[Any]:
    """A reply as the message or items that it adds to the conversation."""
    body = mapping(reply)
    if choices := mappings(body.get("choices")):
        return [choices[0].get("message") or {"role": "assistant", "content": choices[0].get("text")}]
    if isinstance(body.get("output"), list):
        return list(body["output"])
    if "assistantMessage" in body:
        return [body["assistantMessage"]]
    if "stop_reason" in body and "content" in body:
        return [{"role": "assistant", "content": body["content"]}]
    if "role" in body:
        return [body]
    if isinstance(reply, list) and any("role" in item or "call_id" in item for item in mappings(reply)):
        return reply
    return [{"role": "assistant", **body}] if "content" in body else [{"role": "assistant", "content": reply}]


def number_of(value: Any) -> float | None:
    """A finite number, or text that spells one. Anything else gives None."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def usage_of(reply: Any) -> tuple[int, int]:
    """Input tokens, cached ones included, and output tokens."""
    usage = mapping(mapping(reply).get("usage"))

    def count(*keys: str) -> int:
        """The first plausible count under one of these keys, or 0."""
        for key in keys:
            value = number_of(usage[key]) if key in usage else None
            if value is not None and 0 < value < 2**40:
                return int(value)
        return 0

    cached = count("cache_read_input_tokens") + count("cache_creation_input_tokens")  # Anthropic counts these apart.
    input_tokens = count("prompt_tokens") or count("input_tokens", "inputTokens") + cached
    return input_tokens, count("completion_tokens", "output_tokens", "outputTokens")


def text_of(message: Any) -> str:
    content = message.get("content") if isinstance(message, dict) else message
    if isinstance(content, str):
        return content
    return "\n".join(block["text"] for block in mappings(content) if isinstance(block.get("text"), str))


def calls_in(message: Any) -> list[Json]:
    """The tool calls of one message or item, as they came."""
    body = mapping(message)
    blocks = [block for block in [body, *mappings(body.get("content"))] if block.get("type") in _CALL_TYPES]
    return mappings(body.get("tool_calls")) + mappings([body.get("function_call")]) + blocks


def role_of(message: Any) -> str:
    role = mapping(message).get("role")
    return role.strip().lower() if isinstance(role, str) else ""


def is_from_model(message: Any) -> bool:
    kind = mapping(message).get("type")
    is_item = isinstance(kind, str) and (kind == "reasoning" or kind.endswith("_call"))
    return is_item or role_of(message) == "assistant"


def grouped(messages: Iterable[Any]) -> Iterator[list[Any]]:
    """Group the items of each reply, which has at most one assistant message. Every other message is a group of one."""
    reply: list[Any] = []
    has_spoken = False
    for message in messages:
        from_model = is_from_model(message)
        if reply and (not from_model or (has_spoken and (role_of(message) or message["type"] == "reasoning"))):
            yield reply
            reply, has_spoken = [], False
        if from_model:
            reply.append(message)
            has_spoken |= bool(role_of(message))
        else:
            yield [message]
    if reply:
        yield reply


def results_in(message: Any) -> list[tuple[Any, Any, bool]]:
    """The (call id, content, is error) of each tool result in one message or item."""
    body = mapping(message)
    if role_of(body) in ("tool", "function"):
        return [(next(iter(answered_ids(body)), None), body.get("content"), body.get("is_error") is True)]
    if str(body.get("type")).endswith("_call_output"):
        return [(body.get("call_id"), body.get("output"), False)]
    return [
        (block.get("tool_use_id"), block.get("content", ""), block.get("is_error") is True)
        for block in mappings(body.get("content"))
        if block.get("type") == "tool_result"
    ]


def answered_ids(message: Any) -> list[str]:
    """The ids of the calls that one message or item holds results for."""
    body = mapping(message)
    blocks = [block for block in [body, *mappings(body.get("content"))] if block.get("type") in _RESULT_TYPES]
    several = body.get("tool_call_ids")
    ids = [body.get("tool_call_id"), *(several if isinstance(several, list) else [])]
    ids += [block.get("call_id") or block.get("tool_use_id") for block in blocks]
    return [found for found in ids if isinstance(found, str)]


def normal_call(call: Json, budget: Budget | None = None) -> Json:
    """`{id, name, args}`. Arguments whose JSON is broken or too large stay text, with `argsParseError`."""
    inner = mapping(call.get("function") or call.get("custom")) or call
    normal: Json = {
        "id": call.get("call_id") or call.get("id"),
        "name": inner.get("name"),
        "args": next((inner[key] for key in ("args", "arguments", "input") if key in inner), {}),
    }
    if isinstance(inner.get("arguments"), str):
        try:
            normal["args"] = jsontext.parse(inner["arguments"] or "{}", "The arguments", budget)
        except (Invalid, TooLarge) as error:
            normal["argsParseError"] = error.message
    return normal


def result_messages(reply: Sequence[Any], results: Sequence[tuple[Json, Any, bool]]) -> list[Json]:
    """Each (normal call, content, is error) as the dialect of `reply` would send it back."""
    style = next((call.get("type") for message in reply for call in calls_in(message)), None)
    answers = [(call["id"], _as_content(content), is_error) for call, content, is_error in results]
    if style == "tool_use" and answers:
        blocks = [
            {
                "type": "tool_result",
                "tool_use_id": call_id,
                "content": content,
                **({"is_error": True} if is_error else {}),
            }
            for call_id, content, is_error in answers
        ]
        return [{"role": "user", "content": blocks}]
    if style in _CALL_TYPES:
        return [{"type": f"{style}_output", "call_id": call_id, "output": content} for call_id, content, _ in answers]
    return [{"role": "tool", "tool_call_id": call_id, "content": content} for call_id, content, _ in answers]


def _as_content(content: Any) -> Any:
    """The APIs take text or content blocks. Anything else goes as its JSON text, unless it holds references."""
    if isinstance(content, str) or (
        isinstance(content, list) and content and all("type" in mapping(item) for item in content)
    ):
        return content
    try:
        return jsontext.dump(content).decode()
    except TypeError:
        return content
