"""What a run shares with its turns: the recorder, the locks and the status. `Run` adds what only a runner calls."""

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

# The caller gave us something that cannot be recorded. The store is as it was, so the run may go on.
_CALLER_FAULTS = ("UNSUPPORTED_VALUE", "LIMIT_EXCEEDED")
# Another runner has the run, and its status is not ours to set.
_LOST_RUN = ("STALE_HEAD", "STALE_RUNNER", "RUN_FINISHED")


class OpenRun:
    def __init__(
        self, project: ProjectConnection, recorder: Recorder, info: RunInfo, on_event: Observer | None
    ) -> None:
        self.project = project
        self.recorder = recorder
        self.id, self.agent, self.session, self.status = info.id, info.agent, info.session, info.status
        self.lock = threading.RLock()
        self.subagents: list[OpenRun] = []
        self.is_in_turn = False
        self._observer = on_event
        self._tool_holds: list[Hold] = []
        self._tools_changing = threading.Lock()
        self._shares_workspace = False
        self._failure: BaseException | None = None

    @property
    def turns(self) -> int:
        return self.recorder.turn

    @property
    def state(self) -> dict[str, Any]:
        """Yours to fill. It lasts from turn to turn, and is recorded before and after each."""
        return self.recorder.run_state.state

    @state.setter
    def state(self, value: dict[str, Any]) -> None:
        self.recorder.run_state.state = value

    @property
    def permissions(self) -> dict[str, Any]:
        return self.recorder.run_state.permissions

    @property
    def environments(self) -> dict[str, Any]:
        return self.recorder.run_state.environments

    @property
    def workspace(self) -> Path | None:
        return self.recorder.workspace.path if isinstance(self.recorder.workspace, Directory) else None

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

    def _share_workspace(self, theirs: Path) -> None:
        """If a subagent works in our folder, our tools give up the workspace lock.

        A tool may be waiting for that subagent, whose snapshots would otherwise wait for the tool.
        """
        if self.workspace and theirs.resolve() == self.workspace:
            with self._tools_changing:
                self._shares_workspace = True
                for hold in self._tool_holds:
                    hold.let_go()
