"""From a run's rows to a list of its roots, and back."""

from dataclasses import dataclass

from django.db.models import F

from artifacts import portable
from cas.errors import Conflict, Invalid
from cas.models import Project
from cas.objects import ProjectObjects, Write
from cas.references import StateRef
from sciencediscovery.exchange.oci import consistency
from sciencediscovery.protocol.exchange import Contents, Outcome, RunContents
from versioning import refnames, refs
from versioning.admission import writing
from versioning.cached_objects import CachedObjects
from versioning.models import RefEntry, Run, Turn
from versioning.runs import commits, evaluations, queries, rebuilding


def describe(project: Project, name: str) -> Contents:
    with writing(project):  # So that a run which is being recorded stands still.
        family = [queries.get_run(project, name)]
        for run in family:
            family += [child for child in run.subagents.order_by("id") if child != family[0]]
        return Contents([_describe(run) for run in family])


def _describe(run: Run) -> RunContents:
    def under(prefix: str) -> list[StateRef]:
        entries = RefEntry.objects.filter(refs.named_under(prefix), project=run.project_id)
        return list(entries.order_by("id").values_list("target", flat=True))

    return RunContents(
        id=run.name,
        start=run.start,
        steps=rebuilding.own_steps(run),
        attempts=under(refnames.attempts(run.name, "")),
        failures=under(refnames.failures(run.name, "")),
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
    return {entry.id: _outcome(entry, *_standing(project, entry)) for entry in contents.runs}


def install(project: Project, contents: Contents) -> dict[str, Outcome]:
    attempts = consistency.check(ProjectObjects(project), contents)
    plans = [_plan(project, entry, attempts[entry.id]) for entry in contents.runs]
    with writing(project) as write:
        outcomes = {plan.entry.id: _install(write, plan) for plan in plans}
        for entry in contents.runs:
            evaluations.install(write, run := queries.get_run(project, entry.id), entry.evaluations)
            if outcomes[entry.id] != "unchanged":
                rebuilding.link_forks(run)
            _link_parent(project, run, entry.parent)
        # Together, since a run's artifacts may be built on its subagents'.
        portable.install(write, list(dict.fromkeys(ref for entry in contents.runs for ref in entry.catalog)))
        return outcomes


@dataclass
class _Plan:
    entry: RunContents
    known: int  # How many of the entry's steps were here already. The chain has rows for the rest.
    chain: rebuilding.StepChain
    inherited: list[Turn]
    attempts: list[consistency.AttemptRoot]


def _plan(project: Project, entry: RunContents, attempts: list[consistency.AttemptRoot]) -> _Plan:
    source, (run, known) = ProjectObjects(project), _standing(project, entry)
    chain = rebuilding.StepChain.open(source, entry.start)
    commits.check_run_name(entry.id)
    for step in entry.steps[known:]:
        chain.add(CachedObjects(project), step)
    if run and chain.rows and chain.rows[0].turn < run.turns:
        raise Invalid("INVALID_STEP", f"Run {entry.id} has two steps for turn {chain.rows[0].turn}.")
    inherited = [] if run or _origin(project, entry, chain) else list(chain.inherited(source))
    return _Plan(entry, known, chain, inherited, attempts)


def _standing(project: Project, entry: RunContents) -> tuple[Run | None, int]:
    """The run of that id here, and how many steps it has, if one of the two histories contains the other."""
    if not (run := _named(project, entry.id)):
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


def _named(project: Project, name: str | None) -> Run | None:
    return Run.objects.filter(project=project, name=name).first() if name else None


def _outcome(entry: RunContents, run: Run | None, known: int) -> Outcome:
    return "created" if not run else "fast-forwarded" if len(entry.steps) > known else "unchanged"


def _origin(project: Project, entry: RunContents, chain: rebuilding.StepChain) -> Run | None:
    """The run that a fork left, if it is here with the very step that the fork follows."""
    origin = _named(project, entry.forked_from)
    left = {"turn": chain.initial.turn - 1, "step": chain.initial.predecessor}
    return origin if origin and queries.turns_of(origin).filter(**left).exists() else None


def _install(write: Write, plan: _Plan) -> Outcome:
    entry, project = plan.entry, write.project
    run, known = _standing(project, entry)
    if known < plan.known:
        raise Conflict("RUN_CONFLICT", f"Run {entry.id} was deleted during the import. Import it again.", run=entry.id)
    outcome, settled = _outcome(entry, run, known), run.turns if run else 0
    run = run or _create(write, plan)
    for turn, name, target in plan.attempts:
        if turn >= settled and not (
            outcome != "created" and refs.history(project, name).filter(target=target).exists()
        ):
            refs.move(write, name, target)
    rows = plan.chain.rows[known - plan.known :]
    for row in rows:
        refs.record_move(write, refnames.run_head(entry.id), row.step)
    rebuilding.advance(run, rows)

    # The run was exported after its last turn, and again when it had ended. Nobody has taken it up here.
    has_ended = (known, run.epoch, run.status) == (len(entry.steps), 0, "running") and entry.updated_at > run.updated_at
    if outcome != "unchanged" or has_ended:
        carried = ("status", "error", "input_tokens", "output_tokens", "updated_at")
        Run.objects.filter(pk=run.pk).update(
            **{field: getattr(entry, field) for field in carried},
            model=run.model or plan.chain.model,
            epoch=F("epoch") + int(outcome == "fast-forwarded"),  # Shuts out a runner here, as a resume would.
        )
    return outcome


def _create(write: Write, plan: _Plan) -> Run:
    entry, chain, project = plan.entry, plan.chain, write.project
    origin = _origin(project, entry, chain)
    refs.move(write, refnames.run_start(entry.id), entry.start)
    return rebuilding.create_run(
        project,
        chain,
        [] if origin else plan.inherited or list(chain.inherited(write)),
        forked_from=origin,
        session=entry.session or "",
        started_at=entry.started_at,
        updated_at=entry.updated_at,
    )


def _link_parent(project: Project, run: Run, name: str | None) -> None:
    """Also for a subagent that came before its parent. No run becomes its own ancestor."""
    parent = ancestor = None if run.parent_id else _named(project, name)
    while ancestor and ancestor != run:
        ancestor = ancestor.parent
    if parent and not ancestor:
        Run.objects.filter(pk=run.pk).update(parent=parent)
