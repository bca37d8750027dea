"""The rows of a run that was recorded elsewhere, built from its chain of steps. Adoption and import both end here."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from django.db.models import F

from cas.blobs import ObjectSource
from cas.db import sql
from cas.errors import Invalid
from cas.models import Project
from cas.references import StateRef
from versioning import records, refnames, refs
from versioning.models import RefEntry, Run, Turn
from versioning.payloads.reader import PayloadReader
from versioning.records import kinds
from versioning.runs import summaries
from versioning.runs.turn_reader import PastTurn

_LAST_TURN = 2**31 - 2
# Runs without an origin whose last inherited step is one of a given run's own.
_ORPHANED_FORKS = """
SELECT fork.id FROM versioning_run fork CROSS JOIN versioning_turn inherited CROSS JOIN versioning_turn own
WHERE fork.project_id = %s AND fork.forked_from_id IS NULL AND fork.first_turn > %s
AND inherited.run_id = fork.id AND inherited.turn = fork.first_turn - 1
AND own.run_id = %s AND own.turn = inherited.turn AND own.step = inherited.step
"""


@dataclass
class StepChain:
    """A run's start, and unsaved rows for some of its steps. Reading takes long, so it precedes the transaction."""

    start: StateRef
    initial: kinds.AgentStateSnapshot
    model: str
    rows: list[Turn]

    @classmethod
    def open(cls, source: ObjectSource, start: StateRef) -> "StepChain":
        begun = records.read_kind(source, start, kinds.TrajectoryStart)
        initial = records.read_kind(source, begun.initial_state, kinds.AgentStateSnapshot)
        _require(initial.agent_revision == begun.revision, start, "its initial state names another revision")
        _require(initial.turn <= _LAST_TURN, start, "its turn is out of range")
        behavior = records.read_kind(source, initial.manifest, kinds.AgentManifest).behavior
        return cls(start, initial, summaries.model_name(PayloadReader(source).load(behavior)), [])

    def add(self, source: ObjectSource, ref: StateRef) -> kinds.TrajectoryStep:
        """Summarise the run's next step. Only what the original system guarantees is required of it."""
        past = PastTurn(source, ref)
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
        self.rows.append(summaries.summarise(past, 0))
        self.model = self.model or summaries.model_name(past.model_result)
        return step

    def inherited(self, source: ObjectSource) -> Iterator[Turn]:
        """Rows for the turns that a fork began with, newest first."""
        ref = self.initial.predecessor
        for turn in reversed(range(self.initial.turn)):
            if not ref or (past := PastTurn(source, ref)).step.turn != turn:
                return
            yield summaries.summarise(past, 0)
            ref = past.step.parent


def create_run(project: Project, chain: StepChain, inherited: Sequence[Turn] = (), **fields: Any) -> Run:
    """A run at its start. A fork whose origin is absent keeps the `inherited` rows as its own."""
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
    if rows:
        # The original system does not number its attempts, so only their ref's history can count them.
        entries = RefEntry.objects.filter(refs.named_under(refnames.attempts(run.name, "")), project=run.project_id)
        tries = Counter(entries.values_list("name", flat=True))
        for row in rows:
            row.attempts = max(row.attempts, tries[refnames.attempts(run.name, row.turn)])
        _save(run, rows)
        last = run.own_turns.latest("turn")  # Not one of `rows` if they fill a gap that damage had left.
        Run.objects.filter(pk=run.pk).update(
            head=last.step,
            turns=last.turn + 1,
            first_turn=min(run.first_turn, rows[0].turn),
            input_tokens=F("input_tokens") + sum(row.input_tokens for row in rows),
            output_tokens=F("output_tokens") + sum(row.output_tokens for row in rows),
        )
        run.refresh_from_db()


def link_forks(run: Run) -> None:
    """Join forks that came without `run` to it. They give up their copies of its turns and attempts."""
    for (pk,) in sql.query(_ORPHANED_FORKS, run.project_id, run.first_turn, run.pk):
        fork = Run.objects.get(pk=pk)
        turns = fork.own_turns.filter(turn__lt=fork.first_turn).values_list("turn", flat=True)
        # Left by a deletion of the origin. The origin has brought its own back.
        names = [name(fork.name, turn) for turn in turns for name in (refnames.attempts, refnames.failures)]
        for table in ("versioning_liveref", "versioning_refentry"):
            sql.query_in(f"DELETE FROM {table} WHERE project_id = %s AND name IN ({{}})", names, run.project_id)
        fork.own_turns.filter(turn__lt=fork.first_turn).delete()
        Run.objects.filter(pk=fork.pk).update(forked_from=run)


def own_steps(run: Run) -> list[StateRef]:
    """Oldest first, without those that a fork inherits."""
    return list(run.own_turns.filter(turn__gte=run.first_turn).order_by("turn").values_list("step", flat=True))


def _save(run: Run, rows: Sequence[Turn]) -> None:
    for row in rows:
        row.run = run
    Turn.objects.bulk_create(rows, batch_size=500)


def _require(condition: bool, ref: StateRef, fault: str) -> None:
    if not condition:
        raise Invalid("INVALID_STEP", f"Record {ref.digest} does not fit its run: {fault}.")
