"""From values to slots."""

import hashlib
from collections.abc import Callable
from typing import Any

from cas.blobs import Blob
from cas.references import TEXT, Ref, StateRef, digest_of
from versioning import records
from versioning.payloads.masking import Masker
from versioning.payloads.sequences import Sequence
from versioning.payloads.values import fingerprint, plain
from versioning.payloads.watching import Watch
from versioning.records import jsontext
from versioning.records.kinds import Value

JSON = "application/vnd.sciencediscovery.payload.v1+json"

# Sizes in bytes.
_INLINE_UP_TO = 256  # Such a value stays in its slot, since a reference would be longer.
_EMBEDDED_UP_TO = 2048  # The same, for a value that only one turn uses.
_WHOLE_UP_TO = 4096  # One disk block. A larger list or dict may be split into its items.
_REMEMBERED_PAST = 24  # To remember a shorter value takes far more memory than the value does.
# Numbers of items.
_FEW = 64
_MANY = 256
_BLOCK = 64  # One `Watch` covers this many.

_DEEPEST_TRACKED = 8

NewSlot = str | StateRef


class PayloadWriter:
    """Hands each new object to `emit`, dependencies first, and only once. So use one writer for a whole run."""

    def __init__(self, emit: Callable[[Blob], None], masker: Masker | None = None) -> None:
        self.emit = emit
        self.masker = masker or Masker(environment=False)
        self._known: dict[bytes, NewSlot] = {}  # By the hash of the value's fingerprint.
        self._lists: dict[str, TrackedList] = {}

    def put(self, value: Any, field: str = "value") -> NewSlot:
        """Store a value that is written once: a reply, a tool's result, one message."""
        return self.recall(fingerprint(value)) or self.put_plain(plain(value, field))[0]

    def embed(self, value: Any) -> NewSlot:
        """Store a plain value that only one turn will name. A short one is cheaper inside its record than as a file."""
        marshalled = fingerprint(value)
        if marshalled is None or len(marshalled) > _EMBEDDED_UP_TO:
            return self.put_plain(value)[0]
        if self.masker.may_occur_in(marshalled):
            value = self.masker.mask(value)
        return jsontext.dump(value).decode()

    def track(self, value: Any, field: str, depth: int = 0) -> NewSlot:
        """Store a value that comes again in later turns under the same `field`, changed a little or not at all."""
        if isinstance(value, list) and (field in self._lists or _is_worth_splitting(value)):
            return self.track_list(value, field).root
        if isinstance(value, dict) and all(type(key) is str for key in value) and _has_large_part(value, depth):
            if len(value) > _FEW:
                pairs = self.track_list([[key, item] for key, item in value.items()], field + ".items()")
                return self._record("PayloadMap", {"pairs": pairs.root})
            return self.put_map({key: self.track(item, f"{field}[{key!r}]", depth + 1) for key, item in value.items()})
        return self.put(value, field)

    def track_list(self, items: list[Any], field: str) -> "TrackedList":
        """From now on, `field` is kept item by item, however short it is."""
        if field not in self._lists:
            self._lists[field] = TrackedList(self, field)
        self._lists[field].update(items)
        return self._lists[field]

    def put_kind(self, value: Value) -> StateRef:
        """Emit a record whose fields hold slots."""
        return self._record(type(value).__name__, value)

    def masked(self, value: Any, field: str = "value") -> Any:
        """`value` as it would read back."""
        self.masker.refresh()
        return self.masker.mask(plain(value, field))

    def put_map(self, slots: dict[str, Any]) -> StateRef:
        """A mapping of slots. Keys are kept as JSON text, in order, so canonical form cannot sort or alter them."""
        entries = [(jsontext.dump(self.masker.mask(key)).decode(), slot) for key, slot in slots.items()]
        return self._record("PayloadMap", {"entries": entries})

    def put_plain(self, value: Any) -> tuple[NewSlot, bytes | None]:
        """The slot and the fingerprint of a plain value."""
        marshalled = fingerprint(value)
        if slot := self.recall(marshalled):
            return slot, marshalled
        slot = self._store(value, marshalled)
        if marshalled is not None and len(marshalled) > _REMEMBERED_PAST:
            self._known[_key(marshalled)] = slot
        return slot, marshalled

    def recall(self, marshalled: bytes | None) -> NewSlot | None:
        """The slot of the value with this fingerprint, if we have stored it before."""
        return None if marshalled is None else self._known.get(_key(marshalled))

    def _store(self, value: Any, marshalled: bytes | None) -> NewSlot:
        if isinstance(value, Ref):
            return self._record("PayloadRef", value)
        if isinstance(value, dict | list) and _must_split(value, marshalled):
            if isinstance(value, dict):
                return self.put_map({key: self.put_plain(item)[0] for key, item in value.items()})
            return Sequence(self.emit).extend(self.put_plain(item)[0] for item in value).root()
        if marshalled and self.masker.may_occur_in(marshalled):
            value = self.masker.mask(value)
        content, media_type = _content(value)
        if len(content) <= _INLINE_UP_TO:
            json_text = content if media_type == JSON else jsontext.dump(value)
            return json_text.decode()
        ref = StateRef(digest_of(content), len(content), media_type)
        self.emit(Blob(ref, content))
        return ref

    def _record(self, kind: str, value: Any) -> StateRef:
        record = records.encode(kind, value)
        self.emit(record)
        return record.ref


class TrackedList:
    """A list that the caller may have changed anywhere, in place, since the last turn.

    Each block of items has a `Watch`, so no Python code runs for each unchanged item.
    """

    def __init__(self, writer: PayloadWriter, field: str) -> None:
        self._writer = writer
        self._field = field
        self._watches: dict[int, Watch] = {}  # By the position of their block.
        self.sequence = Sequence(writer.emit)
        self.slots: list[NewSlot] = []
        self.root: NewSlot = "[]"

    def update(self, items: list[Any]) -> None:
        """If the items only grew, `slots` is extended in place. Otherwise it is a new list."""
        same, rest, watches = self._compare(items)
        old_rest = self.slots[same:]
        if rest[: len(old_rest)] == old_rest:
            added = rest[len(old_rest) :]
            self.sequence.extend(added)
            self.slots += added
        else:
            slots = self.slots[:same] + rest
            self.sequence, self.slots = self.sequence.cleared().extend(slots), slots
        self._watches, self.root = watches, self.sequence.root()

    def _compare(self, items: list[Any]) -> tuple[int, list[NewSlot], dict[int, Watch]]:
        """How many leading items are known to be unchanged, the slots of the rest, and the watches for next time."""
        same, rest, watches = 0, list[NewSlot](), dict[int, Watch]()
        for start in range(0, len(items), _BLOCK):
            block, watch = items[start : start + _BLOCK], self._watches.get(start)
            unchanged = watch.size if watch and watch.is_unchanged(block[: watch.size]) else 0
            if same == start:
                same += unchanged
            else:
                rest += self.slots[start : start + unchanged]
            if watch and unchanged == len(block):
                watches[start] = watch
            elif self._put_items(block[unchanged:], start + unchanged, rest):
                watches[start] = Watch(block)
        return same, rest, watches

    def _put_items(self, items: list[Any], start: int, slots: list[NewSlot]) -> bool:
        """Append the items' slots to `slots`. Returns whether all were plain already, as a `Watch` requires."""
        are_plain = True
        for index, item in enumerate(items, start):
            given = fingerprint(item)
            slot = self._writer.recall(given)
            if not slot:
                slot, stored = self._writer.put_plain(plain(item, f"{self._field}[{index}]"))
                if given is None or stored != given:
                    are_plain = False
            slots.append(slot)
        return are_plain


def _key(marshalled: bytes) -> bytes:
    """A fingerprint is as long as its value, so we remember only its hash."""
    return hashlib.sha256(marshalled).digest()


def _must_split(value: dict[str, Any] | list[Any], marshalled: bytes | None) -> bool:
    if marshalled is None:  # It holds a reference, and only a record can declare that as a dependency.
        return True
    return len(marshalled) > _WHOLE_UP_TO and len(value) <= _FEW


def _content(value: Any) -> tuple[bytes, str]:
    if isinstance(value, str):
        try:
            return value.encode(), TEXT
        except UnicodeEncodeError:
            pass
    return jsontext.dump(value), JSON


def _is_worth_splitting(items: list[Any]) -> bool:
    """A short list is cheaper whole, and so is a very long list of numbers."""
    if len(items) > _WHOLE_UP_TO and not isinstance(items[0], dict | str):
        return False
    if len(items) > _MANY:
        return True
    marshalled = fingerprint(items)
    return marshalled is None or len(marshalled) > _WHOLE_UP_TO


def _has_large_part(mapping: dict[str, Any], depth: int) -> bool:
    if depth > _DEEPEST_TRACKED:
        return False
    if len(mapping) > _MANY:
        return True
    for value in mapping.values():
        if isinstance(value, list) and _is_worth_splitting(value):
            return True
        if isinstance(value, dict) and _has_large_part(value, depth + 1):
            return True
    return False
