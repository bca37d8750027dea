"""Which turns to index next, so that no turn can stop the index, even by killing the process that reads it.

An indexer claims a project's next turns before it reads them, and gives the claim up when it has written them. A claim
that grows old belongs to an indexer that failed. Its turns are then tried one at a time, and one that fails by itself
is passed over.
"""

from datetime import timedelta

from django.db import transaction
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from cas.models import Project
from cas.objects import lock_project
from cas.references import StateRef
from sciencediscovery.search.models import IndexPosition, Unread
from versioning.models import Run, Turn

# A turn's id and step.
TurnRow = tuple[int, StateRef]

_BATCH_TURNS = 40
# If an indexer was only slow, no harm is done: it still writes its turns, and they are then no longer unread.
CLAIM_LASTS = timedelta(seconds=10)
_RETRY_DAMAGED_AFTER = timedelta(minutes=1)
_RETRY_OTHERS_AFTER = timedelta(days=1)


def turns_after(project: Project, after: int, newest: int) -> QuerySet[Turn]:
    # A subquery makes SQLite start from the new turns. Given a join, it visits every run of the project.
    in_project = Exists(Run.objects.filter(pk=OuterRef("run"), project=project))
    return Turn.objects.filter(in_project, id__gt=after, id__lte=newest).order_by("id")


def is_claimed(position: IndexPosition) -> bool:
    return position.claimed_at is not None and abs(timezone.now() - position.claimed_at) < CLAIM_LASTS


def claim(project: Project, newest: int) -> list[TurnRow]:
    """The turns to index now. There may be none, if another indexer has them or a turn has been passed over."""
    with transaction.atomic():
        lock_project(project)
        position, _is_new = IndexPosition.objects.get_or_create(project=project, defaults={"last_turn_id": 0})
        turns = list(turns_after(project, position.last_turn_id, newest).values_list("id", "step")[:_BATCH_TURNS])
        if not turns or is_claimed(position):
            return []
        next_id = turns[0][0]
        if position.claimed_at and next_id <= position.one_by_one_until:
            note_unread({next_id: Unread.Reason.FAILED})
            advance(project, next_id)
            return []
        if position.claimed_at:
            position.one_by_one_until = turns[-1][0]
        position.claimed_at = timezone.now()
        position.save()
        return turns[:1] if next_id <= position.one_by_one_until else turns


def give_up(project: Project, *, has_failed: bool) -> None:
    """End a claim whose turns were not written. Unless that was their fault, it does not count against them."""
    claimed = IndexPosition.objects.filter(project=project).exclude(claimed_at=None)
    claimed.update(claimed_at=timezone.now() - CLAIM_LASTS if has_failed else None)


def advance(project: Project, turn_id: int) -> None:
    """It never moves back, though we may have retried an old turn, or another process may have got further."""
    behind = IndexPosition.objects.filter(project=project, last_turn_id__lt=turn_id)
    behind.update(last_turn_id=turn_id, claimed_at=None)


def note_unread(reasons: dict[int, Unread.Reason]) -> None:
    """`reasons` is by turn id. The caller holds the project's lock."""
    rows = [Unread(turn_id=pk, reason=reason, tried_at=timezone.now()) for pk, reason in reasons.items()]
    Unread.objects.bulk_create(
        rows, update_conflicts=True, unique_fields=["turn"], update_fields=["reason", "tried_at"]
    )


def unread(projects: list[Project]) -> QuerySet[Unread]:
    return Unread.objects.filter(turn__run__project__in=projects)


def due_for_retry(projects: list[Project]) -> QuerySet[Unread]:
    now = timezone.now()
    may_be_mended = Q(reason=Unread.Reason.DAMAGED, tried_at__lt=now - _RETRY_DAMAGED_AFTER)
    return unread(projects).filter(may_be_mended | Q(tried_at__lt=now - _RETRY_OTHERS_AFTER))


def claim_retry(retry: Unread) -> bool:
    """Note the try before it begins, in case it kills us. Returns False if another indexer has begun it."""
    same = Unread.objects.filter(pk=retry.pk, tried_at=retry.tried_at)
    return bool(same.update(reason=Unread.Reason.FAILED, tried_at=timezone.now()))
