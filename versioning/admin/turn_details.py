"""What the pages of a run and of its turns both need to know about a turn."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from django.db.models import Q

from cas import limits
from cas.blobs import ObjectSource
from cas.references import StateRef
from versioning import records
from versioning.conversations import dialects
from versioning.models import Evaluation, Run, Turn
from versioning.payloads.parts import PartReader
from versioning.records import kinds
from versioning.runs import queries
from versioning.runs.turn_reader import PastAttempt

_MOST = 200


@dataclass
class AttemptDetails:
    number: int
    ref: StateRef
    past: PastAttempt
    error: dict[str, Any] | None


def page_reader(source: ObjectSource) -> PartReader:
    return PartReader(source, limits.PAGE_MEMORY)


def attempts_at(source: ObjectSource, run: Run, turn: int, payloads: PartReader | None = None) -> list[AttemptDetails]:
    """A turn's attempts, oldest first. An attempt with no error was committed, is still running, or lost its runner."""
    found, payloads = [], payloads or page_reader(source)
    for number, (context, failed) in enumerate(queries.attempts_of(run, turn)):
        failure = records.read_kind(source, failed, kinds.TurnFailure) if failed else None
        error = payloads.load(failure.error) if failure else None
        past = PastAttempt(source, context, failure.actions if failure else [], payloads=payloads)
        described = (dialects.mapping(error) or {"message": error}) if failure else None
        found.append(AttemptDetails(number, failed or context, past, described))
    return found


def publications(turns: Sequence[Turn]) -> list[Any]:
    """The artifact versions that these turns published. Those of a fork's inherited turns belong to its origin."""
    found: list[Any] = []
    for owner in sorted({turn.run_id for turn in turns}):
        versions = Run(pk=owner).artifact_versions.filter(_in_turns(turns))
        found += versions.select_related("artifact").defer("value").order_by("id")[: _MOST - len(found)]
    return found


def scores(run: Run, turns: Sequence[Turn]) -> list[Evaluation]:
    found = Evaluation.objects.filter(
        _in_turns(turns) | Q(run=run, turn__in=[turn.turn for turn in turns]), is_latest=True
    )
    return list(found.order_by("name")[:_MOST])


def _in_turns(turns: Sequence[Turn]) -> Q:
    test = Q(pk__in=[])
    for owner in {turn.run_id for turn in turns}:
        test |= Q(run=owner, turn__in=[turn.turn for turn in turns if turn.run_id == owner])
    return test
