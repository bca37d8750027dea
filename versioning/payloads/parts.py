"""Reading as much of a payload as fits in little memory, for what only shows or summarises it."""

from collections.abc import Iterable, Iterator
from typing import Any

from cas import limits
from cas.blobs import CHUNK, Blob, ObjectSource
from cas.errors import TooLarge
from cas.memory import Budget
from cas.references import TEXT, Ref
from versioning import records
from versioning.payloads.reader import PayloadReader, parsed, refusing_malformed, slot_ref, span_in
from versioning.records import Record, footprint

_LEFT_OUT = "…"
# Each object that we open counts as this many bytes more, which also bounds how many we open.
_OPENING = 8_192
_DEEPEST = 50


class PartReader(PayloadReader):
    """Builds about `room` bytes of values in all. A value that does not fit is cut, and `has_cut` is then true.

    A cut list or text has its beginning, and the list ends with its own reference. A cut mapping has all its keys,
    unless they are so many that they are stored as a list. Anything else that does not fit is replaced by its
    reference, or by an ellipsis if it has none.
    """

    def __init__(self, source: ObjectSource, room: int) -> None:
        self._room = Budget("A payload", room)
        super().__init__(source, self._room)
        # A text must be read to its end to be verified, even if we keep only its beginning.
        self._text_left = limits.VALUE_MEMORY
        self.has_cut = False

    def load_many(self, slots: Iterable[Any]) -> list[Any]:
        slots = list(slots)
        try:
            return super().load_many(slots)
        except TooLarge as error:
            if error.facts["limit"] == limits.NESTING:
                raise
        with refusing_malformed():
            return self._each(slots, self._room.left // 4, 0)  # The rest is kept for later calls.

    def _each(self, slots: list[Any], share: int, depth: int) -> list[Any]:
        """Each slot gets an equal part of what the earlier ones have left of `share`."""
        end = self._room.spent + share
        return [
            self._part(slot, (end - self._room.spent) // (len(slots) - index), depth)
            for index, slot in enumerate(slots)
        ]

    def _part(self, slot: Any, share: int, depth: int) -> Any:
        if isinstance(slot, str):
            # Inside a node, a slot has been counted with the node.
            fits = depth or self._take(footprint.of_json(slot), share)
            return parsed(slot, depth) if fits else _LEFT_OUT
        if not (ref := slot_ref(slot)):
            return slot
        if ref.media_type == TEXT:
            return self._text(ref, share)
        if ref.is_record:
            return self._container(ref, share, depth)
        content = self._open(ref, share, depth)
        return ref if content is None else parsed(content, depth)

    def _text(self, ref: Ref, share: int) -> str | Ref:
        kept = min(ref.size, (share - _OPENING) // 6, CHUNK)  # See `footprint.of_text`.
        if kept <= 0 or ref.size > self._text_left:
            self.has_cut = True
            return ref
        self._text_left -= ref.size
        self._room.spend(_OPENING + 6 * kept)
        start = b""
        for chunk in next(self._source.fetch([ref])).chunks():
            start += chunk[: kept - len(start)]
        if kept == ref.size:
            return start.decode(errors="surrogateescape")
        self.has_cut = True
        return start.decode(errors="ignore") + _LEFT_OUT

    def _container(self, ref: Ref, share: int, depth: int) -> Any:
        end = self._room.spent + share
        if not (node := self._node(ref, share, depth)):
            return ref
        if node.kind == "PayloadList":
            return list(self._beginning(node, end, depth))
        if node.kind != "PayloadMap":
            return slot_ref(node.value) if node.kind == "PayloadRef" else ref
        if "pairs" in node.value:
            pairs = self._part(node.value["pairs"], end - self._room.spent, depth + 1)
            whole_pairs = [pair for pair in pairs if _is_pair(pair)] if isinstance(pairs, list) else []
            return dict(whole_pairs) or ref
        entries = node.value["entries"]
        values = self._each([slot for _key, slot in entries], end - self._room.spent, depth + 1)
        return {parsed(key, depth): value for (key, _slot), value in zip(entries, values, strict=True)}

    def _beginning(self, node: Record, end: int, depth: int) -> Iterator[Any]:
        """A list's items, until `end` bytes of the room are spent. Each item may take half of what is left."""
        pending = node.value["items"][::-1]
        while pending:
            part, share = pending.pop(), end - self._room.spent
            span = span_in(part)
            if not span and (isinstance(part, str) or share > 4 * _OPENING):
                yield self._part(part, share // 2, depth + 1)
            elif span and (inner := self._node(span, share, depth)):
                pending += inner.value["items"][::-1]
            else:
                self.has_cut = True
                yield node.ref
                return

    def _node(self, ref: Ref, share: int, depth: int) -> Record | None:
        content = self._open(ref, share, depth)
        return None if content is None else records.decode(Blob(ref, content))

    def _open(self, ref: Ref, share: int, depth: int) -> bytes | None:
        """The bytes of a node or of JSON text, if their value fits in `share`."""
        if depth > _DEEPEST or not self._take(_OPENING + ref.size, share):
            self.has_cut = True
            return None
        content = next(self._source.fetch([ref])).read()
        size = footprint.of_nested_json(content) if ref.is_record else footprint.of_json(content)
        return content if self._take(size - ref.size, share - _OPENING - ref.size) else None

    def _take(self, size: int, share: int) -> bool:
        if size > share:
            self.has_cut = True
            return False
        self._room.spend(size)
        return True


def _is_pair(item: Any) -> bool:
    return isinstance(item, list) and len(item) == 2 and isinstance(item[0], str)
