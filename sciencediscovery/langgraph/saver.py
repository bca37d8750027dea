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
from sciencediscovery.langgraph.display import has_more_to_do
from sciencediscovery.langgraph.files import Snapshots, StampedVersion
from sciencediscovery.langgraph.namespace_writer import NamespaceWriter, NamespaceWriters
from sciencediscovery.langgraph.reader import Reader, escaped
from sciencediscovery.langgraph.timeline import Setting
from sciencediscovery.protocol import checkpoints as ops
from sciencediscovery.recording.run_state import Child
from sciencediscovery.recording.workspaces import Directory, PathLike
from sciencediscovery.sdk.harness import harness_build
from sciencediscovery.sdk.project import Project
from versioning.records.jsontext import printable

_TRIES = 4
_STEPS_WITH_CHILDREN = 1_000


class Checkpointer(BaseCheckpointSaver[int]):
    """Keeps a graph's threads in a project. One serves any number of graphs, threads and event loops.

    With `workspace`, each checkpoint also holds that folder's files, less `exclude`. Threads are shown as runs of
    `agent`. Runs are plain text, so with a serialiser that may encrypt they are made only if `runs` is true.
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
        self._setting = Setting(project.backend, agent, harness_build(None), project.secrets)
        self._snapshots = None if workspace is None else Snapshots(project, workspace, exclude, trust_stat=trust_stat)
        self._cache = ObjectCache(project.backend)
        self._lanes = NamespaceWriters()
        # The subgraphs of steps in progress, by thread, namespace and the checkpoint that the step began at.
        self._children: dict[tuple[str, str, str | None], dict[str, Child]] = {}
        self._children_lock = threading.Lock()

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        key, reader = _key(config), self._reader
        if not (stored := reader.find(*key, get_checkpoint_id(config))):
            return None
        found = reader.load(stored, decoder := reader.decoder())
        if isinstance(self.serde, EncryptedSerializer) and key not in self._lanes:
            with self._lane(key) as lane:
                for items, parts in decoder.lists:
                    lane.encoder.learn(items, parts)
        return found

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,  # noqa: A002
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        given, reader = config.get("configurable", {}) if config else {}, self._reader
        thread, namespace = (
            None if given.get(name) is None else escaped(given[name]) for name in ("thread_id", "checkpoint_ns")
        )
        query = ops.FindCheckpoints(thread, namespace, given.get("checkpoint_id") or None)
        query.before = (get_checkpoint_id(before) or None) if before else None
        query.limit = max(1, min(limit or 64, 1_000))
        return map(reader.load, islice(reader.matching(query, filter or {}), None if limit is None else max(limit, 0)))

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
        has_lost = False
        for tries in range(1, _TRIES + 1):
            files = files or (self._snapshots.take() if self._snapshots else None)
            try:
                with self._lane(key) as lane:
                    if lane.put(self._reader, parent, checkpoint, metadata, files, children, has_lost=has_lost):
                        self._tell_parent(key, lane, checkpoint, metadata)
                        break
                    self._lanes.spoil(key, lane)
                    has_lost = True
            except Error as error:
                # What we thought stored has been collected, so start afresh.
                if error.code not in ("MISSING_DEPENDENCY", "OBJECT_NOT_FOUND") or tries == _TRIES:
                    raise
                children = []
                if self._snapshots and tries > 1:
                    self._snapshots.forget()
                    files = None
        given = config["configurable"]["thread_id"]
        return {"configurable": {"thread_id": given, "checkpoint_ns": key[1], "checkpoint_id": checkpoint["id"]}}

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        for is_last_try in (False, True):
            try:
                with self._lane(_key(config)) as lane:
                    return lane.put_writes(config["configurable"]["checkpoint_id"], writes, str(task_id), task_path)
            except Error as error:
                if error.code != "MISSING_DEPENDENCY" or is_last_try:
                    raise
        return None

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        stored = self._reader.find(*_key(config), get_checkpoint_id(config)) if channels else None
        return self._reader.replay(*_key(config), stored.parent if stored else None, channels)

    def get_next_version(self, current: Any, channel: None = None) -> Any:
        if isinstance(current, str):  # A thread that was copied here from another saver.
            return f"{int(current.partition('.')[0]) + 1:032}"
        if not self._snapshots:
            return (current or 0) + 1
        version = StampedVersion((current or 0) + 1)
        version.files = self._snapshots.take()
        return version

    def restore_workspace(self, config: RunnableConfig, directory: PathLike) -> builtins.list[str]:
        """Bring back the files of a checkpoint, or of a thread's latest. Nothing in `directory` is overwritten.

        Returns the patterns of what the checkpoint left out: `exclude`, and paths that would not keep still.
        """
        if not (stored := self._reader.find(*_key(config), get_checkpoint_id(config))):
            raise NotFound("CHECKPOINT_NOT_FOUND", f"Thread {_key(config)[0]!r} has no such checkpoint.")
        if not (record := self._reader.record(stored)).workspace:
            raise Invalid("NO_WORKSPACE", f"Checkpoint {stored.id} holds no files. Give the checkpointer a workspace.")
        Directory(self.project, directory, exclude=record.exclude).restore(record.workspace)
        return record.exclude

    def turn_of(self, config: RunnableConfig) -> tuple[str, int | None] | None:
        """The run that shows a checkpoint, and the last turn that led up to it if any did."""
        stored = self._reader.find(*_key(config), get_checkpoint_id(config))
        if not (stored and stored.position.run):
            return None
        return stored.position.run, stored.position.turns - 1 if stored.position.turns else None

    def delete_thread(self, thread_id: str) -> None:
        self.prune([thread_id], strategy="delete")

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        self.project.backend.call(ops.DeleteInvocations([escaped(name) for name in _many(run_ids)]))
        self._lanes.forget(lambda _thread: True)

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        self.project.backend.call(ops.CopyThread(escaped(source_thread_id), escaped(target_thread_id)))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        if strategy not in ("keep_latest", "delete"):
            raise Invalid("INVALID_REQUEST", f"The strategy is 'keep_latest' or 'delete', not {strategy!r}.")
        threads = _many(thread_ids)
        self.project.backend.call(ops.PruneThreads([escaped(name) for name in threads], strategy == "keep_latest"))
        self._lanes.forget(threads.__contains__)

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
    def _reader(self) -> Reader:
        """Made anew, since LangGraph copies a checkpointer to give it a stricter serialiser."""
        return Reader(self.project.backend, self.serde, self._cache)

    def _lane(self, key: tuple[str, str]) -> AbstractContextManager[NamespaceWriter]:
        return self._lanes.using(
            key, lambda: NamespaceWriter(self._setting, self.serde, self._cache, *key, runs=self._runs)
        )

    def _tell_parent(self, key: tuple[str, str], lane: NamespaceWriter, checkpoint: Checkpoint, metadata: Any) -> None:
        """Have the step that runs this subgraph link its run."""
        parents = metadata.get("parents")
        if not (lane.timeline and key[1] and isinstance(parents, dict)):
            return
        outer = max((name for name in parents if name != key[1]), key=len, default=None)
        child = lane.timeline.as_child("running" if has_more_to_do(checkpoint) else "completed")
        if child and outer is not None:
            with self._children_lock:
                self._children.setdefault((key[0], outer, parents[outer]), {})[child.id] = child
                if len(self._children) > _STEPS_WITH_CHILDREN:  # Some steps fail, or wait for ever.
                    del self._children[next(iter(self._children))]


def _key(config: RunnableConfig) -> tuple[str, str]:
    given = config.get("configurable", {})
    if given.get("thread_id") is None:
        raise Invalid("INVALID_REQUEST", 'The config needs a thread: {"configurable": {"thread_id": ...}}.')
    return str(given["thread_id"]), given.get("checkpoint_ns") or ""


def _many(names: Sequence[Any]) -> set[str]:
    """One name is not a sequence of its letters, each of which might be a thread."""
    return {names} if isinstance(names, str) else set(map(str, names))
