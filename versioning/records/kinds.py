"""The values of the records that make up a run. Each struct is named after its record kind."""

from typing import Annotated, Any, Literal

import msgspec

from cas.references import StateRef

# A field that holds what a user gave us: see `versioning.payloads`.
Slot = Any
Count = Annotated[int, msgspec.Meta(ge=0)]
Identifier = Annotated[str, msgspec.Meta(min_length=1)]


class Value(msgspec.Struct, rename="camel", omit_defaults=True):
    """A field with a default is one that we added. The original system's records lack it."""


class HarnessBuild(Value):
    digest: str
    runtime: str


class AgentManifest(Value):
    harness: StateRef
    behavior: Slot


class AgentRevision(Value):
    agent_id: Identifier
    trajectory_id: Identifier
    request_execution_id: str
    manifest: StateRef
    parent_revision: StateRef | None


class TrajectoryStart(Value):
    revision: StateRef
    initial_state: StateRef


class Fidelity(Value):
    """How far one part of a turn can be trusted or brought back."""

    component: str
    fidelity: str
    detail: str
    patterns: list[str] = []


class AgentStateSnapshot(Value):
    agent_id: Identifier
    trajectory_id: Identifier
    turn: Count
    phase: Literal["before", "after"]
    manifest: StateRef
    agent_revision: StateRef
    predecessor: StateRef | None
    workspace: StateRef
    transcript: Slot
    history: Slot
    observations: Slot
    runtime: Slot
    authorities: Slot
    fork_fidelity: list[Fidelity]
    # How many messages at the end of the transcript are the latest reply and its results.
    transcript_tail: Count = 0


class ModelContextSnapshot(Value):
    boundary: str
    input: Slot


class ContextAssemblyRecord(Value):
    turn: Count
    manifest: StateRef
    state: StateRef
    model_context: StateRef
    trace: Slot
    attempt: Count = 0
    started_at: str | None = None


class ModelAction(Value):
    model_context: StateRef
    result: Slot


class ToolObservation(Value):
    call: Slot
    content: Slot
    is_error: bool
    sequence: Count


class ToolOutcome(Value):
    content: Slot
    is_error: bool


class ToolAction(Value):
    call: Slot
    result: ToolOutcome
    observation: StateRef | None


class EventSegment(Value):
    stream: str
    events: list[Slot]


class SegmentRange(Value):
    stream: str
    start: Count
    end: Count
    events: StateRef


class TrajectoryStep(Value):
    agent_id: Identifier
    trajectory_id: Identifier
    turn: Count
    parent: StateRef | None
    revision: StateRef
    before: StateRef
    after: StateRef
    context: StateRef
    model_context: StateRef
    actions: list[StateRef]
    child_trajectories: list[StateRef]
    event_segments: list[SegmentRange]
    started_at: str | None = None
    finished_at: str | None = None
    # Lets the server recognise a plain-JSON turn that is sent again.
    retry_key: str | None = None


class TurnFailure(Value):
    """An attempt that ended in an error, with whatever the model and the tools had returned by then."""

    context: StateRef
    actions: list[StateRef]
    error: Slot
    finished_at: str


class WorkspaceMutation(Value):
    kind: str
    workspace: StateRef
    status: Literal["completed", "failed"]
    fidelity: list[Fidelity] = []
