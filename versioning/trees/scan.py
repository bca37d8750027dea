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
from versioning.trees.trust import StatCache, Trusted, still_trusted

# Some filesystems keep times in whole seconds, so a second edit soon after the first may leave the stamp as it was.
# A file is *settled* once its last change is this old. Any further change then shows in its stamp.
_SETTLED_NS = 2_000_000_000


class ScannedFolder(msgspec.Struct):
    """A directory of the workspace, with its tree record."""

    path: bytes
    entries: dict[bytes, Entry]
    record: Record

    def files(self) -> Iterator[Blob]:
        for name, entry in self.entries.items():
            if isinstance(entry, File):
                yield Blob(entry.content, FileContent(self.path + b"/" + name, entry.content.size))


class Snapshot(msgspec.Struct):
    folders: list[ScannedFolder]  # Children before their parents.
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
        self._folders: dict[bytes, ScannedFolder] = {}
        self._settled_listings: dict[bytes, _Listing] = {}
        self._spec = None
        if self._patterns:
            from pathspec import GitIgnoreSpec  # slow to import

            try:
                self._spec = GitIgnoreSpec.from_lines(self._patterns)
            except ValueError as error:
                raise Invalid("INVALID_PATTERN", f"{error}.") from None

    def scan(self, meanwhile: Callable[[], object] | None = None) -> Snapshot:
        """If worker processes do the hashing, this process calls `meanwhile` while it waits for them."""
        settled_before = time.time_ns() - _SETTLED_NS if self._trust_stat else 0
        try:
            listings = self._list_all()
            cache = still_trusted({listing.path: listing.files for listing in listings}, self.stat_cache)
            trusted_count = sum(len(trusted.names) for trusted in cache.values())
            # The known files of each directory that may differ from the last scan. Other directories are left out.
            entries = {
                listing.path: dict[bytes, Entry](zip(trusted.names, trusted.entries, strict=True))
                for listing, trusted in zip(listings, cache.values(), strict=True)
                if self._may_have_changed(listing, trusted)
            }
            unknown = _unknown_files(listings, entries)
            hashes = hash_files([path + b"/" + name for path, name in unknown], meanwhile)
            for (path, name), (digest, stamp) in zip(unknown, hashes, strict=True):
                size, mode = stamp[:2]
                entry = entries[path][name] = File(encode_name(name), DataRef(digest, size, BYTES), mode & 0o111)
                if self._trust_stat and _changed_at(stamp) < settled_before:
                    cache[path].add(name, stamp, entry)
            self._folders = self._build_trees(listings, entries)
        except (FileNotFoundError, NotADirectoryError) as error:
            raise file_changed(error.filename) from None
        self.stat_cache = cache
        self._settled_listings = {
            listing.path: listing for listing in listings if _changed_at(listing.stamp) < settled_before
        }
        return Snapshot(list(self._folders.values()), self._fidelity(listings, trusted_count))

    def _may_have_changed(self, listing: _Listing, trusted: Trusted) -> bool:
        """`_list` and `still_trusted` return the last scan's own objects where they find no change."""
        return (
            bool(listing.subfolders)
            or trusted is not self.stat_cache.get(listing.path)
            or listing is not self._settled_listings.get(listing.path)
        )

    def _list_all(self) -> list[_Listing]:
        listings, pending, count = [], [self.root], 0
        while pending:
            listing = self._list(pending.pop())
            listings.append(listing)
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
                if self._spec and self._spec.match_file(self._as_in_patterns(item)):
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

    def _as_in_patterns(self, item: os.DirEntry[bytes]) -> str:
        """The item's path from the root. A directory's ends in a slash."""
        path = os.fsdecode(item.path[len(self.root) + 1 :])
        return path + "/" if item.is_dir(follow_symlinks=False) else path

    def _build_trees(
        self, listings: list[_Listing], files: dict[bytes, dict[bytes, Entry]]
    ) -> dict[bytes, ScannedFolder]:
        """Children first. A directory that is not in `files` is unchanged since the last scan."""
        folders: dict[bytes, ScannedFolder] = {}
        for listing in reversed(listings):
            entries = files.get(listing.path)
            if entries is None:
                folders[listing.path] = self._folders[listing.path]
                continue
            entries |= listing.links
            for name in listing.subfolders:
                entries[name] = Directory(encode_name(name), folders[listing.path + b"/" + name].record.ref)
            if stamp_of(os.lstat(listing.path)) != listing.stamp:
                raise file_changed(listing.path)
            known = self._folders.get(listing.path)
            if known and known.entries == entries:
                folders[listing.path] = known
            else:
                folders[listing.path] = ScannedFolder(listing.path, entries, encode_tree(entries))
        return folders

    def _fidelity(self, listings: list[_Listing], trusted: int) -> list[Fidelity]:
        notes = []
        if self._patterns:
            excluded = sorted(path for listing in listings for path in listing.excluded)
            names = ", ".join(map(shown, excluded[:10])) or "nothing"
            more = f" and {len(excluded) - 10:,} more" if len(excluded) > 10 else ""
            detail = f"The patterns {self._patterns} left out {names}{more}."
            notes.append(Fidelity("workspace", "excluded", detail, self._patterns))
        if self._trust_stat:
            detail = f"Files with unchanged size, times and inode, and so not read again: {trusted:,}."
            notes.append(Fidelity("workspace", "trusted-stat", detail))
        return notes


def _unknown_files(listings: list[_Listing], entries: dict[bytes, dict[bytes, Entry]]) -> list[tuple[bytes, bytes]]:
    """The directory and name of each file that must be hashed."""
    unknown = []
    for listing in listings:
        known = entries.get(listing.path)
        if known is not None and len(known) < len(listing.files):
            unknown += [(listing.path, name) for name in listing.files if name not in known]
    return unknown


def _changed_at(stamp: Stamp) -> int:
    _size, _mode, mtime, ctime, _inode, _device = stamp
    return max(mtime, ctime)
