"""From slots to values."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from cas import limits
from cas.batching import batches
from cas.blobs import Blob, ObjectSource
from cas.errors import Invalid
from cas.references import TEXT, Ref, as_ref
from versioning import records
from versioning.records import Record, canonical, jsontext

_CONTAINERS = ("PayloadList", "PayloadMap")
_AT_ONCE = 2_000
# What a value costs in memory besides its text.
_OVERHEAD = 256
# A few small nodes can stand for an enormous value. Past this size, the whole is measured before any more is built.
_MEASURE_PAST = 16 * limits.MIB
# Our own structure adds some levels to what a user gave. A much deeper value would overflow its reader's stack.
_DEEPEST = limits.NESTING + 50


def slot_ref(slot: Any) -> Ref | None:
    """The object that a slot names, if it names one."""
    if isinstance(slot, Ref):
        return slot
    return as_ref(slot) if isinstance(slot, dict) and "pool" in slot and "digest" in slot else None


class PayloadReader:
    """Fetches a level of nodes at a time, and keeps what it has fetched. Every value it returns is a fresh copy."""

    def __init__(self, source: ObjectSource) -> None:
        self._source = source
        self._blobs: dict[Ref, Blob] = {}
        self._expanded = 0  # About how many bytes of values the current call has built.
        self._unmeasured: list[Any] = []  # The current call's slots, until their whole size has been checked.

    def load(self, slot: Any) -> Any:
        return self.load_many([slot])[0]

    def load_many(self, slots: Iterable[Any]) -> list[Any]:
        slots = list(slots)
        self._fetch(slots, values=True)
        self._expanded, self._unmeasured = 0, slots
        try:
            return [self._value(slot) for slot in slots]
        except RecursionError:
            raise jsontext.too_deep("A payload") from None
        except (ValueError, TypeError, KeyError) as error:
            raise _malformed(error) from None

    def items(self, slot: Any) -> list[Any]:
        """The slots of a list's items, without reading the items where the list is split."""
        self._fetch([slot], values=False)
        self._expanded, self._unmeasured = 0, [slot]
        ref = slot_ref(slot)
        if ref and isinstance(node := self._blobs[ref], Record) and node.kind == "PayloadList":
            try:
                return [slot_ref(item) or item for item in self._items(node)]
            except (TypeError, KeyError) as error:
                raise _malformed(error) from None
        whole = self.load(slot)
        if not isinstance(whole, list):
            raise _malformed("expected a list")
        return [jsontext.dump(item).decode() for item in whole]

    def _fetch(self, slots: list[Any], *, values: bool) -> None:
        """Fetch everything under `slots`. Without `values`, fetch only the nodes of lists, and not their items."""
        seen: set[Ref] = set()
        size = 0
        while level := [ref for ref in dict.fromkeys(map(slot_ref, slots)) if ref and ref not in seen]:
            seen.update(level)
            absent = [ref for ref in level if ref not in self._blobs]
            size += sum(ref.size for ref in absent)
            _check_size(size)
            for batch in batches(absent, _AT_ONCE):
                for blob in self._source.fetch(batch):
                    self._blobs[blob.ref] = records.decode(blob) if blob.ref.is_record else Blob(blob.ref, blob.read())
            slots = []
            for ref in level:
                if isinstance(node := self._blobs[ref], Record) and node.kind in _CONTAINERS:
                    slots += node.dependencies if values else _spans(node)

    def _value(self, slot: Any, depth: int = 0) -> Any:
        if depth > _DEEPEST:
            raise RecursionError
        if isinstance(slot, str):
            self._count(len(slot))
            return _parsed(slot, depth)
        ref = slot_ref(slot)
        if not ref:
            return slot
        blob = self._blobs[ref]
        self._count(ref.size)
        if not isinstance(blob, Record):
            if ref.media_type == TEXT:
                return blob.read().decode(errors="surrogateescape")
            return _parsed(blob.read(), depth)
        if blob.kind == "PayloadList":
            return [self._value(item, depth + 1) for item in self._items(blob)]
        if blob.kind == "PayloadRef":
            return as_ref(blob.value)
        if blob.kind != "PayloadMap":
            return ref  # A list of records, such as a run's observations.
        if "pairs" in blob.value:
            return dict(self._value(blob.value["pairs"], depth + 1))
        return {json.loads(key): self._value(item, depth + 1) for key, item in blob.value["entries"]}

    def _items(self, node: Record) -> Iterator[Any]:
        stack = [iter(node.value["items"])]
        while stack:
            for part in stack[-1]:
                if span := _span(part):
                    self._count(span.size)
                    if not isinstance(inner := self._blobs[span], Record):
                        raise _malformed("a span must be a PayloadList")
                    stack.append(iter(inner.value["items"]))
                    break
                yield part
            else:
                stack.pop()

    def _count(self, size: int) -> None:
        self._expanded += size + _OVERHEAD
        if self._expanded > _MEASURE_PAST and self._unmeasured:
            self._measure(self._unmeasured)
            self._unmeasured = []

    def _measure(self, slots: list[Any]) -> None:
        """Refuse slots that would expand past the limit. A repeated node is counted, not expanded, so this is quick."""
        level, size = Counter(filter(None, map(slot_ref, slots))), 0
        while level:
            deeper: Counter[Ref] = Counter()
            for ref, times in level.items():
                size += times * ref.size
                if isinstance(node := self._blobs.get(ref), Record) and node.kind in _CONTAINERS:
                    size += times * _OVERHEAD * _part_count(node)
                    for inner in canonical.Survey(node.value).refs:
                        deeper[as_ref(inner)] += times
            _check_size(size)
            level = deeper


def _parsed(text: str | bytes, depth: int) -> Any:
    """Parse JSON text that lies `depth` levels down in a payload, unless that would nest the payload too deeply."""
    value = json.loads(text)
    levels_left = _DEEPEST - depth
    if len(text) <= 2 * levels_left or _brackets(text) <= levels_left:
        return value
    level = [value]
    while level := [item for item in level if type(item) in (dict, list)]:
        depth += 1
        if depth > _DEEPEST:
            raise RecursionError
        level = list(chain.from_iterable(item.values() if type(item) is dict else item for item in level))
    return value


def _brackets(text: str | bytes) -> int:
    if isinstance(text, str):
        return text.count("[") + text.count("{")
    return text.count(b"[") + text.count(b"{")


def _part_count(node: Record) -> int:
    fields = node.value.values() if isinstance(node.value, dict) else ()
    return sum(len(parts) for parts in fields if isinstance(parts, list | tuple))


def _check_size(size: int) -> None:
    limits.check(size, limits.PAYLOAD_BYTES, "Bytes that a payload expands to")


def _span(part: Any) -> Ref | None:
    if isinstance(part, dict):
        return as_ref(part["span"]) if "span" in part else None
    return getattr(part, "span", None)


def _spans(node: Record) -> list[Ref]:
    items = node.value.get("items") if isinstance(node.value, dict) else None
    if not isinstance(items, list | tuple):
        return []
    return [span for span in map(_span, items) if span]


def _malformed(cause: object) -> Invalid:
    return Invalid("INVALID_PAYLOAD", f"A payload is malformed: {cause}.")
