"""One turn, as its runner sees it."""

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
    """On entry the model's input is durable. On exit the turn is committed, or its failure is recorded and raised.

    Its methods may be called from several threads at once.
    """

    def __init__(self, run: OpenRun, request: Any, transcript: list[Any] | None) -> None:
        self.run = run
        self.index = run.turns
        self.step: StateRef | None = None  # Once committed.
        self._recorder = run.recorder
        self._artifacts = artifacts.Artifacts(run.project)
        self._request = request
        self._transcript = transcript
        self._open: Attempt | None = None

    @property
    def state(self) -> dict[str, Any]:
        return self.run.state

    @state.setter
    def state(self, value: dict[str, Any]) -> None:
        self.run.state = value

    def model_result(self, reply: Any) -> None:
        """Record the model's reply, as it came."""
        with self.run.lock:
            self._attempt.set_reply(reply)
        self.event("model_result")

    def tool_result(self, call: Any, content: Any, *, is_error: bool = False) -> None:
        """Record what a tool returned. Results may come in any order: they are kept in the order of the calls."""
        normal = normal_call(call)
        with self.run.lock:
            self._attempt.add_result(normal, content, is_error=bool(is_error))
        self.event("tool_result", call=normal["id"])

    def run_tool(self, call: Any, tool: Callable[..., T], *, lock: bool = True) -> T | str:
        """Call `tool(**args)` under the workspace lock, and record its timing and result.

        If it raises, the error's text is recorded as a failed result and returned, for the model to read.
        A tool that waits for another process to snapshot this workspace needs `lock=False`.
        """
        normal = normal_call(call)
        stream = f"tool:{printable(str(self._recorder.payloads.masked(normal['id'])))}"
        self._add_event(stream, {"type": "tool_start", "call": normal["id"]})
        content: T | str
        try:
            with self.run.tool_lock() if lock else nullcontext():
                content, is_error = (
                    (normal["argsParseError"], True) if "argsParseError" in normal else (tool(**normal["args"]), False)
                )
        except Exception as error:  # noqa: BLE001
            content, is_error = f"{type(error).__name__}: {error}", True
        self._add_event(stream, {"type": "tool_end", "call": normal["id"]})
        self.tool_result(call, content, is_error=is_error)
        return content

    def event(self, kind: str, /, **data: Any) -> None:
        """Add an event to the agent's stream, and tell the run's observer."""
        self._add_event(self.run.agent, {**data, "type": kind})

    def reveal_tool(self, name: str) -> None:
        """Note that a deferred tool has become visible. This changes the state, and never the manifest."""
        with self.run.lock:
            if name not in (revealed := self._recorder.run_state.revealed_tools):
                revealed.append(name)
        self.event("tool_revealed", tool=name)

    def declare_artifact(self, path: PathLike, **options: Unpack[artifacts.Options]) -> VersionInfo:
        """Publish a file of the workspace as made by this turn. It stays published even if the turn then fails."""
        workspace = self._workspace() if options.get("content") is None else "."
        version = self._artifacts.declare(path, workspace=workspace, **self._within(options))
        self._note("declared", version, version.source_path)
        return version

    def declare_artifacts(self, paths: Sequence[PathLike], **options: Unpack[artifacts.Options]) -> list[Outcome]:
        """Publish each file. One that is refused does not stop the others: check each `ok`."""
        outcomes = self._artifacts.declare_many(paths, workspace=self._workspace(), **self._within(options))
        for version in (outcome.version for outcome in outcomes if outcome.version):
            self._note("declared", version, version.source_path)
        return outcomes

    def materialize_artifact(
        self, artifact: artifacts.VersionLike, version: int | None, path: PathLike
    ) -> artifacts.Materialized:
        """Copy a version, or for None the latest, into the workspace. It is an input of what the run makes from now."""
        _ = self._attempt
        copy = self._artifacts.materialize(artifact, version, path, workspace=self._workspace())
        self._note("materialized", copy, copy.path)
        return copy

    def execute(self, command: executions.Command, **options: Unpack[executions.Options]) -> executions.Executed:
        """Run and record a command in the workspace. A file that it writes is traced to it when declared."""
        before = records.read_kind(self._recorder.backend, self._attempt.context.state, AgentStateSnapshot)
        excluded = [pattern for note in before.fork_fidelity for pattern in note.patterns]
        workspace, within = (
            self._workspace(),
            cast("executions.Options", self._within({"exclude": excluded, **options})),
        )
        done = executions.Execution(self.run.project, command, workspace, within).perform()
        self.event("execution", id=done.id, exit_code=done.exit_code)
        return done

    def audit(self, kind: str, /, **fields: Any) -> AuditInfo:
        """Add an audit record that belongs to this turn."""
        _ = self._attempt
        return Audit(self.run.project).record(kind, run=self.run.id, turn=self.index, **fields)

    def link_subagent(self, run_id: str) -> None:
        """Link the steps of a child run that another process records. `Run.subagent` needs no such call."""
        child = self._recorder.backend.call(GetRun(run_id))
        with self.run.lock:
            self._recorder.link(self._attempt, Child(child.id, child.agent, child.status, child.head))

    def retry(self, request: Any = None, *, error: BaseException | str | None = None) -> None:
        """Root another attempt before calling the model again, with the same request unless one is given."""
        with self.run.lock:
            self._record_failure("Retried." if error is None else error)
            self._request = self._request if request is None else request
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
            self._open = None
            self.run.is_in_turn = False
        self.run.notify({"type": "turn_failed" if error else "turn_committed", "turn": self.index, "at": now()})

    @property
    def _attempt(self) -> Attempt:
        if self._open is None:
            raise Conflict(
                "TURN_NOT_OPEN", "Record replies, results and events inside `with run.turn(request) as turn:`."
            )
        return self._open

    def _workspace(self) -> Path:
        if self.run.workspace is None:
            raise Invalid("INVALID_WORKSPACE", f"Run {self.run.id} has no workspace. Give `start_run` one.")
        return self.run.workspace

    def _within(self, options: Mapping[str, Any]) -> dict[str, Any]:
        with self.run.lock:
            turn, materialized = self._attempt.context.turn, self._recorder.run_state.materialized()
        return {**options, "run": self.run.id, "turn": turn, "materialized": materialized}

    def _note(self, action: str, version: VersionInfo | artifacts.Materialized, path: str) -> None:
        ids = {"artifactId": version.artifact_id, "versionId": version.version_id}
        entry = {"action": action, "name": version.name, "version": version.version, "path": path, **ids}
        with self.run.lock:
            if entry not in (known := self._recorder.run_state.artifacts):
                known.append(entry)
        self.event(f"artifact_{action}", name=version.name, version=version.version)

    def _begin(self) -> None:
        self._open = None
        with self.run.persisting():
            self._open = self._recorder.begin(self._request, self._transcript)
        self.event("turn_start")

    def _commit(self) -> None:
        attempt = self._attempt
        # The workspace lock comes first: writers that hold it may still want to record their results.
        with self.run.persisting(), self.run.workspace_lock(exclusive=True), self.run.lock:
            children = [Child(run.id, run.agent, run.status, run.recorder.head) for run in self.run.subagents]
            for child in children:
                self._recorder.link(attempt, child)
            self._open = None
            try:
                self.step = self._recorder.commit(attempt, self._transcript)
            except Error as error:
                if not isinstance(error, Unavailable):
                    with suppress(Error):
                        self._recorder.fail(attempt, _described(error))
                raise
            self.run.subagents = [
                run for run, child in zip(self.run.subagents, children, strict=True) if child.status == "running"
            ]

    def _record_failure(self, error: BaseException | str) -> None:
        with self.run.persisting():
            if self._open:
                self._recorder.fail(self._open, _described(error))

    def _add_event(self, stream: str, event: dict[str, Any]) -> None:
        event |= {"turn": self.index, "at": now()}
        with self.run.lock:
            self._attempt.add_event(stream, event)
        self.run.notify(event)


def _described(error: BaseException | str) -> dict[str, Any]:
    if isinstance(error, str):
        return {"type": "Error", "message": error}
    return {
        "type": type(error).__name__,
        "message": str(error),
        "traceback": "".join(traceback.format_exception(error)),
    }
