"""The operations of recording with plain JSON."""

from collections.abc import Iterator
from contextlib import contextmanager

from sciencediscovery.access import seen_secrets
from sciencediscovery.protocol import recording as ops
from sciencediscovery.protocol import runs as run_ops
from sciencediscovery.recording import plain_json
from sciencediscovery.recording.recorder import Recorder
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.handlers import handles


@handles
def start_run(op: ops.StartRun, caller: Caller) -> run_ops.RunInfo:
    with _recorder(caller, op) as recorder:
        return plain_json.start_run(recorder, op)


@handles
def fork_run(op: ops.ForkRun, caller: Caller) -> run_ops.RunInfo:
    with _recorder(caller, op) as recorder:
        return plain_json.fork_run(recorder, op)


@handles
def begin_turn(op: ops.BeginTurn, caller: Caller) -> ops.Attempted:
    with _recorder(caller, op) as recorder:
        return plain_json.begin_turn(recorder, op)


@handles
def fail_turn(op: ops.FailTurn, caller: Caller) -> None:
    with _recorder(caller, op) as recorder:
        plain_json.fail_turn(recorder, op)


@handles
def record_turn(op: ops.RecordTurn, caller: Caller) -> run_ops.TurnInfo:
    with _recorder(caller, op) as recorder:
        return plain_json.record_turn(recorder, op)


@contextmanager
def _recorder(caller: Caller, sent: object) -> Iterator[Recorder]:
    """A recorder for one request. The keys that it finds in settings are recognised in the token's later requests."""
    masker = caller.masker(sent)
    yield Recorder(caller, masker)
    seen_secrets.remember(caller.token, masker.known.learned())
