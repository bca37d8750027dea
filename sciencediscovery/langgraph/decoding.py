"""From parts to values."""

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
from cas.blobs import Blob, ObjectSource
from cas.errors import Invalid
from cas.references import Ref, StateRef
from sciencediscovery.checkpoints.kinds import LEAF, LangGraphCheckpoint, LangGraphValue, LangGraphWrites, Part, Written
from versioning import records
from versioning.payloads.sequences import Span

Kind = TypeVar("Kind", LangGraphCheckpoint, LangGraphWrites)

_CACHE_BYTES = 64 * limits.MIB
_AT_ONCE = 2_000
# A few small nodes can stand for an enormous list.
_MOST_ITEMS = 50_000_000


class PayloadList(msgspec.Struct):
    items: list[Any]


class _List(NamedTuple):
    """A `PayloadList`. The parts at the positions in `spans` are further ones, whose items stand in their place."""

    parts: list[Part]
    spans: frozenset[int]


_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (LangGraphValue, LangGraphCheckpoint, LangGraphWrites)}


class ObjectCache:
    """Parsed objects, which never change. It keeps those used lately, in two generations."""

    def __init__(self, source: ObjectSource) -> None:
        self._source = source
        self._lock = threading.Lock()
        self._young: dict[Ref, Any] = {}
        self._old: dict[Ref, Any] = {}
        self._young_bytes = 0

    def add(self, blob: Blob) -> None:
        self._keep({blob.ref: _parsed(blob)})

    def get_many(self, refs: Iterable[Ref]) -> dict[Ref, Any]:
        young, old = self._young, self._old
        found = {ref: young.get(ref) for ref in refs}
        if others := {ref: old.get(ref) for ref, parsed in found.items() if parsed is None}:
            absent = [ref for ref, parsed in others.items() if parsed is None]
            for start in range(0, len(absent), _AT_ONCE):
                others.update(
                    (blob.ref, _parsed(blob)) for blob in self._source.fetch(absent[start : start + _AT_ONCE])
                )
            self._keep(others)
        return found | others

    def _keep(self, objects: dict[Ref, Any]) -> None:
        with self._lock:
            for ref, parsed in objects.items():
                if ref.size < _CACHE_BYTES // 8:
                    self._young[ref] = parsed
                    self._young_bytes += ref.size + 400
                if self._young_bytes > _CACHE_BYTES // 2:
                    self._old, self._young, self._young_bytes = self._young, {}, 0


def _parsed(blob: Blob) -> Any:
    if blob.ref.media_type.startswith(LEAF):
        return unquote(blob.ref.media_type.removeprefix(LEAF)), blob.read()
    record = records.decode(blob)
    if record.kind in _KINDS:
        return record.as_kind(_KINDS[record.kind])
    items = record.as_kind(PayloadList).items
    spans = frozenset(
        index for index, item in enumerate(items) if isinstance(item, Span) or (type(item) is dict and "span" in item)
    )
    return _List(
        [
            msgspec.convert(item, Span).span if index in spans else msgspec.convert(item, Part)
            for index, item in enumerate(items)
        ],
        spans,
    )


class Decoder:
    """For one read. Every value that it returns is a fresh copy."""

    def __init__(self, serde: SerializerProtocol, cache: ObjectCache) -> None:
        self._loads = serde.loads_typed
        self._cache = cache
        self._objects: dict[Any, Any] = {}
        self.lists: list[tuple[list[Any], list[Part]]] = []  # Each split list that was read, with its items' parts.

    def records(self, refs: list[StateRef], kind: type[Kind]) -> list[Kind]:
        found = self._cache.get_many(refs)
        if not all(type(value) is kind for value in found.values()):
            raise Invalid("WRONG_RECORD_KIND", f"A checkpoint names a record that is not a {kind.__name__}.")
        return [found[ref] for ref in refs]

    def load_many(self, parts: Sequence[Written]) -> list[Any]:
        level = [inner for part in parts for inner in (part if isinstance(part, list) else [part])]
        while refs := [part for part in level if type(part) is StateRef and part not in self._objects]:
            self._objects |= (found := self._cache.get_many(refs))
            level = []
            for parsed in found.values():
                if type(parsed) is _List:
                    level += parsed.parts
                elif type(parsed) is LangGraphValue:
                    level.append(parsed.items)
        return [list(map(self._value, part)) if isinstance(part, list) else self._value(part) for part in parts]

    def _value(self, part: Part) -> Any:
        if isinstance(part, str):
            kind, _, content = msgspec.json.decode(part, type=str).rpartition(":")
            return self._loads((kind, b64decode(content)))
        parsed = self._objects[part]
        if type(parsed) is tuple:
            return self._loads(parsed)
        if type(parsed) is _List:
            parts = self._flattened(parsed, [])
            self.lists.append((items := list(map(self._value, parts)), parts))
            return items
        items = self._value(parsed.items)
        match parsed.form:
            case "dict":
                return dict(zip(items[::2], items[1::2], strict=True))
            case "chunks":
                return list(chain.from_iterable(items))
            case "snapshot":
                return _DeltaSnapshot(items[0])
        send = copy.copy(items[0])
        send.arg = items[1]
        return send

    def _flattened(self, node: _List, into: list[Part]) -> list[Part]:
        if not node.spans:
            into += node.parts
            return into
        limits.check(len(into), _MOST_ITEMS, "Items in a channel's list")
        for index, part in enumerate(node.parts):
            if index in node.spans:
                self._flattened(self._objects[part], into)
            else:
                into.append(part)
        return into
