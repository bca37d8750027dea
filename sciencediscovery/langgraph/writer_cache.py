"""Keeping the most recently used `NamespaceWriter`s, within a budget of memory."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from cas import limits
from sciencediscovery.langgraph.namespace_writer import NamespaceWriter

Key = tuple[str, str]  # A thread's id and a namespace.

_BUDGET = 256 * limits.MIB
_FEWEST_WRITERS = 4  # This many are kept even if they exceed the budget.


class _Entry(NamedTuple):
    writer: NamespaceWriter
    counted_bytes: int  # The writer's size when it was added to the total.


class WriterCache:
    """A writer may be evicted while it is in use. Its namespace may then have two writers, which is harmless."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[Key, _Entry] = OrderedDict()
        self._total_bytes = 0

    def __contains__(self, key: Key) -> bool:
        return key in self._entries

    @contextmanager
    def using(self, key: Key, create: Callable[[], NamespaceWriter]) -> Iterator[NamespaceWriter]:
        """Lock the writer of a namespace, creating it if there is none.

        If the block raises, the writer is discarded: it may believe that objects are stored which never were.
        """
        while True:
            with self._lock:
                writer = self._entries[key].writer if key in self._entries else create()
                self._keep(key, writer)
            with writer.lock:
                if writer.is_discarded:  # By another thread, while this one waited for the lock.
                    continue
                try:
                    yield writer
                except BaseException:
                    self.discard(key, writer)
                    raise
            with self._lock:
                if key in self._entries and self._entries[key].writer is writer:
                    self._keep(key, writer)  # To count what it has grown by.
            return

    def discard(self, key: Key, writer: NamespaceWriter) -> None:
        """Drop a writer, and keep the threads that are waiting for it from using it."""
        with self._lock:
            writer.is_discarded = True
            self._drop(key)

    def forget(self, is_deleted: Callable[[str], bool]) -> None:
        """Drop the writers of the LangGraph threads whose ids satisfy `is_deleted`."""
        with self._lock:
            for thread, namespace in list(self._entries):
                if is_deleted(thread):
                    self._drop((thread, namespace))

    def _keep(self, key: Key, writer: NamespaceWriter) -> None:
        """Make the writer the most recently used, and evict the oldest ones until the rest fit the budget."""
        self._drop(key)
        entry = self._entries[key] = _Entry(writer, writer.estimated_bytes)
        self._total_bytes += entry.counted_bytes
        while self._total_bytes > _BUDGET and len(self._entries) > _FEWEST_WRITERS:
            self._drop(next(iter(self._entries)))

    def _drop(self, key: Key) -> None:
        if entry := self._entries.pop(key, None):
            self._total_bytes -= entry.counted_bytes
