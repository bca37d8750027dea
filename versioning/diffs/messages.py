"""Differences between two lists of messages. They are matched by slot, so equal messages are never read."""

from collections.abc import Hashable
from typing import Any, Literal

import msgspec

from versioning.diffs.alignment import Gap, gaps
from versioning.diffs.values import slot_key
from versioning.payloads.reader import PayloadReader, slot_ref
from versioning.payloads.writer import PayloadWriter


class MessageChange(msgspec.Struct):
    """A message that only one list has, at `index` in that list."""

    kind: Literal["added", "removed"]
    index: int
    message: Any


class MessageDiff(msgspec.Struct):
    """The counts are whole, also when `changes` was cut short."""

    changes: list[MessageChange]
    added: int
    removed: int
    kept: int


def diff_messages(reader: PayloadReader, old: Any, new: Any, *, limit: int | None = None) -> MessageDiff:
    """Between the slots of two lists, such as two states' `history`. Only the first `limit` changes are read."""
    before, after, found = message_gaps(reader, old, new)
    changes: list[MessageChange] = []
    for gap in found:
        changes += (MessageChange("removed", i, before[i]) for i in gap.old)
        changes += (MessageChange("added", j, after[j]) for j in gap.new)
    shown = changes[:limit]
    for change, message in zip(shown, reader.load_many(change.message for change in shown), strict=True):
        change.message = message
    added = sum(len(gap.new) for gap in found)
    return MessageDiff(shown, added, len(changes) - added, len(after) - added)


def message_gaps(reader: PayloadReader, old: Any, new: Any) -> tuple[list[Any], list[Any], list[Gap]]:
    """The slots of each list's messages, and where they differ."""
    before, after = reader.items(old), reader.items(new)
    if bool(slot_ref(old)) == bool(slot_ref(new)):
        return before, after, gaps([*map(slot_key, before)], [*map(slot_key, after)])
    # The original system inlines messages of any size. Those match ours once they have the slots that we would give.
    writer = PayloadWriter(lambda _blob: None)

    def key(slot: Any) -> Hashable:
        return writer.put(reader.load(slot)) if isinstance(slot, str) else slot_key(slot)

    return before, after, gaps([*map(key, before)], [*map(key, after)])
