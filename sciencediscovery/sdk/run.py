"""A run, as its runner sees it."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, cast

from cas.errors import Conflict, Error, file_errors
from sciencediscovery.operations.runs import FinishRun, RunInfo
from sciencediscovery.sdk.recorder import Recorder
from sciencediscovery.sdk.states import FIDELITY
from sciencediscovery.sdk.turn import Turn
from sciencediscovery.sdk.workspaces import Directory
from versioning.jsontext import printable
from versioning.kinds import Fidelity
from versioning.past import PastState
from versioning.payloads.reader import PayloadReader
from versioning.trees.lock import Hold, workspace_lock

if TYPE_CHECKING:
    from sciencediscovery.sdk.project import Project

Observer = Callable[[dict[str, Any]], object]

logger = logging.getLogger("sciencediscovery")

# The caller gave us something that cannot be recorded. The store is as it was, so the run may go on.
_CALLER_FAULTS = ("UNSUPPORTED_VALUE", "LIMIT_EXCEEDED")
# Another runner has the run, and its status is not ours to set.
_LOST_RUN = ("STALE_HEAD", "STALE_RUNNER", "RUN_FINISHED")


class Run:
    """Leaving a `with` block ends the run: as completed, or as failed if the block raised.

    After a fork or a resume, `history` is what the model last saw, `transcript` is all that was said,
    and `messages` is the history with the last reply and its results: what to send next. Each is read
    when first used.
    """

    def __init__(
        self,
        project: "Project",
        recorder: Recorder,
        info: RunInfo,
        *,
        past: PastState | None = None,
        on_event: Observer | None = None,
    ) -> None:
        self.project = project
        self.recorder = recorder
        self.id, self.agent, self.session, self.status = info.id, info.agent, info.session, info.status
        self.lock = threading.RLock()
        self.subagents: list[Run] = []
        self.open_turn: Turn | None = None
        self._observer = on_event
        self._tool_holds: list[Hold] = []
        self._tools_changing = threading.Lock()
        self._shares_workspace = False
        self._failure: BaseException | None = None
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

    @property
    def turns(self) -> int:
        return self.recorder.turn

    @property
    def state(self) -> dict[str, Any]:
        """Yours to fill. It lasts from turn to turn, and is recorded before and after each."""
        return self.recorder.belongings.state

    @state.setter
    def state(self, value: dict[str, Any]) -> None:
        self.recorder.belongings.state = value

    @property
    def permissions(self) -> dict[str, Any]:
        return self.recorder.belongings.permissions

    @property
    def environments(self) -> dict[str, Any]:
        return self.recorder.belongings.environments

    @property
    def workspace(self) -> Path | None:
        return self.recorder.workspace.path if isinstance(self.recorder.workspace, Directory) else None

    def turn(self, request: Any, *, transcript: list[Any] | None = None) -> Turn:
        """A context manager for one model call and its tools. `request` is everything that the model is sent."""
        return Turn(self, request, transcript)

    def subagent(self, agent: str, **options: Any) -> "Run":
        """Start a child run, with the options of `start_run`. Each turn of ours links the steps that it has made."""
        if self.workspace and (theirs := options.get("workspace")) and Path(theirs).resolve() == self.workspace:
            # Our tools may be waiting for this child, whose snapshots would then wait for them in turn.
            with self._tools_changing:
                self._shares_workspace = True
                for hold in self._tool_holds:
                    hold.let_go()
        child = self.project.start_run(agent=agent, parent=self.id, **{"session": self.session or None, **options})
        with self.lock:
            self.subagents.append(child)
        return child

    def workspace_lock(self, *, exclusive: bool = False) -> AbstractContextManager[object]:
        """Hold this while writing files from another thread. Writers share it, and snapshots wait for them."""
        return workspace_lock(self.workspace, exclusive=exclusive) if self.workspace else nullcontext()

    @contextmanager
    def tool_lock(self) -> Iterator[None]:
        """The workspace lock for a tool, unless or until a subagent works in the same folder."""
        if not self.workspace or self._shares_workspace:
            yield
            return
        with workspace_lock(self.workspace) as hold:
            with self._tools_changing:
                self._tool_holds.append(hold)
                if self._shares_workspace:
                    hold.let_go()
            try:
                yield
            finally:
                with self._tools_changing:
                    self._tool_holds.remove(hold)

    def finish(self, error: BaseException | str | None = None) -> None:
        """End the run, as failed if there is an `error`. Ending it again does nothing."""
        if self.status != "running":
            return
        text = f"{type(error).__name__}: {error}" if isinstance(error, BaseException) else error or ""
        masked = printable(self.recorder.payloads.masked(text))[:10_000]
        self.status = self.recorder.backend.call(
            FinishRun(self.id, "completed" if error is None else "failed", masked, self.recorder.epoch)
        ).status
        if isinstance(self.recorder.workspace, Directory):
            self.recorder.workspace.save_stat_cache()

    def notify(self, event: dict[str, Any]) -> None:
        if self._observer:
            try:
                self._observer({"run": self.id, **event})
            except Exception:
                logger.exception("The on_event callback of run %s failed. The run goes on.", self.id)

    @contextmanager
    def persisting(self) -> Iterator[None]:
        """Around every commit. A run that has lost one cannot go on, or its record would have a hole."""
        if self._failure:
            raise Conflict("RUN_FAILED", f"Run {self.id} failed earlier, with {self._failure}. Resume it to go on.")
        try:
            with file_errors():
                yield
        except BaseException as error:
            code = getattr(error, "code", None)
            if code not in _CALLER_FAULTS:
                self._failure = error
                if code not in _LOST_RUN and code != "SERVER_UNREACHABLE":
                    with suppress(Error):
                        self.finish(error)
                self.status = "failed"
            raise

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
