"""From a directory to a tree. Scanning only reads: it is for the caller to store what it finds."""

import hashlib
import os
import stat
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import msgspec

from cas import limits
from cas.blobs import CHUNK, Blob, FileContent, file_changed, shown
from cas.errors import Invalid
from cas.references import BYTES, DataRef, StateRef
from versioning.kinds import Fidelity
from versioning.records import Record
from versioning.trees.nodes import Directory, Entry, File, Symlink, encode_name, encode_tree

# Some filesystems stamp times in whole seconds. A file this much older than its hash cannot change unnoticed.
_SETTLED_NS = 2_000_000_000

# Device, inode, size, mtime and ctime.
Stamp = tuple[int, int, int, int, int]
StatCache = dict[bytes, tuple[Stamp, File]]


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
    entries: dict[bytes, Entry] = {}
    hashing: dict[bytes, Future[File]] = {}
    subfolders: list[bytes] = []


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
        self._spec = None
        if self._patterns:
            from pathspec import GitIgnoreSpec  # slow to import

            try:
                self._spec = GitIgnoreSpec.from_lines(self._patterns)
            except ValueError as error:
                raise Invalid("INVALID_PATTERN", f"{error}.") from None

    def scan(self) -> Snapshot:
        self._settled_before = time.time_ns() - _SETTLED_NS
        self._next_cache: StatCache = {}
        self._excluded: list[bytes] = []
        self._trusted = 0
        self._threads = ThreadPoolExecutor(min(8, os.cpu_count() or 1))
        try:
            folders = self._close(self._list_all())
        except (FileNotFoundError, NotADirectoryError) as error:
            raise file_changed(error.filename) from None
        finally:
            self._threads.shutdown(cancel_futures=True)
        self._folders, self.stat_cache = folders, self._next_cache
        return Snapshot(list(folders.values()), self._fidelity())

    def _list_all(self) -> list[_Listing]:
        listings, pending, count = [], [self.root], 0
        while pending:
            listing = self._list(pending.pop())
            listings.append(listing)
            pending += (listing.path + b"/" + name for name in listing.subfolders)
            count += len(listing.entries) + len(listing.subfolders)
            limits.check(count, limits.TREE_ENTRIES, "Entries in a workspace")
            limits.check(listing.path.count(b"/", len(self.root)), limits.TREE_DEPTH, "Depth of a workspace")
        return listings

    def _list(self, path: bytes) -> _Listing:
        listing = _Listing(path, _stamp(os.lstat(path)))
        with os.scandir(path) as found:
            for item in found:
                is_folder = item.is_dir(follow_symlinks=False)
                if self._spec and self._spec.match_file(os.fsdecode(item.path[len(self.root) + 1 :]) + "/" * is_folder):
                    self._excluded.append(item.path[len(self.root) + 1 :])
                elif is_folder:
                    listing.subfolders.append(item.name)
                elif item.is_file(follow_symlinks=False):
                    self._add_file(listing, item.name, item.path)
                elif item.is_symlink():
                    listing.entries[item.name] = Symlink(encode_name(item.name), encode_name(os.readlink(item.path)))
                else:
                    message = f"{shown(item.path)} is a FIFO, socket or device. Remove it or exclude it."
                    raise Invalid("SPECIAL_FILE", message, path=shown(item.path))
        return listing

    def _add_file(self, listing: _Listing, name: bytes, path: bytes) -> None:
        if (cached := self.stat_cache.get(path)) and cached[0] == _stamp(os.lstat(path)):
            self._next_cache[path] = cached
            self._trusted += 1
            listing.entries[name] = cached[1]
        elif entry := self._hash(name, path, CHUNK):
            listing.entries[name] = entry
        else:
            listing.hashing[name] = self._threads.submit(self._hash_large, name, path)

    def _hash_large(self, name: bytes, path: bytes) -> File:
        entry = self._hash(name, path, None)
        assert entry
        return entry

    def _hash(self, name: bytes, path: bytes, up_to: int | None) -> File | None:
        """The file's entry, or None if it has more than `up_to` bytes."""
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            before = os.fstat(fd)
            if not stat.S_ISREG(before.st_mode):
                raise file_changed(path)
            left, hasher = before.st_size, hashlib.sha256()
            if up_to is not None and left > up_to:
                return None
            while left and (chunk := os.read(fd, min(left, CHUNK))):
                hasher.update(chunk)
                left -= len(chunk)
            if left or (stamp := _stamp(before)) != _stamp(os.fstat(fd)):
                raise file_changed(path)
        finally:
            os.close(fd)
        entry = File(
            encode_name(name), DataRef("sha256:" + hasher.hexdigest(), before.st_size, BYTES), before.st_mode & 0o111
        )
        if self._trust_stat and max(before.st_mtime_ns, before.st_ctime_ns) < self._settled_before:
            self._next_cache[path] = (stamp, entry)
        return entry

    def _close(self, listings: list[_Listing]) -> dict[bytes, Folder]:
        folders: dict[bytes, Folder] = {}
        for listing in reversed(listings):
            entries = listing.entries
            entries |= {name: future.result() for name, future in listing.hashing.items()}
            for name in listing.subfolders:
                entries[name] = Directory(encode_name(name), folders[listing.path + b"/" + name].record.ref)
            if _stamp(os.lstat(listing.path)) != listing.stamp:
                raise file_changed(listing.path)
            known = self._folders.get(listing.path)
            folders[listing.path] = (
                known if known and known.entries == entries else Folder(listing.path, entries, encode_tree(entries))
            )
        return folders

    def _fidelity(self) -> list[Fidelity]:
        notes = []
        if self._patterns:
            names = ", ".join(shown(path) for path in sorted(self._excluded)[:10]) or "nothing"
            more = f" and {len(self._excluded) - 10:,} more" if len(self._excluded) > 10 else ""
            detail = f"The patterns {self._patterns} left out {names}{more}."
            notes.append(Fidelity(component="workspace", fidelity="excluded", detail=detail, patterns=self._patterns))
        if self._trust_stat:
            detail = f"Files with unchanged size, times and inode, and so not read again: {self._trusted:,}."
            notes.append(Fidelity(component="workspace", fidelity="trusted-stat", detail=detail))
        return notes


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
