"""Bringing the index up to date, a little at a time. Turns are read first, and the write is one short transaction."""

import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

from django.db import transaction
from django.db.models import Exists, Max, OuterRef, QuerySet
from django.utils import timezone

from cas.batching import batches
from cas.db import sql
from cas.errors import Damaged, Invalid, NotFound, TooLarge
from cas.models import Project
from cas.objects import lock_project
from cas.references import StateRef
from sciencediscovery.search import fulltext, passages
from sciencediscovery.search.models import IndexPosition, Text, Unread
from sciencediscovery.search.passages import Passage
from sciencediscovery.search.turn_pairs import TurnPairReader
from versioning.models import Run, Turn
from versioning.trees.nodes import EMPTY_TREE
from versioning.trees.reader import TreeReader

UNREADABLE = (Damaged, Invalid, NotFound, TooLarge)

# The size of a batch. Its transaction holds the project's lock, so this bounds how long a runner's commit may wait.
_BATCH_TURNS, _BATCH_CHARACTERS = 40, 150_000
_RETRY_AFTER = timedelta(minutes=1)

# Each turn adds several rows. With `bulk_create`, indexing takes over a tenth longer, and that time is under the lock.
_ADD_TEXTS = 'INSERT INTO search_text (project_id, "key", kind, label, body) VALUES {} RETURNING "key", id'
_ADD_WORDS = "INSERT INTO search_words (id, text_id, words) VALUES {}"
_ADD_OCCURRENCES = "INSERT INTO search_occurrence (text_id, turn_id) VALUES {} ON CONFLICT DO NOTHING"
_ADD_FINGERPRINTS = "INSERT INTO search_fingerprint (turn_id, value) VALUES {} ON CONFLICT DO NOTHING"


class _TurnToIndex(NamedTuple):
    fingerprint: str
    passages: dict[str, Passage]  # By key.


class _PreparedText(NamedTuple):
    """What a new `Text` needs that is slow to compute."""

    body: bytes
    word_rows: list[str]


def index_some(seconds: float = 1.0) -> bool:
    """Index the turns of any project for about `seconds`. Returns whether some are left."""
    return bool(catch_up(Project.objects.all(), seconds))


def catch_up(projects: Iterable[Project], seconds: float) -> int:
    """Index for about `seconds`. Returns how many of the turns that were committed before the call are left."""
    deadline, left = time.monotonic() + seconds, 0
    newest = Turn.objects.aggregate(id=Max("id"))["id"] or 0
    projects = list(projects)
    positions = dict(IndexPosition.objects.values_list("project", "last_turn_id"))
    has_begun = False  # Each call indexes at least one turn, however slow the machine is.
    for project in projects:
        reader, after = TurnPairReader(project), positions.get(project.pk, 0)
        while after < newest and (turns := _next_batch(project, after, newest)):
            if has_begun and time.monotonic() > deadline:
                left += Turn.objects.filter(run__project=project, id__gt=after, id__lte=newest).count()
                break
            after = _index(project, reader, turns, deadline)
            has_begun = True
    for retry in unread(projects).filter(tried_at__lt=timezone.now() - _RETRY_AFTER).select_related("turn")[:20]:
        if time.monotonic() < deadline:
            owner = retry.turn.run.project
            _index(owner, TurnPairReader(owner), [(retry.pk, retry.turn.step)], deadline)
    return left


def unread(projects: list[Project]) -> QuerySet[Unread]:
    return Unread.objects.filter(turn__run__project__in=projects)


def save_fingerprints(project: Project, fingerprints: dict[int, str]) -> None:
    """`fingerprints` is by turn id."""
    with transaction.atomic():
        lock_project(project)
        sql.insert_rows(_ADD_FINGERPRINTS, [(pk, fingerprints[pk]) for pk in _existing_turns(fingerprints)])


def _next_batch(project: Project, after: int, newest: int) -> list[tuple[int, StateRef]]:
    """The id and step of the project's next turns."""
    # A subquery makes SQLite start from the new turns. Given a join, it visits every run of the project.
    in_project = Exists(Run.objects.filter(pk=OuterRef("run"), project=project))
    turns = Turn.objects.filter(in_project, id__gt=after, id__lte=newest).order_by("id")
    return list(turns.values_list("id", "step")[:_BATCH_TURNS])


def _index(project: Project, reader: TurnPairReader, turns: list[tuple[int, StateRef]], deadline: float) -> int:
    """Index the first of `turns`, and as many more as the batch and the deadline allow. Returns the id of the last."""
    readable: dict[int, _TurnToIndex] = {}
    tried, characters = [], 0
    for pk, step in turns:
        tried.append(pk)
        with suppress(*UNREADABLE):
            readable[pk] = _read(reader, step)
            characters += sum(len(passage.body) for passage in readable[pk].passages.values())
        if characters > _BATCH_CHARACTERS or time.monotonic() > deadline:
            break

    # Compress the new texts and split them into words before taking the lock.
    by_key = _passages_of(readable.values())
    known = _text_ids(project, by_key)
    prepared = {key: _prepare(project, passage) for key, passage in by_key.items() if key not in known}

    with transaction.atomic():
        try:
            lock_project(project)
        except NotFound:  # The project has been deleted meanwhile.
            return tried[-1]
        existing = _existing_turns(tried)
        _add_turns(project, {pk: readable[pk] for pk in existing if pk in readable}, prepared)
        Unread.objects.filter(turn__in=existing).delete()
        Unread.objects.bulk_create(Unread(turn_id=pk, tried_at=timezone.now()) for pk in existing if pk not in readable)
        _advance_position(project, tried[-1])
    return tried[-1]


def _read(reader: TurnPairReader, step: StateRef) -> _TurnToIndex:
    """The passages that are new in a turn. A run's first turn also has the files that the run started with."""
    turn, previous = reader.read(step)
    gained, trees = turn.gained(previous), TreeReader(reader.source)
    found = list(passages.of_input(turn, previous, gained))
    if previous:
        # The previous turn's reply and results are sent back as input, but they are indexed under that turn.
        sent_back = set(passages.of_output(previous))
        found = [passage for passage in found if passage not in sent_back]
        before = previous.past.workspace
    else:
        before = turn.past.before.record.workspace
        found += passages.of_files(trees, EMPTY_TREE.ref, before)
    found += [*passages.of_output(turn), *passages.of_files(trees, before, turn.past.workspace)]
    return _TurnToIndex(turn.fingerprint(gained), {passage.key: passage for passage in found if passage.body})


def _passages_of(turns: Iterable[_TurnToIndex]) -> dict[str, Passage]:
    return {key: passage for turn in turns for key, passage in turn.passages.items()}


def _prepare(project: Project, passage: Passage) -> _PreparedText:
    return _PreparedText(passage.packed(), list(fulltext.rows_of(project.pk, passage.kind, passage.words())))


def _add_turns(project: Project, turns: dict[int, _TurnToIndex], prepared: dict[str, _PreparedText]) -> None:
    """Add the texts, occurrences and fingerprints of `turns`, which is by turn id."""
    by_key = _passages_of(turns.values())
    text_ids = _text_ids(project, by_key)
    text_ids |= _add_texts(project, {key: passage for key, passage in by_key.items() if key not in text_ids}, prepared)
    sql.insert_rows(_ADD_OCCURRENCES, [(text_ids[key], pk) for pk, turn in turns.items() for key in turn.passages])
    sql.insert_rows(_ADD_FINGERPRINTS, [(pk, turn.fingerprint) for pk, turn in turns.items()])


def _add_texts(project: Project, new: dict[str, Passage], prepared: dict[str, _PreparedText]) -> dict[str, int]:
    """Add a `Text` and its `Words` for each passage. Returns their ids by key."""
    # A text is not prepared if it was in the index before we took the lock, and has been deleted since.
    ready = {key: prepared.get(key) or _prepare(project, passage) for key, passage in new.items()}
    texts = [(project.pk, key, passage.kind, passage.label, ready[key].body) for key, passage in new.items()]
    text_ids: dict[str, int] = dict(sql.insert_rows(_ADD_TEXTS, texts))
    words = [
        (fulltext.row_id(text_ids[key], number), text_ids[key], row)
        for key in new
        for number, row in enumerate(ready[key].word_rows)
    ]
    sql.insert_rows(_ADD_WORDS, words)
    return text_ids


def _advance_position(project: Project, turn_id: int) -> None:
    """It never moves back, though we may have retried an old turn, or another process may have got further."""
    if not IndexPosition.objects.filter(project=project, last_turn_id__lt=turn_id).update(last_turn_id=turn_id):
        IndexPosition.objects.get_or_create(project=project, defaults={"last_turn_id": turn_id})


def _text_ids(project: Project, keys: Iterable[str]) -> dict[str, int]:
    found: dict[str, int] = {}
    for batch in batches(keys):
        found.update(Text.objects.filter(project=project, key__in=batch).values_list("key", "pk"))
    return found


def _existing_turns(turn_ids: Iterable[int]) -> list[int]:
    """A run may have been deleted while its turns were being read."""
    return list(Turn.objects.filter(pk__in=turn_ids).order_by("pk").values_list("pk", flat=True))
