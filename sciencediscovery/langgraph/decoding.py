"""Decoding parts, which `checkpoints/kinds.py` defines, back into channel values."""

import copy
import threading
from base64 import b64decode
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

import msgspec
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import _DeltaSnapshot

from cas import limits
from cas.batching import batches
from cas.blobs import Blob, ObjectSource
from cas.errors import Invalid
from cas.memory import Budget, scaled
from cas.references import Ref, StateRef
from sciencediscovery.checkpoints.kinds import LEAF, LangGraphCheckpoint, LangGraphValue, LangGraphWrites, Part, Written
from versioning import records
from versioning.payloads.sequences import Span

Kind = TypeVar("Kind", LangGraphCheckpoint, LangGraphWrites)

_CACHE_BYTES = 64 * limits.MIB
_ENTRY_OVERHEAD = 400
_OBJECTS_PER_FETCH = 2_000
_ITEM_OVERHEAD = 100


class PayloadList(msgspec.Struct):
    items: list[Any]


class _ListNode(NamedTuple):
    """A parsed `PayloadList`. A part whose position is in `spans` is not an item, but a node with more items."""

    parts: list[Part]
    spans: frozenset[int]
    size: int  # About how many bytes of memory its items take, without the lists among them.


_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (LangGraphValue, LangGraphCheckpoint, LangGraphWrites)}


class ObjectCache:
    """The parsed objects that were used last. Objects never change, so an entry is never stale.

    When the recent generation is full it becomes the older one, and what was older is dropped.
    """

    def __init__(self, source: ObjectSource) -> None:
        self._source = source
        self._lock = threading.Lock()
        self._recent: dict[Ref, Any] = {}
        self._older: dict[Ref, Any] = {}
        self._recent_bytes = 0

    def add(self, blob: Blob) -> None:
        self._keep({blob.ref: _parsed(blob)})

    def get_many(self, refs: Iterable[Ref]) -> dict[Ref, Any]:
        recent, older = self._recent, self._older
        found = {ref: recent.get(ref) for ref in refs}
        if not_recent := {ref: older.get(ref) for ref, parsed in found.items() if parsed is None}:
            absent = [ref for ref, parsed in not_recent.items() if parsed is None]
            for batch in batches(absent, _OBJECTS_PER_FETCH):
                for blob in self._source.fetch(batch):
                    not_recent[blob.ref] = _parsed(blob)
            self._keep(not_recent)
        return found | not_recent

    def _keep(self, objects: dict[Ref, Any]) -> None:
        with self._lock:
            for ref, parsed in objects.items():
                if ref.size < _CACHE_BYTES // 8:
                    self._recent[ref] = parsed
                    self._recent_bytes += ref.size + _ENTRY_OVERHEAD
                if self._recent_bytes > _CACHE_BYTES // 2:
                    self._older, self._recent, self._recent_bytes = self._recent, {}, 0


def _parsed(blob: Blob) -> Any:
    """A leaf becomes the serialiser's `(type, bytes)`, a list a `_ListNode`, and any other record its struct."""
    if blob.ref.media_type.startswith(LEAF):
        return unquote(blob.ref.media_type.removeprefix(LEAF)), blob.read()
    record = records.decode(blob)
    if record.kind in _KINDS:
        return record.as_kind(_KINDS[record.kind])
    items = record.as_kind(PayloadList).items
    spans = frozenset(
        index for index, item in enumerate(items) if isinstance(item, Span) or (type(item) is dict and "span" in item)
    )
    parts: list[Part] = [
        msgspec.convert(item, Span).span if index in spans else msgspec.convert(item, Part)
        for index, item in enumerate(items)
    ]
    return _ListNode(
        parts, spans, sum(_ITEM_OVERHEAD + (len(part) if isinstance(part, str) else part.size) for part in parts)
    )


class Decoder:
    """Make one for each read. Every value that it returns is a fresh copy, which the caller may change."""

    def __init__(self, serde: SerializerProtocol, cache: ObjectCache) -> None:
        self._loads = serde.loads_typed
        self._cache = cache
        self._objects: dict[Any, Any] = {}
        self._budget = Budget("A channel's value")
        self._stored_size = 0
        self.lists: list[tuple[list[Any], list[Part]]] = []  # Each split list that was decoded, and its parts.

    def records(self, refs: list[StateRef], kind: type[Kind]) -> list[Kind]:
        found = self._cache.get_many(refs)
        if not all(type(value) is kind for value in found.values()):
            raise Invalid("WRONG_RECORD_KIND", f"A checkpoint names a record that is not a {kind.__name__}.")
        return [found[ref] for ref in refs]

    def load_many(self, parts: Sequence[Written]) -> list[Any]:
        """Fetches the objects level by level, so that the number of requests depends only on the depth."""
        level = [inner for part in parts for inner in (part if isinstance(part, list) else [part])]
        while refs := [part for part in level if type(part) is StateRef and part not in self._objects]:
            found = self._cache.get_many(refs)
            self._objects |= found
            level = []
            for parsed in found.values():
                if type(parsed) is _ListNode:
                    level += parsed.parts
                    self._stored_size += parsed.size
                elif type(parsed) is LangGraphValue:
                    level.append(parsed.items)
        return [self._whole(part) for part in parts]

    def _whole(self, part: Written) -> Any:
        """A graph's state may be of any size. The limit is on what nodes that are named many times add to it."""
        self._budget = Budget("A channel's value", scaled(limits.VALUE_MEMORY) + self._stored_size)
        return list(map(self._value, part)) if isinstance(part, list) else self._value(part)

    def _value(self, part: Part) -> Any:
        if isinstance(part, str):
            kind, _, content = msgspec.json.decode(part, type=str).rpartition(":")
            return self._loads((kind, b64decode(content)))
        parsed = self._objects[part]
        if type(parsed) is tuple:
            return self._loads(parsed)
        if type(parsed) is _ListNode:
            parts = self._flattened(parsed, [])
            items = list(map(self._value, parts))
            self.lists.append((items, parts))
            return items
        items = self._value(parsed.items)
        match parsed.form:
            case "dict":
                return dict(zip(items[::2], items[1::2], strict=True))
            case "chunks":
                return list(chain.from_iterable(items))
            case "snapshot":
                return _DeltaSnapshot(items[0])
            case "send":
                send = copy.copy(items[0])
                send.arg = items[1]
                return send

    def _flattened(self, node: _ListNode, into: list[Part]) -> list[Part]:
        self._budget.spend(node.size)
        if not node.spans:
            into += node.parts
            return into
        for index, part in enumerate(node.parts):
            if index in node.spans:
                self._flattened(self._objects[part], into)
            else:
                into.append(part)
        return into
