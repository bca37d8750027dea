"""Reading checkpoints back in LangGraph's shapes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import CheckpointTuple, DeltaChannelHistory, PendingWrite
from langgraph.checkpoint.serde.base import SerializerProtocol

from sciencediscovery.checkpoints.kinds import LangGraphCheckpoint, LangGraphWrites, Written
from sciencediscovery.langgraph.decoding import Decoder, ObjectCache
from sciencediscovery.protocol.backend import Backend
from sciencediscovery.protocol.checkpoints import FindCheckpoints, GetAncestry, StoredCheckpoint

_KEPT = "".join(chr(code) for code in range(32, 127) if chr(code) != "%")


def escaped(name: object) -> str:
    """Any thread id or namespace, as text that every database can hold."""
    return quote(str(name), safe=_KEPT, errors="surrogatepass")


def config_of(stored: StoredCheckpoint, checkpoint: str) -> RunnableConfig:
    thread, namespace = (unquote(name, errors="surrogatepass") for name in (stored.thread, stored.namespace))
    return {"configurable": {"thread_id": thread, "checkpoint_ns": namespace, "checkpoint_id": checkpoint}}


class Reader:
    def __init__(self, backend: Backend, serde: SerializerProtocol, cache: ObjectCache) -> None:
        self._backend = backend
        self._serde = serde
        self._cache = cache

    def decoder(self) -> Decoder:
        return Decoder(self._serde, self._cache)

    def find(self, thread: str, namespace: str, checkpoint: str | None) -> StoredCheckpoint | None:
        """By default, the latest."""
        query = FindCheckpoints(escaped(thread), escaped(namespace), checkpoint or None, limit=1)
        return next(iter(self._backend.call(query).results), None)

    def record(self, stored: StoredCheckpoint) -> LangGraphCheckpoint:
        return self.decoder().records([stored.record], LangGraphCheckpoint)[0]

    def load(self, stored: StoredCheckpoint, decoder: Decoder | None = None) -> CheckpointTuple:
        decoder, record, writes = decoder or self.decoder(), self.record(stored), self._writes(stored)
        names = [name for name, _part in record.channels]
        checkpoint, metadata, *values = decoder.load_many(
            [record.checkpoint, record.metadata, *(part for *_rest, part in [*record.channels, *writes])]
        )
        return CheckpointTuple(
            config_of(stored, stored.id),
            {**checkpoint, "channel_values": dict(zip(names, values, strict=False))},  # type: ignore[typeddict-item]
            metadata,
            config_of(stored, stored.parent) if stored.parent else None,
            _with_values(writes, values[len(names) :]),
        )

    def matching(self, query: FindCheckpoints, wanted: Mapping[str, Any]) -> Iterator[StoredCheckpoint]:
        """Those whose metadata has each of the `wanted` values. Only the serialiser can read it, so we look here."""
        while True:
            page, decoder = self._backend.call(query), self.decoder()
            found = decoder.records([stored.record for stored in page.results], LangGraphCheckpoint)
            for stored, metadata in zip(page.results, decoder.load_many([one.metadata for one in found]), strict=True):
                if all(metadata.get(key) == value for key, value in wanted.items()):
                    yield stored
            if page.next is None:
                return
            query.cursor, query.limit = page.next, min(query.limit * 4, 1_000)

    def replay(
        self, thread: str, namespace: str, parent: str | None, channels: Sequence[str]
    ) -> dict[str, DeltaChannelHistory]:
        """For a child of `parent`, each channel's last stored value and the writes since."""
        query = GetAncestry(escaped(thread), escaped(namespace), parent or "", list(channels))
        chain, decoder = self._backend.call(query) if parent and channels else [], self.decoder()
        found = decoder.records([stored.record for stored in chain], LangGraphCheckpoint)
        decoder.records([ref for stored in chain for ref in stored.writes], LangGraphWrites)  # In one request.
        steps = [(dict(record.channels), self._writes(stored)) for stored, record in zip(chain, found, strict=True)]
        histories: dict[str, DeltaChannelHistory] = {}
        for channel in channels:
            end = next((index for index, (values, _writes) in enumerate(steps) if channel in values), len(steps))
            writes = [write for _values, step in reversed(steps[: end + 1]) for write in step if write[1] == channel]
            histories[channel] = {"writes": _with_values(writes, decoder.load_many([part for *_, part in writes]))}
            if end < len(steps):
                [histories[channel]["seed"]] = decoder.load_many([steps[end][0][channel]])
        return histories

    def writes_to(self, stored: StoredCheckpoint, channel: str) -> list[Any]:
        return self.decoder().load_many([part for _task, name, part in self._writes(stored) if name == channel])

    def _writes(self, stored: StoredCheckpoint) -> list[tuple[str, str, Written]]:
        """In the order in which a step applies them. A task's first write stands, but its last error or interrupt."""
        kept: dict[tuple[str, int], tuple[str, str, int, str, Written]] = {}
        for record in self.decoder().records(stored.writes, LangGraphWrites):
            for index, channel, part in record.writes:
                if index < 0 or (record.task, index) not in kept:
                    kept[record.task, index] = (record.path, record.task, index, channel, part)
        return [(task, channel, part) for _path, task, _index, channel, part in sorted(kept.values())]


def _with_values(writes: list[tuple[str, str, Written]], values: list[Any]) -> list[PendingWrite]:
    return [(task, channel, value) for (task, channel, _part), value in zip(writes, values, strict=True)]
