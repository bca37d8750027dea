"""Telling, without reading their text, that plain values are still just as they were."""

import ctypes
import gc
from itertools import chain
from typing import Any


class Watch:
    """Strings and numbers never change, so it is enough that every dict and list still holds the same objects.

    A long conversation is rarely in the processor's cache, and this touches half the memory that encoding it would.
    """

    def __init__(self, items: list[Any]) -> None:
        self.size = len(items)
        self._containers: list[Any] = []
        level = items
        while level := [value for value in level if type(value) is dict or type(value) is list]:
            self._containers += level
            level = gc.get_referents(*level)
        self._dicts = [container for container in self._containers if type(container) is dict]
        self._values = self._all_values(items)  # Kept, so that no other object can take one's address.
        self._addresses = _addresses(self._values)
        self._layout = self._keys_and_sizes()

    def holds(self, items: list[Any]) -> bool:
        return (
            len(items) == self.size
            and _addresses(self._all_values(items)) == self._addresses
            and self._keys_and_sizes() == self._layout
        )

    def _all_values(self, items: list[Any]) -> tuple[Any, ...]:
        """In one call. The order is fixed, but where one container ends is not shown."""
        return tuple(gc.get_referents(items, *self._containers))

    def _keys_and_sizes(self) -> list[Any]:
        return [*chain.from_iterable(self._dicts), *map(len, self._containers)]


def _addresses(values: tuple[Any, ...]) -> bytes:
    """Every value's `id`, copied at once from the array that CPython keeps after a tuple's header."""
    return ctypes.string_at(id(values) + tuple.__basicsize__, len(values) * tuple.__itemsize__)
