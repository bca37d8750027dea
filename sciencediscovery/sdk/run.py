"""A run, as its runner sees it."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import Any, Self, cast

from cas.errors import Error
from sciencediscovery.protocol.backend import ProjectConnection
from sciencediscovery.protocol.runs import RunInfo
from sciencediscovery.recording.recorder import Recorder
from sciencediscovery.recording.run_state import FIDELITY
from sciencediscovery.sdk.open_run import Observer, OpenRun
from sciencediscovery.sdk.turn import Turn
from versioning.payloads.reader import PayloadReader
from versioning.records.kinds import Fidelity
from versioning.runs.turn_reader import PastState


class Run(OpenRun):
    """Leaving a `with` block ends the run: as completed, or as failed if the block raised.

    After a fork or a resume, `history` is what the model last saw, `transcript` is all that was said,
    and `messages` is the history with the last reply and its results: what to send next. Each is read
    when first used.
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
        self._past, self._tail = past and past.record, recorder.transcript.tail
        self.not_restored: list[Fidelity] = (
            [note for note in past.record.fork_fidelity if note.fidelity != FIDELITY[0].fidelity] if past else []
        )

    @cached_property
    def history(self) -> list[Any]:
        return self._load(self._past.history) if self._past else []

    @cached_property
    def transcript(self) -> list[Any]:
        return self._load(self._past.transcript) if self._past else []

    @cached_property
    def messages(self) -> list[Any]:
        return [*self._load(self._past.history), *self.recorder.payloads.masked(self._tail)] if self._past else []

    def turn(self, request: Any, *, transcript: list[Any] | None = None) -> Turn:
        """A context manager for one model call and its tools. `request` is everything that the model is sent."""
        return Turn(self, request, transcript)

    def subagent(self, agent: str, **options: Any) -> "Run":
        """Start a child run, with the options of `start_run`. Each turn of ours links the steps that it has made."""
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
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.finish()
            return
        try:
            self.finish(error)
        except Error as unrecorded:
            error.add_note(f"The run's failure could not be recorded: {unrecorded}")
