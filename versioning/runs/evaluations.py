"""Named scores on runs and turns. Each is a record, rooted by the row that indexes it."""

import math
import secrets
from collections.abc import Iterable
from typing import Annotated

import msgspec
from django.db.models import OuterRef, QuerySet, Subquery
from django.utils import timezone

from cas import limits
from cas.errors import Conflict, Invalid
from cas.models import Project
from cas.objects import ProjectObjects, Write
from cas.references import StateRef
from versioning import records
from versioning.admission import writing
from versioning.models import Evaluation, Run
from versioning.records import kinds
from versioning.records.jsontext import printable
from versioning.runs import queries, summaries, targets

_KEY = r"^[!-~]{1,200}$(?!\n)"
_Label = Annotated[str, msgspec.Meta(min_length=1, max_length=limits.NAME_CHARACTERS)]


class EvaluationRecord(kinds.Value):
    trajectory_id: kinds.Identifier
    turn: kinds.Count | None
    # What was judged: the turn's step, or for a whole run its latest step or start at the time.
    subject: StateRef
    name: _Label
    score: float
    evaluator: _Label
    rationale: str
    key: Annotated[str, msgspec.Meta(pattern=_KEY)]
    created_at: str


def evaluate(
    project: Project,
    run: str,
    *,
    name: str,
    score: float,
    evaluator: str,
    rationale: str = "",
    turn: int | None = None,
    key: str | None = None,
) -> Evaluation:
    """Add a score. Nothing is added if `key` was used before, or if it repeats the evaluator's latest score."""
    if not math.isfinite(score):
        raise Invalid("INVALID_SCORE", f"A score is a finite number, not {score}.")
    judged = queries.get_run(project, run)
    subject = targets.latest(judged).ref
    if turn is not None:
        row = queries.get_turn(judged, turn)
        subject, turn = row.step, row.turn
    assert isinstance(subject, StateRef)
    key, now = key or secrets.token_hex(16), timezone.now().isoformat()
    record = records.encode_kind(EvaluationRecord(run, turn, subject, name, score, evaluator, rationale, key, now))
    if earlier := _earlier_equal(judged, record):
        return earlier
    with writing(project, [record]) as write:
        judged = queries.get_run(project, run)  # Again, since it may have been deleted before we had the lock.
        return _earlier_equal(judged, record) or _add(write, judged, record)


def install(write: Write, run: Run, exported: Iterable[records.Record]) -> int:
    """Root and index the exported records of a run's evaluations. Returns how many were new to it."""
    added = 0
    for record in exported:
        value = record.as_kind(EvaluationRecord)
        if value.trajectory_id != run.name or (value.turn is not None and value.turn >= run.turns):
            raise Invalid("INVALID_RECORD", f"Evaluation {record.ref.digest} is not of run {run.name} or its turns.")
        if not run.evaluations.filter(key=value.key).exists():
            _add(write, run, record, is_imported=True)
            added += 1
    return added


def evaluations_of(project: Project) -> QuerySet[Evaluation]:
    return Evaluation.objects.filter(project=project).select_related("run")


def run_score(name: str) -> Subquery:
    """To annotate runs with their latest score of that name, or null."""
    latest = Evaluation.objects.filter(run=OuterRef("pk"), name=name, is_latest=True, turn=None)
    return Subquery(latest.values("score"))


def _earlier_equal(run: Run, record: records.Record) -> Evaluation | None:
    """The evaluation that `record` repeats, if any."""
    new = record.as_kind(EvaluationRecord)
    verdict = (new.turn, new.name, new.score, new.evaluator, new.rationale)
    if found := run.evaluations.filter(key=new.key).first():
        if (found.turn, found.name, found.score, found.evaluator, found.rationale) != verdict:
            raise Conflict("EVALUATION_CONFLICT", f"The key {new.key!r} was used for another evaluation of this run.")
        return found
    last = run.evaluations.filter(turn=new.turn, name=new.name, evaluator=new.evaluator).order_by("id").last()
    if last and (last.score, last.rationale) == (new.score, new.rationale):
        old = records.read_kind(ProjectObjects(run.project), last.record, EvaluationRecord)
        return last if old.subject == new.subject else None
    return None


def _add(write: Write, run: Run, record: records.Record, *, is_imported: bool = False) -> Evaluation:
    value = record.as_kind(EvaluationRecord)
    name, created_at = printable(value.name)[: limits.NAME_CHARACTERS], summaries.moment(value.created_at)
    if created_at is None:
        raise Invalid("INVALID_RECORD", f"Evaluation {record.ref.digest} has no valid time.")
    latest = run.evaluations.filter(turn=value.turn, name=name, is_latest=True)
    # An import may bring a score that is older than one given here.
    is_superseded = is_imported and latest.filter(created_at__gt=created_at).exists()
    if not is_superseded:
        latest.update(is_latest=False)
    return Evaluation.objects.create(
        project=write.project,
        run=run,
        turn=value.turn,
        name=name,
        score=value.score,
        evaluator=printable(value.evaluator)[: limits.NAME_CHARACTERS],
        rationale=printable(value.rationale),
        is_latest=not is_superseded,
        key=value.key,
        record=record.ref,
        holding_id=write.holding_id(record.ref),
        created_at=created_at,
    )
