"""Finding runs in the original system's steps. It chains all of an agent's runs together, under one head."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cas.errors import Conflict, Damaged, Invalid, NotFound, TooLarge
from cas.models import Project
from cas.objects import ProjectObjects
from cas.references import StateRef
from sciencediscovery.maintenance.adoption.original import OriginalStore
from sciencediscovery.maintenance.adoption.report import Adopted, Fault
from versioning import records, refnames, refs
from versioning.admission import writing
from versioning.conversations import dialects
from versioning.models import RefEntry, Run
from versioning.records import kinds
from versioning.runs import commits, queries, rebuilding, summaries


def index_runs(project: Project, original: OriginalStore, report: Adopted, progress: Callable[[str], None]) -> None:
    source = ProjectObjects(project)
    steps: dict[str, list[StateRef]] = defaultdict(list)
    parents: dict[str, str] = {}
    heads = RefEntry.objects.filter(refs.named_under("agents/"), project=project, name__endswith="/head")
    for target in heads.order_by("id").values_list("target", flat=True).iterator():
        with _reporting_faults(report, target.digest):
            step = records.read_kind(source, target, kinds.TrajectoryStep)
            steps[step.trajectory_id].append(target)
            for child in records.read_many(source, step.child_trajectories):
                parents.setdefault(child.as_kind(kinds.TrajectoryStep).trajectory_id, step.trajectory_id)

    for name, start in original.starts():
        progress(f"Indexing runs: {len(report.runs):,}")
        with _reporting_faults(report, start.digest):
            if refs.current(project, name) == start:  # Otherwise a user has deleted the run.
                chain = rebuilding.StepChain.open(source, start)
                _index(project, original, chain, steps[chain.initial.trajectory_id], report)

    with writing(project):
        for name, parent in parents.items():
            if name != parent and (found := queries.runs_of(project).filter(name=parent).first()):
                queries.runs_of(project).filter(name=name, parent=None).update(parent=found)


def _index(
    project: Project, original: OriginalStore, chain: rebuilding.StepChain, steps: list[StateRef], report: Adopted
) -> None:
    source, name = ProjectObjects(project), commits.check_run_name(chain.initial.trajectory_id)
    run = queries.runs_of(project).filter(name=name).first()
    if run and run.start != chain.start:
        raise Conflict("RUN_CONFLICT", f"This project has another run with the id {name!r}.")
    known = set(rebuilding.own_steps(run)) if run else set()
    for step in steps:
        if step not in known:
            with _reporting_faults(report, step.digest):
                chain.add(source, step)
    if run and not chain.rows:
        return
    updated_at = original.written_at(steps[-1] if steps else chain.start)
    with writing(project):
        if run and run.own_turns.filter(turn__in=[row.turn for row in chain.rows]).exists():
            raise Conflict("RUN_CONFLICT", f"Run {name} has two steps for one turn.")
        if run is None:
            started_at = original.written_at(chain.start)
            run = rebuilding.create_run(
                project, chain, session=_session(chain), started_at=started_at, updated_at=updated_at
            )
        rebuilding.advance(run, chain.rows)
        if refs.current(project, refnames.run_head(name)):  # We have added turns to it, so keep its status.
            return
        # The original system keeps a run's outcome elsewhere. Our only sign of a failure is an attempt without a step.
        is_cut_short = bool(refs.current(project, refnames.attempts(name, run.turns)))
        Run.objects.filter(pk=run.pk).update(
            status=Run.Status.FAILED if is_cut_short else Run.Status.COMPLETED,
            error=f"The original system began turn {run.turns} and never committed it." if is_cut_short else "",
            updated_at=updated_at,
        )
    report.runs.append(name)


def _session(chain: rebuilding.StepChain) -> str:
    session = dialects.mapping(dialects.mapping(chain.initial.authorities).get("session")).get("id")
    kind, _, rest = chain.initial.agent_id.partition(":")
    if not session and kind == "main":  # A session's main agent is named `main:SESSION`.
        session = rest
    return summaries.label(session)


@contextmanager
def _reporting_faults(report: Adopted, subject: str) -> Iterator[None]:
    try:
        yield
    except (Conflict, Damaged, Invalid, NotFound, TooLarge) as error:
        report.damaged.append(Fault(subject, error.code, f"Left out of the list of runs and turns: {error.message}"))
