"""Differences between two payloads, by path. `1`, `1.0` and `True` all differ, and NaN equals NaN."""

import json
from collections.abc import Hashable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, Literal

import msgspec

from cas.memory import Budget
from cas.references import Ref
from versioning.diffs.alignment import gaps
from versioning.diffs.lines import TextDiff, diff_text
from versioning.payloads.reader import PayloadReader, slot_ref
from versioning.records import jsontext

Path = tuple[str | int, ...]

_SHORT_TEXT = 80
_CHANGE_MEMORY = 600  # In bytes, by the time that a change has been sent as JSON.


class ValueChange(msgspec.Struct):
    """A position in a list is that of the new list, unless the item was removed.

    `reordered` is a mapping whose keys, given as `old` and `new`, come in another order.
    """

    path: Path
    kind: Literal["added", "removed", "changed", "reordered"]
    old: Any = None
    new: Any = None

    @property
    def label(self) -> str:
        """The path as code would write it: `plan.steps[2]`."""
        steps = (
            f".{step}" if isinstance(step, str) and step.isidentifier() else f"[{jsontext.dump(step).decode()}]"
            for step in self.path
        )
        return "".join(steps).removeprefix(".")

    def text_diff(self) -> TextDiff | None:
        """For a change between two strings that are too long to take in at a glance."""
        if not (isinstance(self.old, str) and isinstance(self.new, str)):
            return None
        is_short = all(len(text) <= _SHORT_TEXT and "\n" not in text for text in (self.old, self.new))
        return None if is_short else diff_text(self.old, self.new)


def _tagged(ref: Ref) -> list[str]:
    return ["\0ref", ref.to_line()]


# A value as text. Two values have the same text only if they would be recorded the same.
exact = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=_tagged).encode


def diff_values(old: Any, new: Any, path: Path = ()) -> Iterator[ValueChange]:
    """Raises once the changes would take too much memory. Each takes far more than a number that it reports."""
    budget = Budget("The differences between two values")
    for change in _diff(old, new, path):
        budget.spend(_CHANGE_MEMORY + 8 * len(str(change.path)))
        yield change


def _diff(old: Any, new: Any, path: Path) -> Iterator[ValueChange]:
    if isinstance(old, dict) and isinstance(new, dict):
        yield from _diff_mappings(old, new, path)
    elif isinstance(old, list) and isinstance(new, list):
        for i, j in pairs([*map(exact, old)], [*map(exact, new)]):
            if i is not None and j is not None:
                yield from _diff(old[i], new[j], (*path, j))
            elif i is not None:
                yield ValueChange((*path, i), "removed", old=old[i])
            elif j is not None:
                yield ValueChange((*path, j), "added", new=new[j])
    elif type(old) is not type(new) or (repr(old) != repr(new) if isinstance(old, float) else old != new):
        yield ValueChange(path, "changed", old, new)


def diff_slots(reader: PayloadReader, old: Any, new: Any) -> Iterator[ValueChange]:
    """The changes between two stored payloads. If their slots are equal, neither is read."""
    if slot_key(old) != slot_key(new):
        yield from diff_values(*reader.load_many([old, new]))


def slot_key(slot: Any) -> Hashable:
    """Slots with equal keys hold equal values."""
    return slot if isinstance(slot, str) else slot_ref(slot) or exact(slot)


def pairs(old: Sequence[Hashable], new: Sequence[Hashable]) -> Iterator[tuple[int | None, int | None]]:
    """The (old, new) position of each item that differs. One of the two is None for an added or removed item."""
    for gap in gaps(old, new):
        yield from zip_longest(gap.old, gap.new)


def _diff_mappings(old: dict[str, Any], new: dict[str, Any], path: Path) -> Iterator[ValueChange]:
    for key, item in old.items():
        if key in new:
            yield from _diff(item, new[key], (*path, key))
        else:
            yield ValueChange((*path, key), "removed", old=item)
    yield from (ValueChange((*path, key), "added", new=item) for key, item in new.items() if key not in old)
    before, after = [key for key in old if key in new], [key for key in new if key in old]
    if before != after:
        yield ValueChange(path, "reordered", before, after)
