"""The texts that a turn brings: what is new in its input, its reply, its tools' results and its files."""

import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from cas.references import StateRef
from sciencediscovery.search.words import words_of
from versioning.conversations import dialects
from versioning.diffs.lists import Stretch
from versioning.diffs.turn_content import TurnContent, bare_message
from versioning.runs.summaries import label
from versioning.trees.nodes import File
from versioning.trees.reader import TreeReader

_SYSTEM_PROMPTS = ("system", "instructions", "systemPrompt", "system_instruction")
_TEXT_BLOCKS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "thinking")
# A data URL, or bare base64. That has digits and both cases, which a gene or a protein does not.
_is_encoded = re.compile(
    r"data:[^,\s]{0,200};base64,|(?=.{0,99}[0-9])(?=.{0,99}[a-z])(?=.{0,99}[A-Z])[\w+/-]{256}", re.ASCII
).match
_STRUCTURE = ("role", "type", "status", "name", "cache_control", "index")
# Enough of a file's digest to tell it from any other.
DIGEST_DIGITS = 16


class Passage(NamedTuple):
    kind: Literal["message", "tool", "result", "path"]
    label: str
    body: str

    @property
    def key(self) -> str:
        return hashlib.sha256(_encoded("\0".join(self))).hexdigest()[:32]

    def packed(self) -> bytes:
        return zlib.compress(_encoded(self.body), 3)

    def words(self) -> list[str]:
        if self.kind != "path":
            return words_of(self.body)
        files = files_in(self.body)
        paths = words_of("\n".join(file.path for file in files if file.is_new))
        return paths + list({digest_word(file.digits): None for file in files if file.digits})


class Written(NamedTuple):
    """A line of a `path` passage."""

    path: str
    digits: str
    is_new: bool


def unpacked(body: bytes) -> str:
    return zlib.decompress(body).decode(errors="surrogatepass")


def files_in(body: str) -> list[Written]:
    return [Written(*line) for line in json.loads(body)]


def digest_word(digits: str) -> str:
    return f"§{digits[:DIGEST_DIGITS]}"


def of_input(turn: TurnContent, previous: TurnContent | None, gained: list[Stretch]) -> Iterator[Passage]:
    for name in _SYSTEM_PROMPTS:
        if (slot := turn.request[1].get(name)) and not (previous and previous.request[1].get(name) == slot):
            yield from _of_message({"role": "system", "content": turn.past.payloads.load(slot)})
    for stretch in gained:
        for message in stretch.added:
            yield from _of_message(message)


def of_output(turn: TurnContent) -> Iterator[Passage]:
    for message in turn.reply:
        yield from _of_message(message)
    for call, content in zip(turn.calls, turn.contents, strict=True):
        yield _of_call(dialects.mapping(call))
        yield Passage("result", "", _readable(content))


def of_files(trees: TreeReader, old: StateRef, new: StateRef) -> Iterator[Passage]:
    """One passage for all, so that a large workspace which many runs start from is indexed once."""
    files = [
        Written(
            os.fsdecode(change.path),
            change.new.content.hex[:DIGEST_DIGITS] if isinstance(change.new, File) else "",
            change.old is None,
        )
        for change in trees.changes(old, new)
        if change.new
    ]
    if files:
        yield Passage("path", "", json.dumps(files, separators=(",", ":")))


def _of_message(message: Any) -> Iterator[Passage]:
    """A reply or a result gives the same passages when it comes back in the next request."""
    if not isinstance(message, dict):
        yield Passage("message", "", _readable(message))
        return
    calls = dialects.calls_in(message)
    yield from (_of_call(dialects.normal_call(call)) for call in calls)
    if any(call is message for call in calls):
        return
    if message.get("role") in ("tool", "function") or str(message.get("type")).endswith("call_output"):
        yield Passage("result", "", _readable(message.get("content", message.get("output"))))
        return
    rest = {key: value for key, value in bare_message(message).items() if key not in (*_STRUCTURE, "tool_calls")}
    content = message.get("content")
    if isinstance(content, list):
        results = [block for block in dialects.mappings(content) if block.get("type") == "tool_result"]
        yield from (Passage("result", "", _readable(block.get("content"))) for block in results)
        content = [block for block in content if not any(block is other for other in calls + results)]
    parts = [content, *(value for key, value in rest.items() if key != "content")]
    yield Passage("message", label(message.get("role", message.get("type"))), _readable([*filter(None, parts)]))


def _of_call(call: dict[str, Any]) -> Passage:
    name = label(call.get("name"))
    try:
        arguments = _readable(call.get("args"))
    except RecursionError:  # Parsed from a string, so they were under no limit of depth.
        arguments = ""
    return Passage("tool", name, f"{name}\n{arguments}".rstrip())


def _readable(value: Any) -> str:
    """A value as lines of text. JSON in a string reads as the value itself would, without its escapes."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        try:
            return "\n".join(_lines(json.loads(value, parse_float=str, parse_int=str), ""))
        except (ValueError, RecursionError):
            return value
    return "\n".join(_lines(value, ""))


def _lines(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, dict):
        if value.get("type") in _TEXT_BLOCKS and (text := value.get("text", value.get("thinking"))) is not None:
            yield from _lines(text, key)
        else:
            yield from [key.rstrip()] if key else []
            for name, item in value.items():
                yield from _lines(item, f"{name}: ")
    elif isinstance(value, list):
        yield from [key.rstrip()] if key else []
        for item in value:
            yield from _lines(item, "")
    elif isinstance(value, str):
        yield key + ("" if _is_encoded(value) else value)
    elif isinstance(value, int | float) or (value is None and key):
        yield key + json.dumps(value)


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
