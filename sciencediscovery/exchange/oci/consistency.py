"""Checking that an export's list of contents agrees with the records that it names.

The importer checks this before it sends any object, so that a refusal leaves nothing in the store. The store checks it
again, because any client can call `CommitImport`.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from cas.blobs import ObjectSource
from cas.errors import Invalid
from cas.references import StateRef
from sciencediscovery.protocol.exchange import Contents, RunContents
from versioning import records, refnames
from versioning.conversations.dialects import mapping
from versioning.records import kinds
from versioning.records.audits import AuditRecord
from versioning.records.descriptors import ArtifactVersion
from versioning.runs.turn_reader import PastAttempt


class AttemptRoot(NamedTuple):
    """The record of an attempt or of its failure, with the name of the ref that must point at it."""

    turn: int
    ref_name: str
    target: StateRef


class KnownRun(NamedTuple):
    """How much of a run the store has already."""

    steps: int
    turns: int


def check(source: ObjectSource, contents: Contents, known: Mapping[str, KnownRun]) -> dict[str, list[AttemptRoot]]:
    """Raise unless each listed record is of the right kind and run. Returns the attempts and failures of each run.

    Steps that are `known` are not read again, so damage to one does not stop an import of later turns.
    """
    if len({entry.id for entry in contents.runs}) < len(contents.runs):
        raise Invalid("INVALID_EXPORT", "The export lists a run twice.")
    attempts = {}
    for entry in contents.runs:
        turns = _check_steps(source, entry, known.get(entry.id))
        attempts[entry.id] = list(_attempts(source, entry))
        _check_evaluations(source, entry, turns)
        for record in records.read_many(source, entry.catalog):
            record.as_kind(AuditRecord if record.kind == "AuditRecord" else ArtifactVersion)
    return attempts


def _check_steps(source: ObjectSource, entry: RunContents, known: KnownRun | None) -> int:
    """The steps must form one chain from the run's start. Returns the run's number of turns."""
    start = records.read_kind(source, entry.start, kinds.TrajectoryStart)
    initial = records.read_kind(source, start.initial_state, kinds.AgentStateSnapshot)
    if initial.trajectory_id != entry.id:
        raise Invalid("INVALID_EXPORT", f"The start that the export gives for run {entry.id} is another run's.")
    skipped, turns = known or (0, initial.turn)
    head = [initial.predecessor, *entry.steps[:skipped]][-1]
    # The steps share no budget, because a run may have any number. Each is let go, and a repeated one is refused.
    for record in map(records.decode, source.fetch(entry.steps[skipped:])):
        step = record.as_kind(kinds.TrajectoryStep)
        if step.trajectory_id != entry.id or step.parent != head:
            message = f"Step {record.ref.digest} does not follow the one before it in run {entry.id}."
            raise Invalid("INVALID_STEP", message)
        head, turns = record.ref, step.turn + 1
    return turns


def _attempts(source: ObjectSource, entry: RunContents) -> Iterator[AttemptRoot]:
    def turn_of(context: StateRef) -> int:
        attempt = PastAttempt(source, context, [])
        if attempt.before.record.trajectory_id != entry.id:
            raise Invalid("INVALID_STEP", f"Attempt {context.digest} is not of run {entry.id}.")
        return attempt.context.turn

    for ref in entry.attempts:
        turn = turn_of(ref)
        yield AttemptRoot(turn, refnames.attempts(entry.id, turn), ref)
    for ref in entry.failures:
        turn = turn_of(records.read_kind(source, ref, kinds.TurnFailure).context)
        yield AttemptRoot(turn, refnames.failures(entry.id, turn), ref)


def _check_evaluations(source: ObjectSource, entry: RunContents, turns: int) -> None:
    for record in records.read_many(source, entry.evaluations):
        digest, value = record.ref.digest, mapping(record.value)
        if record.kind != "EvaluationRecord":
            raise Invalid("WRONG_RECORD_KIND", f"{digest} is a {record.kind[:80]!r}, not an EvaluationRecord.")
        turn = value.get("turn")
        if value.get("trajectoryId") != entry.id or (isinstance(turn, int) and turn >= turns):
            raise Invalid("INVALID_RECORD", f"Evaluation {digest} is not of run {entry.id} or its turns.")
