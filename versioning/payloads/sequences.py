"""Long lists as Merkle trees whose node boundaries depend on the items, not on their positions.

Equal stretches of two lists therefore share nodes, and an edit anywhere rewrites O(log n) of them.
"""

import zlib
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from cas.errors import Invalid
from cas.references import StateRef
from versioning import records
from versioning.records import Record

# The chance that a node ends after an item. A reference takes some 340 bytes, so for those it is one in four,
# which keeps small the nodes that an append rewrites.
_REF_ODDS = 2**32 // 4
# For inline items the chance grows with their length, so that a node ends about every 2 KiB.
_ODDS_PER_CHARACTER = 2**32 // 2048
_MOST_REFS, _MOST_INLINE = 16, 1024


class Span(msgspec.Struct, frozen=True, gc=False):
    """A part of a `PayloadList` that stands for all the items of another `PayloadList`."""

    span: StateRef
    length: int


Part = str | StateRef | Span


class Sequence:
    """A list under construction. Appending costs O(1) nodes on average, and `copy` O(log n) time."""

    def __init__(self, emit: Callable[[Record], None], nodes: dict[tuple[Part, ...], Span] | None = None) -> None:
        self._emit = emit
        self._nodes = {} if nodes is None else nodes  # Those emitted already, by their parts. Copies share them.
        self._open: list[list[Part]] = [[]]  # For each level, the parts of the node that has no boundary yet.

    def copy(self) -> "Sequence":
        twin = Sequence(self._emit, self._nodes)
        twin._open = [list(parts) for parts in self._open]
        return twin

    def length(self) -> int:
        return sum(length_of(part) for parts in self._open for part in parts)

    def cleared(self) -> "Sequence":
        """An empty list that will not emit this one's nodes again."""
        return Sequence(self._emit, self._nodes)

    def extend(self, slots: Iterable[Any]) -> "Sequence":
        for slot in slots:
            self._push(slot, 0)
        return self

    def graft(self, part: Part, level: int) -> None:
        """Append a finished node of that level. Whatever level is given, the items stay in order."""
        self._open += [[] for _ in range(level - len(self._open))]
        # If a lower level has open parts, this one must come after them, so it joins the lowest such level.
        lowest_open = next((lower for lower in range(level) if self._open[lower]), level)
        self._push(part, lowest_open)

    def root(self) -> str | StateRef:
        """The slot of the whole list.

        Each level's open node has the open node of the level above as its first part. The root is thus
        the lowest open node, and appending an item seldom rewrites any other.
        """
        above: list[Part] = []
        for parts in reversed(self._open):
            if not above and len(parts) == 1 and isinstance(parts[0], Span):
                above = parts  # A single span needs no node around it.
            elif parts:
                above = [self._node([*above, *parts])]
        return above[0].span if above and isinstance(above[0], Span) else "[]"

    def _push(self, part: Part, level: int) -> None:
        if level == len(self._open):
            self._open.append([])
        parts = self._open[level]
        parts.append(part)
        if len(parts) > 1 and _is_boundary(part, len(parts)):
            self._open[level] = []
            self._push(self._node(parts), level + 1)

    def _node(self, parts: list[Part]) -> Span:
        key = tuple(parts)
        if (span := self._nodes.get(key)) is None:
            record = records.encode("PayloadList", {"items": key})
            self._emit(record)
            span = self._nodes[key] = span_of(record.ref, key)
        return span


def length_of(part: Part) -> int:
    return part.length if isinstance(part, Span) else 1


def span_of(node: StateRef, parts: Iterable[Part]) -> Span:
    return Span(node, sum(map(length_of, parts)))


def parts_of(node: Record) -> list[Part]:
    try:
        return [_part(part) for part in node.value["items"]]
    except (msgspec.ValidationError, TypeError, KeyError) as error:
        raise Invalid("INVALID_PAYLOAD", f"The list node {node.ref.digest} is malformed: {error}.") from None


def _part(part: Any) -> Part:
    if isinstance(part, str | StateRef | Span):
        return part
    return msgspec.convert(part, Span) if "span" in part else msgspec.convert(part, StateRef)


def _is_boundary(part: Part, count: int) -> bool:
    """Whether a node of `count` parts ends after `part`. Unless the node is full, that depends on the part's hash."""
    if isinstance(part, str):
        return zlib.crc32(part.encode()) < (len(part) + 3) * _ODDS_PER_CHARACTER or count >= _MOST_INLINE
    digest = part.span.digest if isinstance(part, Span) else part.digest
    return int(digest[7:15], 16) < _REF_ODDS or count >= _MOST_REFS
