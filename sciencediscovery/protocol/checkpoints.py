"""LangGraph's checkpoints. A thread's id may be long and hold slashes, so it always travels in a body."""

from typing import Annotated, Literal

import msgspec

from cas.references import StateRef
from sciencediscovery.protocol import Line, Listing, Name, Operation, Role, Text

CheckpointId = Annotated[str, msgspec.Meta(min_length=1, max_length=200, pattern=r"^[!-~]*$(?!\n)")]


class Position(msgspec.Struct):
    """Where a checkpoint stands in the runs that show its thread: after `turns` turns of `run`."""

    run: str | None = None
    turns: int = 0
    is_own: Annotated[bool, msgspec.Meta(description="False if the run shows the thread that this one copied.")] = False


class StoredCheckpoint(msgspec.Struct):
    thread: str
    namespace: str
    id: str
    parent: str | None
    record: StateRef
    writes: Annotated[list[StateRef], msgspec.Meta(description="`LangGraphWrites` records, oldest first.")]
    position: Position


class Shown(msgspec.Struct, forbid_unknown_fields=True):
    """What a checkpoint adds to the runs that show its thread."""

    status: Literal["running", "completed"] = "running"
    start: StateRef | None = None
    session: Name | None = None
    forked_from: Name | None = None
    step: StateRef | None = None
    children: Annotated[list[Name], msgspec.Meta(description="The runs of the subgraphs in `step`.")] = []


class Placed(msgspec.Struct):
    position: Position
    is_shown: Annotated[
        bool, msgspec.Meta(description="False if `start` or `step` lost to another writer. The checkpoint is stored.")
    ]


class PutCheckpoint(Operation[Placed]):
    """Store a `LangGraphCheckpoint` record, in place of any earlier one with its id."""

    route = "POST langgraph/checkpoints"
    role = Role.WRITER
    carries_objects = True
    thread: Text
    namespace: Text
    id: CheckpointId
    record: StateRef
    parent: CheckpointId | None = None
    invocation: Annotated[Line, msgspec.Meta(description="What LangGraph calls the `run_id`.")] = ""
    shown: Shown | None = None


class PutWrites(Operation[None]):
    """Store a task's `LangGraphWrites` record. Its checkpoint may come later."""

    route = "POST langgraph/writes"
    role = Role.WRITER
    carries_objects = True
    thread: Text
    namespace: Text
    id: CheckpointId
    record: StateRef
    error: Annotated[Text, msgspec.Meta(description="If the task failed, what its run is to say.")] = ""


class FindCheckpoints(Listing[StoredCheckpoint]):
    """List checkpoints, newest first."""

    route = "POST langgraph/checkpoints/find"
    thread: Text | None = None
    namespace: Text | None = None
    id: CheckpointId | None = None
    before: CheckpointId | None = None


class GetAncestry(Operation[list[StoredCheckpoint]]):
    """List a checkpoint and its ancestors, as far back as it takes to find a stored value of each channel."""

    route = "POST langgraph/checkpoints/ancestry"
    thread: Text
    namespace: Text
    id: CheckpointId
    channels: list[str]


class CopyThread(Operation[None]):
    """Give another thread all the checkpoints and writes of one. It copies no objects."""

    route = "POST langgraph/threads/copy"
    role = Role.WRITER
    source: Text
    target: Text


class PruneThreads(Operation[None]):
    """Delete threads with the runs that show them, or else all but the latest checkpoint of each namespace."""

    route = "POST langgraph/threads/prune"
    role = Role.WRITER
    threads: list[Text]
    keep_latest: bool


class DeleteInvocations(Operation[None]):
    """Delete the checkpoints that have one of these `run_id`s in their metadata, and their writes."""

    route = "POST langgraph/invocations/delete"
    role = Role.WRITER
    invocations: list[Line]
