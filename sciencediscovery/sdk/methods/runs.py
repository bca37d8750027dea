"""Starting, forking, resuming and reading a project's runs."""

from collections.abc import Sequence
from typing import Any

from cas.errors import file_errors
from sciencediscovery.protocol import every
from sciencediscovery.protocol import runs as ops
from sciencediscovery.protocol.backend import ProjectConnection, masker_of
from sciencediscovery.recording.recorder import Recorder
from sciencediscovery.recording.workspaces import Directory, PathLike
from sciencediscovery.sdk.harness import harness_build
from sciencediscovery.sdk.open_run import Observer
from sciencediscovery.sdk.run import Run
from versioning.runs.turn_reader import PastAttempt, PastState, PastTurn

Sources = Sequence[PathLike] | PathLike | None


class Runs(ProjectConnection):
    def start_run(
        self,
        agent: str,
        *,
        workspace: PathLike | None = None,
        behavior: Any = None,
        session: str | None = None,
        state: dict[str, Any] | None = None,
        exclude: Sequence[str] = (),
        trust_stat: bool = False,
        harness: Sources = None,
        on_event: Observer | None = None,
        run_id: str | None = None,
        parent: str | None = None,
    ) -> Run:
        """Start recording a new run of `agent`: `with project.start_run(...) as run:`.

        - `workspace`: a folder to snapshot before and after every turn. It is created if need be.
        - `behavior`: whatever defines the agent, such as its model, prompts and tools.
        - `session`: a label to group runs by.
        - `state`: the initial value of `run.state`.
        - `exclude`: gitignore patterns to leave out of snapshots.
        - `trust_stat`: do not read a file again while its size, times and inode are unchanged.
        - `harness`: files or folders whose digest identifies the agent's code. By default, the running script.
        - `on_event`: a callback for each event.
        - `run_id`: an id of your own, in place of a random one.
        - `parent`: the id of the run that this one is a subagent of.
        """
        directory = None if workspace is None else Directory(self, workspace, exclude=exclude, trust_stat=trust_stat)
        if directory:
            with file_errors():
                directory.path.mkdir(parents=True, exist_ok=True)
        recorder = Recorder(self.backend, masker_of(self, for_run=True), directory)
        recorder.run_state.state = {} if state is None else state
        behavior = {} if behavior is None else behavior
        info = recorder.start(
            agent=agent, run=run_id, behavior=behavior, harness=harness_build(harness), session=session, parent=parent
        )
        return Run(self, recorder, info, start_run=self.start_run, on_event=on_event)

    def fork(
        self,
        run_id: str,
        turn: int,
        *,
        workspace: PathLike | None = None,
        behavior: Any = None,
        exclude: Sequence[str] | None = None,
        trust_stat: bool = False,
        harness: Sources = None,
        on_event: Observer | None = None,
        fork_id: str | None = None,
    ) -> Run:
        """Start a new run from the end of a turn. It shares the origin's objects, and the origin does not change.

        The turn's files are restored into `workspace`, which must be empty or match them. The new run's `messages` are
        what to send the model next. `behavior` and `exclude` default to the origin's, and `fork_id` to a random id.
        The other options are as for `start_run`.
        """
        recorder, origin = Recorder(self.backend, masker_of(self, for_run=True)), self.get_run(run_id)
        past = recorder.load(origin, self.backend.call(ops.GetTurnSummary(run_id, turn)).step)
        self._restore_workspace(recorder, past, workspace, exclude, trust_stat=trust_stat)
        info = recorder.fork(origin, run=fork_id, behavior=behavior, harness=harness_build(harness))
        return Run(self, recorder, info, start_run=self.start_run, past=past, on_event=on_event)

    def resume(
        self,
        run_id: str,
        *,
        workspace: PathLike | None = None,
        exclude: Sequence[str] | None = None,
        trust_stat: bool = False,
        harness: Sources = None,
        on_event: Observer | None = None,
    ) -> Run:
        """Continue a run from its last committed turn. Any earlier runner of it then gets `STALE_RUNNER`.

        That turn's files are restored into `workspace`, which must be empty or match them. The run's `messages` are
        what to send the model next. `exclude` defaults to the recorded one. The other options are as for `start_run`.
        """
        recorder, info = Recorder(self.backend, masker_of(self, for_run=True)), self.get_run(run_id)
        past = recorder.load(info)
        self._restore_workspace(recorder, past, workspace, exclude, trust_stat=trust_stat)
        recorder.revise(harness_build(harness))
        info = self.backend.call(ops.ResumeRun(run_id, info.next_turn))
        recorder.epoch = info.epoch
        recorder.attempts = len(self.backend.call(ops.ListAttempts(run_id, info.next_turn)))
        return Run(self, recorder, info, start_run=self.start_run, past=past, on_event=on_event)

    def runs(
        self, *, agent: str | None = None, session: str | None = None, status: ops.Status | None = None
    ) -> list[ops.RunInfo]:
        """The runs that match all the given filters, newest first."""
        return list(every(self.backend.call, ops.ListRuns(agent, session, status, limit=2_000)))

    def get_run(self, run_id: str) -> ops.RunInfo:
        """A run's summary, such as its agent, status and number of turns."""
        return self.backend.call(ops.GetRun(run_id))

    def log(self, run_id: str) -> list[ops.TurnInfo]:
        """A summary of each of a run's turns, in order. A fork's log begins with the turns that it inherits."""
        return list(every(self.backend.call, ops.ListTurns(run_id, limit=2_000)))

    def read_turn(self, run_id: str, turn: int) -> PastTurn:
        """A committed turn, whose parts are fetched as you use them. A negative `turn` counts from the end."""
        return PastTurn(self.backend, self.backend.call(ops.GetTurnSummary(run_id, turn)).step)

    def read_attempts(self, run_id: str, turn: int) -> list[PastAttempt]:
        """Every attempt at a turn, committed or not. A failed one has its `error`, and any reply and results."""
        found = self.backend.call(ops.ListAttempts(run_id, turn))
        return [PastAttempt(self.backend, attempt.context, attempt.actions, attempt.error) for attempt in found]

    def _restore_workspace(
        self,
        recorder: Recorder,
        past: PastState,
        workspace: PathLike | None,
        exclude: Sequence[str] | None,
        *,
        trust_stat: bool,
    ) -> None:
        if workspace is None:
            return
        if exclude is None:
            exclude = [pattern for note in past.record.fork_fidelity for pattern in note.patterns]
        directory = Directory(self, workspace, exclude=exclude, trust_stat=trust_stat)
        recorder.workspace = directory
        directory.restore(past.record.workspace)
