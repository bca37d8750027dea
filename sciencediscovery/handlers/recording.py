"""Recording with plain JSON: each request runs the SDK's recorder here, from the run's head."""

import os

import msgspec

from cas.blobs import blob_of
from cas.errors import Conflict, Invalid
from cas.references import BYTES, DataRef, digest_of
from sciencediscovery.handlers import Caller, handles
from sciencediscovery.operations import recording as ops
from sciencediscovery.operations import runs as run_ops
from sciencediscovery.sdk.attempt import Attempt, normal_call
from sciencediscovery.sdk.recorder import Recorder
from sciencediscovery.sdk.states import Child
from sciencediscovery.sdk.workspaces import StoredTree
from versioning import jsontext, kinds, records
from versioning.payloads.masking import Masker

# The server cannot see the code of a runner that speaks plain JSON.
_UNKNOWN_HARNESS = kinds.HarnessBuild(digest_of(b""), "plain JSON")


@handles
def start_run(op: ops.StartRun, caller: Caller) -> run_ops.RunInfo:
    recorder = _recorder(caller)
    recorder.belongings.state = op.state
    _change_files(recorder, op.files)
    return recorder.start(
        agent=op.agent, run=op.id, behavior=op.behavior, harness=_UNKNOWN_HARNESS, session=op.session, parent=op.parent
    )


@handles
def fork_run(op: ops.ForkRun, caller: Caller) -> run_ops.RunInfo:
    recorder, origin = _recorder(caller), caller.call(run_ops.GetRun(op.run))
    recorder.load(origin, caller.call(run_ops.GetTurnSummary(op.run, op.turn)).step)
    return recorder.fork(origin, run=op.id, behavior=op.behavior, harness=_UNKNOWN_HARNESS)


@handles
def begin_turn(op: ops.BeginTurn, caller: Caller) -> ops.Attempted:
    recorder = _at_head(caller, op.run, op.epoch, op.turn)
    _change_files(recorder, op.files)
    return ops.Attempted(recorder.turn, recorder.begin(op.request).ref)


@handles
def fail_turn(op: ops.FailTurn, caller: Caller) -> None:
    recorder = _at_head(caller, op.run, op.epoch, None)
    recorder.fail(_latest_attempt(recorder), {"type": "Error", "message": op.error})


@handles
def record_turn(op: ops.RecordTurn, caller: Caller) -> run_ops.TurnInfo:
    key = None if op.turn is None else digest_of(jsontext.dump(msgspec.to_builtins(op)))
    try:
        recorder = _at_head(caller, op.run, op.epoch, op.turn)
        attempt = _latest_attempt(recorder) if op.request is None else recorder.begin(op.request)
        attempt.set_reply(op.reply)
        for result in op.tool_results:
            attempt.add_result(normal_call(result.call), result.content, is_error=result.is_error)
        for child in (caller.call(run_ops.GetRun(name)) for name in op.children):
            recorder.link(attempt, Child(child.id, child.agent, child.status, child.head))
        if op.state is not None:
            recorder.belongings.state = op.state
        _change_files(recorder, op.files)
        recorder.commit(attempt, retry_key=key)
    except Conflict as conflict:
        if op.turn is None or conflict.code != "STALE_HEAD" or op.turn >= conflict.facts["turns"]:
            raise
        recorded = caller.call(run_ops.GetTurnSummary(op.run, op.turn))
        if records.read_kind(caller, recorded.step, kinds.TrajectoryStep).retry_key != key:
            raise
        return recorded
    return caller.call(run_ops.GetTurnSummary(op.run, recorder.turn - 1))


def _recorder(caller: Caller) -> Recorder:
    return Recorder(caller, Masker({"SCIENCEDISCOVERY_TOKEN": caller.token}, environment=False))


def _at_head(caller: Caller, run: str, epoch: int, turn: int | None) -> Recorder:
    recorder, info = _recorder(caller), caller.call(run_ops.GetRun(run))
    if turn not in (None, info.next_turn):
        raise Conflict(
            "STALE_HEAD", f"The next turn of run {run} is {info.next_turn}, not {turn}.", turns=info.next_turn
        )
    recorder.load(info)
    recorder.epoch, recorder.attempts = epoch, len(caller.call(run_ops.ListAttempts(run, info.next_turn)))
    return recorder


def _latest_attempt(recorder: Recorder) -> Attempt:
    attempts = recorder.backend.call(run_ops.ListAttempts(recorder.run, recorder.turn))
    if not attempts:
        raise Conflict(
            "NO_ATTEMPT", f"Turn {recorder.turn} has no attempt yet. Send `request`, here or to `attempts` first."
        )
    return recorder.reopen(attempts[-1].context)


def _change_files(recorder: Recorder, files: ops.Files) -> None:
    assert isinstance(recorder.workspace, StoredTree)
    try:
        changes = {
            os.fsencode(path): None if spec is None else _file(recorder, path, spec) for path, spec in files.items()
        }
    except UnicodeEncodeError as error:
        raise Invalid(
            "INVALID_REQUEST",
            f"A file's path or text is not valid Unicode: {error.reason}. Send such content as base64.",
        ) from None
    recorder.workspace.edit(recorder.backend, recorder.outbox, changes)


def _file(recorder: Recorder, path: str, spec: str | ops.FileSpec) -> tuple[DataRef, bool]:
    spec = ops.FileSpec(text=spec) if isinstance(spec, str) else spec
    if sum(form is not None for form in (spec.text, spec.base64, spec.ref)) != 1:
        raise Invalid("INVALID_REQUEST", f"The file {path!r} needs exactly one of `text`, `base64` and `ref`.")
    if spec.ref:
        return DataRef(spec.ref.digest, spec.ref.size, BYTES), spec.executable
    recorder.outbox.add(blob := blob_of(spec.base64 or (spec.text or "").encode(), "data"))
    return DataRef(blob.ref.digest, blob.ref.size, BYTES), spec.executable
