"""`trust_stat`: knowing from their stamps which of a directory's files need not be read again."""

import ctypes
import os
import sys
from functools import partial
from itertools import repeat

import msgspec

from versioning.trees.hashing import Stamp, stamp_of
from versioning.trees.nodes import File

# `os.lstat` spends a third of its time building its result. To see that nothing changed, the raw bytes will do.
_fstatat = getattr(ctypes.PyDLL(None), "fstatat", None) if sys.platform == "linux" else None
_AT_SYMLINK_NOFOLLOW = 0x100
_STAT_BYTES, _AT_ONCE = 192, 64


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


class StampChecker:
    def __init__(self) -> None:
        self._buffer = ctypes.create_string_buffer(_STAT_BYTES * _AT_ONCE)
        self._places = [ctypes.byref(self._buffer, _STAT_BYTES * index) for index in range(_AT_ONCE)]

    def still_trusted(self, path: bytes, names: list[bytes], cached: Trusted | None) -> Trusted:
        """Those of `names` whose stamps are as they were. If that is all of them, `cached` itself."""
        if not cached or not cached.names:
            return Trusted()
        fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            raw = self._raw(fd, names) if names == cached.names else b""
            if raw and raw == cached.raw:
                return cached
            stamps = list(map(stamp_of, map(partial(os.lstat, dir_fd=fd), names)))
        finally:
            os.close(fd)
        if (names, stamps) == (cached.names, cached.stamps):
            cached.raw = raw
            return cached
        kept, before = Trusted(), {name: index for index, name in enumerate(cached.names)}
        for name, stamp in zip(names, stamps, strict=True):
            if name in before and cached.stamps[before[name]] == stamp:
                kept.add(name, stamp, cached.entries[before[name]])
        return kept

    def _raw(self, fd: int, names: list[bytes]) -> bytes:
        """Empty where they cannot be had."""
        pieces = []
        for start in range(0, len(names), _AT_ONCE):
            part = names[start : start + _AT_ONCE]
            if not _fstatat or any(map(_fstatat, repeat(fd), part, self._places, repeat(_AT_SYMLINK_NOFOLLOW))):
                return b""
            pieces.append(self._buffer.raw[: _STAT_BYTES * len(part)])
        return b"".join(pieces)
