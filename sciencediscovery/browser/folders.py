"""Folders of any size. A page decodes the entries that it shows, and not the other hundred thousand."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from cas.blobs import Blob, ObjectSource, shown
from cas.errors import Invalid, NotFound
from cas.references import Ref, StateRef
from versioning.reachable import Reachable
from versioning.trees.nodes import Directory, Entry, File, decode_name, encode_tree

_FEW_CHANGES, _FEW_LEVELS = 200, 20


class _Value(msgspec.Struct):
    entries: list[msgspec.Raw]


class _Tree(msgspec.Struct):
    value: _Value


_decode_tree, _decode_entry = msgspec.json.Decoder(_Tree).decode, msgspec.json.Decoder(Entry).decode


class Folder:
    """A tree's entries in the order of their names. Its form was checked when it was admitted, and its hash now."""

    def __init__(self, blob: Blob) -> None:
        self.ref = blob.ref
        try:
            self._entries = _decode_tree(blob.read()).value.entries
        except msgspec.DecodeError as error:
            raise self._malformed(error) from None

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, wanted: slice) -> list[tuple[bytes, Entry]]:
        return [self._named(raw) for raw in self._entries[wanted]]

    def position(self, name: bytes) -> int:
        return bisect_left(self._entries, name, key=lambda raw: self._named(raw)[0])

    def get(self, name: bytes) -> Entry | None:
        at = self.position(name)
        return next((entry for found, entry in self[at : at + 1] if found == name), None)

    def texts(self) -> set[bytes]:
        """Records are canonical, so equal entries have equal texts."""
        return set(map(bytes, self._entries))

    def decoded(self, texts: Iterable[bytes]) -> dict[bytes, Entry]:
        return dict(map(self._named, texts))

    def _named(self, raw: msgspec.Raw | bytes) -> tuple[bytes, Entry]:
        try:
            entry: Entry = _decode_entry(raw)
        except msgspec.DecodeError as error:
            raise self._malformed(error) from None
        return decode_name(entry.name), entry

    def _malformed(self, error: Exception) -> Invalid:
        return Invalid("INVALID_TREE", f"{self.ref.digest} is not a well-formed tree: {error}.")


class Narrowed:
    """A source with stand-ins for two trees. They differ just as the trees do, but lack what the trees share."""

    def __init__(self, source: Reachable) -> None:
        self._source = source
        self._stand_ins: dict[Ref, Blob] = {}

    def pair(self, old: StateRef, new: StateRef, depth: int = 0) -> tuple[StateRef, StateRef]:
        if old == new or depth > _FEW_LEVELS:
            return old, new
        left, right = (Folder(self._source.open(ref)) for ref in (old, new))
        ours, theirs = left.texts(), right.texts()
        if len(differing := ours ^ theirs) > _FEW_CHANGES:
            return old, new
        before, after = left.decoded(differing & ours), right.decoded(differing & theirs)
        for entry in (*before.values(), *after.values()):
            if isinstance(entry, File | Directory):
                self._source.reach([entry.content if isinstance(entry, File) else entry.tree])
        for name in before.keys() & after.keys():
            if isinstance(was := before[name], Directory) and isinstance(now := after[name], Directory):
                before[name], after[name] = (Directory(was.name, it) for it in self.pair(was.tree, now.tree, depth + 1))
        first, second = encode_tree(before), encode_tree(after)
        self._stand_ins |= {first.ref: first, second.ref: second}
        return first.ref, second.ref

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        return (self._stand_ins.get(ref) or next(self._source.fetch([ref])) for ref in refs)


def entries_at(source: ObjectSource, trees: Iterable[StateRef], path: bytes) -> list[Entry | None]:
    """What each tree has at `path`. Each level is one fetch, and a subtree that several share is read once."""
    found: list[Entry | None] = [Directory("", tree) for tree in trees]
    for name in path.split(b"/") if path else ():
        refs = list(dict.fromkeys(entry.tree for entry in found if isinstance(entry, Directory)))
        inside = {blob.ref: Folder(blob).get(name) for blob in source.fetch(refs)}
        found = [inside[entry.tree] if isinstance(entry, Directory) else None for entry in found]
    return found


def entry_at(source: ObjectSource, tree: StateRef, path: bytes) -> Entry:
    if entry := entries_at(source, [tree], path)[0]:
        return entry
    raise NotFound("PATH_NOT_FOUND", f"There is nothing at {shown(path)} here.")
