"""`sd.Turn`: a turn that this process is recording."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar, Unpack, cast

from cas.errors import Conflict, Error, Invalid, Unavailable
from cas.references import StateRef
from sciencediscovery.protocol.artifacts import Outcome, VersionInfo
from sciencediscovery.protocol.audit import AuditInfo
from sciencediscovery.protocol.runs import GetRun
from sciencediscovery.recording.attempt import Attempt, normal_call, now
from sciencediscovery.recording.run_state import Child
from sciencediscovery.recording.workspaces import PathLike
from sciencediscovery.sdk import artifacts, executions
from sciencediscovery.sdk.audit import Audit
from sciencediscovery.sdk.open_run import OpenRun
from versioning import records
from versioning.records.jsontext import printable
from versioning.records.kinds import AgentStateSnapshot

T = TypeVar("T")


class Turn:
    """One model call and its tool results. Get one from `with run.turn(request) as turn:`.

    Entering the block stores the model's input. Leaving it commits the turn, with the run's state and files. If the
    block raises, the attempt is recorded as failed, the error propagates, and you may try the turn again.

    The methods may be called from several threads at once, but only inside the block.
    """

    def __init__(self, run: OpenRun, request: Any, transcript: list[Any] | None) -> None:
        self.run = run
        self.index = run.turns
        self.step: StateRef | None = None  # The turn's record, once it is committed.
        self._recorder = run.recorder
        self._artifacts = artifacts.Artifacts(run.project)
        self._request = request
        self._transcript = transcript
        self._open_attempt: Attempt | None = None

    @property
    def state(self) -> dict[str, Any]:
        """The same dict as `run.state`: your agent's own state, which is recorded before and after each turn."""
        return self.run.state

    @state.setter
    def state(self, value: dict[str, Any]) -> None:
        self.run.state = value

    def model_result(self, reply: Any) -> None:
        """Record the model's reply. Pass it unchanged, as JSON or as the object that the provider's SDK returned."""
        with self.run.lock:
            self._attempt.set_reply(reply)
        self.event("model_result")

    def tool_result(self, call: Any, content: Any, *, is_error: bool = False) -> None:
        """Record what a tool returned for `call`, one of the tool calls in the model's reply.

        You may record results in any order. They are kept in the order of the calls.
        """
        normal = normal_call(call)
        with self.run.lock:
            self._attempt.add_result(normal, content, is_error=bool(is_error))
        self.event("tool_result", call=normal["id"])

    def run_tool(self, call: Any, tool: Callable[..., T], *, lock: bool = True) -> T | str:
        """Call `tool` with the arguments of `call` as keywords, record its timing and result, and return the result.

        If the tool raises, or the arguments cannot be parsed, the error's text is recorded as a failed result and
        returned, for the model to read.

        The tool runs under the workspace lock. Pass `lock=False` if it waits for another process to snapshot this
        workspace.
        """
        normal = normal_call(call)
        stream = f"tool:{printable(str(self._recorder.payloads.masked(normal['id'])))}"
        self._add_event(stream, {"type": "tool_start", "call": normal["id"]})
        content: T | str
        try:
            with self.run.tool_lock() if lock else nullcontext():
                if "argsParseError" in normal:
                    content, is_error = normal["argsParseError"], True
                else:
                    content, is_error = tool(**normal["args"]), False
        except Exception as error:  # noqa: BLE001
            content, is_error = f"{type(error).__name__}: {error}", True
        self._add_event(stream, {"type": "tool_end", "call": normal["id"]})
        self.tool_result(call, content, is_error=is_error)
        return content

    def event(self, kind: str, /, **data: Any) -> None:
        """Record an event of your own in this turn, and pass it to the run's `on_event` callback."""
        self._add_event(self.run.agent, {**data, "type": kind})

    def reveal_tool(self, name: str) -> None:
        """Record that the model can now see a tool that was deferred. The run's recorded behaviour does not change."""
        with self.run.lock:
            revealed = self._recorder.run_state.revealed_tools
            if name not in revealed:
                revealed.append(name)
        self.event("tool_revealed", tool=name)

    def declare_artifact(self, path: PathLike, **options: Unpack[artifacts.Options]) -> VersionInfo:
        """Publish a file of the workspace as an artifact's next version, and record that this turn made it.

        It takes the options of `project.artifacts.declare`. The version stays published even if the turn then fails.
        """
        workspace = self._workspace() if options.get("content") is None else "."
        version = self._artifacts.declare(path, workspace=workspace, **self._with_turn_options(options))
        self._note_artifact("declared", version, version.source_path)
        return version

    def declare_artifacts(self, paths: Sequence[PathLike], **options: Unpack[artifacts.Options]) -> list[Outcome]:
        """Like `declare_artifact` for several files. A refused file does not raise, so check each outcome's `ok`."""
        outcomes = self._artifacts.declare_many(paths, workspace=self._workspace(), **self._with_turn_options(options))
        for outcome in outcomes:
            if outcome.version:
                self._note_artifact("declared", outcome.version, outcome.version.source_path)
        return outcomes

    def materialize_artifact(
        self, artifact: artifacts.VersionLike, version: int | None, path: PathLike
    ) -> artifacts.Materialized:
        """Copy a version of an artifact to `path` in the workspace. If `version` is None, the latest is copied.

        The version counts as an input of everything that the run declares or executes afterwards.
        """
        self._require_open()
        copy = self._artifacts.materialize(artifact, version, path, workspace=self._workspace())
        self._note_artifact("materialized", copy, copy.path)
        return copy

    def execute(self, command: executions.Command, **options: Unpack[executions.Options]) -> executions.Executed:
        """Run a command in the workspace and record it, as `Project.execute` does.

        If you later declare a file that the command wrote, the artifact's lineage leads back to the command.
        """
        before = records.read_kind(self._recorder.backend, self._attempt.context.state, AgentStateSnapshot)
        excluded = [pattern for note in before.fork_fidelity for pattern in note.patterns]
        workspace = self._workspace()
        all_options = cast("executions.Options", self._with_turn_options({"exclude": excluded, **options}))
        done = executions.CommandRecorder(self.run.project, command, workspace, all_options).run()
        self.event("execution", id=done.id, exit_code=done.exit_code)
        return done

    def audit(self, kind: str, /, **fields: Any) -> AuditInfo:
        """Add an audit record that belongs to this turn. It takes the fields of `project.audit.record`."""
        self._require_open()
        return Audit(self.run.project).record(kind, run=self.run.id, turn=self.index, **fields)

    def link_subagent(self, run_id: str) -> None:
        """Link this turn to the turns so far of a subagent that another process records.

        A subagent that you started with `Run.subagent` is linked without this call.
        """
        child = self._recorder.backend.call(GetRun(run_id))
        with self.run.lock:
            self._recorder.link(self._attempt, Child(child.id, child.agent, child.status, child.head))

    def retry(self, request: Any = None, *, error: BaseException | str | None = None) -> None:
        """Record the current attempt as failed with `error`, and begin a new one.

        Call this before you call the model again. The new attempt has the same request, unless you give another.
        """
        with self.run.lock:
            self._record_failure("Retried." if error is None else error)
            if request is not None:
                self._request = request
            self._begin()

    def __enter__(self) -> Self:
        with self.run.lock:
            if self.run.is_in_turn:
                raise Conflict(
                    "TURN_IN_PROGRESS", f"Run {self.run.id} is in a turn. For work in parallel, start a subagent."
                )
            self.index = self.run.turns
            self._begin()
            self.run.is_in_turn = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            if error is None:
                self._commit()
            else:
                try:
                    with self.run.lock:
                        self._record_failure(error)
                except Error as unrecorded:
                    error.add_note(f"The turn's failure could not be recorded: {unrecorded}")
        finally:
            self._open_attempt = None
            self.run.is_in_turn = False
        self.run.notify({"type": "turn_failed" if error else "turn_committed", "turn": self.index, "at": now()})

    @property
    def _attempt(self) -> Attempt:
        return self._require_open()

    def _require_open(self) -> Attempt:
        if self._open_attempt is None:
            raise Conflict(
                "TURN_NOT_OPEN", "Record replies, results and events inside `with run.turn(request) as turn:`."
            )
        return self._open_attempt

    def _workspace(self) -> Path:
        if self.run.workspace is None:
            raise Invalid("INVALID_WORKSPACE", f"Run {self.run.id} has no workspace. Give `start_run` one.")
        return self.run.workspace

    def _with_turn_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """`options`, with the run, the turn and the versions that the run has materialized."""
        with self.run.lock:
            turn, materialized = self._attempt.context.turn, self._recorder.run_state.materialized()
        return {**options, "run": self.run.id, "turn": turn, "materialized": materialized}

    def _note_artifact(self, action: str, version: VersionInfo | artifacts.Materialized, path: str) -> None:
        ids = {"artifactId": version.artifact_id, "versionId": version.version_id}
        entry = {"action": action, "name": version.name, "version": version.version, "path": path, **ids}
        with self.run.lock:
            known = self._recorder.run_state.artifacts
            if entry not in known:
                known.append(entry)
        self.event(f"artifact_{action}", name=version.name, version=version.version)

    def _begin(self) -> None:
        self._open_attempt = None
        with self.run.persisting():
            self._open_attempt = self._recorder.begin(self._request, self._transcript)
        self.event("turn_start")

    def _commit(self) -> None:
        attempt = self._attempt
        # Take the workspace lock before `run.lock`. A writer that holds the first may need the second for its result.
        with self.run.persisting(), self.run.workspace_lock(exclusive=True), self.run.lock:
            children = [Child(run.id, run.agent, run.status, run.recorder.head) for run in self.run.subagents]
            for child in children:
                self._recorder.link(attempt, child)
            self._open_attempt = None
            try:
                self.step = self._recorder.commit(attempt, self._transcript)
            except Error as error:
                if not isinstance(error, Unavailable):  # If the store is unreachable, this would only fail again.
                    with suppress(Error):
                        self._recorder.fail(attempt, _error_record(error))
                raise
            self.run.subagents = [
                run for run, child in zip(self.run.subagents, children, strict=True) if child.status == "running"
            ]

    def _record_failure(self, error: BaseException | str) -> None:
        with self.run.persisting():
            if self._open_attempt:
                self._recorder.fail(self._open_attempt, _error_record(error))

    def _add_event(self, stream: str, event: dict[str, Any]) -> None:
        event |= {"turn": self.index, "at": now()}
        with self.run.lock:
            self._attempt.add_event(stream, event)
        self.run.notify(event)


def _error_record(error: BaseException | str) -> dict[str, Any]:
    if isinstance(error, str):
        return {"type": "Error", "message": error}
    return {
        "type": type(error).__name__,
        "message": str(error),
        "traceback": "".join(traceback.format_exception(error)),
    }
