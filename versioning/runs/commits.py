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

_ADVANCE = """
UPDATE versioning_run SET head = %s, turns = turns + 1, updated_at = %s, input_tokens = input_tokens + %s,
output_tokens = output_tokens + %s, model = CASE model WHEN '' THEN %s ELSE model END WHERE id = %s
"""


class _Position(NamedTuple):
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
    left = queries.get_turn(origin, state.turn - 1).step if origin and state.turn else None
    if state.predecessor != left or (state.turn and not origin):
        raise Invalid("INVALID_STEP", "A run starts at turn 0 with no predecessor, or as a fork of its origin's turn.")
    behavior = records.read_kind(write, revision.manifest, kinds.AgentManifest).behavior
    refs.move_if_equals(write, refnames.run_start(name), None, start)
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
        started_at=(now := timezone.now()),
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
        _check_next(_position(write, run), epoch, attempt.before.record)
        refs.move(write, refnames.attempts(run, attempt.context.turn), context)


def commit_failure(project: Project, blobs: Iterable[Blob], *, run: str, epoch: int, failure: StateRef) -> None:
    """Root what an attempt had come to when it failed. The head stays where it is."""
    with writing(project, blobs) as write:
        attempt = PastAttempt(write, records.read_kind(write, failure, kinds.TurnFailure).context, [])
        _check_next(_position(write, run), epoch, attempt.before.record)
        refs.move(write, refnames.failures(run, attempt.before.record.turn), failure)


def commit_step(project: Project, blobs: Iterable[Blob], *, run: str, epoch: int, step: StateRef) -> None:
    with writing(project, blobs) as write:
        add_step(write, run=run, epoch=epoch, step=step)


def add_step(write: Write, *, run: str, epoch: int, step: StateRef) -> None:
    past, position = PastTurn(CachedRecords(write), step), _position(write, run)
    if (
        past.step.turn < position.turns
        and Turn.objects.filter(run=position.pk, turn=past.step.turn, step=step).exists()
    ):
        return
    step_checks.check_step(past)
    _check_next(position, epoch, past.before.record)  # The compare of the compare-and-swap, under the project's lock.
    refs.record_move(write, refnames.run_head(run), step)
    row = summaries.summarise(past, position.pk)
    sql.insert(row)
    model, now = summaries.model_name(past.model_result), sql.timestamp(timezone.now())
    sql.query(_ADVANCE, step.to_line(), now, row.input_tokens, row.output_tokens, model, position.pk)


def finish_run(project: Project, *, run: str, epoch: int, status: str, error: str = "") -> Run:
    with writing(project) as write:
        position = _position(write, run)
        if (position.status, position.epoch) != (status, epoch):
            _check_runner(position, epoch)
            Run.objects.filter(pk=position.pk).update(status=status, error=printable(error), updated_at=timezone.now())
        return queries.get_run(project, run)


def resume_run(project: Project, *, run: str, turns: int | None = None) -> Run:
    """Take a run over. With `turns`, only if it has not moved since the caller looked."""
    with writing(project) as write:
        position = _position(write, run)
        if turns not in (None, position.turns):
            raise _stale_head(position)
        Run.objects.filter(pk=position.pk).update(
            epoch=position.epoch + 1, status=Run.Status.RUNNING, error="", updated_at=timezone.now()
        )
        return queries.get_run(project, run)


def _position(write: Write, name: str) -> _Position:
    columns = "id, name, agent, status, epoch, turns, head"
    for *fields, head in sql.query(
        f"SELECT {columns} FROM versioning_run WHERE project_id = %s AND name = %s", write.project.pk, name
    ):
        return _Position._make([*fields, head and ref_from_line(head)])
    raise queries.no_run(name)


def _check_runner(position: _Position, epoch: int) -> None:
    if epoch != position.epoch:
        message = f"Run {position.name} was resumed by another runner: its epoch is {position.epoch}, not {epoch}."
        raise Conflict("STALE_RUNNER", message, epoch=position.epoch)
    if position.status != Run.Status.RUNNING:
        raise Conflict("RUN_FINISHED", f"Run {position.name} has {position.status}. Resume it to add turns.")


def _check_next(position: _Position, epoch: int, before: kinds.AgentStateSnapshot) -> None:
    if (before.trajectory_id, before.agent_id) != (position.name, position.agent):
        raise Invalid("INVALID_STEP", f"These records are not of run {position.name} and agent {position.agent}.")
    _check_runner(position, epoch)
    if (before.turn, before.predecessor) != (position.turns, position.head):
        raise _stale_head(position)


def _stale_head(position: _Position) -> Conflict:
    message = f"Run {position.name} has moved: its next turn is {position.turns}, and must follow its head."
    return Conflict("STALE_HEAD", message, turns=position.turns, current=position.head and position.head.to_json())
