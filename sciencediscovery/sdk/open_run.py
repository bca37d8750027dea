"""The base class of `Run`, with the parts that a `Turn` also uses: the recorder, the locks and the status."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from cas.errors import Conflict, Error, file_errors
from sciencediscovery.protocol.backend import ProjectConnection
from sciencediscovery.protocol.runs import FinishRun, RunInfo
from sciencediscovery.recording.recorder import Recorder
from sciencediscovery.recording.workspaces import Directory
from versioning.records.jsontext import printable
from versioning.trees.lock import Hold, workspace_lock

Observer = Callable[[dict[str, Any]], object]

logger = logging.getLogger("sciencediscovery")

# These errors mean that the caller gave us a value that cannot be recorded. Nothing was stored, so the run may go on.
_CALLER_FAULTS = ("UNSUPPORTED_VALUE", "LIMIT_EXCEEDED")
# These mean that someone else has moved, resumed or ended the run, so we must not set its status in the store.
_RUN_TAKEN_OVER = ("STALE_HEAD", "STALE_RUNNER", "RUN_FINISHED")


class OpenRun:
    def __init__(
        self, project: ProjectConnection, recorder: Recorder, info: RunInfo, on_event: Observer | None
    ) -> None:
        self.project = project
        self.recorder = recorder
        self.id, self.agent, self.session, self.status = info.id, info.agent, info.session, info.status
        self.lock = threading.RLock()  # Guards the recorder, which is not thread-safe.
        self.subagents: list[OpenRun] = []  # Each commit links these, and then drops the ones that have ended.
        self.is_in_turn = False
        self._observer = on_event
        self._tool_holds: list[Hold] = []  # The running tools' holds on the workspace lock.
        self._tool_holds_lock = threading.Lock()
        self._shares_workspace = False  # With a subagent.
        self._failure: BaseException | None = None

    @property
    def turns(self) -> int:
        """How many turns are committed, including any that a fork inherits. It is also the next turn's index."""
        return self.recorder.turn

    @property
    def state(self) -> dict[str, Any]:
        """A dict for your agent's own state. It lasts from turn to turn, and is recorded before and after each."""
        return self.recorder.run_state.state

    @state.setter
    def state(self, value: dict[str, Any]) -> None:
        self.recorder.run_state.state = value

    @property
    def permissions(self) -> dict[str, Any]:
        """A dict for what the agent is allowed to do. It is recorded like `state`, and nothing enforces it."""
        return self.recorder.run_state.permissions

    @property
    def environments(self) -> dict[str, Any]:
        """A dict for the environments that the agent uses, such as kernels. It is recorded like `state`."""
        return self.recorder.run_state.environments

    @property
    def workspace(self) -> Path | None:
        """The folder that is snapshotted before and after each turn, or None if the run has none."""
        return self.recorder.workspace.path if isinstance(self.recorder.workspace, Directory) else None

    def workspace_lock(self, *, exclusive: bool = False) -> AbstractContextManager[object]:
        """A context manager to hold while you write to the workspace from another thread.

        Any number of writers can hold it at once, and a snapshot waits until they are done. With `exclusive`, you wait
        for the other writers and keep them out.
        """
        return workspace_lock(self.workspace, exclusive=exclusive) if self.workspace else nullcontext()

    @contextmanager
    def tool_lock(self) -> Iterator[None]:
        """Hold the workspace lock for a tool. Once a subagent works in the same folder, tools no longer hold it."""
        if not self.workspace or self._shares_workspace:
            yield
            return
        with workspace_lock(self.workspace) as hold:
            with self._tool_holds_lock:
                self._tool_holds.append(hold)
                if self._shares_workspace:  # A subagent started while we waited for the lock.
                    hold.let_go()
            try:
                yield
            finally:
                with self._tool_holds_lock:
                    self._tool_holds.remove(hold)

    def finish(self, error: BaseException | str | None = None) -> None:
        """End the run as completed, or as failed if you give an `error`. If it has ended already, this does nothing."""
        if self.status != "running":
            return
        if isinstance(error, BaseException):
            error = f"{type(error).__name__}: {error}"
        masked = printable(self.recorder.payloads.masked(error or ""))[:10_000]
        finish = FinishRun(self.id, "completed" if error is None else "failed", masked, self.recorder.epoch)
        self.status = self.recorder.backend.call(finish).status
        if isinstance(self.recorder.workspace, Directory):
            self.recorder.workspace.save_stat_cache()

    def notify(self, event: dict[str, Any]) -> None:
        """Pass an event to the run's `on_event` callback. If the callback raises, that is only logged."""
        if self._observer:
            try:
                self._observer({"run": self.id, **event})
            except Exception:
                logger.exception("The on_event callback of run %s failed. The run goes on.", self.id)

    @contextmanager
    def persisting(self) -> Iterator[None]:
        """Wraps every commit. If a commit fails, the run fails too, or its record would have a gap."""
        if self._failure:
            raise Conflict("RUN_FAILED", f"Run {self.id} failed earlier, with {self._failure}. Resume it to go on.")
        try:
            with file_errors():
                yield
        except BaseException as error:
            code = getattr(error, "code", None)
            if code not in _CALLER_FAULTS:
                self._failure = error
                if code not in _RUN_TAKEN_OVER and code != "SERVER_UNREACHABLE":
                    with suppress(Error):
                        self.finish(error)
                self.status = "failed"
            raise

    def _share_workspace(self, subagent_workspace: Path) -> None:
        """If a subagent works in this run's folder, make this run's tools give up the workspace lock.

        Otherwise they could deadlock: a tool waits for the subagent, and the subagent's snapshot waits for the tool.
        """
        if self.workspace and subagent_workspace.resolve() == self.workspace:
            with self._tool_holds_lock:
                self._shares_workspace = True
                for hold in self._tool_holds:
                    hold.let_go()
