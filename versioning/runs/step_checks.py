"""What must be true of a run's records before a ref may point at them.

A call of `read_kind` or `as_kind` whose result is unused is a check too: it refuses a record of another kind.
"""

from cas.blobs import ObjectSource
from cas.errors import Invalid
from cas.references import StateRef
from versioning import records
from versioning.records import kinds
from versioning.runs.turn_reader import PastTurn


def check_start(source: ObjectSource, start: kinds.TrajectoryStart) -> kinds.AgentStateSnapshot:
    """Returns the initial state."""
    state = records.read_kind(source, start.initial_state, kinds.AgentStateSnapshot)
    _require(state.agent_revision == start.revision, "the initial state must name the start's revision")
    _require(state.phase == "before", "the initial state's phase must be 'before'")
    revision = _check_revision(source, state)
    manifest = records.read_kind(source, revision.manifest, kinds.AgentManifest)
    records.read_kind(source, manifest.harness, kinds.HarnessBuild)
    return state


def check_context(source: ObjectSource, context: kinds.ContextAssemblyRecord, before: kinds.AgentStateSnapshot) -> None:
    _require(before.phase == "before", "the context's state must have the phase 'before'")
    _require(before.turn == context.turn, "the context and its state must be of one turn")
    _require(before.manifest == context.manifest, "the context and its state must name one manifest")
    _check_revision(source, before)
    records.read_kind(source, context.model_context, kinds.ModelContextSnapshot)


def check_step(turn: PastTurn) -> None:
    source, step, before, after = turn.source, turn.step, turn.before.record, turn.after.record
    _require(turn.context.state == step.before, "the context must name the step's before state")
    _require(turn.context.model_context == step.model_context, "the context must name the step's model context")
    check_context(source, turn.context, before)
    _require(after.phase == "after", "the after state's phase must be 'after'")
    for state in (before, after):
        _require(
            (state.agent_id, state.trajectory_id) == (step.agent_id, step.trajectory_id),
            "both states must be of the step's agent and run",
        )
        _require(state.turn == step.turn, "both states must be of the step's turn")
        _require(state.agent_revision == step.revision, "both states must name the step's revision")
        _require(state.predecessor == step.parent, "both states must name the step's parent as their predecessor")
    _require(after.manifest == before.manifest, "both states must name one manifest")
    _check_actions(turn)
    for child in records.read_many(source, step.child_trajectories):
        child.as_kind(kinds.TrajectoryStep)
    parent = records.read_kind(source, step.parent, kinds.TrajectoryStep) if step.parent else None
    _require(not parent or parent.agent_id == step.agent_id, "the parent must be a step of the same agent")
    _check_segments(source, step, parent)


def stream_ends(parent: kinds.TrajectoryStep | None, trajectory_id: str) -> dict[str, int]:
    """Where each event stream ended in the run's previous step. A stream that is not listed starts at 0."""
    if not parent or parent.trajectory_id != trajectory_id:
        return {}
    return {segment.stream: segment.end for segment in parent.event_segments}


def _check_revision(source: ObjectSource, state: kinds.AgentStateSnapshot) -> kinds.AgentRevision:
    revision = records.read_kind(source, state.agent_revision, kinds.AgentRevision)
    _require(
        (revision.agent_id, revision.trajectory_id) == (state.agent_id, state.trajectory_id),
        "the revision must be of the same agent and run",
    )
    _require(revision.manifest == state.manifest, "the state must name its revision's manifest")
    return revision


def check_tree(source: ObjectSource, tree: StateRef) -> None:
    _require(records.read(source, tree).kind == "WorkspaceTree", "a state's workspace must be a WorkspaceTree")


def _check_actions(turn: PastTurn) -> None:
    for position, action in enumerate(turn.actions):
        if action.kind == "ModelAction":
            _require(position == 0, "the one ModelAction must come before the ToolActions")
            _require(
                action.as_kind(kinds.ModelAction).model_context == turn.step.model_context,
                "the reply must answer the step's model context",
            )
    observations = [action.observation for action in turn.tool_actions if action.observation]
    for observation in records.read_many(turn.source, observations):
        observation.as_kind(kinds.ToolObservation)


def _check_segments(source: ObjectSource, step: kinds.TrajectoryStep, parent: kinds.TrajectoryStep | None) -> None:
    ends = stream_ends(parent, step.trajectory_id)
    stored = records.read_many(source, [claimed.events for claimed in step.event_segments])
    for claimed, record in zip(step.event_segments, stored, strict=True):
        segment = record.as_kind(kinds.EventSegment)
        _require(segment.stream == claimed.stream, "a segment must hold the stream that the step names")
        _require(claimed.end - claimed.start == len(segment.events), "a segment must hold end - start events")
        _require(claimed.start == ends.get(claimed.stream, 0), "a segment must start where its stream ended")
        ends[claimed.stream] = claimed.end


def _require(condition: bool, rule: str) -> None:
    if not condition:
        raise Invalid("INVALID_STEP", f"These records do not fit together: {rule}.")
