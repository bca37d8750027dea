"""LangGraph's checkpointer interface."""

import asyncio
import builtins
import threading
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_id,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from cas import limits
from cas.errors import Error, Invalid, NotFound
from sciencediscovery.langgraph.decoding import ObjectCache
from sciencediscovery.langgraph.display import has_node_due
from sciencediscovery.langgraph.files import Snapshots, StampedVersion
from sciencediscovery.langgraph.namespace_writer import NamespaceWriter
from sciencediscovery.langgraph.reader import CheckpointReader, escaped
from sciencediscovery.langgraph.timeline import RunSettings
from sciencediscovery.langgraph.writer_cache import WriterCache
from sciencediscovery.protocol import checkpoints as ops
from sciencediscovery.recording.run_state import Child
from sciencediscovery.recording.workspaces import Directory, PathLike
from sciencediscovery.sdk.harness import harness_build
from sciencediscovery.sdk.project import Project
from versioning.records.jsontext import printable

_TRIES = 4
_MOST_STEPS_WITH_CHILDREN = 1_000


class Checkpointer(BaseCheckpointSaver[int]):
    """Stores LangGraph's checkpoints in a project. One instance serves any number of graphs, threads and event loops.

    With `workspace`, each checkpoint also holds a snapshot of that folder. `exclude` and `trust_stat` are as for
    `Project.start_run`.

    With `runs`, each thread is also shown as a run of `agent`. Runs are plain text even if `serde` encrypts, so `runs`
    is on by default only with LangGraph's `JsonPlusSerializer`.
    """

    def __init__(
        self,
        project: Project,
        *,
        workspace: PathLike | None = None,
        exclude: Sequence[str] = (),
        trust_stat: bool = False,
        agent: str = "langgraph",
        runs: bool | None = None,
        serde: SerializerProtocol | None = None,
    ) -> None:
        super().__init__(serde=serde)
        self.project = project
        self._runs = isinstance(self.serde, JsonPlusSerializer) if runs is None else runs
        if not 0 < len(agent) <= limits.NAME_CHARACTERS or " ".join(printable(agent).split()) != agent:
            raise Invalid("INVALID_NAME", f"An agent's name is one line of 1 to {limits.NAME_CHARACTERS} characters.")
        self._settings = RunSettings(project.backend, agent, harness_build(None), project)
        self._snapshots = None if workspace is None else Snapshots(project, workspace, exclude, trust_stat=trust_stat)
        self._cache = ObjectCache(project.backend)
        self._writers = WriterCache()
        # The runs of subgraphs, until the step that called them is stored and links them as subagents.
        # The key is that step's thread and namespace, and the id of the checkpoint that it began at.
        self._children: dict[tuple[str, str, str | None], dict[str, Child]] = {}
        self._children_lock = threading.Lock()

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        key, reader = _key(config), self._reader
        if not (stored := reader.find(*key, get_checkpoint_id(config))):
            return None
        decoder = reader.decoder()
        found = reader.load(stored, decoder)
        # Encryption gives other bytes each time. Unless a new writer learns the stored parts, it stores them all again.
        if isinstance(self.serde, EncryptedSerializer) and key not in self._writers:
            with self._writer(key) as writer:
                for items, parts in decoder.lists:
                    writer.encoder.learn(items, parts)
        return found

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,  # noqa: A002
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        given = config.get("configurable", {}) if config else {}
        query = ops.FindCheckpoints(id=given.get("checkpoint_id") or None)
        if given.get("thread_id") is not None:
            query.thread = escaped(given["thread_id"])
        if given.get("checkpoint_ns") is not None:
            query.namespace = escaped(given["checkpoint_ns"])
        if before:
            query.before = get_checkpoint_id(before) or None
        query.limit = max(1, min(limit or 64, 1_000))  # The size of the first page.
        reader = self._reader
        found = reader.matching(query, filter or {})
        if limit is not None:
            found = islice(found, max(limit, 0))
        return map(reader.load, found)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        key, parent = _key(config), get_checkpoint_id(config) or None
        metadata = get_checkpoint_metadata(config, metadata)
        stamped = [version for version in new_versions.values() if isinstance(version, StampedVersion)]
        files = max(stamped).files if stamped else None
        with self._children_lock:
            children = builtins.list(self._children.pop((*key, parent), {}).values())
        after_conflict = False
        for tries in range(1, _TRIES + 1):
            if self._snapshots and not files:
                files = self._snapshots.take()
            try:
                with self._writer(key) as writer:
                    if writer.put(
                        self._reader, parent, checkpoint, metadata, files, children, after_conflict=after_conflict
                    ):
                        self._note_subgraph_run(key, writer, checkpoint, metadata)
                        break
                    self._writers.discard(key, writer)
                    after_conflict = True
            except Error as error:
                if error.code not in ("MISSING_DEPENDENCY", "OBJECT_NOT_FOUND") or tries == _TRIES:
                    raise
                # An object that we had stored has been collected since. The next try has a new writer, and links no
                # subgraphs, whose runs may be gone. If that fails too, we also take a new snapshot.
                children = []
                if self._snapshots and tries > 1:
                    self._snapshots.forget()
                    files = None
        thread_id = config["configurable"]["thread_id"]  # As it was given, which may not be as a string.
        return {"configurable": {"thread_id": thread_id, "checkpoint_ns": key[1], "checkpoint_id": checkpoint["id"]}}

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        def store() -> None:
            with self._writer(_key(config)) as writer:
                writer.put_writes(config["configurable"]["checkpoint_id"], writes, str(task_id), task_path)

        try:
            store()
        except Error as error:
            if error.code != "MISSING_DEPENDENCY":
                raise
            store()  # An object has been collected. The failed writer was discarded, and a new one sends it again.

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        stored = self._reader.find(*_key(config), get_checkpoint_id(config)) if channels else None
        return self._reader.delta_history(*_key(config), stored.parent if stored else None, channels)

    def get_next_version(self, current: Any, channel: None = None) -> Any:
        if isinstance(current, str):  # A thread that was copied here from another saver.
            return f"{int(current.partition('.')[0]) + 1:032}"
        if not self._snapshots:
            return (current or 0) + 1
        version = StampedVersion((current or 0) + 1)
        version.files = self._snapshots.take()
        return version

    def restore_workspace(self, config: RunnableConfig, directory: PathLike) -> builtins.list[str]:
        """Write a checkpoint's files into `directory`, overwriting nothing.

        If `config` names only a thread, its latest checkpoint is used. Returns the patterns of what the snapshot left
        out: those in `exclude`, and any path that kept changing while the snapshot was taken.
        """
        if not (stored := self._reader.find(*_key(config), get_checkpoint_id(config))):
            raise NotFound("CHECKPOINT_NOT_FOUND", f"Thread {_key(config)[0]!r} has no such checkpoint.")
        record = self._reader.record(stored)
        if not record.workspace:
            raise Invalid("NO_WORKSPACE", f"Checkpoint {stored.id} holds no files. Give the checkpointer a workspace.")
        Directory(self.project, directory, exclude=record.exclude).restore(record.workspace)
        return record.exclude

    def turn_of(self, config: RunnableConfig) -> tuple[str, int | None] | None:
        """The id of the run that shows a checkpoint, and the number of the last turn before or at that checkpoint.

        The turn is None if the run had none yet. The result is None if there is no such checkpoint, or no run shows it.
        """
        stored = self._reader.find(*_key(config), get_checkpoint_id(config))
        if not (stored and stored.position.run):
            return None
        last_turn = stored.position.turns - 1 if stored.position.turns else None
        return stored.position.run, last_turn

    def delete_thread(self, thread_id: str) -> None:
        self.prune([thread_id], strategy="delete")

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        self.project.backend.call(ops.DeleteInvocations([escaped(name) for name in _as_set(run_ids)]))
        self._writers.forget(lambda _thread: True)

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        self.project.backend.call(ops.CopyThread(escaped(source_thread_id), escaped(target_thread_id)))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        if strategy not in ("keep_latest", "delete"):
            raise Invalid("INVALID_REQUEST", f"The strategy is 'keep_latest' or 'delete', not {strategy!r}.")
        threads = _as_set(thread_ids)
        self.project.backend.call(ops.PruneThreads([escaped(name) for name in threads], strategy == "keep_latest"))
        self._writers.forget(lambda thread: thread in threads)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await asyncio.to_thread(self.get_tuple, config)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,  # noqa: A002
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        found = self.list(config, filter=filter, before=before, limit=limit)
        while one := await asyncio.to_thread(lambda: next(found, None)):
            yield one

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await asyncio.to_thread(self.put, config, checkpoint, metadata, new_versions)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await asyncio.to_thread(self.put_writes, config, writes, task_id, task_path)

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return await asyncio.to_thread(self.get_delta_channel_history, config=config, channels=channels)

    async def adelete_thread(self, thread_id: str) -> None:
        await asyncio.to_thread(self.delete_thread, thread_id)

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await asyncio.to_thread(self.delete_for_runs, run_ids)

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await asyncio.to_thread(self.copy_thread, source_thread_id, target_thread_id)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await asyncio.to_thread(self.prune, thread_ids, strategy=strategy)

    @property
    def _reader(self) -> CheckpointReader:
        """Not cached, because LangGraph may copy this checkpointer and give the copy a stricter serialiser."""
        return CheckpointReader(self.project.backend, self.serde, self._cache)

    def _writer(self, key: tuple[str, str]) -> AbstractContextManager[NamespaceWriter]:
        return self._writers.using(
            key, lambda: NamespaceWriter(self._settings, self.serde, self._cache, *key, runs=self._runs)
        )

    def _note_subgraph_run(
        self, key: tuple[str, str], writer: NamespaceWriter, checkpoint: Checkpoint, metadata: Any
    ) -> None:
        """If this checkpoint is a subgraph's, note its run for the step that called the subgraph."""
        thread, namespace = key
        parents = metadata.get("parents")  # The current checkpoint of each enclosing namespace.
        if not (writer.timeline and namespace and isinstance(parents, dict)):
            return
        # The nearest enclosing namespace has the longest name.
        outer = max((name for name in parents if name != namespace), key=len, default=None)
        child = writer.timeline.as_child("running" if has_node_due(checkpoint) else "completed")
        if child and outer is not None:
            with self._children_lock:
                self._children.setdefault((thread, outer, parents[outer]), {})[child.id] = child
                # A step that fails or is never resumed leaves its entry behind, so drop the oldest.
                if len(self._children) > _MOST_STEPS_WITH_CHILDREN:
                    del self._children[next(iter(self._children))]


def _key(config: RunnableConfig) -> tuple[str, str]:
    given = config.get("configurable", {})
    if given.get("thread_id") is None:
        raise Invalid("INVALID_REQUEST", 'The config needs a thread: {"configurable": {"thread_id": ...}}.')
    return str(given["thread_id"]), given.get("checkpoint_ns") or ""


def _as_set(names: Sequence[Any]) -> set[str]:
    """A string counts as one name. Taken as a sequence, it would delete the threads named after its letters."""
    return {names} if isinstance(names, str) else set(map(str, names))
