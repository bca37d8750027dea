"""Telling, without reading their text, that plain values are still just as they were."""

import gc
from itertools import chain
from operator import is_
from typing import Any


class Watch:
    """Strings and numbers never change, so it is enough that every dict and list still holds the same objects.

    A long conversation is rarely in the processor's cache, and this touches half the memory that encoding it would.
    """

    def __init__(self, items: list[Any]) -> None:
        self._items = items
        self._containers: list[Any] = []
        level = items
        while level := [value for value in level if type(value) is dict or type(value) is list]:
            self._containers += level
            level = gc.get_referents(*level)
        self._dicts = [container for container in self._containers if type(container) is dict]
        # The values of all containers, in one call. The order is fixed, but where one container ends is not shown.
        self._values = gc.get_referents(*self._containers)
        self._layout = self._keys_and_sizes()

    def holds(self, items: list[Any]) -> bool:
        return (
            len(items) == len(self._items)
            and all(map(is_, items, self._items))
            and all(map(is_, gc.get_referents(*self._containers), self._values))
            and self._keys_and_sizes() == self._layout
        )

    def _keys_and_sizes(self) -> list[Any]:
        return [*chain.from_iterable(self._dicts), *map(len, self._containers)]
