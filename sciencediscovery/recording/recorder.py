"""The recorder: it turns what happens in a run into records, and commits them through a backend."""

import secrets
from collections.abc import Mapping
from typing import Any, Literal

from cas.references import StateRef
from sciencediscovery.protocol import runs as ops
from sciencediscovery.protocol.backend import Backend
from sciencediscovery.recording.attempt import Attempt, now
from sciencediscovery.recording.outbox import Outbox
from sciencediscovery.recording.run_state import FIDELITY, REDACTED, Child, RunState
from sciencediscovery.recording.workspaces import Captured, StoredTree, Workspace
from versioning import records
from versioning.conversations import dialects
from versioning.conversations.transcript import Transcript
from versioning.payloads.masking import Masker
from versioning.payloads.reader import slot_ref
from versioning.payloads.reopening import reopened
from versioning.payloads.sequences import Sequence
from versioning.payloads.values import is_omitted, plain
from versioning.payloads.writer import NewSlot, PayloadWriter
from versioning.records import kinds
from versioning.runs import step_checks
from versioning.runs.turn_reader import PastAttempt, PastState


class Recorder:
    """Records one run, from one thread at a time.

    Call `start` for a new run. For an existing run, call `load`, and then `fork` or `revise` if need be.
    Each turn is then a `begin`, followed by `commit` or `fail`.
    """

    def __init__(self, backend: Backend, masker: Masker, workspace: Workspace | None = None) -> None:
        self.backend = backend
        self.outbox = Outbox(backend)
        self.payloads = PayloadWriter(self.outbox.add, masker)
        self.workspace = workspace or StoredTree()
        self.run_state = RunState()
        self.transcript = Transcript(self.payloads, Sequence(self.outbox.add))
        self.labels: list[kinds.Fidelity] = []  # Further fidelity notes, for every state from now on.
        self.run = self.agent = ""
        self.turn = self.epoch = self.attempts = 0
        self.head: StateRef | None = None
        self._history: Any = "[]"
        self._observations = Sequence(self.outbox.add)
        self._stream_ends: dict[str, int] = {}
        self._manifest: StateRef
        self._revision: StateRef

    def start(
        self,
        *,
        agent: str,
        run: str | None,
        behavior: Any,
        harness: kinds.HarnessBuild,
        session: str | None = None,
        parent: str | None = None,
        messages: list[Any] | None = None,
    ) -> ops.RunInfo:
        """`messages` were said before the first turn, and are the initial state's history."""
        self.agent, self.run = agent, run or secrets.token_hex(8)
        behavior_slot = self._put_behavior(behavior)  # First, since the messages may quote a key that it holds.
        if messages:
            history = self.payloads.track_list(messages, "messages")
            self.transcript, self._history = self.transcript.advanced(history.slots, messages), history.root
        self._set_revision(harness, behavior_slot, parent=None)
        return self._commit_start(session=session, parent=parent)

    def load(self, info: ops.RunInfo, step: StateRef | None = None) -> PastState:
        """Take on the run's state as it was after `step`, or by default its latest state."""
        has_own_turns = info.next_turn > info.first_turn
        self.agent, self.run, self.epoch, self.head = info.agent, info.id, info.epoch, step or info.head
        if self.head and (step or has_own_turns):
            last = records.read_kind(self.backend, self.head, kinds.TrajectoryStep)
            past = PastState(self.backend, last.after)
            self.turn = last.turn + 1
            self._stream_ends = step_checks.stream_ends(last, info.id)
        else:
            start = records.read_kind(self.backend, info.start, kinds.TrajectoryStart)
            past = PastState(self.backend, start.initial_state)
            self.turn = info.next_turn
        state = past.record
        self._manifest, self._revision, self._history = state.manifest, state.agent_revision, state.history
        self.run_state = RunState.of_state(past)
        self.transcript = Transcript.of_state(self.payloads, self.backend, state)
        if split := reopened(self.backend, self.outbox.add, state.observations):
            self._observations, _removed = split
        else:  # The list is empty, or the original system wrote it whole.
            inline = state.observations
            slots = map(slot_ref, inline) if isinstance(inline, list) else past.payloads.items(inline)
            self._observations = Sequence(self.outbox.add).extend(slots)
        if REDACTED in state.fork_fidelity:
            self.payloads.masker.has_masked = True
        self.workspace = StoredTree(state.workspace)
        return past

    def revise(self, harness: kinds.HarnessBuild, behavior: Any = None) -> None:
        """Continue under a new revision of the agent. The loaded behaviour is kept unless another is given."""
        kept = records.read_kind(self.backend, self._manifest, kinds.AgentManifest).behavior
        self._set_revision(harness, kept if behavior is None else self._put_behavior(behavior), parent=self._revision)

    def fork(self, origin: ops.RunInfo, *, run: str | None, behavior: Any, harness: kinds.HarnessBuild) -> ops.RunInfo:
        """Start a new run from the loaded step of `origin`."""
        self.run, self.epoch, self._stream_ends = run or secrets.token_hex(8), 0, {}
        self.revise(harness, behavior)
        return self._commit_start(session=origin.session or None, forked_from=origin.id)

    def begin(self, request: Any, transcript: list[Any] | None = None) -> Attempt:
        """Make the before state and the model's exact input durable."""
        self.payloads.masker.refresh()
        request = self._without_credentials(request, "request")
        messages = dialects.history_of(request)
        key = dialects.history_key(dialects.mapping(request))  # The request's field that holds the messages, if any.
        history = self.payloads.track_list(messages, f"request[{key!r}]" if key else "request")
        if key:
            fields = {
                name: history.root if name == key else self.payloads.track(value, f"request[{name!r}]")
                for name, value in request.items()
            }
            model_input: NewSlot = self.payloads.put_map(fields)
        elif isinstance(request, list):
            model_input = history.root
        else:
            model_input = self.payloads.track(request, "the request")
        self.run_state.visible_tools = dialects.tool_names(request)
        if transcript is None:
            said = self.transcript.advanced(history.slots, messages)
        else:
            said = self.transcript.replaced(history.slots, transcript)
        with self.workspace.capture(self.outbox) as files:
            attempt = self._new_attempt(files, model_input, history.root, said, now())
            self.outbox.send(ops.CommitAttempt(self.run, self.epoch, attempt.ref), attempt.ref)
        self.attempts += 1
        return attempt

    def replay(
        self, model_input: NewSlot, history: NewSlot, said: Transcript, *, adds: list[Any], started_at: str | None
    ) -> Attempt:
        """Begin an imported turn, whose reply and results are the messages in `adds`.

        No model will be called, so nothing need be sent before the commit.
        """
        with self.workspace.capture(self.outbox) as files:
            attempt = self._new_attempt(files, model_input, history, said, started_at)
        attempt.replayed = adds
        return attempt

    def reopen(self, context: StateRef) -> Attempt:
        """Take up an attempt that another recorder began."""
        past = PastAttempt(self.backend, context, [])
        state = past.before.record
        self.run_state, self.workspace = RunState.of_state(past.before), StoredTree(state.workspace)
        self._manifest, self._revision = state.manifest, state.agent_revision
        if REDACTED in state.fork_fidelity:
            self.payloads.masker.has_masked = True
        return Attempt(
            self.payloads,
            context,
            past.context,
            state.history,
            Transcript.of_state(self.payloads, self.backend, state),
        )

    def link(self, attempt: Attempt, child: Child) -> None:
        """Note a subagent in the state, and make its steps part of this turn's closure."""
        entry = {**child._asdict(), "head": child.head.digest if child.head else None}
        children = self.run_state.children
        ids = [known.get("id") for known in children]
        if child.id in ids:
            children[ids.index(child.id)] = entry
        else:
            children.append(entry)
        if child.head and child.head not in attempt.children:
            attempt.children.append(child.head)

    def commit(
        self, attempt: Attempt, transcript: list[Any] | None = None, *, retry_key: str | None = None
    ) -> StateRef:
        """Commit the after state, the workspace and the step. If that fails, the recorder stays where it was."""
        done = attempt.actions(self._observations.length())
        segments = attempt.segments(self._stream_ends)
        if transcript is None:
            said = attempt.transcript.with_tail(done.messages)
        else:
            said = attempt.transcript.replaced(attempt.transcript.history, transcript)
        observations = self._observations.copy().extend(done.observations)
        with self.workspace.capture(self.outbox) as files:
            step = kinds.TrajectoryStep(
                agent_id=self.agent,
                trajectory_id=self.run,
                turn=self.turn,
                parent=self.head,
                revision=self._revision,
                before=attempt.context.state,
                after=self._emit_state("after", files, said, attempt.history, observations),
                context=attempt.ref,
                model_context=attempt.context.model_context,
                actions=done.actions,
                child_trajectories=attempt.children,
                event_segments=segments,
                started_at=attempt.context.started_at,
                finished_at=now() if attempt.replayed is None else attempt.finished_at,
                retry_key=retry_key,
            )
            ref = self.payloads.put_kind(step)
            self.outbox.send(ops.CommitStep(self.run, self.epoch, ref), ref)
        self.head, self.turn, self.attempts = ref, self.turn + 1, 0
        self.transcript, self._history = said, attempt.history
        self._observations = observations
        self._stream_ends = step_checks.stream_ends(step, self.run)
        return ref

    def fail(self, attempt: Attempt, error: dict[str, Any]) -> None:
        done = attempt.actions(self._observations.length())
        failure = kinds.TurnFailure(attempt.ref, done.actions, self.payloads.put(error), now())
        ref = self.payloads.put_kind(failure)
        self.outbox.send(ops.CommitFailure(self.run, self.epoch, ref), ref)

    def _new_attempt(
        self, files: Captured, model_input: NewSlot, history: NewSlot, said: Transcript, started_at: str | None
    ) -> Attempt:
        model_context = self.payloads.put_kind(kinds.ModelContextSnapshot("ProviderModelClient.invoke", model_input))
        trace = self.payloads.put({"dropped": said.dropped})
        before = self._emit_state("before", files, said, history, self._observations)
        context = kinds.ContextAssemblyRecord(
            self.turn, self._manifest, before, model_context, trace, self.attempts, started_at
        )
        return Attempt(self.payloads, self.payloads.put_kind(context), context, history, said)

    def _commit_start(self, **links: str | None) -> ops.RunInfo:
        with self.workspace.capture(self.outbox) as files:
            state = self._emit_state("before", files, self.transcript, self._history, self._observations)
            start = self.payloads.put_kind(kinds.TrajectoryStart(self._revision, state))
            return self.outbox.send(ops.CommitStart(start, **links), start)

    def _set_revision(self, harness: kinds.HarnessBuild, behavior: Any, *, parent: StateRef | None) -> None:
        self._manifest = self.payloads.put_kind(kinds.AgentManifest(self.payloads.put_kind(harness), behavior))
        self._revision = self.payloads.put_kind(
            kinds.AgentRevision(self.agent, self.run, secrets.token_hex(8), self._manifest, parent)
        )

    def _put_behavior(self, behavior: Any) -> NewSlot:
        return self.payloads.put(self._without_credentials(behavior, "behavior"), "behavior")

    def _without_credentials(self, value: Any, field: str) -> Any:
        """A request or behaviour without its credentials and omitted arguments.

        For the usual dict or list, only the settings are copied. The messages, which may be many, are made plain
        later, when they are stored.
        """
        if isinstance(value, Mapping):
            value = {key: item for key, item in value.items() if not is_omitted(item)}
        is_usual = isinstance(value, Mapping) and all(
            type(key) is str and not isinstance(item, tuple) for key, item in value.items()
        )
        if not is_usual and not isinstance(value, list):
            value = plain(value, field)
        is_conversation = isinstance(value, str) or (isinstance(value, list) and field == "request")
        return value if is_conversation else self.payloads.masker.mask_settings(value, field)

    def _emit_state(
        self, phase: Literal["before", "after"], files: Captured, said: Transcript, history: Any, observations: Sequence
    ) -> StateRef:
        transcript = said.root()
        runtime = self.payloads.track(self.run_state.runtime(), "run")
        authorities = self.payloads.track(self.run_state.authorities(), "run")
        fidelity = [*FIDELITY, *files.fidelity, *self.labels]
        if self.payloads.masker.has_masked:  # Asked last, since storing the values above may have masked something.
            fidelity.append(REDACTED)
        return self.payloads.put_kind(
            kinds.AgentStateSnapshot(
                agent_id=self.agent,
                trajectory_id=self.run,
                turn=self.turn,
                phase=phase,
                manifest=self._manifest,
                agent_revision=self._revision,
                predecessor=self.head,
                workspace=files.tree,
                transcript=transcript,
                history=history,
                observations=observations.root(),
                runtime=runtime,
                authorities=authorities,
                fork_fidelity=fidelity,
                transcript_tail=len(said.tail),
            )
        )
