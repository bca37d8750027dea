"""Bringing the index up to date, a little at a time. Turns are read first, and the write is one short transaction."""

import logging
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

from django.db import InterfaceError, OperationalError, transaction
from django.db.models import Max

from cas import memory
from cas.batching import batches
from cas.db import sql
from cas.db.errors import store_errors
from cas.errors import Damaged, Error, Invalid, NoSpace, NotFound, TooLarge, Unavailable
from cas.models import Project
from cas.objects import lock_project
from cas.references import StateRef
from sciencediscovery.search import fulltext, passages, progress
from sciencediscovery.search.models import IndexPosition, Text, Unread
from sciencediscovery.search.passages import Passage
from sciencediscovery.search.progress import TurnRow
from sciencediscovery.search.turn_pairs import TurnPairReader
from versioning.models import Turn
from versioning.trees.nodes import EMPTY_TREE
from versioning.trees.reader import TreeReader

UNREADABLE = (Damaged, Invalid, NotFound, TooLarge)
# These are no fault of any turn.
_OUTAGES = (Unavailable, NoSpace, OperationalError, InterfaceError, OSError)

logger = logging.getLogger("sciencediscovery")

# The size of a batch. Its transaction holds the project's lock, so this bounds how long a runner's commit may wait.
_BATCH_CHARACTERS = 150_000
_BATCH_WORDS = 500_000  # One turn may have more. See `fulltext.rows_of` for what becomes of its texts.
_PASSAGE_MEMORY = 4_096  # In bytes, with its rows. It is set high, to bound also how many rows one turn adds.
_POLL_SECONDS = 0.02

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
    deadline = time.monotonic() + seconds
    newest = Turn.objects.aggregate(id=Max("id"))["id"] or 0
    projects = list(projects)
    has_begun = False  # Each call tries at least one batch, however slow the machine is.
    readers: dict[int, TurnPairReader] = {}
    while behind := _behind(projects, newest):
        if has_begun and time.monotonic() > deadline:
            return _count(behind, newest)
        has_begun = True
        if project := next((it.project for it in behind if not progress.is_claimed(it)), None):
            readers = {project.pk: readers.get(project.pk) or TurnPairReader(project)}
            try:
                _index_next(project, readers[project.pk], newest, deadline)
            except NotFound:  # The project has been deleted meanwhile.
                projects.remove(project)
        else:
            time.sleep(_POLL_SECONDS)
    for retry in progress.due_for_retry(projects).select_related("turn")[:20]:
        if time.monotonic() < deadline and progress.claim_retry(retry):
            owner = retry.turn.run.project
            with suppress(NotFound):
                _try_to_index(owner, TurnPairReader(owner), [(retry.pk, retry.turn.step)], deadline)
    return 0


def count_unindexed(projects: Iterable[Project]) -> int:
    newest = Turn.objects.aggregate(id=Max("id"))["id"] or 0
    return _count(_behind(list(projects), newest), newest)


def save_fingerprints(project: Project, fingerprints: dict[int, str]) -> None:
    """`fingerprints` is by turn id. On a full disk they are not saved, and so are computed again."""
    with suppress(NoSpace), store_errors(), transaction.atomic():
        lock_project(project)
        sql.insert_rows(_ADD_FINGERPRINTS, [(pk, fingerprints[pk]) for pk in _existing_turns(fingerprints)])


def _count(behind: list[IndexPosition], newest: int) -> int:
    return sum(progress.turns_after(it.project, it.last_turn_id, newest).count() for it in behind)


def _behind(projects: list[Project], newest: int) -> list[IndexPosition]:
    """The position of each project that has turns to index."""
    saved = IndexPosition.objects.in_bulk()
    found = []
    for project in projects:
        position = saved.get(project.pk) or IndexPosition(last_turn_id=0)
        position.project = project
        if position.last_turn_id < newest and progress.turns_after(project, position.last_turn_id, newest).exists():
            found.append(position)
    return found


def _index_next(project: Project, reader: TurnPairReader, newest: int, deadline: float) -> None:
    if not (turns := progress.claim(project, newest)):
        return
    try:
        is_done = _try_to_index(project, reader, turns, deadline)
    except BaseException:
        with suppress(*_OUTAGES):
            progress.give_up(project, has_failed=False)
        raise
    if not is_done:
        progress.give_up(project, has_failed=True)


def _try_to_index(project: Project, reader: TurnPairReader, turns: list[TurnRow], deadline: float) -> bool:
    """Returns False if it failed in a way that may be the fault of one of the turns."""
    try:
        with memory.task():
            _index(project, reader, turns, deadline)
    except (*_OUTAGES, NotFound):
        raise
    except Exception:
        logger.exception("Indexing failed, at or after the step %s.", turns[0][1].digest)
        return False
    return True


def _index(project: Project, reader: TurnPairReader, turns: list[TurnRow], deadline: float) -> None:
    """Index the first of `turns`, and as many more as the batch and the deadline allow."""
    readable: dict[int, _TurnToIndex] = {}
    reasons: dict[int, Unread.Reason] = {}
    failed = progress.unread([project]).filter(reason=Unread.Reason.FAILED)
    failed_steps = set(failed.values_list("turn__step", flat=True))
    tried, characters = [], 0
    for pk, step in turns:
        tried.append(pk)
        try:
            readable[pk] = _read(reader, step, failed_steps)
            characters += sum(len(passage.body) for passage in readable[pk].passages.values())
        except UNREADABLE as error:
            reasons[pk] = _reason(error)
        finally:
            reader.forget_large()
        if characters > _BATCH_CHARACTERS or time.monotonic() > deadline:
            break

    # Compress the new texts and split them into words before taking the lock.
    by_key = _passages_of(readable.values())
    known = _text_ids(project, by_key)
    prepared = _prepare(project, {key: passage for key, passage in by_key.items() if key not in known})

    with transaction.atomic():
        lock_project(project)
        existing = _existing_turns(tried)
        _add_turns(project, {pk: readable[pk] for pk in existing if pk in readable}, prepared)
        Unread.objects.filter(turn__in=existing).delete()
        progress.note_unread({pk: reasons[pk] for pk in existing if pk in reasons})
        progress.advance(project, tried[-1])


def _reason(error: Error) -> Unread.Reason:
    if isinstance(error, TooLarge):
        return Unread.Reason.TOO_LARGE
    return Unread.Reason.FAILED if isinstance(error, Invalid) else Unread.Reason.DAMAGED


def _read(reader: TurnPairReader, step: StateRef, failed_steps: set[StateRef]) -> _TurnToIndex:
    """The passages that are new in a turn. A run's first turn also has the files that the run started with."""
    turn, previous = reader.read(step)
    # The previous turn's reply and results are sent back as input, but they are indexed under that turn.
    sent_back: set[str] = set()
    if previous and previous.past.ref not in failed_steps:
        with suppress(*UNREADABLE):
            sent_back = {passage.key for passage in passages.of_output(previous)}
        previous = reader.unloaded_if_large(previous)
    gained, trees = turn.gained(previous), TreeReader(reader.source)
    budget = memory.Budget("The text of a turn")
    found = _by_key(passages.of_input(turn, previous, gained), budget)
    found = {key: passage for key, passage in found.items() if key not in sent_back}
    before = previous.past.workspace if previous else turn.past.before.record.workspace
    if not previous:
        found |= _by_key(passages.of_files(trees, EMPTY_TREE.ref, before), budget)
    found |= _by_key(chain(passages.of_output(turn), passages.of_files(trees, before, turn.past.workspace)), budget)
    return _TurnToIndex(turn.fingerprint(gained), found)


def _by_key(found: Iterable[Passage], budget: memory.Budget) -> dict[str, Passage]:
    by_key = {}
    for passage in found:
        if passage.body:
            budget.spend(_PASSAGE_MEMORY + sys.getsizeof(passage.body))
            by_key[passage.key] = passage
    return by_key


def _passages_of(turns: Iterable[_TurnToIndex]) -> dict[str, Passage]:
    return {key: passage for turn in turns for key, passage in turn.passages.items()}


def _prepare(project: Project, by_key: dict[str, Passage]) -> dict[str, _PreparedText]:
    prepared, words_left = {}, _BATCH_WORDS
    for key, passage in by_key.items():
        words = passage.words(at_most=words_left)
        words_left -= len(words or ())
        prepared[key] = _PreparedText(passage.packed(), list(fulltext.rows_of(project.pk, passage.kind, words)))
    return prepared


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
    ready = prepared | _prepare(project, {key: passage for key, passage in new.items() if key not in prepared})
    texts = [(project.pk, key, passage.kind, passage.label, ready[key].body) for key, passage in new.items()]
    text_ids: dict[str, int] = dict(sql.insert_rows(_ADD_TEXTS, texts))
    words = [
        (fulltext.row_id(text_ids[key], number), text_ids[key], row)
        for key in new
        for number, row in enumerate(ready[key].word_rows)
    ]
    sql.insert_rows(_ADD_WORDS, words)
    return text_ids


def _text_ids(project: Project, keys: Iterable[str]) -> dict[str, int]:
    found: dict[str, int] = {}
    for batch in batches(keys):
        found.update(Text.objects.filter(project=project, key__in=batch).values_list("key", "pk"))
    return found


def _existing_turns(turn_ids: Iterable[int]) -> list[int]:
    """A run may have been deleted while its turns were being read."""
    return list(Turn.objects.filter(pk__in=turn_ids).order_by("pk").values_list("pk", flat=True))
