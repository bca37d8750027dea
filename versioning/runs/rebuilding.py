"""Building the rows of a run that was recorded elsewhere from its chain of steps, for adoption and for import."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from django.db.models import Exists, F, OuterRef

from cas.batching import batches
from cas.blobs import ObjectSource
from cas.errors import Invalid
from cas.models import Project
from cas.references import StateRef
from versioning import records, refnames, refs
from versioning.models import LiveRef, RefEntry, Run, Turn
from versioning.records import kinds
from versioning.runs import summaries
from versioning.runs.turn_reader import PastTurn

_LAST_TURN = 2**31 - 2


@dataclass
class StepChain:
    """A run's start, and unsaved rows for some of its steps. Reading takes long, so it precedes the transaction."""

    start: StateRef
    initial: kinds.AgentStateSnapshot
    model: str
    rows: list[Turn]

    @classmethod
    def open(cls, source: ObjectSource, start: StateRef) -> "StepChain":
        record = records.read_kind(source, start, kinds.TrajectoryStart)
        initial = records.read_kind(source, record.initial_state, kinds.AgentStateSnapshot)
        _require(initial.agent_revision == record.revision, start, "its initial state names another revision")
        _require(initial.turn <= _LAST_TURN, start, "its turn is out of range")
        behavior = records.read_kind(source, initial.manifest, kinds.AgentManifest).behavior
        return cls(start, initial, summaries.model_name(summaries.part_reader(source).load(behavior)), [])

    def add(self, source: ObjectSource, ref: StateRef) -> kinds.TrajectoryStep:
        """Add a row for the run's next step. The checks ask no more than the original system guarantees."""
        past = PastTurn(source, ref, summaries.part_reader(source))
        step, initial = past.step, self.initial
        _require(
            (step.trajectory_id, step.agent_id) == (initial.trajectory_id, initial.agent_id), ref, "it is another run's"
        )
        for state in (past.before.record, past.after.record):
            _require(
                (state.agent_id, state.agent_revision) == (step.agent_id, step.revision),
                ref,
                "its states are of another agent or revision",
            )
        lowest = self.rows[-1].turn + 1 if self.rows else initial.turn
        _require(lowest <= step.turn <= _LAST_TURN, ref, "its turn does not come after the one before")
        self.rows.append(summaries.summarise(past, source))
        self.model = self.model or summaries.model_name(past.model_result)
        return step

    def inherited(self, source: ObjectSource) -> Iterator[Turn]:
        """Rows for the turns that a fork began with, newest first."""
        ref = self.initial.predecessor
        for turn in reversed(range(self.initial.turn)):
            if not ref:
                return
            past = PastTurn(source, ref, summaries.part_reader(source))
            if past.step.turn != turn:
                return
            yield summaries.summarise(past, source)
            ref = past.step.parent


def create_run(project: Project, chain: StepChain, inherited: Sequence[Turn] = (), **fields: Any) -> Run:
    """Create the run, without the turns of `chain`. A fork whose origin is absent is given the `inherited` rows."""
    initial = chain.initial
    # Some of the original system's executors count turns from 1.
    first_turn = chain.rows[0].turn if chain.rows else initial.turn
    run = Run.objects.create(
        project=project,
        name=initial.trajectory_id,
        agent=summaries.label(initial.agent_id),
        model=chain.model,
        start=chain.start,
        head=initial.predecessor,
        turns=first_turn,
        first_turn=first_turn,
        **fields,
    )
    _save(run, inherited)
    return run


def advance(run: Run, rows: Sequence[Turn]) -> None:
    """Add turns, and move the head."""
    if not rows:
        return
    # The original system does not number its attempts, so we count the entries in the history of their ref.
    entries = RefEntry.objects.filter(refs.named_under(refnames.attempts(run.name, "")), project=run.project_id)
    attempts = Counter(entries.values_list("name", flat=True))
    for row in rows:
        row.attempts = max(row.attempts, attempts[refnames.attempts(run.name, row.turn)])
    _save(run, rows)
    last = run.own_turns.latest("turn")  # This is not one of `rows` if they fill a gap that damage had left.
    Run.objects.filter(pk=run.pk).update(
        head=last.step,
        turns=last.turn + 1,
        first_turn=min(run.first_turn, rows[0].turn),
        input_tokens=F("input_tokens") + sum(row.input_tokens for row in rows),
        output_tokens=F("output_tokens") + sum(row.output_tokens for row in rows),
    )
    run.refresh_from_db()


def link_forks(run: Run) -> None:
    """Make `run` the origin of its forks that were imported without it, or that outlived its deletion.

    Such a fork has its own copies of the turns that it inherits, and maybe of their attempts. Those are dropped.
    """
    for fork in _orphaned_forks(run):
        copies = fork.own_turns.filter(turn__lt=fork.first_turn)
        turns = copies.values_list("turn", flat=True)
        for names in batches(name for turn in turns for name in refnames.of_turn(fork.name, turn)):
            LiveRef.objects.filter(project=run.project_id, name__in=names).delete()
            RefEntry.objects.filter(project=run.project_id, name__in=names).delete()
        copies.delete()
        Run.objects.filter(pk=fork.pk).update(forked_from=run)


def own_steps(run: Run) -> list[StateRef]:
    """Oldest first, without those that a fork inherits."""
    return list(run.own_turns.filter(turn__gte=run.first_turn).order_by("turn").values_list("step", flat=True))


def _orphaned_forks(run: Run) -> list[Run]:
    """The runs without an origin whose last inherited step is one that `run` has."""
    same_step = Turn.objects.filter(run=run, turn=OuterRef("turn"), step=OuterRef("step"))
    last_inherited = Turn.objects.filter(run=OuterRef("pk"), turn=OuterRef("first_turn") - 1)
    orphans = Run.objects.filter(project=run.project_id, forked_from=None, first_turn__gt=run.first_turn)
    return list(orphans.filter(Exists(last_inherited.filter(Exists(same_step)))))


def _save(run: Run, rows: Sequence[Turn]) -> None:
    for row in rows:
        row.run = run
    Turn.objects.bulk_create(rows, batch_size=500)


def _require(condition: bool, ref: StateRef, fault: str) -> None:
    if not condition:
        raise Invalid("INVALID_STEP", f"Record {ref.digest} does not fit its run: {fault}.")
