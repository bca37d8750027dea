"""Splitting a long list of values over several queries or requests."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


def batches(values: Iterable[T], size: int = 2_000) -> Iterator[list[T]]:
    """The default size suits an `__in` filter, which Django does not split: SQLite takes at most 32,766 parameters."""
    rest = iter(values)
    while batch := list(islice(rest, size)):
        yield batch
