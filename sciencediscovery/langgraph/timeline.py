"""Showing a namespace of a thread as a run. Each step of the graph is a turn, and time travel is a fork."""

import operator
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from langgraph.checkpoint.base import Checkpoint, CheckpointMetadata
from langgraph.checkpoint.serde.types import TASKS

from cas.blobs import Blob
from cas.errors import NotFound
from cas.references import Ref, StateRef, sha256
from sciencediscovery.langgraph import display
from sciencediscovery.langgraph.display import Json
from sciencediscovery.protocol import Operation, objects, runs
from sciencediscovery.protocol.backend import Backend
from sciencediscovery.protocol.checkpoints import Position, Shown
from sciencediscovery.recording.recorder import Recorder
from sciencediscovery.recording.run_state import Child
from sciencediscovery.recording.workspaces import Captured, StoredTree
from versioning.conversations import dialects
from versioning.payloads import sequences
from versioning.payloads.masking import Masker
from versioning.payloads.writer import NewSlot, PayloadWriter
from versioning.records import kinds

RECONSTRUCTED = kinds.Fidelity(
    "model-input",
    "reconstructed",
    "Rebuilt from a LangGraph checkpoint. A node may have sent the model other messages, a system prompt and tools.",
)
_ABOUT = "__langgraph__"  # The key of a turn's state that says which checkpoint it shows.


class Moment(NamedTuple):
    """What a person would want to see of a checkpoint, and what it takes to tell which nodes run next."""

    id: str
    messages: list[Json]
    state: Json
    versions_seen: dict[str, Any]
    sent_to: list[str]
    at: str

    @classmethod
    def of(cls, checkpoint: Checkpoint, messages: list[Json], state: Json) -> "Moment":
        sends = checkpoint["channel_values"].get(TASKS)
        sent_to = [send.node for send in sends if hasattr(send, "node")] if isinstance(sends, list) else []
        seen = {node: dict(versions) for node, versions in checkpoint["versions_seen"].items()}
        return cls(checkpoint["id"], messages, state, seen, sent_to, checkpoint["ts"])


NOTHING = Moment("", [], {}, {}, [], "")


class Setting(NamedTuple):
    """What the runs of one checkpointer share."""

    backend: Backend
    agent: str
    harness: kinds.HarnessBuild
    secrets: dict[str, str]


class _Deferring:
    """A backend that commits nothing. A turn's objects go to `emit`, to travel in one request with its checkpoint."""

    def __init__(self, backend: Backend, emit: Callable[[Blob], None]) -> None:
        self._backend = backend
        self._emit = emit
        self.start: StateRef | None = None

    def call(self, operation: Operation[Any], blobs: Iterable[Blob] = ()) -> Any:
        for blob in blobs:
            self._emit(blob)
        if isinstance(operation, runs.CommitStart):
            self.start = operation.start
        return objects.Missing(operation.refs) if isinstance(operation, objects.FindMissing) else None

    def fetch(self, refs: Sequence[Ref]) -> Iterator[Blob]:
        return self._backend.fetch(refs)


class _History:
    """The conversation's slots. Readable messages never change in place, so unlike a runner's they need no search."""

    def __init__(self, emit: Callable[[Blob], None]) -> None:
        self.slots: list[NewSlot] = []
        self._messages: list[Json] = []
        self._sequence = sequences.Sequence(emit)

    def update(self, payloads: PayloadWriter, messages: list[Json]) -> NewSlot:
        if len(messages) >= len(self._messages) and all(map(operator.is_, messages, self._messages)):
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
    """Stands at one checkpoint of a namespace, with its `moment` and `position`. For one thread at a time."""

    def __init__(self, setting: Setting, thread: str, namespace: str, emit: Callable[[Blob], None]) -> None:
        self.moment, self.position = NOTHING, Position()
        self.files: StateRef | None = None
        self._setting = setting
        self._thread, self._namespace = thread, namespace
        self._backend = _Deferring(setting.backend, emit)
        self._recorder: Recorder | None = None
        self._history = _History(emit)

    def advance(
        self,
        moment: Moment,
        metadata: CheckpointMetadata,
        files: Captured | None,
        children: list[Child],
        *,
        is_last: bool,
        has_lost: bool,
    ) -> Shown:
        """Build what a child of the checkpoint adds. With `has_lost`, an earlier try met another writer's run."""
        seen = self.moment.versions_seen
        ran = [node for node, versions in moment.versions_seen.items() if versions != seen.get(node, {})]
        nodes = [node for node in dict.fromkeys(ran + self.moment.sent_to) if not node.startswith("__")]
        source = metadata.get("source")
        is_turn = source == "update" or (source == "loop" and (bool(nodes) or display.START not in ran))
        shown = Shown("completed" if is_last else "running")
        if is_turn or self.position.run is None:
            recorder = self._recorder_here(shown, files, has_lost=has_lost)
            if is_turn:
                about = {"checkpoint_id": moment.id, "step": display.shown(metadata.get("step")), "nodes": nodes}
                shown.children = [child.id for child in children]
                shown.step = self._add_turn(recorder, moment, about, files, children)
        self.moment, self.files = moment, files.tree if files else None
        return shown

    def as_child(self, status: str) -> Child | None:
        recorder = self._recorder
        return Child(recorder.run, recorder.agent, status, recorder.head) if recorder else None

    def _recorder_here(self, shown: Shown, files: Captured | None, *, has_lost: bool) -> Recorder:
        """One that can add the next turn: to the run if that ends here, or else to a fork or a new run."""
        setting, here, recorder = self._setting, self.position, self._recorder
        if recorder and here.is_own and (recorder.run, recorder.turn) == (here.run, here.turns):
            return recorder
        recorder = self._recorder = Recorder(self._backend, Masker(setting.secrets))
        recorder.labels, self._history = [RECONSTRUCTED], _History(recorder.outbox.add)
        name, agent = self._names(is_first=here.run is None and not has_lost)
        try:
            info = setting.backend.call(runs.GetRun(here.run)) if here.run else None
        except NotFound:
            info = None
        if info and here.is_own and (info.turns, info.epoch) == (here.turns, 0):
            recorder.load(info)
            recorder.revise(setting.harness)
            return recorder
        if info and here.turns:
            recorder.load(info, setting.backend.call(runs.GetTurnSummary(info.id, here.turns - 1)).step)
            recorder.fork(info, run=name, behavior=None, harness=setting.harness)
            shown.forked_from = info.id
        else:
            recorder.workspace = StoredTree(self.files or files.tree) if files else StoredTree()
            behavior = {"framework": "langgraph", "thread_id": self._thread, "checkpoint_ns": self._namespace}
            recorder.start(agent=agent, run=name, behavior=behavior, harness=setting.harness)
        shown.start, shown.session = self._backend.start, _slug(self._thread)
        return recorder

    def _names(self, *, is_first: bool) -> tuple[str, str]:
        """A new run's id and agent. A thread's first run has the thread's id, and a subgraph its node's name."""
        if not self._namespace:
            return _slug(self._thread) + ("" if is_first else f"-{secrets.token_hex(4)}"), self._setting.agent
        nodes = [level.partition(":")[0] for level in self._namespace.split("|") if not level.isdigit()]
        node = _slug(nodes[-1] if nodes else self._namespace)
        return f"{_slug(self._thread)}-{node}-{secrets.token_hex(4)}", node

    def _add_turn(
        self, recorder: Recorder, moment: Moment, about: Json, files: Captured | None, children: list[Child]
    ) -> StateRef:
        recorder.payloads.masker.refresh()
        history, reply, results = display.exchange(self.moment.messages, moment.messages)
        recorder.labels = [RECONSTRUCTED, *(files.fidelity if files else [])]
        recorder.run_state.state = self.moment.state
        if self.files:
            recorder.workspace = StoredTree(self.files)
        slot = self._history.update(recorder.payloads, history)
        said = recorder.transcript.advanced(self._history.slots, history)
        adds = moment.messages[len(history) :]
        attempt = recorder.replay(slot, slot, said, adds=adds, started_at=self.moment.at or moment.at)
        attempt.finished_at = moment.at
        if reply:
            usage = [dialects.usage_of(message) for message in [*history[len(self.moment.messages) :], reply]]
            totals = {"input_tokens": sum(pair[0] for pair in usage), "output_tokens": sum(pair[1] for pair in usage)}
            is_whole = tuple(totals.values()) == usage[-1]
            attempt.set_reply(reply if is_whole else {**reply, "usage": totals})
        elif not results:  # A step that said nothing is shown as a call of its nodes.
            before = self.moment.state
            changed = [name for name, value in moment.state.items() if name not in before or value != before[name]]
            changed += ["messages"] * (moment.messages != self.moment.messages)
            call = {"id": moment.id, "name": ", ".join(about["nodes"]) or "update_state", "args": {}}
            results = [(call, f"Changed: {', '.join(changed) or 'nothing'}", False)]
        for call, content, is_error in results:
            attempt.add_result(call, content, is_error=is_error)
        for child in children:
            recorder.link(attempt, child)
        recorder.run_state.state = {**moment.state, _ABOUT: about}
        if files:
            recorder.workspace = StoredTree(files.tree)
        return recorder.commit(attempt)


def _slug(text: str) -> str:
    """Fit to be part of a run's id. Two texts never share one."""
    if re.fullmatch(r"\w[\w.:+=-]{0,79}", text):
        return text
    readable_part = "-".join(re.findall(r"\w+", text))[:60] or "thread"
    return f"{readable_part}-{sha256(text.encode(errors='surrogatepass'))[:12]}"
