"""The texts to index for a turn: what is new in its input, its reply, its tools' results and its files."""

import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from cas import limits, memory
from cas.blobs import CHUNK
from cas.errors import TooLarge
from cas.references import StateRef
from sciencediscovery.search.words import words_of
from versioning.conversations import dialects
from versioning.diffs.lists import Stretch
from versioning.diffs.turn_content import TurnContent, bare_message
from versioning.records import footprint
from versioning.runs.summaries import label
from versioning.trees.nodes import File
from versioning.trees.reader import TreeReader

_SYSTEM_PROMPTS = ("system", "instructions", "systemPrompt", "system_instruction")
_TEXT_BLOCKS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "thinking")
# A data URL or bare base64, which is not worth indexing. Asking for digits and both cases spares DNA and proteins.
_is_encoded = re.compile(
    r"data:[^,\s]{0,200};base64,|(?=.{0,99}[0-9])(?=.{0,99}[a-z])(?=.{0,99}[A-Z])[\w+/-]{256}", re.ASCII
).match
_STRUCTURAL_KEYS = ("role", "type", "status", "name", "cache_control", "index")
# Enough of a file's digest to tell it from any other.
DIGEST_DIGITS = 16


class Passage(NamedTuple):
    """A text that is not yet stored as a `Text`. The body of a `path` passage is a JSON list of `ChangedFile`s."""

    kind: Literal["message", "tool", "result", "path"]
    label: str
    body: str

    @property
    def key(self) -> str:
        return hashlib.sha256(_encoded("\0".join(self))).hexdigest()[:32]

    def packed(self) -> bytes:
        return zlib.compress(_encoded(self.body), 3)

    def words(self, *, at_most: int) -> list[str] | None:
        """None if there are more than `at_most`."""
        if self.kind != "path":
            return words_of(self.body, at_most)
        files = files_in(self.body)
        paths = words_of("\n".join(file.path for file in files if file.is_new), at_most - len(files))
        if paths is None:
            return None
        return paths + list({digest_word(file.digits): None for file in files if file.digits})


class ChangedFile(NamedTuple):
    """A file that a turn added or changed."""

    path: str
    digits: str  # The start of its digest. Empty for a folder or a link.
    is_new: bool


def unpacked(body: bytes) -> str:
    inflater = zlib.decompressobj()
    text = inflater.decompress(body, CHUNK)
    if not inflater.eof:
        memory.expect(limits.VALUE_MEMORY)  # We cannot tell how much more there is.
        text = zlib.decompress(body)
    return text.decode(errors="surrogatepass")


def files_in(body: str) -> list[ChangedFile]:
    return [ChangedFile(*line) for line in json.loads(body)]


def digest_word(digits: str) -> str:
    """The tag under which a file's digest is indexed."""
    return f"§{digits[:DIGEST_DIGITS]}"


def of_input(turn: TurnContent, previous: TurnContent | None, gained: list[Stretch]) -> Iterator[Passage]:
    """The system prompt if it has changed, and the messages that the model's input has `gained`."""
    for name in _SYSTEM_PROMPTS:
        slot = turn.request[1].get(name)
        is_unchanged = previous and previous.request[1].get(name) == slot
        if slot and not is_unchanged:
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
    """One passage for all the files, so that a large workspace which many runs start from is indexed once."""
    files = [
        ChangedFile(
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
    """A reply or result that is sent back in the next request must give the same passages as in `of_output`."""
    if not isinstance(message, dict):
        yield Passage("message", "", _readable(message))
        return
    calls = dialects.calls_in(message)
    yield from (_of_call(dialects.normal_call(call)) for call in calls)
    if any(call is message for call in calls):  # In some dialects, a call is a message by itself.
        return
    if message.get("role") in ("tool", "function") or str(message.get("type")).endswith("call_output"):
        yield Passage("result", "", _readable(message.get("content", message.get("output"))))
        return
    rest = {key: value for key, value in bare_message(message).items() if key not in (*_STRUCTURAL_KEYS, "tool_calls")}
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
    except RecursionError:  # Arguments that were parsed from a string have escaped our limit on nesting.
        arguments = ""
    return Passage("tool", name, f"{name}\n{arguments}".rstrip())


def _readable(value: Any) -> str:
    """A value as lines of text. A string of JSON is parsed first, so that its escapes do not hide words."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        try:
            memory.Budget("A text").spend(footprint.of_json(value))
            return "\n".join(_lines(json.loads(value, parse_float=str, parse_int=str), ""))
        except (ValueError, RecursionError, TooLarge):
            return value
    return "\n".join(_lines(value, ""))


def _lines(value: Any, prefix: str) -> Iterator[str]:
    """`prefix` is `KEY: ` for the value of a key, and otherwise empty."""
    if isinstance(value, dict):
        text = value.get("text", value.get("thinking")) if value.get("type") in _TEXT_BLOCKS else None
        if text is not None:
            yield from _lines(text, prefix)
            return
        if prefix:
            yield prefix.rstrip()
        for key, item in value.items():
            yield from _lines(item, f"{key}: ")
    elif isinstance(value, list):
        if prefix:
            yield prefix.rstrip()
        for item in value:
            yield from _lines(item, "")
    elif isinstance(value, str):
        yield prefix if _is_encoded(value) else prefix + value
    elif isinstance(value, int | float) or (value is None and prefix):
        yield prefix + json.dumps(value)


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
