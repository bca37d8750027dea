"""The store's part of an export and an import: listing the roots of runs, and creating runs from such a list."""

from collections.abc import Iterable
from dataclasses import dataclass

from django.db.models import F

from artifacts import portable
from cas.errors import Conflict, Invalid
from cas.models import Project
from cas.objects import ProjectObjects, Write, project_lock
from cas.references import StateRef
from sciencediscovery.exchange.oci import consistency
from sciencediscovery.protocol.exchange import Contents, Outcome, RunContents
from versioning import records, refnames, refs
from versioning.admission import writing
from versioning.cached_objects import CachedObjects
from versioning.models import RefEntry, Run, Turn
from versioning.runs import commits, evaluations, queries, rebuilding


def describe(project: Project, name: str) -> Contents:
    """The contents of a run, and then of all its descendants."""
    with project_lock(project):  # So that a runner cannot commit between our queries.
        family = [queries.get_run(project, name)]
        for run in family:  # The list grows as we go.
            family += [child for child in run.subagents.order_by("id") if child != family[0]]
        return Contents([_describe(run) for run in family])


def _describe(run: Run) -> RunContents:
    def targets_under(prefix: str) -> list[StateRef]:
        entries = RefEntry.objects.filter(refs.named_under(prefix), project=run.project_id)
        return list(entries.order_by("id").values_list("target", flat=True))

    return RunContents(
        id=run.name,
        start=run.start,
        steps=rebuilding.own_steps(run),
        attempts=targets_under(refnames.attempts(run.name, "")),
        failures=targets_under(refnames.failures(run.name, "")),
        evaluations=list(run.evaluations.order_by("id").values_list("record", flat=True)),
        catalog=portable.records_of_run(run),
        status=run.status,  # type: ignore[arg-type]
        error=run.error,
        session=run.session or None,
        parent=run.parent.name if run.parent else None,
        forked_from=run.forked_from.name if run.forked_from else None,
        input_tokens=run.input_tokens,
        output_tokens=run.output_tokens,
        started_at=run.started_at,
        updated_at=run.updated_at,
    )


def compare(project: Project, contents: Contents) -> dict[str, Outcome]:
    """What an import would do to each run."""
    return {entry.id: _outcome(entry, *_existing_run(project, entry)) for entry in contents.runs}


def install(project: Project, contents: Contents) -> dict[str, Outcome]:
    """Create or fast-forward all the runs in one transaction. The project must already hold their objects."""
    existing = {entry.id: _existing_run(project, entry) for entry in contents.runs}
    known = {name: consistency.KnownRun(steps, run.turns) for name, (run, steps) in existing.items() if run}
    attempts = consistency.check(ProjectObjects(project), contents, known)
    plans = [_plan(project, entry, *existing[entry.id], attempts[entry.id]) for entry in contents.runs]
    scores = _read_once(project, (ref for entry in contents.runs for ref in entry.evaluations))
    catalog = _read_once(project, (ref for entry in contents.runs for ref in entry.catalog))
    with writing(project) as write:
        outcomes = {plan.entry.id: _install(write, plan) for plan in plans}
        for entry in contents.runs:
            run = queries.get_run(project, entry.id)
            evaluations.install(write, run, [scores[ref] for ref in dict.fromkeys(entry.evaluations)])
            if outcomes[entry.id] != "unchanged":
                rebuilding.link_forks(run)
            _link_parent(project, run, entry.parent)
        # For all runs at once, because a run's artifacts may have its subagents' artifacts as inputs.
        portable.install(write, catalog.values())
        return outcomes


def _read_once(project: Project, listed: Iterable[StateRef]) -> dict[StateRef, records.Record]:
    return {record.ref: record for record in records.read_many(ProjectObjects(project), list(dict.fromkeys(listed)))}


@dataclass
class _Plan:
    """The rows for one run. Reading its records takes long, so they are prepared before the transaction."""

    entry: RunContents
    known_steps: int  # How many steps the project's run had at the time.
    chain: rebuilding.StepChain  # Has a row for each of the entry's later steps.
    inherited: list[Turn]  # For a new fork whose origin is absent, the turns that it began with.
    attempts: list[consistency.AttemptRoot]


def _plan(
    project: Project, entry: RunContents, run: Run | None, known_steps: int, attempts: list[consistency.AttemptRoot]
) -> _Plan:
    source = ProjectObjects(project)
    chain = rebuilding.StepChain.open(source, entry.start)
    commits.check_run_name(entry.id)
    for step in entry.steps[known_steps:]:
        chain.add(CachedObjects(project), step)
    if run and chain.rows and chain.rows[0].turn < run.turns:
        raise Invalid("INVALID_STEP", f"Run {entry.id} has two steps for turn {chain.rows[0].turn}.")
    inherited = [] if run or _origin(project, entry, chain) else list(chain.inherited(source))
    return _Plan(entry, known_steps, chain, inherited, attempts)


def _existing_run(project: Project, entry: RunContents) -> tuple[Run | None, int]:
    """The project's run with the entry's id, if any, and the number of its own steps.

    Raises `RUN_CONFLICT` unless both have the same start, and the steps of one are the first steps of the other.
    """
    if not (run := _find_run(project, entry.id)):
        return None, 0
    advice = "Import it into another project, or delete the run here first."
    if run.start != entry.start:
        raise Conflict("RUN_CONFLICT", f"This project has another run with the id {entry.id}. {advice}", run=entry.id)
    steps = rebuilding.own_steps(run)
    for turn, (ours, theirs) in enumerate(zip(steps, entry.steps, strict=False), run.first_turn):
        if ours != theirs:
            message = f"Run {entry.id} went another way here, from turn {turn}. {advice}"
            raise Conflict("RUN_CONFLICT", message, run=entry.id, turn=turn)
    return run, len(steps)


def _find_run(project: Project, name: str | None) -> Run | None:
    return Run.objects.filter(project=project, name=name).first() if name else None


def _outcome(entry: RunContents, run: Run | None, known_steps: int) -> Outcome:
    if not run:
        return "created"
    return "fast-forwarded" if len(entry.steps) > known_steps else "unchanged"


def _origin(project: Project, entry: RunContents, chain: rebuilding.StepChain) -> Run | None:
    """The run that the entry was forked from, if the project has it and it has the step at which the fork began."""
    origin = _find_run(project, entry.forked_from)
    fork_point = {"turn": chain.initial.turn - 1, "step": chain.initial.predecessor}
    return origin if origin and queries.turns_of(origin).filter(**fork_point).exists() else None


def _install(write: Write, plan: _Plan) -> Outcome:
    entry, project = plan.entry, write.project
    run, known_steps = _existing_run(project, entry)  # Again, because it may have changed before we got the lock.
    if known_steps < plan.known_steps:
        raise Conflict("RUN_CONFLICT", f"Run {entry.id} was deleted during the import. Import it again.", run=entry.id)
    outcome = _outcome(entry, run, known_steps)
    committed_turns = run.turns if run else 0
    run = run or _create(write, plan)
    for turn, ref_name, target in plan.attempts:
        if turn < committed_turns:
            continue
        if outcome == "created" or not refs.history(project, ref_name).filter(target=target).exists():
            refs.move(write, ref_name, target)
    rows = plan.chain.rows[known_steps - plan.known_steps :]
    for row in rows:
        refs.record_move(write, refnames.run_head(entry.id), row.step)
    rebuilding.advance(run, rows)

    # A run may be exported after its last turn, and again once it has ended. The second export has no new steps, but
    # we take its status, unless someone has resumed the run here.
    is_left_running = run.status == "running" and run.epoch == 0
    has_ended_since = is_left_running and known_steps == len(entry.steps) and entry.updated_at > run.updated_at
    if outcome != "unchanged" or has_ended_since:
        # Raising the epoch shuts out any runner that has the run here, as a resume would.
        epoch_increase = 1 if outcome == "fast-forwarded" else 0
        Run.objects.filter(pk=run.pk).update(
            status=entry.status,
            error=entry.error,
            input_tokens=entry.input_tokens,
            output_tokens=entry.output_tokens,
            updated_at=entry.updated_at,
            model=run.model or plan.chain.model,
            epoch=F("epoch") + epoch_increase,
        )
    return outcome


def _create(write: Write, plan: _Plan) -> Run:
    entry, chain, project = plan.entry, plan.chain, write.project
    origin = _origin(project, entry, chain)
    refs.move(write, refnames.run_start(entry.id), entry.start)
    inherited = []
    if not origin:
        # The plan has none if the origin was still here when the plan was made.
        inherited = plan.inherited or list(chain.inherited(write))
    return rebuilding.create_run(
        project,
        chain,
        inherited,
        forked_from=origin,
        session=entry.session or "",
        started_at=entry.started_at,
        updated_at=entry.updated_at,
    )


def _link_parent(project: Project, run: Run, name: str | None) -> None:
    """Give a run without a parent the one that the export names. The run may have been imported before its parent."""
    if run.parent_id or not (parent := _find_run(project, name)):
        return
    ancestor: Run | None = parent
    while ancestor:
        if ancestor == run:
            return  # The run would become its own ancestor.
        ancestor = ancestor.parent
    Run.objects.filter(pk=run.pk).update(parent=parent)
