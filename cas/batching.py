"""Splitting a long list or a stream into pieces of one size."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


def batches(values: Iterable[T], size: int = 2_000) -> Iterator[list[T]]:
    """The default size suits an `__in` filter, which Django does not split: SQLite takes at most 32,766 parameters."""
    rest = iter(values)
    while batch := list(islice(rest, size)):
        yield batch


def equal_parts(chunks: Iterable[bytes], part_size: int) -> Iterator[bytes]:
    """Regroup `chunks` into parts of exactly `part_size`, and a shorter last one."""
    pending: list[memoryview] = []
    room = part_size
    for chunk in chunks:
        if len(chunk) == room == part_size:  # It need not be copied.
            yield chunk
            continue
        rest = memoryview(chunk)
        while len(rest) >= room:
            yield b"".join([*pending, rest[:room]])
            rest = rest[room:]
            pending, room = [], part_size
        pending.append(rest)
        room -= len(rest)
    if room < part_size:
        yield b"".join(pending)
