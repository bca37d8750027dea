"""`trust_stat`: knowing from their stamps which of a directory's files need not be read again."""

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

# `os.lstat` spends a third of its time building its result. To see that nothing changed, the raw bytes will do.
_fstatat = getattr(ctypes.PyDLL(None), "fstatat", None) if sys.platform == "linux" else None
_AT_SYMLINK_NOFOLLOW = 0x100
_STAT_BYTES, _AT_ONCE = 192, 64
_STAT_WEIGHT = parallel.FILE_WEIGHT // 16  # Against opening and reading a file.


class Trusted(msgspec.Struct, array_like=True):
    """The settled files of one directory, as they were when they were hashed."""

    names: list[bytes] = []
    stamps: list[Stamp] = []
    entries: list[File] = []
    raw: bytes = b""  # All their `struct stat`s, read just before `stamps` were last found to hold.

    def add(self, name: bytes, stamp: Stamp, entry: File) -> None:
        self.names.append(name)
        self.stamps.append(stamp)
        self.entries.append(entry)


StatCache = dict[bytes, Trusted]


def still_trusted(names: dict[bytes, list[bytes]], cache: StatCache) -> StatCache:
    """For each directory, those of its `names` whose stamps are as they were. If that is all, the cache's own entry."""
    if not any(files.names for files in cache.values()):
        return {path: Trusted() for path in names}
    likely = [path for path in names if path in cache and cache[path].raw and names[path] == cache[path].names]
    shares = parallel.shares_of(likely, [len(names[path]) * _STAT_WEIGHT for path in likely])
    unchanged = set().union(*parallel.spread(lambda share: _RawStats().unchanged(share, cache), shares))
    reader = _RawStats()
    return {
        path: cache[path] if path in unchanged else _compared(reader, path, files, cache.get(path))
        for path, files in names.items()
    }


def _compared(reader: "_RawStats", path: bytes, names: list[bytes], cached: Trusted | None) -> Trusted:
    if not cached or not cached.names:
        return Trusted()
    raw = reader.read(path, names) if names == cached.names else b""
    stamps = [stamp_of(os.lstat(path + b"/" + name)) for name in names]
    if (names, stamps) == (cached.names, cached.stamps):
        cached.raw = raw
        return cached
    kept, before = Trusted(), {name: index for index, name in enumerate(cached.names)}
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
        """Empty where they cannot be had."""
        fd, pieces = os.open(path, os.O_RDONLY | os.O_DIRECTORY), []
        try:
            for start in range(0, len(names), _AT_ONCE):
                part = names[start : start + _AT_ONCE]
                if not _fstatat or any(map(_fstatat, repeat(fd), part, self._places, repeat(_AT_SYMLINK_NOFOLLOW))):
                    return b""
                pieces.append(self._buffer.raw[: _STAT_BYTES * len(part)])
        finally:
            os.close(fd)
        return b"".join(pieces)
