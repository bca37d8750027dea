"""Recorded turns and states, read from their records as they are asked for."""

from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from cas.blobs import ObjectSource
from cas.errors import Invalid
from cas.references import Ref, StateRef, as_state_ref
from versioning import records
from versioning.conversations import dialects
from versioning.payloads.reader import PayloadReader
from versioning.records import kinds

# For each kind of record, the field that leads towards its workspace tree.
_TOWARDS_TREE = {
    "TrajectoryStep": "after",
    "TrajectoryStart": "initialState",
    "TurnFailure": "context",
    "ContextAssemblyRecord": "state",
}


@dataclass(frozen=True)
class ToolResult:
    call: dict[str, Any]
    content: Any
    is_error: bool


class PastState:
    """An agent's state just before or after a turn."""

    def __init__(self, source: ObjectSource, ref: StateRef, payloads: PayloadReader | None = None) -> None:
        self.ref = ref
        self.record = records.read_kind(source, ref, kinds.AgentStateSnapshot)
        self.payloads = payloads or PayloadReader(source)

    @cached_property
    def history(self) -> Any:
        return self.payloads.load(self.record.history)

    @cached_property
    def transcript(self) -> Any:
        return self.payloads.load(self.record.transcript)

    @cached_property
    def runtime(self) -> dict[str, Any]:
        return dialects.mapping(self.payloads.load(self.record.runtime))

    @property
    def state(self) -> Any:
        """What the runner kept in `turn.state`. The original system has only `runtime`."""
        return self.runtime.get("state", self.runtime)

    @cached_property
    def authorities(self) -> dict[str, Any]:
        """Artifacts, children, permissions and environments."""
        return dialects.mapping(self.payloads.load(self.record.authorities))


class PastAttempt:
    """One try at a turn: the model's input, and what came of it."""

    def __init__(
        self,
        source: ObjectSource,
        context: StateRef,
        actions: list[StateRef],
        error: Any = None,
        payloads: PayloadReader | None = None,
    ) -> None:
        self.source = source
        self.payloads = payloads or PayloadReader(source)
        self.error = error
        self._context = context
        self._actions = actions

    @cached_property
    def context(self) -> kinds.ContextAssemblyRecord:
        return records.read_kind(self.source, self._context, kinds.ContextAssemblyRecord)

    @cached_property
    def before(self) -> PastState:
        return PastState(self.source, self.context.state, self.payloads)

    @cached_property
    def model_input(self) -> Any:
        return self.payloads.load(
            records.read_kind(self.source, self.context.model_context, kinds.ModelContextSnapshot).input
        )

    @cached_property
    def actions(self) -> list[records.Record]:
        return list(records.read_many(self.source, self._actions))

    @cached_property
    def model_result(self) -> Any:
        if self.actions and self.actions[0].kind == "ModelAction":
            return self.payloads.load(self.actions[0].as_kind(kinds.ModelAction).result)
        return None

    @cached_property
    def tool_actions(self) -> list[kinds.ToolAction]:
        return [action.as_kind(kinds.ToolAction) for action in self.actions if action.kind != "ModelAction"]

    @cached_property
    def tool_results(self) -> list[ToolResult]:
        actions = self.tool_actions
        observations = records.read_many(self.source, [action.observation for action in actions if action.observation])
        contents = iter(self.payloads.load_many(item.as_kind(kinds.ToolObservation).content for item in observations))
        calls = map(dialects.mapping, self.payloads.load_many(action.call for action in actions))
        return [
            # Only the original system leaves the observation out, and then the content is not a slot.
            ToolResult(call, next(contents) if action.observation else action.result.content, action.result.is_error)
            for call, action in zip(calls, actions, strict=True)
        ]


class PastTurn(PastAttempt):
    """A committed turn. `state`, `history`, `transcript` and `workspace` are as it left them."""

    def __init__(self, source: ObjectSource, ref: StateRef, payloads: PayloadReader | None = None) -> None:
        self.ref = ref
        self.step = records.read_kind(source, ref, kinds.TrajectoryStep)
        super().__init__(source, self.step.context, self.step.actions, payloads=payloads)

    @cached_property
    def after(self) -> PastState:
        return PastState(self.source, self.step.after, self.payloads)

    @property
    def state(self) -> Any:
        return self.after.state

    @property
    def history(self) -> Any:
        return self.after.history

    @property
    def transcript(self) -> Any:
        return self.after.transcript

    @property
    def workspace(self) -> StateRef:
        return self.after.record.workspace

    @property
    def fidelity(self) -> list[kinds.Fidelity]:
        return self.after.record.fork_fidelity

    @cached_property
    def events(self) -> dict[str, list[Any]]:
        found = records.read_many(self.source, [segment.events for segment in self.step.event_segments])
        segments = [record.as_kind(kinds.EventSegment) for record in found]
        events = iter(self.payloads.load_many(event for segment in segments for event in segment.events))
        return {segment.stream: list(islice(events, len(segment.events))) for segment in segments}


def tree_of(source: ObjectSource, ref: Ref) -> StateRef:
    """The workspace tree of a step, state, start, attempt or snapshot."""
    while ref.is_record:
        record = records.read(source, ref)
        if record.kind == "WorkspaceTree":
            return record.ref
        inner = dialects.mapping(record.value).get(_TOWARDS_TREE.get(record.kind, "workspace"))
        if not isinstance(inner, dict):
            break
        ref = as_state_ref(inner)
    raise Invalid("NO_WORKSPACE", f"{ref.digest} is not a turn, a state, a snapshot or a tree.")
