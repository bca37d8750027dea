"""The pieces of an ATIF step, from messages of any dialect. What ATIF has no type for becomes text."""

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

# The media types that ATIF allows, and the file extension for each.
MEDIA = {
    **{f"image/{kind}": kind for kind in ("png", "jpeg", "gif", "webp")},
    **{f"audio/{kind}": kind for kind in ("wav", "aac", "ogg", "flac", "webm", "aiff")},
    "audio/mpeg": "mp3",
    "audio/mp4": "m4a",
}
_ALIASES = {"image/jpg": "image/jpeg", "audio/mp3": "audio/mpeg", "audio/m4a": "audio/mp4", "audio/x-wav": "audio/wav"}
# Content blocks that ATIF does not put in `message`. Calls, results and reasoning have their own fields in a step.
_NOT_CONTENT = ("tool_use", "tool_result", "thinking", "redacted_thinking")
# Lists with a value for each token, and the types that ATIF allows in them.
_PER_TOKEN_METRICS = {"prompt_token_ids": (int,), "completion_token_ids": (int,), "logprobs": (int, float)}


def content_of(content: Any, source: ObjectSource) -> str | list[Json]:
    """Text, or a list of parts if there is an image or a sound among them."""
    if not (isinstance(content, list) and content and all("type" in mapping(block) for block in content)):
        return "" if content is None else as_text(content)
    parts = [_part(block, source) for block in content if block["type"] not in _NOT_CONTENT]
    if all("text" in part for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else jsontext.dump(portable(value)).decode()


def portable(value: Any) -> Any:
    """`value` as JSON that any parser reads. References become objects, and a lone surrogate a visible escape."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {portable(key): portable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [portable(item) for item in value]
    return msgspec.to_builtins(value)


def _part(block: Json, source: ObjectSource) -> Json:
    """A content block of any dialect as ATIF's text, image or audio. Any other block becomes its JSON text."""
    text = block.get("text", block.get("refusal"))
    if isinstance(text, str):
        return {"type": "text", "text": text}
    inner = mapping(block.get("source") or block.get("input_audio"))
    link = block.get("image_url")
    path = mapping(link).get("url", link) or inner.get("url") or inner.get("path")
    media_type = str(inner.get("media_type") or _media_type(inner, path)).lower()
    media_type = _ALIASES.get(media_type, media_type)
    data, stored = inner.get("data"), inner.get("content")
    if media_type in MEDIA and isinstance(stored, DataRef | StateRef):
        data = base64.b64encode(read_object(source, stored)).decode()
    if isinstance(data, str):
        path = f"data:{media_type};base64,{data}"
    if media_type not in MEDIA or not isinstance(path, str):
        return {"type": "text", "text": as_text(block)}
    return {"type": media_type.partition("/")[0], "source": {"media_type": media_type, "path": path}}


def _media_type(inner: Json, path: Any) -> str:
    """For a block that states none: from its audio format, its data URL or its file extension."""
    if "format" in inner:
        return f"audio/{inner['format']}"
    if found := re.match(r"data:([^;,]+)", str(path)):
        return found[1]
    return "image/" + str(path).partition("?")[0].rpartition(".")[2]


def reply_fields(messages: list[Any], source: ObjectSource) -> Json:
    """The `message` and `reasoning_content` of a reply."""
    blocks: list[Any] = []
    thoughts: list[Any] = []
    for message in messages:
        body = message if isinstance(message, dict) else {"content": message}
        content = body.get("content") or body.get("refusal")
        if body.get("type") == "reasoning":
            thoughts += [block.get("text") for block in mappings(body.get("summary")) + mappings(content)]
        elif "role" not in body and "type" in body:
            if not dialects.calls_in(body):
                blocks.append(body)  # An item that is no message or call, such as a search that the provider ran.
        else:
            thoughts += [body.get("reasoning_content") or body.get("reasoning")]
            thoughts += [block.get("thinking") for block in mappings(content)]
            if isinstance(content, list) and all("type" in mapping(block) for block in content):
                blocks += content
            elif content:
                blocks.append({"type": "text", "text": as_text(content)})
    reasoning = "\n".join(thought for thought in thoughts if thought and isinstance(thought, str))
    text = content_of(blocks, source) if blocks else ""
    return {"message": text} | without_empty(reasoning_content=reasoning)


def tool_call(call: Json, fallback_id: str) -> Json:
    """ATIF wants arguments to be an object, so any others go under the key `input`."""
    arguments = call.get("args")
    if arguments is None:
        arguments = {}
    elif not isinstance(arguments, dict):
        arguments = {"input": arguments}
    return {
        "tool_call_id": fallback_id if call.get("id") is None else as_text(call["id"]),
        "function_name": as_text(call.get("name") or ""),
        "arguments": arguments,
    }


def metrics_of(reply: Any) -> Json:
    usage = mapping(mapping(reply).get("usage"))
    details = mapping(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    cached = usage.get("cached_tokens", usage.get("cache_read_input_tokens", details.get("cached_tokens")))
    cost = usage.get("cost_usd")
    prompt, completion = dialects.usage_of(reply)
    is_cost_valid = (type(cost) is float and math.isfinite(cost)) or (type(cost) is int and abs(cost) < 2**53)
    per_token = {}
    for key, types in _PER_TOKEN_METRICS.items():
        values = usage.get(key)
        if isinstance(values, list) and all(type(value) in types for value in values):
            per_token[key] = values
    return without_empty(
        prompt_tokens=prompt or None,
        completion_tokens=completion or None,
        cached_tokens=cached if type(cached) is int else None,
        cost_usd=cost if is_cost_valid else None,
        extra=mapping(usage.get("extra")),
        **per_token,
    )


def without_empty(**fields: Any) -> Json:
    """The fields that are not None or empty. Zero and False are kept."""
    return {key: value for key, value in fields.items() if value not in (None, "", [], {})}
