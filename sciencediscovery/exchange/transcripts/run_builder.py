"""Recording a run that a file describes. Whatever the project already has of it is passed over."""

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

# Another import of the same file has got ahead of this one.
_OVERTAKEN = ("RUN_EXISTS", "STALE_HEAD", "RUN_FINISHED")


def run_id(identity: str) -> str:
    """An imported run's id follows from its source, which is how a second import finds it."""
    return sha256(identity)[:16]


@dataclass
class RunBuilder:
    """Records one run of a file, with its subagents. `origin` names the stored source bytes."""

    backend: Backend
    masker: Callable[[], Masker]
    origin: Json
    shared_file: StateRef | None
    progress: Callable[[str], object]
    finished: dict[SourceRun, RunInfo] = field(default_factory=dict)

    def record(self, run: SourceRun, name: str, parent: str | None = None) -> RunInfo:
        while run not in self.finished:
            before = self._find(name)
            try:
                self.finished[run] = self._go_on(run, name, parent, before)
            except Conflict as conflict:
                if conflict.code not in _OVERTAKEN or self._find(name) == before:
                    raise
        return self.finished[run]

    def _find(self, name: str) -> RunInfo | None:
        try:
            return self.backend.call(GetRun(name))
        except NotFound:
            return None

    def _go_on(self, run: SourceRun, name: str, parent: str | None, info: RunInfo | None) -> RunInfo:
        recorder = Recorder(self.backend, self.masker())
        digest = self.origin["file"].digest
        detail = f"Imported from {digest}. The model's input is rebuilt from its messages, and it has no files."
        recorder.labels = [kinds.Fidelity("model-input", "reconstructed", detail)]
        # Once a runner has resumed it, the run is that runner's.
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
        times = min(run.times, default=None), max(run.times, default=None)
        return self.backend.call(FinishImport(name, len(run.turns), *times, *run.tokens, self.shared_file))

    def _record_turns(self, recorder: Recorder, run: SourceRun) -> None:
        payloads = recorder.payloads
        settings = payloads.masker.without_transport(run.settings)
        fields = {key: payloads.put(value) for key, value in settings.items()}
        recorder.run_state.visible_tools = dialects.tool_names(settings)
        named = {child for turn in run.turns for child in turn.children}
        for index, (turn, history, transcript) in enumerate(_conversation(payloads, run)):
            if index < recorder.turn:
                continue
            self.progress(f"turn {index + 1:,} of {len(run.turns):,}")
            attempt = recorder.replay(
                payloads.put_map(fields | {run.history_key: history}),
                history,
                transcript,
                adds=turn.said,
                started_at=turn.started_at.isoformat() if turn.started_at else None,
            )
            attempt.set_reply(turn.reply)
            for result in turn.results:
                attempt.add_result(result.call, result.content, is_error=result.is_error)
            # The last turn takes the subagents that no turn names, so that the run's closure holds them.
            others = [child for child in run.children if child not in named] if turn is run.turns[-1] else []
            for child in filter(None, map(self.finished.get, turn.children + others)):
                recorder.link(attempt, Child(child.id, child.agent, child.status, child.head))
            recorder.commit(attempt)


def _conversation(payloads: PayloadWriter, run: SourceRun) -> Iterator[tuple[SourceTurn, NewSlot, Transcript]]:
    """Each turn with the history and the transcript before it.

    A live runner's history must be searched for changes at every turn. A file says what each turn adds.
    """
    history, transcript = Sequence(payloads.emit), Sequence(payloads.emit)
    slots: list[NewSlot] = []
    said: list[Any] = run.opening
    for turn in run.turns:
        ended, lead = [*map(payloads.put, said)], [*map(payloads.put, turn.lead)]
        transcript.extend(ended)
        dropped = 0
        if turn.is_fresh:
            transcript.extend(lead[index] for index in gained_positions(slots + ended, lead))
            dropped = len(slots) + len(gained_positions(slots, lead)) - len(lead)
            history, slots = history.cleared().extend(lead), lead
        else:
            transcript.extend(lead)
            history.extend(ended + lead)
            slots += ended + lead
        yield turn, history.root(), Transcript(payloads, transcript.copy(), slots, len(slots), dropped=dropped)
        said = turn.said
