"""Recording a run that a file describes. Turns that an earlier import recorded are skipped."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from cas.errors import Conflict, NotFound
from cas.references import StateRef, sha256
from sciencediscovery.exchange.transcripts.source import SourceRun, SourceTurn
from sciencediscovery.protocol.backend import Backend
from sciencediscovery.protocol.evaluations import Evaluate
from sciencediscovery.protocol.runs import GetRun, RunInfo
from sciencediscovery.protocol.transcripts import FinishImport
from sciencediscovery.recording.recorder import Recorder
from sciencediscovery.recording.run_state import Child
from versioning.conversations import dialects
from versioning.conversations.dialects import Json
from versioning.conversations.transcript import Transcript, gained_positions
from versioning.payloads.masking import Masker
from versioning.payloads.sequences import Sequence
from versioning.payloads.writer import NewSlot, PayloadWriter
from versioning.records import kinds

# These errors mean that a simultaneous import of the same file got ahead of this one.
_OVERTAKEN_CODES = ("RUN_EXISTS", "STALE_HEAD", "RUN_FINISHED")


def run_id(identity: str) -> str:
    """An imported run's id is a hash of its source, so a second import of that source finds the same run."""
    return sha256(identity)[:16]


@dataclass
class RunBuilder:
    """Records one run of a file, with its subagents."""

    backend: Backend
    new_masker: Callable[[], Masker]
    origin: Json  # The file's name, and the references of its stored bytes and of its side files.
    shared_file: StateRef | None  # The whole file, if it also has other runs.
    progress: Callable[[str], object]
    finished: dict[SourceRun, RunInfo] = field(default_factory=dict)

    def record(self, run: SourceRun, name: str, parent: str | None = None) -> RunInfo:
        """Record a run as `name`. If another import moves that run meanwhile, continue from where it got to."""
        while run not in self.finished:
            before = self._find(name)
            try:
                self.finished[run] = self._record_rest(run, name, parent, before)
            except Conflict as conflict:
                if conflict.code not in _OVERTAKEN_CODES or self._find(name) == before:
                    raise
        return self.finished[run]

    def _find(self, name: str) -> RunInfo | None:
        try:
            return self.backend.call(GetRun(name))
        except NotFound:
            return None

    def _record_rest(self, run: SourceRun, name: str, parent: str | None, info: RunInfo | None) -> RunInfo:
        """Record whatever the project lacks of the run. `info` is what it has so far."""
        recorder = Recorder(self.backend, self.new_masker())
        digest = self.origin["file"].digest
        detail = f"Imported from {digest}. The model's input is rebuilt from its messages, and it has no files."
        recorder.labels = [kinds.Fidelity("model-input", "reconstructed", detail)]
        # A higher epoch means that a runner has resumed the run, and we must not add to it.
        is_done = info is not None and (info.status != "running" or info.epoch > 0)
        if info is None:
            info = recorder.start(
                agent=run.agent,
                run=name,
                behavior={**run.settings, "source": {"format": run.format, **self.origin, "details": run.details}},
                harness=kinds.HarnessBuild(digest, "imported"),
                session=run.session or None,
                parent=parent,
                messages=run.opening,
            )
        elif not is_done:
            recorder.load(info)
        for index, child in enumerate(run.children):
            self.record(child, run_id(f"{name}/{index}"), name)
        if is_done:
            return info
        self._record_turns(recorder, run)
        for index, score in enumerate(run.scores):
            rationale = recorder.payloads.masked(score.rationale)
            self.backend.call(Evaluate(name, *score._replace(rationale=rationale), key=f"import-{index}"))
        started_at, finished_at = min(run.times, default=None), max(run.times, default=None)
        finish = FinishImport(name, len(run.turns), started_at, finished_at, *run.tokens, self.shared_file)
        return self.backend.call(finish)

    def _record_turns(self, recorder: Recorder, run: SourceRun) -> None:
        payloads = recorder.payloads
        settings = payloads.masker.mask_settings(run.settings, "settings")
        fields = {key: payloads.put(value) for key, value in settings.items()}
        recorder.run_state.visible_tools = dialects.tool_names(settings)
        named = {child for turn in run.turns for child in turn.children}
        for index, (turn, history, transcript) in enumerate(_turns_with_history(payloads, run)):
            if index < recorder.turn:
                continue
            self.progress(f"turn {index + 1:,} of {len(run.turns):,}")
            attempt = recorder.replay(
                payloads.put_map(fields | {run.history_key: history}),
                history,
                transcript,
                adds=turn.outputs,
                started_at=turn.started_at.isoformat() if turn.started_at else None,
            )
            attempt.set_reply(turn.reply)
            for result in turn.results:
                attempt.add_result(result.call, result.content, is_error=result.is_error)
            children = list(turn.children)
            if turn is run.turns[-1]:
                # The last turn links the subagents that no turn names, so that they are in the run's closure.
                children += [child for child in run.children if child not in named]
            for child in children:
                if info := self.finished.get(child):
                    recorder.link(attempt, Child(info.id, info.agent, info.status, info.head))
            recorder.commit(attempt)


def _turns_with_history(payloads: PayloadWriter, run: SourceRun) -> Iterator[tuple[SourceTurn, NewSlot, Transcript]]:
    """Each turn, with the history and the transcript as they were before its reply.

    The recorder would search each history for changes, as it must for a live runner. A file tells us what each turn
    adds, so we extend both lists directly.
    """
    history, transcript = Sequence(payloads.emit), Sequence(payloads.emit)
    slots: list[NewSlot] = []  # Of the messages in `history`.
    last_outputs: list[Any] = run.opening
    for turn in run.turns:
        outputs = [payloads.put(message) for message in last_outputs]
        inputs = [payloads.put(message) for message in turn.inputs]
        transcript.extend(outputs)
        dropped = 0
        if turn.replaces_history:
            # The new history may repeat earlier messages, which the transcript has already.
            transcript.extend(inputs[index] for index in gained_positions(slots + outputs, inputs))
            dropped = len(slots) + len(gained_positions(slots, inputs)) - len(inputs)
            history, slots = history.cleared().extend(inputs), inputs
        else:
            transcript.extend(inputs)
            history.extend(outputs + inputs)
            slots += outputs + inputs
        yield turn, history.root(), Transcript(payloads, transcript.copy(), slots, len(slots), dropped=dropped)
        last_outputs = turn.outputs
