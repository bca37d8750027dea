"""`trust_stat`: finding the files that need not be hashed again, because their stamps have not changed."""

import ctypes
import os
import sys
from collections.abc import Sequence
from functools import cached_property
from itertools import repeat

import msgspec

from cas.system import parallel
from versioning.trees.hashing import Stamp, stamp_of
from versioning.trees.nodes import File

# We call `fstatat` directly and compare its raw bytes, because `os.lstat` spends a third of its time building a result.
# With `os.lstat(name, dir_fd=...)`, a turn over 20,000 unchanged files takes 18% longer (`benchmarks/trusted_stat.py`).
# We never look inside the bytes, so their layout does not matter. If they differ, `os.lstat` decides.
_fstatat = getattr(ctypes.PyDLL(None), "fstatat", None) if sys.platform == "linux" else None
_AT_SYMLINK_NOFOLLOW = 0x100
_STAT_BYTES = 192  # Room for a `struct stat`, which takes 144 bytes on x86-64 and 128 on ARM64.
_AT_ONCE = 64
_STAT_WEIGHT = parallel.FILE_WEIGHT // 16  # A `stat` costs that much less than opening and reading a file.


class Trusted(msgspec.Struct, array_like=True):
    """The settled files of one directory, as they were when they were hashed. Stat caches on disk hold these fields."""

    names: list[bytes] = []
    stamps: list[Stamp] = []
    entries: list[File] = []
    raw: bytes = b""  # Every file's `struct stat`, read just before `stamps` were last confirmed.

    def add(self, name: bytes, stamp: Stamp, entry: File) -> None:
        self.names.append(name)
        self.stamps.append(stamp)
        self.entries.append(entry)


StatCache = dict[bytes, Trusted]


def still_trusted(names: dict[bytes, list[bytes]], cache: StatCache) -> StatCache:
    """For each directory, the cached files among its `names` whose stamps are unchanged.

    If nothing in a directory has changed, its result is the very object that `cache` holds.
    """
    if not any(files.names for files in cache.values()):
        return {path: Trusted() for path in names}
    same_names = [path for path in names if path in cache and cache[path].raw and names[path] == cache[path].names]
    shares = parallel.share_per_core(same_names, [len(names[path]) * _STAT_WEIGHT for path in same_names])
    unchanged = set().union(*parallel.spread(lambda share: _RawStats().unchanged(share, cache), shares))
    reader = _RawStats()
    return {
        path: cache[path] if path in unchanged else _compare_stamps(reader, path, files, cache.get(path))
        for path, files in names.items()
    }


def _compare_stamps(reader: "_RawStats", path: bytes, names: list[bytes], cached: Trusted | None) -> Trusted:
    if not cached or not cached.names:
        return Trusted()
    # Read before the stamps. The other way round, an edit in between would be in `raw`, and never be noticed.
    raw = reader.read(path, names) if names == cached.names else b""
    stamps = [stamp_of(os.lstat(path + b"/" + name)) for name in names]
    if (names, stamps) == (cached.names, cached.stamps):
        cached.raw = raw
        return cached
    kept = Trusted()
    before = {name: index for index, name in enumerate(cached.names)}
    for name, stamp in zip(names, stamps, strict=True):
        if name in before and cached.stamps[before[name]] == stamp:
            kept.add(name, stamp, cached.entries[before[name]])
    return kept


class _RawStats:
    def __init__(self) -> None:
        self._buffer = ctypes.create_string_buffer(_STAT_BYTES * _AT_ONCE)

    @cached_property
    def _places(self) -> list[object]:
        return [ctypes.byref(self._buffer, _STAT_BYTES * index) for index in range(_AT_ONCE)]

    def unchanged(self, paths: Sequence[bytes], cache: StatCache) -> list[bytes]:
        return [path for path in paths if self.read(path, cache[path].names) == cache[path].raw]

    def read(self, path: bytes, names: list[bytes]) -> bytes:
        """The `struct stat`s of the named files in a directory. Empty if a call fails, or there is no `fstatat`."""
        if not _fstatat:
            return b""
        pieces = []
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for start in range(0, len(names), _AT_ONCE):
                part = names[start : start + _AT_ONCE]
                failures = map(_fstatat, repeat(fd), part, self._places, repeat(_AT_SYMLINK_NOFOLLOW))
                if any(failures):
                    return b""
                pieces.append(self._buffer.raw[: _STAT_BYTES * len(part)])
        finally:
            os.close(fd)
        return b"".join(pieces)
