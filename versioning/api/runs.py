"""Reading runs, and committing the records that a recorder has built."""

import msgspec

from cas.memory import Budget
from sciencediscovery.protocol import Page, from_row
from sciencediscovery.protocol import runs as ops
from sciencediscovery.web import paging
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.handlers import handles
from versioning import records
from versioning.models import Run, Turn
from versioning.payloads.reader import PayloadReader
from versioning.records import kinds
from versioning.runs import commits, queries
from versioning.runs.turn_reader import PastTurn


def run_info(run: Run) -> ops.RunInfo:
    parent, origin = (other.name if other else None for other in (run.parent, run.forked_from))
    return from_row(
        run,
        ops.RunInfo,
        id=run.name,
        turns=queries.count_turns(run),
        next_turn=run.turns,
        parent=parent,
        forked_from=origin,
    )


def turn_info(turn: Turn) -> ops.TurnInfo:
    return from_row(turn, ops.TurnInfo, tools=turn.tools.splitlines())


@handles
def list_runs(op: ops.ListRuns, caller: Caller) -> Page[ops.RunInfo]:
    wanted = {field: value for field in ("agent", "session", "status") if (value := getattr(op, field))}
    return paging.listed(op, queries.runs_of(caller.project).filter(**wanted), "-id", run_info)


@handles
def get_run(op: ops.GetRun, caller: Caller) -> ops.RunInfo:
    return run_info(queries.get_run(caller.project, op.run))


@handles
def list_turns(op: ops.ListTurns, caller: Caller) -> Page[ops.TurnInfo]:
    return paging.listed(op, queries.turns_of(queries.get_run(caller.project, op.run)), "turn", turn_info)


@handles
def get_turn_summary(op: ops.GetTurnSummary, caller: Caller) -> ops.TurnInfo:
    return turn_info(queries.get_turn(queries.get_run(caller.project, op.run), op.turn))


@handles
def get_turn(op: ops.GetTurn, caller: Caller) -> ops.TurnDetail:
    summary = caller.call(ops.GetTurnSummary(op.run, op.turn))
    past = PastTurn(caller, summary.step, PayloadReader(caller, Budget("This turn")))
    return ops.TurnDetail(
        **msgspec.structs.asdict(summary),
        model_input=past.model_input,
        model_result=past.model_result,
        tool_results=[ops.ToolReturn(result.call, result.content, result.is_error) for result in past.tool_results],
        state=past.state,
        authorities=past.after.authorities,
        fidelity=past.fidelity,
        transcript=past.transcript if op.transcript else msgspec.UNSET,
    )


@handles
def list_attempts(op: ops.ListAttempts, caller: Caller) -> list[ops.AttemptInfo]:
    found, errors = [], PayloadReader(caller, Budget("The errors of these attempts"))
    for context, failed in queries.attempts_of(queries.get_run(caller.project, op.run), op.turn):
        failure = records.read_kind(caller, failed, kinds.TurnFailure) if failed else None
        found.append(
            ops.AttemptInfo(context, failure.actions if failure else [], failure and errors.load(failure.error))
        )
    return found


@handles
def commit_start(op: ops.CommitStart, caller: Caller) -> ops.RunInfo:
    return run_info(
        commits.start_run(
            caller.project,
            caller.blobs,
            start=op.start,
            session=op.session or "",
            parent=op.parent,
            forked_from=op.forked_from,
        )
    )


@handles
def commit_attempt(op: ops.CommitAttempt, caller: Caller) -> None:
    commits.commit_attempt(caller.project, caller.blobs, run=op.run, epoch=op.epoch, context=op.context)


@handles
def commit_failure(op: ops.CommitFailure, caller: Caller) -> None:
    commits.commit_failure(caller.project, caller.blobs, run=op.run, epoch=op.epoch, failure=op.failure)


@handles
def commit_step(op: ops.CommitStep, caller: Caller) -> None:
    commits.commit_step(caller.project, caller.blobs, run=op.run, epoch=op.epoch, step=op.step)


@handles
def finish_run(op: ops.FinishRun, caller: Caller) -> ops.RunInfo:
    return run_info(commits.finish_run(caller.project, run=op.run, epoch=op.epoch, status=op.status, error=op.error))


@handles
def resume_run(op: ops.ResumeRun, caller: Caller) -> ops.RunInfo:
    return run_info(commits.resume_run(caller.project, run=op.run, turns=op.turns))
