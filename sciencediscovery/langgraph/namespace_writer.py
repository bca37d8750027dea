"""Storing the checkpoints and writes of one namespace of a LangGraph thread."""

import logging
import threading
from collections.abc import Sequence
from typing import Any

from langgraph.checkpoint.base import WRITES_IDX_MAP, Checkpoint, CheckpointMetadata
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import ERROR, _TranscriptRef, _TranscriptWrite

from cas.blobs import Blob
from cas.errors import Conflict
from sciencediscovery.checkpoints.kinds import LangGraphCheckpoint, LangGraphWrites
from sciencediscovery.langgraph import display
from sciencediscovery.langgraph.decoding import ObjectCache
from sciencediscovery.langgraph.encoding import Encoder
from sciencediscovery.langgraph.reader import CheckpointReader, escaped
from sciencediscovery.langgraph.timeline import RunSettings, Timeline
from sciencediscovery.langgraph.views import EMPTY_VIEW, ViewBuilder
from sciencediscovery.protocol import checkpoints as ops
from sciencediscovery.protocol.backend import masker_of
from sciencediscovery.recording.outbox import Outbox
from sciencediscovery.recording.run_state import Child
from sciencediscovery.recording.workspaces import Captured
from versioning import records
from versioning.records.jsontext import printable

logger = logging.getLogger("sciencediscovery")

# For estimating a writer's memory.
_BYTES_PER_WRITER = 256 * 1024
_BYTES_PER_PUT = 8 * 1024
# No two checkpoints share their versions or metadata, so storing those as separate objects would save nothing.
_HEADER_INLINE_UP_TO = 64 * 1024


class NamespaceWriter:
    """Remembers what it has stored, so that a checkpoint costs only what changed. Hold `lock` while using it.

    All that it remembers is a cache: a new writer would store the same checkpoints, only more slowly.
    """

    def __init__(
        self,
        settings: RunSettings,
        serde: SerializerProtocol,
        cache: ObjectCache,
        thread: str,
        namespace: str,
        *,
        runs: bool,
    ) -> None:
        self.lock = threading.Lock()
        self.estimated_bytes = _BYTES_PER_WRITER
        self.is_discarded = False
        self._settings = settings
        self._cache = cache
        self._thread, self._namespace = thread, namespace
        self._outbox = Outbox(settings.backend)
        self.encoder = Encoder(serde, self._emit)
        self.timeline = Timeline(settings, thread, namespace, self._outbox.add) if runs else None
        self._views = ViewBuilder(thread, namespace, self.encoder)
        self._puts = 0
        # The whole list of each TranscriptChannel, and the id of the checkpoint that they are from.
        self._transcripts: dict[str, list[Any]] = {}
        self._transcripts_from: str | None = None

    def put_writes(self, checkpoint: str, writes: Sequence[tuple[str, Any]], task: str, path: str) -> None:
        parts = [
            (WRITES_IDX_MAP.get(channel, index), channel, self.encoder.put_write(value, channel))
            for index, (channel, value) in enumerate(writes)
        ]
        record = records.encode_kind(LangGraphWrites(task, path, parts))
        self._emit(record)
        op = ops.PutWrites(escaped(self._thread), escaped(self._namespace), checkpoint, record.ref)
        errors = [value for channel, value in writes if channel == ERROR]
        if self.timeline and errors:
            text = f"{type(errors[0]).__name__}: {errors[0]}"
            op.error = printable(masker_of(self._settings.project).mask(text))[:10_000]
        self._outbox.send(op, record.ref)
        self._count_put()

    def put(
        self,
        reader: CheckpointReader,
        parent: str | None,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        files: Captured | None,
        children: list[Child],
        *,
        after_conflict: bool,
    ) -> bool:
        """Store a checkpoint, with the turn that shows it.

        Returns False if only the checkpoint was stored, because another writer had moved, taken or deleted the run.
        The caller must then discard this writer, and try again with a new one and `after_conflict`.
        """
        values = self._with_whole_transcripts(reader, parent, checkpoint)
        encoded = self._encode(checkpoint, metadata, values, files)
        record = records.encode_kind(encoded)
        self._emit(record)
        op = ops.PutCheckpoint(escaped(self._thread), escaped(self._namespace), checkpoint["id"], record.ref, parent)
        op.invocation = escaped(metadata.get("run_id") or "")
        roots = [record.ref]
        if timeline := self.timeline:
            try:
                self._move_to_parent(timeline, reader, parent)
                view = self._views.build(reader, parent, checkpoint, values, encoded, timeline.view)
                is_last = not display.has_node_due(checkpoint)
                op.shown = timeline.advance(
                    view, metadata, files, children, is_last=is_last, after_conflict=after_conflict
                )
                roots += [ref for ref in (op.shown.start, op.shown.step) if ref]
            except Exception:  # A graph's values can be anything. Failing to show one must not lose the checkpoint.
                logger.exception("Checkpoint %s of thread %r is stored, but not shown as a turn.", op.id, self._thread)
                self.timeline = Timeline(self._settings, self._thread, self._namespace, self._outbox.add)
        placed = self._outbox.send(op, *roots)
        if timeline:
            timeline.position = placed.position
        self._count_put()
        return placed.is_shown

    def _encode(
        self, checkpoint: Checkpoint, metadata: CheckpointMetadata, values: dict[str, Any], files: Captured | None
    ) -> LangGraphCheckpoint:
        header = {key: value for key, value in checkpoint.items() if key != "channel_values"}
        delta_channels = metadata.get("counters_since_delta_snapshot") or ()
        return LangGraphCheckpoint(
            checkpoint=self.encoder.leaf(header, _HEADER_INLINE_UP_TO),
            metadata=self.encoder.leaf(metadata, _HEADER_INLINE_UP_TO),
            channels=[(name, self.encoder.put(value, (name,))) for name, value in values.items()],
            replayed=[name for name in delta_channels if name not in values],
            workspace=files.tree if files else None,
            exclude=[pattern for note in files.fidelity for pattern in note.patterns] if files else [],
        )

    def _emit(self, blob: Blob) -> None:
        if not self._outbox.is_rooted(blob.ref):
            self._outbox.add(blob)
            self._cache.add(blob)

    def _count_put(self) -> None:
        self._puts += 1
        # Three times, because for each of the encoder's fingerprints we also keep the message and its JSON form.
        self.estimated_bytes = _BYTES_PER_WRITER + _BYTES_PER_PUT * self._puts + 3 * self.encoder.estimated_bytes

    def _with_whole_transcripts(
        self, reader: CheckpointReader, parent: str | None, checkpoint: Checkpoint
    ) -> dict[str, Any]:
        """The checkpoint's channel values, with the whole list for each TranscriptChannel.

        Such a channel gives us only its new entries, and how many of the parent's it keeps. It can read a plain list.
        """
        values, transcripts = checkpoint["channel_values"], {}
        for name, value in values.items():
            if isinstance(value, _TranscriptWrite):
                kept, added = value.base, [entry.value for entry in value.entries]
            elif isinstance(value, _TranscriptRef):
                kept, added = value.head, []
            else:
                continue
            if kept and self._transcripts_from != parent:
                stored = reader.find(self._thread, self._namespace, parent) if parent else None
                self._transcripts = reader.load(stored).checkpoint["channel_values"] if stored else {}
                self._transcripts_from = parent
            earlier = self._transcripts.get(name, [])[:kept]
            if len(earlier) < kept:
                raise Conflict("CHECKPOINT_NOT_FOUND", f"The checkpoint that {name!r} goes on from was deleted.")
            transcripts[name] = earlier + added
        self._transcripts, self._transcripts_from = transcripts, checkpoint["id"]
        return values | transcripts

    def _move_to_parent(self, timeline: Timeline, reader: CheckpointReader, parent: str | None) -> None:
        """Load the parent checkpoint into the timeline, unless it is the one that we stored last."""
        if timeline.view.id == parent:
            return
        timeline.view, timeline.position, timeline.tree = EMPTY_VIEW, ops.Position(), None
        if parent and (stored := reader.find(self._thread, self._namespace, parent)):
            checkpoint, record = reader.load(stored).checkpoint, reader.record(stored)
            timeline.view = self._views.build(reader, stored.parent, checkpoint, checkpoint["channel_values"], record)
            timeline.position, timeline.tree = stored.position, record.workspace
