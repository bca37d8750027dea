"""Telling whether plain values have been changed in place, without reading their text."""

import gc
from itertools import chain
from operator import is_
from typing import Any


class Watch:
    """Remembers the objects that some items, and every dict and list inside them, hold.

    Strings and numbers never change, so the items are unchanged if each container still holds the very same objects.
    Identity also tells `1` from `1.0` and `True`, as `==` would not, and takes no time for a long string.
    """

    def __init__(self, items: list[Any]) -> None:
        self.size = len(items)
        self._containers: list[Any] = []
        level = items
        while level := [value for value in level if type(value) is dict or type(value) is list]:
            self._containers += level
            level = gc.get_referents(*level)
        self._dicts = [container for container in self._containers if type(container) is dict]
        self._values = self._all_values(items)
        self._layout = self._keys_and_sizes()

    def is_unchanged(self, items: list[Any]) -> bool:
        values = self._all_values(items)
        return (
            len(items) == self.size
            and len(values) == len(self._values)
            and all(map(is_, values, self._values))
            and self._keys_and_sizes() == self._layout
        )

    def _all_values(self, items: list[Any]) -> list[Any]:
        """What the containers hold, from one call into C. It leaves out string keys, and where each container ends."""
        return gc.get_referents(items, *self._containers)

    def _keys_and_sizes(self) -> list[Any]:
        return [*chain.from_iterable(self._dicts), *map(len, self._containers)]
