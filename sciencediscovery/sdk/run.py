"""`sd.Run`: a run that this process is recording."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import Any, Self, cast

from cas.errors import Error
from sciencediscovery.protocol.backend import ProjectConnection
from sciencediscovery.protocol.runs import RunInfo
from sciencediscovery.recording.recorder import Recorder
from sciencediscovery.sdk.open_run import Observer, OpenRun
from sciencediscovery.sdk.turn import Turn
from versioning.payloads.reader import PayloadReader
from versioning.records.kinds import Fidelity
from versioning.runs.turn_reader import PastState


class Run(OpenRun):
    """A run that is being recorded. `Project.start_run`, `fork` and `resume` return one.

    Use it in a `with` block. Leaving the block ends the run as completed, or as failed if the block raised.

    After a fork or a resume, `messages`, `history` and `transcript` give the conversation up to that point, and
    `not_restored` lists what could not be brought back. The conversation is read from the store on first use. It is
    empty in a new run, and later turns do not update it.
    """

    def __init__(
        self,
        project: ProjectConnection,
        recorder: Recorder,
        info: RunInfo,
        *,
        start_run: Callable[..., "Run"],
        past: PastState | None = None,
        on_event: Observer | None = None,
    ) -> None:
        super().__init__(project, recorder, info, on_event)
        self._start_run = start_run
        self._past = past.record if past else None  # The state that the run was forked or resumed from.
        self._tail = recorder.transcript.tail  # That state's last reply and results.
        notes = past.record.fork_fidelity if past else []
        self.not_restored: list[Fidelity] = [note for note in notes if note.fidelity != "restorable"]

    @cached_property
    def history(self) -> list[Any]:
        """The messages that the model was last sent before the fork or resume."""
        return self._load(self._past.history) if self._past else []

    @cached_property
    def transcript(self) -> list[Any]:
        """Everything that was said before the fork or resume, including what compaction dropped from the history."""
        return self._load(self._past.transcript) if self._past else []

    @cached_property
    def messages(self) -> list[Any]:
        """What to send the model after a fork or resume: `history`, then the last reply and its tool results."""
        return [*self._load(self._past.history), *self.recorder.payloads.masked(self._tail)] if self._past else []

    def turn(self, request: Any, *, transcript: list[Any] | None = None) -> Turn:
        """Record one model call and its tools: `with run.turn(request) as turn:`.

        `request` is everything that the model is sent. The transcript is worked out from the requests and replies,
        unless you pass your own as `transcript`.
        """
        return Turn(self, request, transcript)

    def subagent(self, agent: str, **options: Any) -> "Run":
        """Start a subagent's run, as a child of this one. It takes the options of `Project.start_run`.

        Each turn that this run commits then links to the turns that the subagent has committed so far.
        """
        if workspace := options.get("workspace"):
            self._share_workspace(Path(workspace))
        child = self._start_run(agent=agent, parent=self.id, **{"session": self.session or None, **options})
        with self.lock:
            self.subagents.append(child)
        return child

    def _load(self, slot: Any) -> list[Any]:
        return cast("list[Any]", PayloadReader(self.recorder.backend).load(slot))

    def __repr__(self) -> str:
        return f"Run(id={self.id!r}, agent={self.agent!r}, status={self.status!r}, turns={self.turns})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        if error is None or is_clean_exit:
            self.finish()
            return
        try:
            self.finish(error)
        except Error as unrecorded:
            error.add_note(f"The run's failure could not be recorded: {unrecorded}")
