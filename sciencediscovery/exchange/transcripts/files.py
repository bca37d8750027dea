"""Reading a transcript file as JSON, and the side files that it names: media, subagents and continuations."""

import codecs
import os
import re
from collections import deque
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

from cas import limits
from cas.blobs import Blob, blob_of, blob_of_file, shown
from cas.errors import Invalid
from cas.memory import Budget, scaled
from cas.references import Ref
from versioning.payloads.values import plain
from versioning.records import footprint, jsontext

ITEM_MEMORY = 400  # The bytes that a `JsonItem` takes besides its value.
_PADDING = re.compile(rb"\A(?:\xef\xbb\xbf|[ \t])++")
# Matches a URL, a drive letter, an absolute path, and characters that no portable path has.
_NOT_RELATIVE = re.compile(r"^[a-zA-Z][a-zA-Z0-9+.-]*:|^/|[\\\x00\ud800-\udfff]")
# A media file must have one of these extensions. Otherwise a transcript could call `.env` an image, and get it stored.
_MEDIA_NAME = re.compile(
    r".*\.(png|jpe?g|gif|webp|wav|mp3|mpe?g|mpga|mp4|m4a|aac|og[ag]|opus|flac|webm|aiff?)", re.IGNORECASE
)


def read_bytes(path: Path) -> bytes:
    Budget(f"The file {shown(path)}", scaled(limits.TRANSCRIPT_BYTES)).spend(path.stat().st_size)
    return path.read_bytes()


class JsonItem(NamedTuple):
    place: str  # For messages, such as "Line 3 of runs.jsonl".
    value: Any
    line: bytes | None = None  # The value's text in UTF-8, if it is one line of several.


def parse_json_or_lines(content: bytes, name: str, budget: Budget) -> list[JsonItem]:
    """The one value of a JSON file or each value of a JSON Lines file."""
    try:
        text = jsontext.as_utf8(content)
        deque(footprint.decoded_chunks(text, "utf-8", "surrogatepass"), maxlen=0)
    except UnicodeDecodeError as error:
        raise Invalid(
            "INVALID_JSON", f"{name} is not UTF-8 or UTF-16 text: {error.reason}. Save it as UTF-8."
        ) from None
    lines = (
        (f"Line {number} of {name}", stripped)
        for number, line in enumerate(re.finditer(rb"([^\r\n]*)(\r\n?|\n|\Z)", text), 1)
        if (stripped := _stripped(line[1]))
    )

    def item(place: str, line: bytes) -> JsonItem:
        budget.spend(ITEM_MEMORY)
        return JsonItem(place, jsontext.parse(line, place, budget), line)

    first = next(lines, None)
    if first is None:
        raise Invalid("UNKNOWN_TRANSCRIPT", f"{name} is empty.")
    try:
        values = [item(*first)]
    except Invalid:  # The first line is not a value by itself, so this is not JSON Lines.
        return [JsonItem(name, jsontext.parse(text, name, budget))]
    values += starmap(item, lines)
    return values if len(values) > 1 else [JsonItem(name, values[0].value)]


def _stripped(line: bytes) -> bytes:
    """Files that were joined end to end may each have brought a byte order mark."""
    return _PADDING.sub(b"", line, count=1).rstrip(b" \t").removesuffix(codecs.BOM_UTF8)


class SideFiles:
    """The files that one run's source names. A file that is absent or refused adds a note, and is not an error."""

    def __init__(self, folder: Path | None, notes: list[str], budget: Budget) -> None:
        self.folder = folder
        self._budget = budget
        self.notes = notes
        self.blobs: dict[str, Blob] = {}  # By path within the folder.
        self.contents: list[Any] = []  # For the run's id: each document's value and each media file's digest.

    def find(self, name: str, base: Path | None, what: str) -> Path | None:
        """Resolve `name` against the folder `base`. Returns None unless it is a regular file inside `self.folder`."""
        if _NOT_RELATIVE.search(name):
            fault = "was refused: only relative paths with '/' are followed, and no URL is fetched"
        elif self.folder is None or base is None:
            fault = "is absent: this import has no side files"
        elif not (path := Path(os.path.realpath(base / name))).is_relative_to(self.folder):
            fault = "was refused: it leads out of the imported file's folder"
        elif not os.path.isfile(path):
            fault = "is absent"
        else:
            return path
        self.note(what, name, fault)
        return None

    def note(self, what: str, name: str, fault: str) -> None:
        self.notes.append(f"The {what} {name[:200]!r} {fault}.")

    def media(self, name: str, base: Path | None, what: str) -> Ref | None:
        if not (path := self.find(name, base, what)):
            return None
        if not _MEDIA_NAME.fullmatch(path.name):
            self.note(what, name, "was refused: it is not named as an image or audio file")
            return None
        if (key := self._key(path)) not in self.blobs:
            self.blobs[key] = blob_of_file(path)
            self.contents.append(self.blobs[key].ref.digest)
        return self.blobs[key].ref

    def document(self, path: Path) -> Any:
        content, key = read_bytes(path), self._key(path)
        self.blobs[key] = blob_of(content)
        self.contents.append(plain(jsontext.parse(content, key, self._budget), key))
        return self.contents[-1]

    def _key(self, path: Path) -> str:
        assert self.folder
        return shown(path.relative_to(self.folder))
