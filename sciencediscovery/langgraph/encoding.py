"""Encoding a channel's value as a *part*, which `checkpoints/kinds.py` defines.

Lists and dicts are split up, so that an item which many checkpoints contain is stored once. Everything else goes
through LangGraph's serialiser. That is slow, so we fingerprint each value, and reuse the part of one that we have seen.
"""

import copy
import hashlib
import io
import json
import os
import pickle
from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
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

# Where a value lies in a checkpoint: its channel's name, and then the keys that lead to it.
ValuePath = tuple[Any, ...]

_INLINE_UP_TO = 256  # Bytes. Up to this size, a reference to a value would be longer than the value.
_WHOLE_UP_TO = 1024  # A container whose fingerprint has at most this many bytes is not split.
_DEEPEST = 6  # Nor is one whose path is longer than this.
_BLOCK_ITEMS = 32  # A longer list is compared with its last version in blocks of this many items.
_NUMBERS_PER_CHUNK = 512
_MESSAGE_TAGS = {kind: b"\0" + kind.__name__.encode() for kind in (AIMessage, HumanMessage, SystemMessage, ToolMessage)}


class _Fingerprinter(pickle.Pickler):
    """Makes fingerprints: bytes that differ for any two values that the serialiser would tell apart.

    They are pickles, because pickle walks built-in types in C, but they are never stored or loaded. `marshal` would not
    do: it writes only the bytes of an array, without its type or shape.
    """

    def __init__(self, serde: SerializerProtocol) -> None:
        self._buffer = io.BytesIO()
        super().__init__(self._buffer, 5)
        self.fast = True  # Turns off the memo, which would make the bytes depend on which objects are shared.
        self._serde = serde.serde if isinstance(serde, EncryptedSerializer) else serde

    def reducer_override(self, value: Any) -> Any:
        """Pickle calls this for each value that is not of a built-in type, and wants a callable and its arguments.

        The callable is never called, so `slice` is just a marker. It is itself pickled in the usual way.
        """
        if value is slice:
            return NotImplemented
        if type(value) in _MESSAGE_TAGS:
            return slice, tuple(_with_message_fields([value]))
        return slice, self._serde.dumps_typed(value)

    def of(self, value: Any) -> bytes:
        try:
            self.dump(value)
            return self._buffer.getvalue()
        except (TypeError, ValueError, RecursionError):
            # This matches no other fingerprint, so the serialiser gets the whole value, and stores or refuses it.
            return os.urandom(32)
        finally:
            self._buffer.seek(0)
            self._buffer.truncate()


def _with_message_fields(items: list[Any]) -> list[Any]:
    """`items` with each message replaced by its fields. Pickling those is ten times faster than serialising it."""
    return [
        (tag, item.__dict__, item.__pydantic_extra__) if (tag := _MESSAGE_TAGS.get(type(item))) else item
        for item in items
    ]


@dataclass
class _TrackedList:
    """A long list as it was last encoded. The graph may since have changed any of its items in place."""

    sequence: Sequence
    block_fingerprints: list[bytes] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)


class Encoder:
    """Hands each new object to `emit`, dependencies first, and remembers it. It is not thread-safe."""

    def __init__(self, serde: SerializerProtocol, emit: Callable[[Blob], None]) -> None:
        self._serde = serde
        self._emit = emit
        self._fingerprint = _Fingerprinter(serde).of
        self._parts_by_key: dict[bytes, Part] = {}
        self._lists: dict[ValuePath, _TrackedList] = {}
        self._empty = Sequence(emit)

    def put(self, value: Any, path: ValuePath) -> Part:
        """Encode a value. If one was encoded under the same `path` before, only what has changed is serialised."""
        if len(path) > _DEEPEST or _is_small(value):
            return self._put_item(value, path)
        if type(value) is list:
            if len(value) > _NUMBERS_PER_CHUNK and isinstance(value[0], int | float):
                starts = range(0, len(value), _NUMBERS_PER_CHUNK)
                chunks = [value[start : start + _NUMBERS_PER_CHUNK] for start in starts]
                return self._container("chunks", self._put_list(chunks, path))
            return self._put_list(value, path)
        if type(value) is _DeltaSnapshot:
            return self._container("snapshot", self._list_of([self.put(value.value, path)]))
        # Only dicts with str or int keys are split. Serialised by itself, a tuple key would come back as a list.
        if type(value) is not dict or not {str, int}.issuperset(map(type, value)):
            return self._put_item(value, path)
        if len(value) > _BLOCK_ITEMS:
            keys_and_values = list(chain.from_iterable(value.items()))
            return self._container("dict", self._put_list(keys_and_values, path))
        if self._is_tracked_under(path) or len(self._fingerprint(value)) > _WHOLE_UP_TO:
            pairs = [(self._put_item(key, path), self.put(item, (*path, key))) for key, item in value.items()]
            return self._container("dict", self._list_of(list(chain.from_iterable(pairs))))
        return self._put_item(value, path)

    def put_write(self, value: Any, channel: str) -> Written:
        """Encode what a task wrote to a channel."""
        path = ((channel,),)  # Nested, to keep it apart from the path of the channel's own value.
        if type(value) is list and len(value) <= _BLOCK_ITEMS:
            return [self._put_item(item, path) for item in value]
        return self.put(value, path)

    def leaf(self, value: Any, inline_up_to: int = _INLINE_UP_TO) -> Part:
        """Serialise a value whole. A small one is held in the part itself, and a larger one becomes an object."""
        kind, content = self._serde.dumps_typed(value)
        if len(content) <= inline_up_to:
            return json.dumps(f"{kind}:{b64encode(content).decode()}")
        ref = StateRef(digest_of(content), len(content), LEAF + quote(kind, safe="+"))
        self._emit(Blob(ref, bytes(content)))
        return ref

    def item_parts(self, path: ValuePath) -> list[Part]:
        """The part of each item of the list that was last put under `path`. Empty unless the list was long."""
        return self._lists[path].parts if path in self._lists else []

    def learn(self, items: list[Any], parts: list[Part]) -> None:
        """Reuse the parts that `items` were read from. Encrypting an item again would give a different object."""
        self._parts_by_key.update(zip(map(self._key, items), parts, strict=True))

    @property
    def estimated_bytes(self) -> int:
        """About how many bytes of memory this holds."""
        fingerprints = sum(sum(map(len, tracked.block_fingerprints)) for tracked in self._lists.values())
        return 600 * len(self._parts_by_key) + fingerprints

    def _is_tracked_under(self, path: ValuePath) -> bool:
        return any(known[: len(path)] == path for known in self._lists)

    def _key(self, value: Any) -> bytes:
        return hashlib.sha256(self._fingerprint(_with_message_fields([value]))).digest()

    def _put_item(self, value: Any, path: ValuePath) -> Part:
        """Encode a value without splitting it. The exception is a `Send`, whose argument is often the whole state."""
        if _is_send(value) and not _is_small(value.arg):
            shell = copy.copy(value)
            shell.arg = None
            parts = [self._put_item(shell, path), self.put(value.arg, (*path, ...))]
            return self._container("send", self._list_of(parts))
        key = self._key(value)
        part = self._parts_by_key.get(key)
        if not part:
            part = self.leaf(value)
            # LangGraph stores in the background, so a node may have changed the value while we serialised it.
            if key == self._key(value):
                self._parts_by_key[key] = part
        return part

    def _put_list(self, items: list[Any], path: ValuePath) -> Part:
        old = self._lists.pop(path, None) or _TrackedList(self._empty.cleared())
        if len(items) <= _BLOCK_ITEMS:
            if len(self._fingerprint(_with_message_fields(items))) <= _WHOLE_UP_TO:
                return self._put_item(items, path)
            return self._list_of([self._put_item(item, path) for item in items])
        block_fingerprints: list[bytes] = []
        parts: list[Part] = []
        for index, start in enumerate(range(0, len(items), _BLOCK_ITEMS)):
            block = items[start : start + _BLOCK_ITEMS]
            fingerprint = self._fingerprint(_with_message_fields(block))
            if index < len(old.block_fingerprints) and fingerprint == old.block_fingerprints[index]:
                fingerprint = old.block_fingerprints[index]  # Keep the old copy, and let the new one be freed.
                parts += old.parts[start : start + _BLOCK_ITEMS]
            else:
                parts += [self._put_item(item, path) for item in block]
                if fingerprint != self._fingerprint(_with_message_fields(block)):
                    fingerprint = b""  # A node changed the block meanwhile, so it must not match next time.
            block_fingerprints.append(fingerprint)
        if parts[: len(old.parts)] == old.parts:
            sequence = old.sequence.extend(parts[len(old.parts) :])
        else:
            sequence = self._empty.cleared().extend(parts)
        self._lists[path] = _TrackedList(sequence, block_fingerprints, parts)
        return sequence.root()

    def _list_of(self, parts: list[Part]) -> Part:
        return self._empty.cleared().extend(parts).root()

    def _container(self, form: Form, items: Part) -> Part:
        self._emit(record := records.encode_kind(LangGraphValue(form, items)))
        return record.ref


def _is_small(value: Any) -> bool:
    return value is None or isinstance(value, int | float) or (type(value) in (list, dict) and not value)


def _is_send(value: Any) -> bool:
    """Checked by name, because the class is in `langgraph`, and we depend only on `langgraph-checkpoint`."""
    return (type(value).__module__, type(value).__name__) == ("langgraph.types", "Send")
