"""Showing a namespace of a thread as a run. Each step of the graph is a turn, and time travel is a fork."""

import operator
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from langgraph.checkpoint.base import CheckpointMetadata

from cas.blobs import Blob
from cas.errors import NotFound
from cas.references import Ref, StateRef, sha256
from sciencediscovery.langgraph import display
from sciencediscovery.langgraph.display import Json
from sciencediscovery.langgraph.views import EMPTY_VIEW, CheckpointView
from sciencediscovery.protocol import Operation, objects, runs
from sciencediscovery.protocol.backend import Backend, ProjectConnection, masker_of
from sciencediscovery.protocol.checkpoints import Position, Shown
from sciencediscovery.recording.recorder import Recorder
from sciencediscovery.recording.run_state import Child
from sciencediscovery.recording.workspaces import Captured, StoredTree
from versioning.conversations import dialects
from versioning.payloads import sequences
from versioning.payloads.writer import NewSlot, PayloadWriter
from versioning.records import kinds

RECONSTRUCTED = kinds.Fidelity(
    "model-input",
    "reconstructed",
    "Rebuilt from a LangGraph checkpoint. A node may have sent the model other messages, a system prompt and tools.",
)
_ORIGIN_KEY = "__langgraph__"  # The key in a turn's state that names its checkpoint, step and nodes.


class RunSettings(NamedTuple):
    """What the runs of one checkpointer share."""

    backend: Backend
    agent: str
    harness: kinds.HarnessBuild
    project: ProjectConnection  # For its secrets.


class _DeferringBackend:
    """Lets a `Recorder` build a turn without committing it.

    The turn's objects go to `emit`, so that they can be sent in the same request as its checkpoint.
    """

    def __init__(self, backend: Backend, emit: Callable[[Blob], None]) -> None:
        self._backend = backend
        self._emit = emit
        self.start: StateRef | None = None  # The start record of the last run that the recorder began.

    def call(self, operation: Operation[Any], blobs: Iterable[Blob] = ()) -> Any:
        for blob in blobs:
            self._emit(blob)
        if isinstance(operation, runs.CommitStart):
            self.start = operation.start
        if isinstance(operation, objects.FindMissing):
            return objects.Missing(operation.refs)  # All of them, so that the recorder hands every object over.
        return None

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        return self._backend.fetch(refs)


class _History:
    """The slots of the conversation's messages.

    A view's messages are never changed in place, so we recognise them by identity and need not compare their content.
    """

    def __init__(self, emit: Callable[[Blob], None]) -> None:
        self.slots: list[NewSlot] = []
        self._messages: list[Json] = []
        self._sequence = sequences.Sequence(emit)

    def update(self, payloads: PayloadWriter, messages: list[Json]) -> NewSlot:
        """Store the messages that are new, and return the slot of the whole list."""
        has_only_grown = len(messages) >= len(self._messages) and all(map(operator.is_, messages, self._messages))
        if has_only_grown:
            gained = [payloads.put(message) for message in messages[len(self._messages) :]]
            self.slots = self.slots + gained
            self._sequence.extend(gained)
        else:
            known = dict(zip(map(id, self._messages), self.slots, strict=True))
            self.slots = [known.get(id(message)) or payloads.put(message) for message in messages]
            self._sequence = self._sequence.cleared().extend(self.slots)
        self._messages = messages
        return self._sequence.root()


class Timeline:
    """Turns the checkpoints of one namespace into turns. It is not thread-safe.

    `view`, `position` and `tree` describe the current checkpoint: its content, its place in a run, and its files.
    """

    def __init__(self, settings: RunSettings, thread: str, namespace: str, emit: Callable[[Blob], None]) -> None:
        self.view = EMPTY_VIEW
        self.position = Position()
        self.tree: StateRef | None = None
        self._settings = settings
        self._thread, self._namespace = thread, namespace
        self._backend = _DeferringBackend(settings.backend, emit)
        self._recorder: Recorder | None = None
        self._history = _History(emit)

    def advance(
        self,
        view: CheckpointView,
        metadata: CheckpointMetadata,
        files: Captured | None,
        children: list[Child],
        *,
        is_last: bool,
        after_conflict: bool,
    ) -> Shown:
        """Move on to `view`, a child of the current checkpoint. Returns the run and the turn that it adds, if any.

        `after_conflict` says that an earlier try clashed with another writer's run, so a new run needs another id.
        """
        seen_before = self.view.versions_seen
        ran = [node for node, versions in view.versions_seen.items() if versions != seen_before.get(node, {})]
        nodes = [node for node in dict.fromkeys(ran + self.view.sent_to) if not node.startswith("__")]
        # `update_state` makes a turn, and so does each step of the graph but the one that only takes in the input.
        only_took_input = display.START in ran and not nodes
        source = metadata.get("source")
        is_turn = source == "update" or (source == "loop" and not only_took_input)
        shown = Shown("completed" if is_last else "running")
        if is_turn or self.position.run is None:
            recorder = self._recorder_for_next_turn(shown, files, after_conflict=after_conflict)
            if is_turn:
                origin = {"checkpoint_id": view.id, "step": display.as_json(metadata.get("step")), "nodes": nodes}
                shown.children = [child.id for child in children]
                shown.step = self._add_turn(recorder, view, origin, files, children)
        self.view = view
        self.tree = files.tree if files else None
        return shown

    def as_child(self, status: str) -> Child | None:
        """The namespace's run as a subagent, for the outer graph's turn to link."""
        recorder = self._recorder
        return Child(recorder.run, recorder.agent, status, recorder.head) if recorder else None

    def _recorder_for_next_turn(self, shown: Shown, files: Captured | None, *, after_conflict: bool) -> Recorder:
        """Continue the run if it ends at the current checkpoint. Otherwise begin a fork or a new run, in `shown`."""
        settings, position, recorder = self._settings, self.position, self._recorder
        if recorder and position.is_own and (recorder.run, recorder.turn) == (position.run, position.turns):
            return recorder
        recorder = self._recorder = Recorder(self._backend, masker_of(settings.project, for_run=True))
        recorder.labels = [RECONSTRUCTED]
        self._history = _History(recorder.outbox.add)
        new_id, agent = self._new_id_and_agent(is_first=position.run is None and not after_conflict)
        try:
            run = settings.backend.call(runs.GetRun(position.run)) if position.run else None
        except NotFound:
            run = None
        # A run with a higher epoch was resumed through the SDK, and belongs to that runner.
        if run and position.is_own and run.turns == position.turns and run.epoch == 0:
            recorder.load(run)
            recorder.revise(settings.harness)
            return recorder
        if run and position.turns:
            recorder.load(run, settings.backend.call(runs.GetTurnSummary(run.id, position.turns - 1)).step)
            recorder.fork(run, run=new_id, behavior=None, harness=settings.harness)
            shown.forked_from = run.id
        else:
            recorder.workspace = StoredTree(self.tree or files.tree) if files else StoredTree()
            behavior = {"framework": "langgraph", "thread_id": self._thread, "checkpoint_ns": self._namespace}
            recorder.start(agent=agent, run=new_id, behavior=behavior, harness=settings.harness)
        shown.start, shown.session = self._backend.start, _slug(self._thread)
        return recorder

    def _new_id_and_agent(self, *, is_first: bool) -> tuple[str, str]:
        """A thread's first run has the thread's id. A subgraph's run and agent are named after its node."""
        thread = _slug(self._thread)
        if not self._namespace:
            run_id = thread if is_first else f"{thread}-{secrets.token_hex(4)}"
            return run_id, self._settings.agent
        # A namespace is `NODE:TASK` for each level, joined by `|`. A level that is a number counts repeated calls.
        nodes = [level.partition(":")[0] for level in self._namespace.split("|") if not level.isdigit()]
        node = _slug(nodes[-1] if nodes else self._namespace)
        return f"{thread}-{node}-{secrets.token_hex(4)}", node

    def _add_turn(
        self, recorder: Recorder, view: CheckpointView, origin: Json, files: Captured | None, children: list[Child]
    ) -> StateRef:
        """Record the step from the current checkpoint to `view`."""
        parent = self.view
        recorder.payloads.masker.refresh()
        history, reply, results = display.split_turn(parent.messages, view.messages)
        recorder.labels = [RECONSTRUCTED, *(files.fidelity if files else [])]

        # The turn begins with the parent's state and files.
        recorder.run_state.state = parent.state
        if self.tree:
            recorder.workspace = StoredTree(self.tree)
        history_slot = self._history.update(recorder.payloads, history)
        transcript = recorder.transcript.advanced(self._history.slots, history)
        attempt = recorder.replay(
            history_slot,  # The history also stands in for the model's input, which we never see.
            history_slot,
            transcript,
            adds=view.messages[len(history) :],
            started_at=parent.timestamp or view.timestamp,
        )
        attempt.finished_at = view.timestamp

        if reply:
            attempt.set_reply(_with_total_usage(reply, history[len(parent.messages) :]))
        elif not results:
            results = [_call_of_nodes(origin["nodes"], parent, view)]
        for call, content, is_error in results:
            attempt.add_result(call, content, is_error=is_error)
        for child in children:
            recorder.link(attempt, child)

        recorder.run_state.state = {**view.state, _ORIGIN_KEY: origin}
        if files:
            recorder.workspace = StoredTree(files.tree)
        return recorder.commit(attempt)


def _with_total_usage(reply: Json, earlier: list[Json]) -> Json:
    """A step may call the model several times. The reply then also counts the tokens of the step's earlier messages."""
    usage = [dialects.usage_of(message) for message in [*earlier, reply]]
    input_tokens, output_tokens = map(sum, zip(*usage, strict=True))
    if (input_tokens, output_tokens) == usage[-1]:
        return reply
    return {**reply, "usage": {"input_tokens": input_tokens, "output_tokens": output_tokens}}


def _call_of_nodes(nodes: list[str], parent: CheckpointView, view: CheckpointView) -> tuple[Json, Any, bool]:
    """A step without a reply or results is shown as a call of its nodes. Its result names the changed channels."""
    changed = [name for name, value in view.state.items() if name not in parent.state or value != parent.state[name]]
    if view.messages != parent.messages:
        changed.append("messages")
    call = {"id": view.id, "name": ", ".join(nodes) or "update_state", "args": {}}
    return call, f"Changed: {', '.join(changed) or 'nothing'}", False


def _slug(text: str) -> str:
    """`text` in a form that a run's id may contain. If it has to be altered, a hash keeps it distinct from others."""
    if re.fullmatch(r"\w[\w.:+=-]{0,79}", text):
        return text
    readable_part = "-".join(re.findall(r"\w+", text))[:60] or "thread"
    return f"{readable_part}-{sha256(text.encode(errors='surrogatepass'))[:12]}"
