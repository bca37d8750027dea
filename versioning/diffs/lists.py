"""Comparing and slicing stored lists. A long list is a tree of nodes, and only the nodes that matter are read."""

from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import Any, NamedTuple

from cas import limits
from cas.blobs import ObjectSource
from cas.references import Ref
from versioning import records
from versioning.diffs.alignment import gaps
from versioning.payloads.reader import PayloadReader, slot_ref
from versioning.payloads.sequences import Part, Span, length_of, parts_of

# A few small nodes can stand for an enormous list.
_MOST_PARTS = 5_000_000


class Stretch(NamedTuple):
    """At position `start` of the old list, `removed` items were replaced by the items whose slots are `added`."""

    start: int
    removed: int
    added: list[Any]


class Lists:
    """Reads stored lists, given their slots, and caches the nodes that it has read."""

    def __init__(self, source: ObjectSource) -> None:
        self._source = source
        self._nodes: dict[Ref, list[Part] | None] = {}

    def stretches(self, old: Any, new: Any) -> list[Stretch]:
        """The edits that turn one list into the other. Finding an append to n items takes O(log n) reads."""
        sides = [self._top_level(old), self._top_level(new)]
        opened = 0
        # Expand the longest nodes first. A shorter node that both lists share then shows on both sides, and is skipped.
        while unshared := _spans(sides[0]) ^ _spans(sides[1]):
            longest = max(span.length for span in unshared)
            chosen = {span for span in unshared if span.length == longest or 2 * span.length > longest}
            sides = [self._expand(parts, chosen) for parts in sides]
            opened += sum(map(len, sides))
            limits.check(opened, _MOST_PARTS, "Parts of two lists")
        before, after = sides
        starts = [0, *accumulate(map(length_of, before))]
        return [
            Stretch(
                starts[gap.old.start],
                starts[gap.old.stop] - starts[gap.old.start],
                self._items(after[gap.new.start : gap.new.stop], 0),
            )
            for gap in gaps(before, after)
        ]

    def items(self, slot: Any, start: int = 0, stop: int | None = None) -> list[Any]:
        """The slots of a list's items, from position `start` to before `stop`."""
        return self._items(self._top_level(slot), start, None if stop is None else max(stop - start, 0))

    def length(self, slot: Any) -> int:
        return sum(map(length_of, self._top_level(slot)))

    def _items(self, parts: list[Part], start: int, count: int | None = None) -> list[Any]:
        opened = 0
        while True:
            starts = [0, *accumulate(map(length_of, parts))]
            first = bisect_right(starts, start) - 1
            parts = parts[first : None if count is None else bisect_left(starts, start + count)]
            start -= starts[first]
            if not (spans := _spans(parts)):
                return parts
            parts = self._expand(parts, spans)
            opened += len(parts)
            limits.check(opened, _MOST_PARTS, "Parts of a list")

    def _top_level(self, slot: Any) -> list[Part]:
        if (ref := slot_ref(slot)) and ref.is_record:
            self._fetch([ref])
            if (parts := self._nodes[ref]) is not None:
                return parts
        return PayloadReader(self._source).items(slot)

    def _expand(self, parts: list[Part], spans: set[Span]) -> list[Part]:
        self._fetch([span.span for span in spans])
        inner: list[Part] = []
        for part in parts:
            if isinstance(part, Span) and part in spans:
                inner += self._nodes[part.span] or []
                limits.check(len(inner), _MOST_PARTS, "Parts of a list")
            else:
                inner.append(part)
        return inner

    def _fetch(self, refs: list[Ref]) -> None:
        if absent := [ref for ref in refs if ref not in self._nodes]:
            for record in records.read_many(self._source, absent):
                self._nodes[record.ref] = parts_of(record) if record.kind == "PayloadList" else None


def _spans(parts: list[Part]) -> set[Span]:
    return {part for part in parts if isinstance(part, Span)}
