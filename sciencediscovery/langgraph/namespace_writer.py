"""Writing to one namespace of one thread, with what this process remembers of it."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from langgraph.checkpoint.base import WRITES_IDX_MAP, Checkpoint, CheckpointMetadata
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import ERROR, _DeltaSnapshot, _TranscriptRef, _TranscriptWrite

from cas import limits
from cas.blobs import Blob
from cas.errors import Conflict
from sciencediscovery.checkpoints.kinds import LangGraphCheckpoint, LangGraphWrites, Part
from sciencediscovery.langgraph import display
from sciencediscovery.langgraph.decoding import ObjectCache
from sciencediscovery.langgraph.encoding import Encoder
from sciencediscovery.langgraph.reader import Reader, escaped
from sciencediscovery.langgraph.timeline import NOTHING, Moment, Setting, Timeline
from sciencediscovery.protocol import checkpoints as ops
from sciencediscovery.recording.outbox import Outbox
from sciencediscovery.recording.run_state import Child
from sciencediscovery.recording.workspaces import Captured
from versioning import records
from versioning.payloads.masking import Masker
from versioning.records.jsontext import printable

logger = logging.getLogger("sciencediscovery")

_BUDGET = 256 * limits.MIB
_BYTES_A_LANE, _BYTES_A_PUT = 256 * 1024, 8 * 1024
# A checkpoint's versions and metadata never come again, so they are not worth an object of their own.
_HEADER_INLINE_UP_TO = 64 * 1024


class _Shown(NamedTuple):
    """A channel's readable value, with the part that it was made from and, for a long list, those of its items."""

    value: Any = None
    part: Part | None = None
    items: list[Part] = []


class NamespaceWriter:
    """All that it remembers only spares work: a new lane does the same. For one thread at a time."""

    def __init__(
        self,
        setting: Setting,
        serde: SerializerProtocol,
        cache: ObjectCache,
        thread: str,
        namespace: str,
        *,
        runs: bool,
    ) -> None:
        self.lock = threading.Lock()
        self.weight = _BYTES_A_LANE
        self._setting = setting
        self._cache = cache
        self._thread, self._namespace = thread, namespace
        self._outbox = Outbox(setting.backend)
        self.encoder = Encoder(serde, self._emit)
        self.timeline = Timeline(setting, thread, namespace, self._outbox.add) if runs else None
        self._puts = 0
        self._transcripts: tuple[str | None, dict[str, list[Any]]] = (None, {})
        self._shown: dict[str, _Shown] = {}

    def put_writes(self, checkpoint: str, writes: Sequence[tuple[str, Any]], task: str, path: str) -> None:
        parts = [
            (WRITES_IDX_MAP.get(channel, index), channel, self.encoder.put_write(value, channel))
            for index, (channel, value) in enumerate(writes)
        ]
        self._emit(record := records.encode_kind(LangGraphWrites(task, path, parts)))
        op = ops.PutWrites(escaped(self._thread), escaped(self._namespace), checkpoint, record.ref)
        if self.timeline and (errors := [value for channel, value in writes if channel == ERROR]):
            text = f"{type(errors[0]).__name__}: {errors[0]}"
            op.error = printable(Masker(self._setting.secrets).mask(text))[:10_000]
        self._outbox.send(op, record.ref)
        self._weigh()

    def put(
        self,
        reader: Reader,
        parent: str | None,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        files: Captured | None,
        children: list[Child],
        *,
        has_lost: bool,
    ) -> bool:
        """Store a checkpoint. Returns False if its turn lost to another writer's, which spoils this lane."""
        values = self._with_transcripts(reader, parent, checkpoint)
        header = {key: value for key, value in checkpoint.items() if key != "channel_values"}
        value = LangGraphCheckpoint(
            self.encoder.leaf(header, _HEADER_INLINE_UP_TO),
            self.encoder.leaf(metadata, _HEADER_INLINE_UP_TO),
            [(name, self.encoder.put(item, (name,))) for name, item in values.items()],
            [name for name in metadata.get("counters_since_delta_snapshot") or () if name not in values],
            files.tree if files else None,
            [pattern for note in files.fidelity for pattern in note.patterns] if files else [],
        )
        self._emit(record := records.encode_kind(value))
        op = ops.PutCheckpoint(escaped(self._thread), escaped(self._namespace), checkpoint["id"], record.ref, parent)
        op.invocation = escaped(metadata.get("run_id") or "")
        if timeline := self.timeline:
            try:
                self._stand_at(timeline, reader, parent)
                moment = self._moment(reader, parent, checkpoint, values, value, timeline.moment)
                is_last = not display.has_more_to_do(checkpoint)
                op.shown = timeline.advance(moment, metadata, files, children, is_last=is_last, has_lost=has_lost)
            except Exception:  # A graph's values can be anything, and the checkpoint matters more than its picture.
                logger.exception("Checkpoint %s of thread %r is stored, but not shown as a turn.", op.id, self._thread)
                self.timeline = Timeline(self._setting, self._thread, self._namespace, self._outbox.add)
        shown = filter(None, (op.shown.start, op.shown.step)) if op.shown else ()
        placed = self._outbox.send(op, record.ref, *shown)
        if timeline:
            timeline.position = placed.position
        self._weigh()
        return placed.is_shown

    def _emit(self, blob: Blob) -> None:
        if not self._outbox.is_rooted(blob.ref):
            self._outbox.add(blob)
            self._cache.add(blob)

    def _weigh(self) -> None:
        self._puts += 1
        # Beside each fingerprint there is the message itself, and its readable form.
        self.weight = _BYTES_A_LANE + _BYTES_A_PUT * self._puts + 3 * self.encoder.weight

    def _with_transcripts(self, reader: Reader, parent: str | None, checkpoint: Checkpoint) -> dict[str, Any]:
        """A TranscriptChannel gives only its new entries. We store the whole list, which it also reads back."""
        values, whole = checkpoint["channel_values"], {}
        for name, value in values.items():
            if isinstance(value, _TranscriptWrite | _TranscriptRef):
                kept, entries = (value.base, value.entries) if isinstance(value, _TranscriptWrite) else (value.head, ())
                if kept and self._transcripts[0] != parent:
                    stored = reader.find(self._thread, self._namespace, parent) if parent else None
                    self._transcripts = (parent, reader.load(stored).checkpoint["channel_values"] if stored else {})
                if len(before := self._transcripts[1].get(name, [])[:kept]) < kept:
                    raise Conflict("CHECKPOINT_NOT_FOUND", f"The checkpoint that {name!r} goes on from was deleted.")
                whole[name] = before + [entry.value for entry in entries]
        self._transcripts = (checkpoint["id"], whole)
        return values | whole

    def _stand_at(self, timeline: Timeline, reader: Reader, parent: str | None) -> None:
        if timeline.moment.id == parent:
            return
        timeline.moment, timeline.position, timeline.files = NOTHING, ops.Position(), None
        if parent and (stored := reader.find(self._thread, self._namespace, parent)):
            checkpoint, record = reader.load(stored).checkpoint, reader.record(stored)
            timeline.moment = self._moment(reader, stored.parent, checkpoint, checkpoint["channel_values"], record)
            timeline.position, timeline.files = stored.position, record.workspace

    def _moment(
        self,
        reader: Reader,
        parent: str | None,
        checkpoint: Checkpoint,
        values: dict[str, Any],
        record: LangGraphCheckpoint,
        before: Moment | None = None,
    ) -> Moment:
        """`before` is the parent's moment, and is given only for the checkpoint that was just encoded."""
        values = {name: value.value if type(value) is _DeltaSnapshot else value for name, value in values.items()}
        talk = display.conversation_channel(values, record.replayed)
        state = {}
        for name, part in record.channels:
            if name == talk or not display.is_internal(name):
                show = display.message_of if name == talk else display.shown
                state[name] = self._show(name, values[name], part, show) if before else _shown(values[name], show)
        messages = state.pop(talk, []) if talk else []
        if talk and talk in record.replayed:
            messages = self._replayed(reader, parent, talk, before)
        return Moment.of(checkpoint, messages, state)

    def _show(self, name: str, value: Any, part: Part, show: Callable[[Any], Any]) -> Any:
        """Convert only what has changed since the last checkpoint."""
        old = self._shown.get(name, _Shown())
        if part == old.part:
            return old.value
        parts = self.encoder.item_parts((name,)) if type(value) is list else []
        if not parts or len(parts) != len(value):
            new = _Shown(_shown(value, show), part)
        elif old.items and parts[: len(old.items)] == old.items:
            new = _Shown(old.value + _shown(value[len(old.items) : len(parts)], show), part, parts)
        else:
            known = dict(zip(old.items, old.value, strict=True)) if old.items else {}
            new = _Shown([known.get(key) or show(item) for key, item in zip(parts, value, strict=False)], part, parts)
        self._shown[name] = new
        return new.value

    def _replayed(self, reader: Reader, parent: str | None, channel: str, before: Moment | None) -> list[display.Json]:
        if before and before.id and (stored := reader.find(self._thread, self._namespace, parent)):
            messages, writes = before.messages, reader.writes_to(stored, channel)
        else:
            history = reader.replay(self._thread, self._namespace, parent, [channel])[channel]
            seed: Any = history.get("seed", [])
            messages = display.with_writes([], [seed.value if type(seed) is _DeltaSnapshot else seed])
            writes = [value for _task, _channel, value in history["writes"]]
        return display.with_writes(messages, writes)


def _shown(value: Any, show: Callable[[Any], Any]) -> Any:
    return list(map(show, value)) if type(value) is list else show(value)


class NamespaceWriters:
    """The lanes that were used last, within a budget of memory. Two lanes of one namespace do no harm."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lanes: OrderedDict[tuple[str, str], tuple[NamespaceWriter, int]] = OrderedDict()
        self._weight = 0

    def __contains__(self, key: tuple[str, str]) -> bool:
        return key in self._lanes

    @contextmanager
    def using(self, key: tuple[str, str], new: Callable[[], NamespaceWriter]) -> Iterator[NamespaceWriter]:
        """Hold a lane. One whose block raises is forgotten, since it may remember what was never stored."""
        while True:
            with self._lock:
                lane = self._lanes[key][0] if key in self._lanes else new()
                self._keep(key, lane)
            with lane.lock:
                if not lane.weight:  # Spoilt while we waited.
                    continue
                try:
                    yield lane
                except BaseException:
                    self.spoil(key, lane)
                    raise
            with self._lock:
                if self._lanes.get(key, (None,))[0] is lane:
                    self._keep(key, lane)
            return

    def spoil(self, key: tuple[str, str], lane: NamespaceWriter) -> None:
        with self._lock:
            lane.weight = 0
            self._drop(key)

    def forget(self, is_gone: Callable[[str], bool]) -> None:
        """Drop the lanes of some threads."""
        with self._lock:
            for key in [key for key in self._lanes if is_gone(key[0])]:
                self._drop(key)

    def _keep(self, key: tuple[str, str], lane: NamespaceWriter) -> None:
        self._drop(key)
        self._lanes[key] = (lane, weight := lane.weight)
        self._weight += weight
        while self._weight > _BUDGET and len(self._lanes) > 4:
            self._drop(next(iter(self._lanes)))

    def _drop(self, key: tuple[str, str]) -> None:
        self._weight -= self._lanes.pop(key, (None, 0))[1]
