"""From a directory to a tree. Scanning only reads: it is for the caller to store what it finds."""

import os
import time
from collections.abc import Callable, Iterator, Sequence

import msgspec

from cas import limits
from cas.blobs import Blob, FileContent, file_changed, shown
from cas.errors import Invalid
from cas.references import BYTES, DataRef, StateRef
from versioning.records import Record
from versioning.records.kinds import Fidelity
from versioning.trees.hashing import Stamp, hash_files, stamp_of
from versioning.trees.nodes import Directory, Entry, File, Symlink, encode_name, encode_tree
from versioning.trees.trust import StatCache, still_trusted

# Some filesystems stamp times in whole seconds. A file this much older than its hash cannot change unnoticed.
_SETTLED_NS = 2_000_000_000


class Folder(msgspec.Struct):
    path: bytes
    entries: dict[bytes, Entry]
    record: Record

    def files(self) -> Iterator[Blob]:
        for name, entry in self.entries.items():
            if isinstance(entry, File):
                yield Blob(entry.content, FileContent(self.path + b"/" + name, entry.content.size))


class Snapshot(msgspec.Struct):
    folders: list[Folder]  # Children before their parents.
    fidelity: list[Fidelity]

    @property
    def tree(self) -> StateRef:
        return self.folders[-1].record.ref


class _Listing(msgspec.Struct):
    path: bytes
    stamp: Stamp
    files: list[bytes] = []
    links: dict[bytes, Entry] = {}
    subfolders: list[bytes] = []
    excluded: list[bytes] = []


def check_workspace(workspace: str | os.PathLike[str], data_dir: str | os.PathLike[str] | None) -> bytes:
    """The real path of a directory that may be snapshotted into the store at `data_dir`."""
    path, real = os.path.abspath(workspace), os.path.realpath(workspace)
    if data_dir is not None:
        store = os.path.realpath(os.path.join(data_dir, "versioning"))
        if os.path.commonpath([real, store]) in (real, store):
            message = (
                f"The store {shown(store)} must be outside the workspace {shown(real)}. Choose another data directory."
            )
            raise Invalid("STORE_INSIDE_WORKSPACE", message)
    if os.path.islink(path):
        raise Invalid("INVALID_WORKSPACE", f"{shown(path)} is a symlink. Name the directory itself: {shown(real)}.")
    if os.path.lexists(path) and not os.path.isdir(path):
        raise Invalid("INVALID_WORKSPACE", f"{shown(path)} is not a directory.")
    return os.fsencode(real)


class Scanner:
    """Scans one workspace, any number of times. The caller holds the workspace lock."""

    def __init__(self, root: bytes, *, exclude: Sequence[str] = (), trust_stat: bool = False) -> None:
        self.root = root
        self.stat_cache: StatCache = {}
        self._patterns = list(exclude)
        self._trust_stat = trust_stat
        self._folders: dict[bytes, Folder] = {}
        self._settled_listings: dict[bytes, _Listing] = {}
        self._spec = None
        if self._patterns:
            from pathspec import GitIgnoreSpec  # slow to import

            try:
                self._spec = GitIgnoreSpec.from_lines(self._patterns)
            except ValueError as error:
                raise Invalid("INVALID_PATTERN", f"{error}.") from None

    def scan(self, meanwhile: Callable[[], object] | None = None) -> Snapshot:
        """If there is enough to hash for other processes to help, this one calls `meanwhile` first."""
        settled = time.time_ns() - _SETTLED_NS if self._trust_stat else 0
        try:
            listings = self._list_all()
            cache = still_trusted({listing.path: listing.files for listing in listings}, self.stat_cache)
            trusted = sum(len(files.names) for files in cache.values())
            # Only for the directories that may differ from the last scan's.
            entries = {
                listing.path: dict[bytes, Entry](zip(files.names, files.entries, strict=True))
                for listing, files in zip(listings, cache.values(), strict=True)
                if listing.subfolders
                or files is not self.stat_cache.get(listing.path)
                or listing is not self._settled_listings.get(listing.path)
            }
            unknown = [
                (listing.path, name)
                for listing in listings
                if (known := entries.get(listing.path)) is not None and len(listing.files) > len(known)
                for name in listing.files
                if name not in known
            ]
            hashes = hash_files([path + b"/" + name for path, name in unknown], meanwhile)
            for (path, name), (digest, stamp) in zip(unknown, hashes, strict=True):
                entry = entries[path][name] = File(
                    encode_name(name), DataRef(digest, stamp[0], BYTES), stamp[1] & 0o111
                )
                if settled and _changed_at(stamp) < settled:
                    cache[path].add(name, stamp, entry)
            self._folders = self._close(listings, entries)
        except (FileNotFoundError, NotADirectoryError) as error:
            raise file_changed(error.filename) from None
        self.stat_cache = cache
        self._settled_listings = {listing.path: listing for listing in listings if _changed_at(listing.stamp) < settled}
        return Snapshot(list(self._folders.values()), self._fidelity(listings, trusted))

    def _list_all(self) -> list[_Listing]:
        listings, pending, count = [], [self.root], 0
        while pending:
            listings.append(listing := self._list(pending.pop()))
            pending += (listing.path + b"/" + name for name in listing.subfolders)
            count += len(listing.files) + len(listing.links) + len(listing.subfolders)
            limits.check(count, limits.TREE_ENTRIES, "Entries in a workspace")
            limits.check(listing.path.count(b"/", len(self.root)), limits.TREE_DEPTH, "Depth of a workspace")
        return listings

    def _list(self, path: bytes) -> _Listing:
        listing = _Listing(path, stamp_of(os.lstat(path)))
        if (known := self._settled_listings.get(path)) and known.stamp == listing.stamp:
            return known
        with os.scandir(path) as found:
            for item in found:
                if self._spec and self._spec.match_file(
                    os.fsdecode(item.path[len(self.root) + 1 :]) + "/" * item.is_dir(follow_symlinks=False)
                ):
                    listing.excluded.append(item.path[len(self.root) + 1 :])
                elif item.is_file(follow_symlinks=False):
                    listing.files.append(item.name)
                elif item.is_dir(follow_symlinks=False):
                    listing.subfolders.append(item.name)
                elif item.is_symlink():
                    listing.links[item.name] = Symlink(encode_name(item.name), encode_name(os.readlink(item.path)))
                else:
                    message = f"{shown(item.path)} is a FIFO, socket or device. Remove it or exclude it."
                    raise Invalid("SPECIAL_FILE", message, path=shown(item.path))
        return listing

    def _close(self, listings: list[_Listing], files: dict[bytes, dict[bytes, Entry]]) -> dict[bytes, Folder]:
        folders: dict[bytes, Folder] = {}
        for listing in reversed(listings):
            if (entries := files.get(listing.path)) is None:
                folders[listing.path] = self._folders[listing.path]
                continue
            entries |= listing.links
            for name in listing.subfolders:
                entries[name] = Directory(encode_name(name), folders[listing.path + b"/" + name].record.ref)
            if stamp_of(os.lstat(listing.path)) != listing.stamp:
                raise file_changed(listing.path)
            known = self._folders.get(listing.path)
            folders[listing.path] = (
                known if known and known.entries == entries else Folder(listing.path, entries, encode_tree(entries))
            )
        return folders

    def _fidelity(self, listings: list[_Listing], trusted: int) -> list[Fidelity]:
        notes = []
        if self._patterns:
            excluded = sorted(path for listing in listings for path in listing.excluded)
            names = ", ".join(map(shown, excluded[:10])) or "nothing"
            more = f" and {len(excluded) - 10:,} more" if len(excluded) > 10 else ""
            notes.append(
                Fidelity(
                    "workspace", "excluded", f"The patterns {self._patterns} left out {names}{more}.", self._patterns
                )
            )
        if self._trust_stat:
            detail = f"Files with unchanged size, times and inode, and so not read again: {trusted:,}."
            notes.append(Fidelity("workspace", "trusted-stat", detail))
        return notes


def _changed_at(stamp: Stamp) -> int:
    return max(stamp[2], stamp[3])
