"""From slots to values."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from cas import limits
from cas.batching import batches
from cas.blobs import Blob, ObjectSource
from cas.errors import Invalid
from cas.memory import Budget
from cas.references import TEXT, Ref, as_ref
from versioning import records
from versioning.records import Record, footprint, jsontext

_CONTAINERS = ("PayloadList", "PayloadMap")
_AT_ONCE = 2_000
# What a value costs in memory besides its text.
_OVERHEAD = 64
# Our own structure adds some levels to what a user gave. A much deeper value would overflow its reader's stack.
_DEEPEST = limits.NESTING + 50


def slot_ref(slot: Any) -> Ref | None:
    """The object that a slot names, if it names one."""
    if isinstance(slot, Ref):
        return slot
    return as_ref(slot) if isinstance(slot, dict) and "pool" in slot and "digest" in slot else None


class PayloadReader:
    """Fetches a level of nodes at a time, and keeps what it has fetched. Every value it returns is a fresh copy.

    A few small nodes can stand for an enormous value, so each value is measured before any of it is built. It is paid
    for from `budget`. Without one, each call has a budget of its own.
    """

    def __init__(self, source: ObjectSource, budget: Budget | None = None) -> None:
        self._source = source
        self._budget = budget
        self._limit = budget.limit if budget else None
        self._forget()

    @property
    def size(self) -> int:
        """About how many bytes of memory it has fetched, and built from its budget."""
        return self._fetched.spent + (self._budget.spent if self._budget else 0)

    def load(self, slot: Any) -> Any:
        return self.load_many([slot])[0]

    def load_many(self, slots: Iterable[Any]) -> list[Any]:
        slots = list(slots)
        with refusing_malformed():
            self._prepare(slots, values=True)
            return [self._value(slot) for slot in slots]

    def items(self, slot: Any) -> list[Any]:
        """The slots of a list's items, without reading the items where the list is split."""
        if (ref := slot_ref(slot)) and ref.is_record:
            with refusing_malformed():
                self._prepare([slot], values=False)
                if isinstance(node := self._blobs[ref], Record) and node.kind == "PayloadList":
                    return [slot_ref(item) or item for item in self._items(node)]
        whole = self.load(slot)
        if not isinstance(whole, list):
            raise _malformed("expected a list")
        return [jsontext.dump(item).decode() for item in whole]

    def _forget(self) -> None:
        self._blobs: dict[Ref, Blob] = {}
        self._sizes: dict[Ref, int] = {}  # The memory that each object's value takes, without the objects it names.
        self._fetched = Budget("A payload", self._limit)

    def _prepare(self, slots: list[Any], *, values: bool) -> None:
        """Fetch and pay for everything under `slots`. Without `values`, only the nodes of lists, not their items.

        A repeated node is counted and not expanded, so a refusal is quick.
        """
        if self._fetched.spent > limits.SMALL_MEMORY and not self._budget:
            self._forget()  # Or what earlier calls fetched would count against this one.
        budget = self._budget or Budget("A payload")
        size = sum(footprint.of_json(slot) + _OVERHEAD for slot in slots if isinstance(slot, str))
        level: dict[Ref, int] = {}  # How many times each object occurs at this depth.
        for ref in filter(None, map(slot_ref, slots)):
            level[ref] = level.get(ref, 0) + 1
        while level and size <= budget.left:
            self._fetch([ref for ref in level if ref not in self._blobs])
            deeper: dict[Ref, int] = {}
            for ref, times in level.items():
                size += times * self._sizes[ref]
                for inner in _named_by(self._blobs[ref], values=values):
                    deeper[inner] = deeper.get(inner, 0) + times
            level = deeper
        budget.spend(size)

    def _fetch(self, refs: list[Ref]) -> None:
        self._fetched.spend(sum(ref.size for ref in refs))
        for batch in batches(refs, _AT_ONCE):
            for blob in self._source.fetch(batch):
                ref, content = blob.ref, blob.read()
                kept = blob if isinstance(blob, Record) else Blob(ref, content)
                if ref.is_record:
                    size = footprint.of_nested_json(content)
                    self._fetched.spend(size - ref.size)
                    kept = records.decode_stored(kept)
                else:
                    size = footprint.of_text(content) if ref.media_type == TEXT else footprint.of_json(content)
                self._blobs[ref], self._sizes[ref] = kept, size + _OVERHEAD

    def _value(self, slot: Any, depth: int = 0) -> Any:
        if depth > _DEEPEST:
            raise RecursionError
        if isinstance(slot, str):
            return parsed(slot, depth)
        ref = slot_ref(slot)
        if not ref:
            return slot
        blob = self._blobs[ref]
        if not isinstance(blob, Record):
            if ref.media_type == TEXT:
                return blob.read().decode(errors="surrogateescape")
            return parsed(blob.read(), depth)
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
                if span := span_in(part):
                    if not isinstance(inner := self._blobs[span], Record) or inner.kind != "PayloadList":
                        raise _malformed("a span must be a PayloadList")
                    stack.append(iter(inner.value["items"]))
                    break
                yield part
            else:
                stack.pop()


@contextmanager
def refusing_malformed() -> Iterator[None]:
    """Turn what goes wrong in reading a malformed payload into a refusal."""
    try:
        yield
    except RecursionError:
        raise jsontext.too_deep("A payload") from None
    except (ValueError, TypeError, KeyError) as error:
        raise _malformed(error) from None


def parsed(text: str | bytes, depth: int) -> Any:
    """Parse JSON text that lies `depth` levels down in a payload, unless that would nest the payload too deeply."""
    # Given bytes, `json` would also read UTF-16, whose size we have not measured.
    value = json.loads(text if isinstance(text, str) else text.decode("utf-8-sig", "surrogatepass"))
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


def span_in(part: Any) -> Ref | None:
    """The list that a part of a `PayloadList` stands for, unless the part is an item."""
    if isinstance(part, dict):
        return as_ref(part["span"]) if "span" in part else None
    return getattr(part, "span", None)


def _named_by(node: Blob, *, values: bool) -> Iterable[Ref]:
    """The objects that a node's value is built from, each as often as it is used. Without `values`, only spans."""
    if not isinstance(node, Record) or node.kind not in _CONTAINERS or not node.dependencies:
        return ()
    if node.kind == "PayloadList":
        return filter(None, (span_in(part) or (slot_ref(part) if values else None) for part in node.value["items"]))
    if not values:
        return ()
    slots = [node.value["pairs"]] if "pairs" in node.value else [slot for _key, slot in node.value["entries"]]
    return filter(None, map(slot_ref, slots))


def _malformed(cause: object) -> Invalid:
    return Invalid("INVALID_PAYLOAD", f"A payload is malformed: {cause}.")
