"""Splitting a long list of values over several queries."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


def batches(values: Iterable[T], size: int = 2_000) -> Iterator[list[T]]:
    """SQLite takes 32,766 parameters in a statement, and Django does not split an `__in` filter that has more."""
    rest = iter(values)
    while batch := list(islice(rest, size)):
        yield batch
