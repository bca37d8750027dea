"""Everything that moves a run: its start, each attempt, failure and step, its end, and a resume.

Each is one transaction, and each may be repeated when its reply was lost.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from django.utils import timezone

from cas import limits
from cas.blobs import Blob
from cas.db import sql
from cas.errors import Conflict, Invalid
from cas.models import Project
from cas.objects import Write
from cas.references import Ref, StateRef, ref_from_line
from versioning import records, refnames, refs
from versioning.admission import writing
from versioning.models import Run, Turn
from versioning.payloads.reader import PayloadReader
from versioning.records import kinds
from versioning.records.jsontext import printable
from versioning.runs import queries, step_checks, summaries
from versioning.runs.record_cache import CachedRecords
from versioning.runs.turn_reader import PastAttempt, PastTurn

# Every turn runs these, `sql.insert` and the statements of `refs`. Through the ORM, a turn takes a quarter longer.
_GET_RUN = "SELECT id, name, agent, status, epoch, turns, head FROM versioning_run WHERE project_id = %s AND name = %s"
_ADVANCE = """
UPDATE versioning_run SET head = %s, turns = turns + 1, updated_at = %s, input_tokens = input_tokens + %s,
output_tokens = output_tokens + %s, model = CASE model WHEN '' THEN %s ELSE model END WHERE id = %s
"""


class _RunRow(NamedTuple):
    """The columns of a `Run` that a commit checks."""

    pk: int
    name: str
    agent: str
    status: str
    epoch: int
    turns: int
    head: Ref | None


def start_run(
    project: Project,
    blobs: Iterable[Blob],
    *,
    start: StateRef,
    session: str,
    parent: str | None,
    forked_from: str | None,
) -> Run:
    with writing(project, blobs) as write:
        return open_run(write, start=start, session=session, parent=parent, forked_from=forked_from)


def open_run(
    write: Write, *, start: StateRef, session: str = "", parent: str | None = None, forked_from: str | None = None
) -> Run:
    """Open the run that `start` describes. A fork's initial state follows a turn of `forked_from`."""
    project = write.project
    revision, state = step_checks.check_start(write, records.read_kind(write, start, kinds.TrajectoryStart))
    name = check_run_name(revision.trajectory_id)
    if existing := queries.runs_of(project).filter(name=name).first():
        if existing.start != start:
            raise Conflict("RUN_EXISTS", f"This project already has a run {name!r}. Resume it, or choose another id.")
        return existing
    if summaries.label(revision.agent_id) != revision.agent_id:
        raise Invalid("INVALID_NAME", f"An agent's name is one line of at most {limits.NAME_CHARACTERS} characters.")
    origin = queries.get_run(project, forked_from) if forked_from else None
    forked_step = queries.get_turn(origin, state.turn - 1).step if origin and state.turn else None
    if state.predecessor != forked_step or (state.turn and not origin):
        raise Invalid("INVALID_STEP", "A run starts at turn 0 with no predecessor, or as a fork of its origin's turn.")
    behavior = records.read_kind(write, revision.manifest, kinds.AgentManifest).behavior
    refs.move_if_equals(write, refnames.run_start(name), None, start)
    now = timezone.now()
    return Run.objects.create(
        project=project,
        name=name,
        agent=revision.agent_id,
        model=summaries.model_name(PayloadReader(write).load(behavior)),
        session=session,
        start=start,
        head=state.predecessor,
        turns=state.turn,
        first_turn=state.turn,
        forked_from=origin,
        parent=queries.get_run(project, parent) if parent else None,
        started_at=now,
        updated_at=now,
    )


def check_run_name(name: str) -> str:
    if not re.fullmatch(r"[^\x00-\x20/\\]+", name) or len(name) > limits.NAME_CHARACTERS or name in (".", ".."):
        raise Invalid(
            "INVALID_NAME", f"A run's id has 1 to {limits.NAME_CHARACTERS} characters, without spaces or slashes."
        )
    return name


def commit_attempt(project: Project, blobs: Iterable[Blob], *, run: str, epoch: int, context: StateRef) -> None:
    """Root a model's input before the model is called."""
    with writing(project, blobs) as write:
        attempt = PastAttempt(CachedRecords(write), context, [])
        step_checks.check_context(attempt.source, attempt.context, attempt.before.record)
        _check_follows_head(_get_row(write, run), epoch, attempt.before.record)
        refs.move(write, refnames.attempts(run, attempt.context.turn), context)


def commit_failure(project: Project, blobs: Iterable[Blob], *, run: str, epoch: int, failure: StateRef) -> None:
    """Root the record of a failed attempt. The head stays where it is."""
    with writing(project, blobs) as write:
        attempt = PastAttempt(write, records.read_kind(write, failure, kinds.TurnFailure).context, [])
        _check_follows_head(_get_row(write, run), epoch, attempt.before.record)
        refs.move(write, refnames.failures(run, attempt.before.record.turn), failure)


def commit_step(project: Project, blobs: Iterable[Blob], *, run: str, epoch: int, step: StateRef) -> None:
    with writing(project, blobs) as write:
        add_step(write, run=run, epoch=epoch, step=step)


def add_step(write: Write, *, run: str, epoch: int, step: StateRef) -> None:
    past, current = PastTurn(CachedRecords(write), step), _get_row(write, run)
    turn = past.step.turn
    if turn < current.turns and Turn.objects.filter(run=current.pk, turn=turn, step=step).exists():
        return  # This commit has been made already, and its reply was lost.
    step_checks.check_step(past)
    _check_follows_head(current, epoch, past.before.record)
    refs.record_move(write, refnames.run_head(run), step)  # We hold the project's lock, so the head cannot have moved.
    row = summaries.summarise(past, current.pk)
    sql.insert(row)
    model, now = summaries.model_name(past.model_result), sql.timestamp(timezone.now())
    sql.query(_ADVANCE, step.to_line(), now, row.input_tokens, row.output_tokens, model, current.pk)


def finish_run(project: Project, *, run: str, epoch: int, status: str, error: str = "") -> Run:
    with writing(project) as write:
        current = _get_row(write, run)
        if (current.status, current.epoch) != (status, epoch):
            _check_runner(current, epoch)
            Run.objects.filter(pk=current.pk).update(status=status, error=printable(error), updated_at=timezone.now())
        return queries.get_run(project, run)


def resume_run(project: Project, *, run: str, turns: int | None = None) -> Run:
    """Take a run over. With `turns`, only if it has not moved since the caller looked."""
    with writing(project) as write:
        current = _get_row(write, run)
        if turns not in (None, current.turns):
            raise _stale_head(current)
        Run.objects.filter(pk=current.pk).update(
            epoch=current.epoch + 1, status=Run.Status.RUNNING, error="", updated_at=timezone.now()
        )
        return queries.get_run(project, run)


def _get_row(write: Write, name: str) -> _RunRow:
    if not (rows := sql.query(_GET_RUN, write.project.pk, name)):
        raise queries.no_run(name)
    [(*fields, head)] = rows
    return _RunRow._make([*fields, ref_from_line(head) if head else None])


def _check_runner(current: _RunRow, epoch: int) -> None:
    if epoch != current.epoch:
        message = f"Run {current.name} was resumed by another runner: its epoch is {current.epoch}, not {epoch}."
        raise Conflict("STALE_RUNNER", message, epoch=current.epoch)
    if current.status != Run.Status.RUNNING:
        raise Conflict("RUN_FINISHED", f"Run {current.name} has {current.status}. Resume it to add turns.")


def _check_follows_head(current: _RunRow, epoch: int, before: kinds.AgentStateSnapshot) -> None:
    if (before.trajectory_id, before.agent_id) != (current.name, current.agent):
        raise Invalid("INVALID_STEP", f"These records are not of run {current.name} and agent {current.agent}.")
    _check_runner(current, epoch)
    if (before.turn, before.predecessor) != (current.turns, current.head):
        raise _stale_head(current)


def _stale_head(current: _RunRow) -> Conflict:
    message = f"Run {current.name} has moved: its next turn is {current.turns}, and must follow its head."
    head = current.head.to_json() if current.head else None
    return Conflict("STALE_HEAD", message, turns=current.turns, current=head)
