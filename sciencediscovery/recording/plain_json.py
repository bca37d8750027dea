"""Recording for runners that speak plain JSON. Each request loads a new recorder from the run's head."""

import os

import msgspec

from cas.errors import Conflict, Invalid
from cas.references import DataRef, digest_of
from sciencediscovery.protocol import recording as ops
from sciencediscovery.protocol import runs as run_ops
from sciencediscovery.recording.attempt import Attempt, normal_call
from sciencediscovery.recording.recorder import Recorder
from sciencediscovery.recording.run_state import Child
from sciencediscovery.recording.workspaces import StoredTree
from versioning import records
from versioning.records import jsontext, kinds

# The server cannot see the code of a runner that speaks plain JSON.
_UNKNOWN_HARNESS = kinds.HarnessBuild(digest_of(b""), "plain JSON")


def start_run(recorder: Recorder, op: ops.StartRun) -> run_ops.RunInfo:
    recorder.run_state.state = op.state
    _change_files(recorder, op.files)
    return recorder.start(
        agent=op.agent, run=op.id, behavior=op.behavior, harness=_UNKNOWN_HARNESS, session=op.session, parent=op.parent
    )


def fork_run(recorder: Recorder, op: ops.ForkRun) -> run_ops.RunInfo:
    origin = recorder.backend.call(run_ops.GetRun(op.run))
    recorder.load(origin, recorder.backend.call(run_ops.GetTurnSummary(op.run, op.turn)).step)
    return recorder.fork(origin, run=op.id, behavior=op.behavior, harness=_UNKNOWN_HARNESS)


def begin_turn(recorder: Recorder, op: ops.BeginTurn) -> ops.Attempted:
    _load_head(recorder, op.run, op.epoch, op.turn)
    _change_files(recorder, op.files)
    return ops.Attempted(recorder.turn, recorder.begin(op.request).ref)


def fail_turn(recorder: Recorder, op: ops.FailTurn) -> None:
    _load_head(recorder, op.run, op.epoch, None)
    recorder.fail(_latest_attempt(recorder), {"type": "Error", "message": op.error})


def record_turn(recorder: Recorder, op: ops.RecordTurn) -> run_ops.TurnInfo:
    """If the request names its turn and was committed before, the answer is that turn, and nothing is added."""
    backend = recorder.backend
    retry_key = None if op.turn is None else digest_of(jsontext.dump(msgspec.to_builtins(op)))
    try:
        _commit_turn(recorder, op, retry_key)
    except Conflict as conflict:
        if op.turn is None or conflict.code != "STALE_HEAD" or op.turn >= conflict.facts["turns"]:
            raise
        recorded = backend.call(run_ops.GetTurnSummary(op.run, op.turn))
        if records.read_kind(backend, recorded.step, kinds.TrajectoryStep).retry_key != retry_key:
            raise
        return recorded
    return backend.call(run_ops.GetTurnSummary(op.run, recorder.turn - 1))


def _commit_turn(recorder: Recorder, op: ops.RecordTurn, retry_key: str | None) -> None:
    _load_head(recorder, op.run, op.epoch, op.turn)
    attempt = _latest_attempt(recorder) if op.request is None else recorder.begin(op.request)
    attempt.set_reply(op.reply)
    for result in op.tool_results:
        attempt.add_result(normal_call(result.call), result.content, is_error=result.is_error)
    for name in op.children:
        child = recorder.backend.call(run_ops.GetRun(name))
        recorder.link(attempt, Child(child.id, child.agent, child.status, child.head))
    if op.state is not None:
        recorder.run_state.state = op.state
    _change_files(recorder, op.files)
    recorder.commit(attempt, retry_key=retry_key)


def _load_head(recorder: Recorder, run: str, epoch: int, expected_turn: int | None) -> None:
    info = recorder.backend.call(run_ops.GetRun(run))
    if expected_turn not in (None, info.next_turn):
        raise Conflict(
            "STALE_HEAD", f"The next turn of run {run} is {info.next_turn}, not {expected_turn}.", turns=info.next_turn
        )
    recorder.load(info)
    recorder.epoch = epoch
    recorder.attempts = len(recorder.backend.call(run_ops.ListAttempts(run, info.next_turn)))


def _latest_attempt(recorder: Recorder) -> Attempt:
    attempts = recorder.backend.call(run_ops.ListAttempts(recorder.run, recorder.turn))
    if not attempts:
        raise Conflict(
            "NO_ATTEMPT", f"Turn {recorder.turn} has no attempt yet. Send `request`, here or to `attempts` first."
        )
    return recorder.reopen(attempts[-1].context)


def _change_files(recorder: Recorder, files: ops.Files) -> None:
    assert isinstance(recorder.workspace, StoredTree)
    changes: dict[bytes, tuple[DataRef, bool] | None] = {}
    for path, spec in files.items():
        try:
            name = os.fsencode(path)
        except UnicodeEncodeError:
            raise Invalid("INVALID_REQUEST", f"The path {path!r} is not valid Unicode.") from None
        if spec is None:
            changes[name] = None
            continue
        ref, inline = ops.decode_file(spec, f"The file {path!r}")
        for blob in inline:
            recorder.outbox.add(blob)
        changes[name] = ref, isinstance(spec, ops.FileSpec) and spec.executable
    recorder.workspace.edit(recorder.backend, recorder.outbox, changes)
