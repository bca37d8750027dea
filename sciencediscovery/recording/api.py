"""The operations of recording with plain JSON."""

from sciencediscovery.protocol import recording as ops
from sciencediscovery.protocol import runs as run_ops
from sciencediscovery.recording import plain_json
from sciencediscovery.recording.recorder import Recorder
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.handlers import handles


@handles
def start_run(op: ops.StartRun, caller: Caller) -> run_ops.RunInfo:
    return plain_json.start_run(_recorder(caller), op)


@handles
def fork_run(op: ops.ForkRun, caller: Caller) -> run_ops.RunInfo:
    return plain_json.fork_run(_recorder(caller), op)


@handles
def begin_turn(op: ops.BeginTurn, caller: Caller) -> ops.Attempted:
    return plain_json.begin_turn(_recorder(caller), op)


@handles
def fail_turn(op: ops.FailTurn, caller: Caller) -> None:
    plain_json.fail_turn(_recorder(caller), op)


@handles
def record_turn(op: ops.RecordTurn, caller: Caller) -> run_ops.TurnInfo:
    return plain_json.record_turn(_recorder(caller), op)


def _recorder(caller: Caller) -> Recorder:
    return Recorder(caller, caller.masker())
