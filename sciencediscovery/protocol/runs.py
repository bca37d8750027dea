"""Reading runs, and committing the records that a recorder has built."""

from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec

from cas.references import StateRef
from sciencediscovery.protocol import Listing, Name, Number, Operation, Role, Text
from versioning.records.kinds import Fidelity

Status = Literal["running", "completed", "failed"]
TurnIndex = Annotated[
    int, msgspec.Meta(gt=-(2**31), lt=2**31, description="From 0. A negative one counts from the end.")
]


class RunInfo(msgspec.Struct):
    id: str
    agent: str
    model: str
    session: str
    status: str
    error: str
    turns: int
    next_turn: Annotated[int, msgspec.Meta(description="`turns`, or one more for an adopted run that counts from 1.")]
    first_turn: int
    epoch: int
    start: StateRef
    head: StateRef | None
    parent: str | None
    forked_from: str | None
    input_tokens: int
    output_tokens: int
    started_at: datetime
    updated_at: datetime


class TurnInfo(msgspec.Struct):
    turn: int
    step: StateRef
    workspace: StateRef
    said: str
    tools: list[str]
    tool_errors: int
    attempts: int
    messages_dropped: int
    subagents: int
    files_added: int
    files_changed: int
    files_removed: int
    input_tokens: int
    output_tokens: int
    started_at: datetime | None
    finished_at: datetime | None


class ListRuns(Listing[RunInfo]):
    """List runs, newest first."""

    route = "GET runs"
    agent: Name | None = None
    session: Name | None = None
    status: Status | None = None


class GetRun(Operation[RunInfo]):
    """Get a run."""

    route = "GET runs/{run}"
    run: Name


class ListTurns(Listing[TurnInfo]):
    """List a run's turns in order. A fork's begin with those that it inherits."""

    route = "GET runs/{run}/turns"
    run: Name


class GetTurnSummary(Operation[TurnInfo]):
    """Get a turn without its payloads."""

    route = "GET runs/{run}/turns/{turn}/summary"
    run: Name
    turn: TurnIndex


class ToolReturn(msgspec.Struct, forbid_unknown_fields=True):
    call: dict[str, Any]
    content: Any
    is_error: bool = False


class TurnDetail(TurnInfo):
    model_input: Any
    model_result: Any
    tool_results: list[ToolReturn]
    state: Any
    authorities: dict[str, Any]
    fidelity: list[Fidelity]
    transcript: Any = msgspec.UNSET


class GetTurn(Operation[TurnDetail]):
    """Read a turn. Payloads are exact, so they may hold `NaN`, `Infinity` and integers of any size."""

    route = "GET runs/{run}/turns/{turn}"
    run: Name
    turn: TurnIndex
    transcript: bool = False


class AttemptInfo(msgspec.Struct):
    context: StateRef
    actions: list[StateRef]
    error: Any


class ListAttempts(Operation[list[AttemptInfo]]):
    """List every attempt at a turn, also at one that was never committed, with the errors of those that failed."""

    route = "GET runs/{run}/turns/{turn}/attempts"
    run: Name
    turn: Number


class CommitStart(Operation[RunInfo]):
    """Open the run that a `TrajectoryStart` describes."""

    route = "POST commits/start"
    role = Role.WRITER
    carries_objects = True
    start: StateRef
    session: Name | None = None
    parent: Name | None = None
    forked_from: Name | None = None


class CommitAttempt(Operation[None]):
    """Root a `ContextAssemblyRecord` before the model is called."""

    route = "POST commits/attempt"
    role = Role.WRITER
    carries_objects = True
    run: Name
    epoch: Number
    context: StateRef


class CommitFailure(Operation[None]):
    """Root a `TurnFailure`. The head stays where it is."""

    route = "POST commits/failure"
    role = Role.WRITER
    carries_objects = True
    run: Name
    epoch: Number
    failure: StateRef


class CommitStep(Operation[None]):
    """Move a run's head to a `TrajectoryStep` whose parent is that head."""

    route = "POST commits/step"
    role = Role.WRITER
    carries_objects = True
    run: Name
    epoch: Number
    step: StateRef


class FinishRun(Operation[RunInfo]):
    """End a run."""

    route = "POST runs/{run}/finish"
    role = Role.WRITER
    run: Name
    status: Literal["completed", "failed"] = "completed"
    error: Text = ""
    epoch: Number = 0


class ResumeRun(Operation[RunInfo]):
    """Take a run over. Send the new `epoch` with each later turn: earlier runners are refused from now on."""

    route = "POST runs/{run}/resume"
    role = Role.WRITER
    run: Name
    turns: Annotated[Number | None, msgspec.Meta(description="Refuse unless the run has just this many turns.")] = None
