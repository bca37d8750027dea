"""Folders of any size. Only the entries that a page shows are decoded."""

from bisect import bisect_left
from collections.abc import Iterable

import msgspec

from cas.blobs import Blob, ObjectSource, shown
from cas.errors import Invalid, NotFound
from cas.references import StateRef
from versioning.trees.nodes import Directory, Entry, decode_name


class _Value(msgspec.Struct):
    entries: list[msgspec.Raw]


class _Tree(msgspec.Struct):
    value: _Value


_decode_tree, _decode_entry = msgspec.json.Decoder(_Tree).decode, msgspec.json.Decoder(Entry).decode


class FolderListing:
    """A tree's entries, sorted by name. Admission has checked the tree's form, and reading it checks its hash."""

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

    def _named(self, raw: msgspec.Raw) -> tuple[bytes, Entry]:
        try:
            entry: Entry = _decode_entry(raw)
        except msgspec.DecodeError as error:
            raise self._malformed(error) from None
        return decode_name(entry.name), entry

    def _malformed(self, error: Exception) -> Invalid:
        return Invalid("INVALID_TREE", f"{self.ref.digest} is not a well-formed tree: {error}.")


def entries_at(source: ObjectSource, trees: Iterable[StateRef], path: bytes) -> list[Entry | None]:
    """What each tree has at `path`. Each level is one fetch, and a subtree that several share is read once."""
    found: list[Entry | None] = [Directory("", tree) for tree in trees]
    for name in path.split(b"/") if path else ():
        refs = list(dict.fromkeys(entry.tree for entry in found if isinstance(entry, Directory)))
        inside = {blob.ref: FolderListing(blob).get(name) for blob in source.fetch(refs)}
        found = [inside[entry.tree] if isinstance(entry, Directory) else None for entry in found]
    return found


def entry_at(source: ObjectSource, tree: StateRef, path: bytes) -> Entry:
    if entry := entries_at(source, [tree], path)[0]:
        return entry
    raise NotFound("PATH_NOT_FOUND", f"There is nothing at {shown(path)} here.")
