"""Differences between two lists of messages. They are matched by slot, so equal messages are never read."""

from collections.abc import Hashable
from typing import Any

from versioning.diffs.alignment import Gap, gaps
from versioning.diffs.values import slot_key
from versioning.payloads.reader import PayloadReader, slot_ref
from versioning.payloads.writer import PayloadWriter


def message_gaps(reader: PayloadReader, old: Any, new: Any) -> list[Gap]:
    """The positions at which two lists of messages differ. `old` and `new` are the slots of the lists."""
    before, after = reader.items(old), reader.items(new)
    if bool(slot_ref(old)) == bool(slot_ref(new)):
        return gaps([*map(slot_key, before)], [*map(slot_key, after)])
    # The original system inlines messages of any size. To match them with ours, we work out their slots anew.
    writer = PayloadWriter(lambda _blob: None)

    def key(slot: Any) -> Hashable:
        return writer.put(reader.load(slot)) if isinstance(slot, str) else slot_key(slot)

    return gaps([*map(key, before)], [*map(key, after)])
