"""From a channel's value to a part. Containers are split, and all else goes through LangGraph's serialiser."""

import copy
import hashlib
import io
import json
import os
import pickle
from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.types import _DeltaSnapshot

from cas.blobs import Blob
from cas.references import StateRef, digest_of
from sciencediscovery.checkpoints.kinds import LEAF, Form, LangGraphValue, Part, Written
from versioning import records
from versioning.payloads.sequences import Sequence

Path = tuple[Any, ...]

_INLINE_UP_TO = 256  # A reference would be longer.
_WHOLE_UP_TO = 1024
_DEEPEST = 6
_BLOCK = 32
_NUMBERS_A_CHUNK = 512
_MESSAGES = {kind: b"\0" + kind.__name__.encode() for kind in (AIMessage, HumanMessage, SystemMessage, ToolMessage)}


class _Fingerprinter(pickle.Pickler):
    """Bytes that differ for any two values that the serialiser would tell apart. They are never stored or loaded.

    Built-in types are walked in C. `marshal` would not do, since it takes an array for its bytes alone.
    """

    def __init__(self, serde: SerializerProtocol) -> None:
        self._buffer = io.BytesIO()
        super().__init__(self._buffer, 5)
        self.fast = True  # Or the bytes would depend on which objects are shared.
        self._serde = serde.serde if isinstance(serde, EncryptedSerializer) else serde

    def reducer_override(self, value: Any) -> Any:
        if value is slice:
            return NotImplemented
        # Any callable would do to mark these bytes as the serialiser's.
        return slice, (_shadows([value])[0],) if type(value) in _MESSAGES else self._serde.dumps_typed(value)

    def of(self, value: Any) -> bytes:
        try:
            self.dump(value)
            return self._buffer.getvalue()
        except (TypeError, ValueError, RecursionError):
            return os.urandom(32)  # Like no other, so the serialiser gets the whole value, to store or refuse.
        finally:
            self._buffer.seek(0)
            self._buffer.truncate()


def _shadows(items: list[Any]) -> list[Any]:
    """With each message as its fields, which are read ten times faster than it is serialised."""
    return [
        (name, item.__dict__, item.__pydantic_extra__) if (name := _MESSAGES.get(type(item))) else item
        for item in items
    ]


@dataclass
class _Tracked:
    """A list as it last was. Its owner may since have changed it anywhere, in place."""

    sequence: Sequence
    marks: list[bytes] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)


class Encoder:
    """Hands each new object to `emit`, dependencies first, and remembers it. For one thread at a time."""

    def __init__(self, serde: SerializerProtocol, emit: Callable[[Blob], None]) -> None:
        self._serde = serde
        self._emit = emit
        self._fingerprint = _Fingerprinter(serde).of
        self._known: dict[bytes, Part] = {}
        self._lists: dict[Path, _Tracked] = {}
        self._empty = Sequence(emit)

    def put(self, value: Any, path: Path) -> Part:
        """Store a value. One that comes again under the same `path` costs little but for what has changed."""
        if len(path) > _DEEPEST or _is_small(value):
            return self._item(value, path)
        if type(value) is list:
            if len(value) > _NUMBERS_A_CHUNK and isinstance(value[0], int | float):
                starts = range(0, len(value), _NUMBERS_A_CHUNK)
                return self._container("chunks", self._list([value[at : at + _NUMBERS_A_CHUNK] for at in starts], path))
            return self._list(value, path)
        if type(value) is _DeltaSnapshot:
            return self._container("snapshot", self._joined([self.put(value.value, path)]))
        # Other keys would not come back alike on their own: a tuple turns into a list.
        if type(value) is not dict or not {str, int}.issuperset(map(type, value)):
            return self._item(value, path)
        if len(value) > _BLOCK:
            return self._container("dict", self._list([side for pair in value.items() for side in pair], path))
        if self._is_tracked_under(path) or len(self._fingerprint(value)) > _WHOLE_UP_TO:
            pairs = [(self._item(key, path), self.put(item, (*path, key))) for key, item in value.items()]
            return self._container("dict", self._joined([side for pair in pairs for side in pair]))
        return self._item(value, path)

    def put_write(self, value: Any, channel: str) -> Written:
        path = ((channel,),)  # Like no channel's own.
        if type(value) is list and len(value) <= _BLOCK:
            return [self._item(item, path) for item in value]
        return self.put(value, path)

    def leaf(self, value: Any, inline_up_to: int = _INLINE_UP_TO) -> Part:
        kind, content = self._serde.dumps_typed(value)
        if len(content) <= inline_up_to:
            return json.dumps(f"{kind}:{b64encode(content).decode()}")
        ref = StateRef(digest_of(content), len(content), LEAF + quote(kind, safe="+"))
        self._emit(Blob(ref, bytes(content)))
        return ref

    def item_parts(self, path: Path) -> list[Part]:
        """The part of each item of the list that was last put under `path`, if that was long."""
        return self._lists[path].parts if path in self._lists else []

    def learn(self, items: list[Any], parts: list[Part]) -> None:
        """Note the parts that `items` were read from. Encrypted anew, each would be another object."""
        self._known.update(zip(map(self._key, items), parts, strict=True))

    @property
    def weight(self) -> int:
        """About how many bytes of memory this holds."""
        return 600 * len(self._known) + sum(sum(map(len, tracked.marks)) for tracked in self._lists.values())

    def _is_tracked_under(self, path: Path) -> bool:
        return any(known[: len(path)] == path for known in self._lists)

    def _key(self, value: Any) -> bytes:
        return hashlib.sha256(self._fingerprint(_shadows([value]))).digest()

    def _item(self, value: Any, path: Path) -> Part:
        if _is_send(value) and not _is_small(value.arg):  # Its argument is often the whole state.
            shell = copy.copy(value)
            shell.arg = None
            return self._container("send", self._joined([self._item(shell, path), self.put(value.arg, (*path, ...))]))
        if not (part := self._known.get(key := self._key(value))):
            part = self.leaf(value)
            if key == self._key(value):  # LangGraph stores in the background, while nodes may change the value.
                self._known[key] = part
        return part

    def _list(self, items: list[Any], path: Path) -> Part:
        old = self._lists.pop(path, None) or _Tracked(self._empty.cleared())
        if len(items) <= _BLOCK:
            if len(self._fingerprint(_shadows(items))) <= _WHOLE_UP_TO:
                return self._item(items, path)
            return self._joined([self._item(item, path) for item in items])
        marks: list[bytes] = []
        parts: list[Part] = []
        for index, start in enumerate(range(0, len(items), _BLOCK)):
            block = items[start : start + _BLOCK]
            mark = self._fingerprint(_shadows(block))
            if index < len(old.marks) and mark == old.marks[index]:
                mark = old.marks[index]
                parts += old.parts[start : start + _BLOCK]
            else:
                parts += [self._item(item, path) for item in block]
                mark = mark if mark == self._fingerprint(_shadows(block)) else b""  # Unless it changed meanwhile.
            marks.append(mark)
        if parts[: len(old.parts)] == old.parts:
            sequence = old.sequence.extend(parts[len(old.parts) :])
        else:
            sequence = self._empty.cleared().extend(parts)
        self._lists[path] = _Tracked(sequence, marks, parts)
        return sequence.root()

    def _joined(self, parts: list[Part]) -> Part:
        return self._empty.cleared().extend(parts).root()

    def _container(self, form: Form, items: Part) -> Part:
        self._emit(record := records.encode_kind(LangGraphValue(form, items)))
        return record.ref


def _is_small(value: Any) -> bool:
    return value is None or isinstance(value, int | float) or (type(value) in (list, dict) and not value)


def _is_send(value: Any) -> bool:
    """By name, since the class is in `langgraph` itself, which a checkpointer does not depend on."""
    return (type(value).__module__, type(value).__name__) == ("langgraph.types", "Send")
