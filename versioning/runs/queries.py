"""Finding runs and their turns."""

from django.db.models import Q, QuerySet

from cas.errors import NotFound
from cas.models import Project
from cas.objects import ProjectObjects
from cas.references import StateRef
from versioning import records, refnames, refs
from versioning.models import Run, Turn
from versioning.records import kinds


def runs_of(project: Project) -> QuerySet[Run]:
    return Run.objects.filter(project=project).select_related("forked_from", "parent")


def get_run(project: Project, name: str) -> Run:
    if run := runs_of(project).filter(name=name).first():
        return run
    raise no_run(name)


def no_run(name: str) -> NotFound:
    return NotFound("RUN_NOT_FOUND", f"This project has no run {name!r}.")


def turns_of(run: Run) -> QuerySet[Turn]:
    """The run's turns in order. A fork's begin with those of the runs that it came from."""
    spans, end = Q(run=run), run.first_turn
    while end and run.forked_from:
        run = run.forked_from
        spans |= Q(run=run, turn__lt=end)
        end = min(end, run.first_turn)
    return Turn.objects.filter(spans).order_by("turn")


def lowest_turn(run: Run) -> int:
    """Usually 0. It is 1 for a run of one of the original system's executors that count from 1, and for its forks."""
    while run.first_turn and run.forked_from:
        run = run.forked_from
    if run.first_turn > 0 and not run.own_turns.filter(turn=0).exists():
        return 1
    return 0


def count_turns(run: Run) -> int:
    """How many turns the run has. `run.turns` is the next turn's number, which is one more if there is no turn 0."""
    return run.turns - lowest_turn(run)


def get_turn(run: Run, turn: int) -> Turn:
    """A negative `turn` counts from the end."""
    if -run.turns <= turn < run.turns and (found := turns_of(run).filter(turn=turn % run.turns).first()):
        return found
    extent = f"turns {lowest_turn(run)} to {run.turns - 1}" if run.turns else "no turns"
    raise NotFound("TURN_NOT_FOUND", f"Run {run.name} has {extent}, so no turn {turn}.")


def attempts_of(run: Run, turn: int) -> list[tuple[StateRef, StateRef | None]]:
    """The context of each attempt at a turn, oldest first, with its `TurnFailure` if it has one."""
    owner = get_turn(run, turn).run if 0 <= turn < run.first_turn else run
    contexts = _targets(run.project, refnames.attempts(owner.name, turn))
    failed = _targets(run.project, refnames.failures(owner.name, turn))
    failures = {
        record.as_kind(kinds.TurnFailure).context: record.ref
        for record in records.read_many(ProjectObjects(run.project), failed)
    }
    return [(context, failures.get(context)) for context in contexts]


def _targets(project: Project, ref_name: str) -> list[StateRef]:
    return list(refs.history(project, ref_name).values_list("target", flat=True))
