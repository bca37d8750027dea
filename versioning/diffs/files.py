"""Differences between two trees, with a line diff of each text file."""

import os
import posixpath
from collections.abc import Iterable
from typing import Literal

import msgspec

from cas import limits
from cas.blobs import ObjectSource, read_object
from cas.errors import Damaged, NotFound
from cas.references import DataRef, Ref, StateRef
from versioning.diffs.lines import SHOWN_LINES, TextDiff, diff_text
from versioning.trees.nodes import Entry, File, Symlink, decode_name
from versioning.trees.reader import Change, TreeReader

TEXT_BYTES = 8 * limits.MIB
PAGE_LINES = 10_000
# The most that one diff reads in all. Later files are listed without their lines.
_READ_BYTES = 64 * limits.MIB


class FileSide(msgspec.Struct):
    type: Literal["file", "symlink", "directory"]
    content: DataRef | None = None
    executable: bool = False
    target: str | None = None


class ContentDiff(msgspec.Struct):
    """A line diff, or in `note` why there is none."""

    text: TextDiff | None = None
    note: str = ""
    is_damaged: bool = False


class FileChange(msgspec.Struct):
    """Bytes of a path that are not UTF-8 are lone surrogates, as from `os.fsdecode`."""

    path: str
    kind: Literal["added", "removed", "changed"]
    old: FileSide | None
    new: FileSide | None
    text: TextDiff | None = None
    note: str = ""
    is_damaged: bool = False


def diff_trees(source: ObjectSource, old: StateRef, new: StateRef) -> list[FileChange]:
    """Every change, in the order of their paths. No file is read: `add_lines` does that."""
    return [_described(change) for change in sorted(TreeReader(source).changes(old, new), key=lambda c: c.path)]


def under(path: str, changes: Iterable[FileChange]) -> list[FileChange]:
    """The changes of one file, or of all that are below a folder."""
    prefix = posixpath.normpath(path).strip("/") + "/"
    return [change for change in changes if prefix == "./" or f"{change.path}/".startswith(prefix)]


def add_lines(source: ObjectSource, changes: Iterable[FileChange], *, lines: int = PAGE_LINES) -> None:
    """Give the changes their `text` or `note`, until there are `lines` in all or a bounded amount has been read."""
    size = _READ_BYTES
    lines_per_file = SHOWN_LINES if lines == PAGE_LINES else lines
    for change in changes:
        old, new = (side.content if side else None for side in (change.old, change.new))
        if old == new:
            continue
        if min(size, lines) <= 0:
            change.note = "Lines not compared, since so much else differs. Ask for this path alone."
            continue
        found = diff_contents(source, old, new, limit=min(lines, lines_per_file))
        change.text, change.note, change.is_damaged = found.text, found.note, found.is_damaged
        size -= sum(ref.size for ref in (old, new) if ref and ref.size <= TEXT_BYTES)
        lines -= sum(map(len, found.text.hunks)) if found.text else 0


def diff_contents(source: ObjectSource, old: Ref | None, new: Ref | None, *, limit: int = SHOWN_LINES) -> ContentDiff:
    """Between two stored files, of which one may be absent. Damage is a note, and not an error."""
    if any(ref and ref.size > TEXT_BYTES for ref in (old, new)):
        return ContentDiff(note=f"Over {TEXT_BYTES // limits.MIB} MiB, so its lines are not compared.")
    try:
        contents = [read_object(source, ref) if ref else b"" for ref in (old, new)]
    except (Damaged, NotFound) as error:
        return ContentDiff(note=str(error), is_damaged=True)
    if any(b"\0" in content[:8192] for content in contents):
        return ContentDiff(note="Binary.")
    before, after = (content.decode(errors="surrogateescape") for content in contents)
    return ContentDiff(diff_text(before, after, limit=limit))


def kind_of_change(old: object | None, new: object | None) -> Literal["added", "removed", "changed"]:
    if old is None:
        return "added"
    return "removed" if new is None else "changed"


def _described(change: Change) -> FileChange:
    old, new = (_side(entry) if entry else None for entry in (change.old, change.new))
    return FileChange(os.fsdecode(change.path), kind_of_change(old, new), old, new)


def _side(entry: Entry) -> FileSide:
    if isinstance(entry, File):
        return FileSide("file", entry.content, bool(entry.executable))
    if isinstance(entry, Symlink):
        return FileSide("symlink", target=os.fsdecode(decode_name(entry.target)))
    return FileSide("directory")
