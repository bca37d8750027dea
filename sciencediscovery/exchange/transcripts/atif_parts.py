"""The pieces of an ATIF step, from messages of any dialect. What does not fit ATIF's types goes as text or `extra`."""

import base64
import math
import re
from typing import Any

import msgspec

from cas.blobs import ObjectSource, read_object
from cas.references import DataRef, StateRef
from versioning.conversations import dialects
from versioning.conversations.dialects import Json, mapping, mappings
from versioning.records import jsontext

# The media types that ATIF allows, and a file name's ending for each.
MEDIA = {
    **{f"image/{kind}": kind for kind in ("png", "jpeg", "gif", "webp")},
    **{f"audio/{kind}": kind for kind in ("wav", "aac", "ogg", "flac", "webm", "aiff")},
    "audio/mpeg": "mp3",
    "audio/mp4": "m4a",
}
_ALIASES = {"image/jpg": "image/jpeg", "audio/mp3": "audio/mpeg", "audio/m4a": "audio/mp4", "audio/x-wav": "audio/wav"}
# Blocks that have a field of their own in a step.
_ELSEWHERE = ("tool_use", "tool_result", "thinking", "redacted_thinking")


def content_of(content: Any, source: ObjectSource) -> str | list[Json]:
    """Text, or a list of parts if there is an image or a sound among them."""
    if not (isinstance(content, list) and content and all("type" in mapping(block) for block in content)):
        return "" if content is None else as_text(content)
    parts = [_part(block, source) for block in content if block["type"] not in _ELSEWHERE]
    return "\n".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else jsontext.dump(portable(value)).decode()


def portable(value: Any) -> Any:
    """With references in their JSON form, and half a surrogate pair, which most parsers refuse, as a visible escape."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {portable(key): portable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [portable(item) for item in value]
    return msgspec.to_builtins(value)


def _part(block: Json, source: ObjectSource) -> Json:
    if isinstance(text := block.get("text", block.get("refusal")), str):
        return {"type": "text", "text": text}
    inner = mapping(block.get("source") or block.get("input_audio"))
    link = block.get("image_url")
    path = mapping(link).get("url", link) or inner.get("url") or inner.get("path")
    media_type = str(inner.get("media_type") or _media_type(inner, path)).lower()
    media_type, data = _ALIASES.get(media_type, media_type), inner.get("data")
    if media_type in MEDIA and isinstance(stored := inner.get("content"), DataRef | StateRef):
        data = base64.b64encode(read_object(source, stored)).decode()
    if isinstance(data, str):
        path = f"data:{media_type};base64,{data}"
    if media_type not in MEDIA or not isinstance(path, str):
        return {"type": "text", "text": as_text(block)}
    return {"type": media_type.partition("/")[0], "source": {"media_type": media_type, "path": path}}


def _media_type(inner: Json, path: Any) -> str:
    if "format" in inner:
        return f"audio/{inner['format']}"
    if found := re.match(r"data:([^;,]+)", str(path)):
        return found[1]
    return "image/" + str(path).partition("?")[0].rpartition(".")[2]


def spoken(messages: list[Any], source: ObjectSource) -> Json:
    """The `message` and `reasoning_content` of a reply."""
    blocks: list[Any] = []
    thoughts: list[Any] = []
    for message in messages:
        body = message if isinstance(message, dict) else {"content": message}
        content = body.get("content") or body.get("refusal")
        if body.get("type") == "reasoning":
            thoughts += [block.get("text") for block in mappings(body.get("summary")) + mappings(content)]
        elif "role" not in body and "type" in body:
            blocks += [] if dialects.calls_in(body) else [body]  # Such as a search that the provider ran.
        else:
            thoughts += [body.get("reasoning_content") or body.get("reasoning")]
            thoughts += [block.get("thinking") for block in mappings(content)]
            if isinstance(content, list) and all("type" in mapping(block) for block in content):
                blocks += content
            elif content:
                blocks.append({"type": "text", "text": as_text(content)})
    reasoning = "\n".join(thought for thought in thoughts if thought and isinstance(thought, str))
    return {"message": content_of(blocks, source) if blocks else ""} | present(reasoning_content=reasoning)


def tool_call(call: Json, stand_in_id: str) -> Json:
    """ATIF wants arguments to be an object, so any others go under the key `input`."""
    arguments = call.get("args")
    return {
        "tool_call_id": stand_in_id if call.get("id") is None else as_text(call["id"]),
        "function_name": as_text(call.get("name") or ""),
        "arguments": arguments if isinstance(arguments, dict) else {} if arguments is None else {"input": arguments},
    }


def metrics_of(reply: Any) -> Json:
    usage = mapping(mapping(reply).get("usage"))
    details = mapping(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    cached = usage.get("cached_tokens", usage.get("cache_read_input_tokens", details.get("cached_tokens")))
    cost = usage.get("cost_usd")
    prompt, completion = dialects.usage_of(reply)
    series = {"prompt_token_ids": (int,), "completion_token_ids": (int,), "logprobs": (int, float)}
    return present(
        prompt_tokens=prompt or None,
        completion_tokens=completion or None,
        cached_tokens=cached if type(cached) is int else None,
        cost_usd=cost
        if (type(cost) is float and math.isfinite(cost)) or (type(cost) is int and abs(cost) < 2**53)
        else None,
        extra=mapping(usage.get("extra")),
        **{
            key: values
            for key, types in series.items()
            if isinstance(values := usage.get(key), list) and all(type(value) in types for value in values)
        },
    )


def present(**fields: Any) -> Json:
    """Without those that say nothing."""
    return {key: value for key, value in fields.items() if value not in (None, "", [], {})}
