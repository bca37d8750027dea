"""One directory as a record. Names are raw bytes in base64url, sorted by those bytes."""

import binascii
from collections.abc import Mapping
from contextlib import suppress
from itertools import compress, count
from operator import ne
from typing import Annotated, Literal

import msgspec

from cas import limits, memory
from cas.blobs import Blob
from cas.errors import Invalid
from cas.references import DataRef, StateRef
from versioning import records
from versioning.records import Record

_TO_URL = bytes.maketrans(b"+/", b"-_")
_FROM_URL = bytes.maketrans(b"-_", b"+/")


class _Entry(msgspec.Struct, frozen=True, gc=False, tag_field="type"):
    name: str


class File(_Entry, frozen=True, tag="file"):
    content: DataRef
    executable: Annotated[int, msgspec.Meta(ge=0)]


class Directory(_Entry, frozen=True, tag="directory"):
    tree: StateRef


class Symlink(_Entry, frozen=True, tag="symlink"):
    target: str


Entry = File | Directory | Symlink


class WorkspaceTree(msgspec.Struct):
    entries: list[Entry]


def encode_name(raw: bytes) -> str:
    return binascii.b2a_base64(raw, newline=False).translate(_TO_URL).rstrip(b"=").decode()


def decode_name(name: str) -> bytes:
    try:
        raw = binascii.a2b_base64(name.encode().translate(_FROM_URL) + b"==")
    except ValueError:
        raw = b""
    if not raw or b"\0" in raw or encode_name(raw) != name:
        raise Invalid("INVALID_TREE", f"{name[:80]!r} is not a name or link target in unpadded base64url.")
    return raw


def is_name(raw: bytes) -> bool:
    return raw not in (b"", b".", b"..") and b"/" not in raw and b"\0" not in raw


def encode_tree(entries: Mapping[bytes, Entry]) -> Record:
    listed = [entries[name] for name in sorted(entries)]
    refs = [
        entry.content if isinstance(entry, File) else entry.tree for entry in listed if not isinstance(entry, Symlink)
    ]
    return records.encode_simple("WorkspaceTree", WorkspaceTree(listed), refs)


class _Envelope(msgspec.Struct, rename="camel"):
    kind: Literal["WorkspaceTree"]
    schema_version: Literal[1]
    value: WorkspaceTree


_parse = msgspec.json.Decoder(_Envelope).decode


def _tree_in(blob: Blob) -> WorkspaceTree:
    """Skip the check of canonical form, which admission has made. If parsing fails, `records.decode` says why."""
    if blob.ref.is_record and not isinstance(blob, Record):
        limits.check(blob.ref.size, limits.RECORD_BYTES, "Bytes in a record")
        memory.expect(4 * blob.ref.size)  # The entries take about three times as much as their text.
        blob = Blob(blob.ref, blob.read())
        with suppress(ValueError, RecursionError, msgspec.DecodeError, Invalid):
            return _parse(blob.read()).value
    return records.decode(blob).as_kind(WorkspaceTree)


def entries_of(record: Blob) -> dict[bytes, Entry]:
    """A tree's entries by raw name. Trees come from clients, so nothing in them is taken on trust."""
    return _by_name(record, _tree_in(record).entries)


class _RawEntries(msgspec.Struct):
    entries: list[msgspec.Raw]


class _RawEnvelope(msgspec.Struct):
    kind: Literal["WorkspaceTree"]
    value: _RawEntries


_parse_raw = msgspec.json.Decoder(_RawEnvelope).decode
_parse_entry = msgspec.json.Decoder(Entry).decode


def unshared_entries(*trees: Blob) -> list[dict[bytes, Entry]]:
    """The entries of each of two trees that the other lacks.

    Equal entries have equal canonical text, so the shared ones are found without being parsed.
    """
    with suppress(ValueError, RecursionError, msgspec.DecodeError):
        old, new = (_parse_raw(tree.read()).value.entries for tree in trees)
        # Most edits leave both ends of the list alone. Trimming those is cheaper than putting them in a set.
        start = _common_prefix_length(old, new)
        end = _common_prefix_length(old[start:][::-1], new[start:][::-1])
        texts = [[*map(bytes, side[start : len(side) - end])] for side in (old, new)]
        shared = set(texts[0]).intersection(texts[1])
        return [
            _by_name(tree, [_parse_entry(text) for text in own if text not in shared])
            for tree, own in zip(trees, texts, strict=True)
        ]
    return [*map(entries_of, trees)]


def _common_prefix_length(old: list[msgspec.Raw], new: list[msgspec.Raw]) -> int:
    differing_positions = compress(count(), map(ne, old, new))  # No Python code runs for each entry.
    return next(differing_positions, min(len(old), len(new)))


def _by_name(record: Blob, listed: list[Entry]) -> dict[bytes, Entry]:
    entries: dict[bytes, Entry] = {}
    previous = b""
    for entry in listed:
        name = decode_name(entry.name)
        if not is_name(name) or name <= previous:
            raise Invalid(
                "INVALID_TREE", f"Tree {record.ref.digest} has an unsafe, repeated or misplaced name {name[:80]!r}."
            )
        if isinstance(entry, File) and entry.executable & ~0o111:
            raise Invalid("INVALID_TREE", f"Tree {record.ref.digest} gives {name[:80]!r} more than executable bits.")
        if isinstance(entry, Symlink):
            decode_name(entry.target)
        entries[name] = entry
        previous = name
    return entries


EMPTY_TREE = encode_tree({})
