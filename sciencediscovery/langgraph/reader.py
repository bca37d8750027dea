"""Reading stored checkpoints and writes back as LangGraph's own types."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any
from urllib.parse import quote, unquote

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple, DeltaChannelHistory, PendingWrite
from langgraph.checkpoint.serde.base import SerializerProtocol

from sciencediscovery.checkpoints.kinds import LangGraphCheckpoint, LangGraphWrites, Written
from sciencediscovery.langgraph.decoding import Decoder, ObjectCache
from sciencediscovery.protocol.backend import Backend
from sciencediscovery.protocol.checkpoints import FindCheckpoints, GetAncestry, StoredCheckpoint

_UNESCAPED = "".join(chr(code) for code in range(32, 127) if chr(code) != "%")


def escaped(name: object) -> str:
    """Any thread id or namespace, as text that every database can hold."""
    return quote(str(name), safe=_UNESCAPED, errors="surrogatepass")


def config_of(stored: StoredCheckpoint, checkpoint: str) -> RunnableConfig:
    thread, namespace = (unquote(name, errors="surrogatepass") for name in (stored.thread, stored.namespace))
    return {"configurable": {"thread_id": thread, "checkpoint_ns": namespace, "checkpoint_id": checkpoint}}


class CheckpointReader:
    def __init__(self, backend: Backend, serde: SerializerProtocol, cache: ObjectCache) -> None:
        self._backend = backend
        self._serde = serde
        self._cache = cache

    def decoder(self) -> Decoder:
        return Decoder(self._serde, self._cache)

    def find(self, thread: str, namespace: str, checkpoint: str | None) -> StoredCheckpoint | None:
        """The checkpoint with that id, or the namespace's latest if `checkpoint` is None."""
        query = FindCheckpoints(escaped(thread), escaped(namespace), checkpoint or None, limit=1)
        return next(iter(self._backend.call(query).results), None)

    def record(self, stored: StoredCheckpoint) -> LangGraphCheckpoint:
        return self.decoder().records([stored.record], LangGraphCheckpoint)[0]

    def load(self, stored: StoredCheckpoint, decoder: Decoder | None = None) -> CheckpointTuple:
        decoder = decoder or self.decoder()
        record, writes = self.record(stored), self._writes(stored)
        names = [name for name, _part in record.channels]
        channel_parts = [part for _name, part in record.channels]
        write_parts = [part for _task, _channel, part in writes]
        # One call for all of them, so that their objects are fetched together.
        checkpoint, metadata, *values = decoder.load_many(
            [record.checkpoint, record.metadata, *channel_parts, *write_parts]
        )
        return CheckpointTuple(
            config_of(stored, stored.id),
            {**checkpoint, "channel_values": dict(zip(names, values, strict=False))},  # type: ignore[typeddict-item]
            metadata,
            config_of(stored, stored.parent) if stored.parent else None,
            _with_values(writes, values[len(names) :]),
        )

    def matching(self, query: FindCheckpoints, wanted: Mapping[str, Any]) -> Iterator[StoredCheckpoint]:
        """The checkpoints that `query` finds, and whose metadata has each of the `wanted` values.

        The store cannot do this filtering, because only the serialiser can read the metadata.
        """
        while True:
            page, decoder = self._backend.call(query), self.decoder()
            found = decoder.records([stored.record for stored in page.results], LangGraphCheckpoint)
            for stored, metadata in zip(page.results, decoder.load_many([one.metadata for one in found]), strict=True):
                if all(metadata.get(key) == value for key, value in wanted.items()):
                    yield stored
            if page.next is None:
                return
            query.cursor, query.limit = page.next, min(query.limit * 4, 1_000)

    def delta_history(
        self, thread: str, namespace: str, parent: str | None, channels: Sequence[str]
    ) -> dict[str, DeltaChannelHistory]:
        """What rebuilds each DeltaChannel in a child of `parent`: its last stored value, and the writes since."""
        ancestors: list[StoredCheckpoint] = []  # Newest first.
        if parent and channels:
            ancestors = self._backend.call(GetAncestry(escaped(thread), escaped(namespace), parent, list(channels)))
        decoder = self.decoder()
        found = decoder.records([stored.record for stored in ancestors], LangGraphCheckpoint)
        # This brings all their writes into the cache with one request.
        decoder.records([ref for stored in ancestors for ref in stored.writes], LangGraphWrites)
        parts_at = [dict(record.channels) for record in found]
        writes_at = [self._writes(stored) for stored in ancestors]

        histories: dict[str, DeltaChannelHistory] = {}
        for channel in channels:
            seed_at = next((index for index, parts in enumerate(parts_at) if channel in parts), len(ancestors))
            since_seed = chain.from_iterable(reversed(writes_at[: seed_at + 1]))
            writes = [(task, name, part) for task, name, part in since_seed if name == channel]
            values = decoder.load_many([part for _task, _name, part in writes])
            histories[channel] = {"writes": _with_values(writes, values)}
            if seed_at < len(ancestors):
                [histories[channel]["seed"]] = decoder.load_many([parts_at[seed_at][channel]])
        return histories

    def writes_to(self, stored: StoredCheckpoint, channel: str) -> list[Any]:
        return self.decoder().load_many([part for _task, name, part in self._writes(stored) if name == channel])

    def _writes(self, stored: StoredCheckpoint) -> list[tuple[str, str, Written]]:
        """The task, channel and part of each of a checkpoint's writes, in the order in which LangGraph applies them.

        If a task wrote to the same index twice, the first write counts. For the negative indexes, which LangGraph gives
        to errors and interrupts, the last one counts.
        """
        kept: dict[tuple[str, int], tuple[str, str, int, str, Written]] = {}
        for record in self.decoder().records(stored.writes, LangGraphWrites):
            for index, channel, part in record.writes:
                if index < 0 or (record.task, index) not in kept:
                    kept[record.task, index] = (record.path, record.task, index, channel, part)
        return [(task, channel, part) for _path, task, _index, channel, part in sorted(kept.values())]


def _with_values(writes: list[tuple[str, str, Written]], values: list[Any]) -> list[PendingWrite]:
    return [(task, channel, value) for (task, channel, _part), value in zip(writes, values, strict=True)]
