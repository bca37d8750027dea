"""Everything that moves a run: its start, each attempt, failure and step, its end, and a resume.

Each is one transaction, and each may be repeated when its reply was lost. Records are read and checked before the
transaction, so that however large they are, no other writer waits for that.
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
from cas.objects import Staged, Write
from cas.references import Ref, StateRef, ref_from_line
from versioning import records, refnames, refs
from versioning.admission import staging, writing
from versioning.models import Run, Turn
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


class CheckedStart(NamedTuple):
    """What `open_run` needs to know of a start's records."""

    ref: StateRef
    state: kinds.AgentStateSnapshot
    model: str


class CheckedStep(NamedTuple):
    """What `add_step` needs to know of a step's records."""

    row: Turn
    before: kinds.AgentStateSnapshot
    model: str


def check_start(staged: Staged, start: StateRef) -> CheckedStart:
    source = CachedRecords(staged)
    state = step_checks.check_start(source, records.read_kind(source, start, kinds.TrajectoryStart))
    step_checks.check_tree(staged, state.workspace)
    behavior = records.read_kind(source, state.manifest, kinds.AgentManifest).behavior
    return CheckedStart(start, state, summaries.model_name(summaries.part_reader(staged).load(behavior)))


def check_step(staged: Staged, step: StateRef) -> CheckedStep:
    past = PastTurn(CachedRecords(staged), step, summaries.part_reader(staged))
    step_checks.check_step(past)
    return CheckedStep(summaries.summarise(past, staged), past.before.record, summaries.model_name(past.model_result))


def start_run(
    project: Project,
    blobs: Iterable[Blob],
    *,
    start: StateRef,
    session: str,
    parent: str | None,
    forked_from: str | None,
) -> Run:
    with staging(project, blobs) as staged:
        checked = check_start(staged, start)
        with staged.transaction() as write:
            return open_run(write, checked, session=session, parent=parent, forked_from=forked_from)


def open_run(
    write: Write, checked: CheckedStart, *, session: str = "", parent: str | None = None, forked_from: str | None = None
) -> Run:
    """Open the run that a start describes. A fork's initial state follows a turn of `forked_from`."""
    project, start, state = write.project, checked.ref, checked.state
    name = check_run_name(state.trajectory_id)
    if existing := queries.runs_of(project).filter(name=name).first():
        if existing.start != start:
            raise Conflict("RUN_EXISTS", f"This project already has a run {name!r}. Resume it, or choose another id.")
        return existing
    if summaries.label(state.agent_id) != state.agent_id:
        raise Invalid("INVALID_NAME", f"An agent's name is one line of at most {limits.NAME_CHARACTERS} characters.")
    origin = queries.get_run(project, forked_from) if forked_from else None
    forked_step = queries.get_turn(origin, state.turn - 1).step if origin and state.turn else None
    if state.predecessor != forked_step or (state.turn and not origin):
        raise Invalid("INVALID_STEP", "A run starts at turn 0 with no predecessor, or as a fork of its origin's turn.")
    refs.move_if_equals(write, refnames.run_start(name), None, start)
    now = timezone.now()
    return Run.objects.create(
        project=project,
        name=name,
        agent=state.agent_id,
        model=checked.model,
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
    with staging(project, blobs) as staged:
        attempt = PastAttempt(CachedRecords(staged), context, [])
        before = attempt.before.record
        step_checks.check_context(attempt.source, attempt.context, before)
        with staged.transaction() as write:
            _check_follows_head(_get_row(write, run), epoch, before)
            refs.move(write, refnames.attempts(run, before.turn), context)


def commit_failure(project: Project, blobs: Iterable[Blob], *, run: str, epoch: int, failure: StateRef) -> None:
    """Root the record of a failed attempt. The head stays where it is."""
    with staging(project, blobs) as staged:
        source = CachedRecords(staged)
        before = PastAttempt(source, records.read_kind(source, failure, kinds.TurnFailure).context, []).before.record
        with staged.transaction() as write:
            _check_follows_head(_get_row(write, run), epoch, before)
            refs.move(write, refnames.failures(run, before.turn), failure)


def commit_step(project: Project, blobs: Iterable[Blob], *, run: str, epoch: int, step: StateRef) -> None:
    with staging(project, blobs) as staged:
        checked = check_step(staged, step)
        with staged.transaction() as write:
            add_step(write, checked, run=run, epoch=epoch)


def add_step(write: Write, checked: CheckedStep, *, run: str, epoch: int) -> None:
    row, current = checked.row, _get_row(write, run)
    if row.turn < current.turns and Turn.objects.filter(run=current.pk, turn=row.turn, step=row.step).exists():
        return  # This commit has been made already, and its reply was lost.
    _check_follows_head(current, epoch, checked.before)
    # We hold the project's lock, so the head cannot have moved.
    refs.record_move(write, refnames.run_head(run), row.step)
    row.run_id = current.pk
    sql.insert(row)
    now = sql.timestamp(timezone.now())
    sql.query(_ADVANCE, row.step.to_line(), now, row.input_tokens, row.output_tokens, checked.model, current.pk)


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
