"""Bringing the index up to date, a little at a time. Turns are read first, and the write is one short transaction."""

import time
from collections.abc import Iterable
from datetime import timedelta

from django.db import transaction
from django.db.models import Max, QuerySet
from django.utils import timezone

from cas.db import sql
from cas.errors import Damaged, Invalid, NotFound, TooLarge
from cas.models import Project
from cas.objects import lock_project
from cas.references import StateRef
from sciencediscovery.search import fulltext, passages
from sciencediscovery.search.models import Progress, Unread
from sciencediscovery.search.passages import Passage
from sciencediscovery.search.turn_pairs import Turns
from versioning.models import Turn
from versioning.trees.nodes import EMPTY_TREE
from versioning.trees.reader import TreeReader

UNREADABLE = (Damaged, Invalid, NotFound, TooLarge)

# These bound how long a runner's commit may wait for the write.
_BATCH_TURNS, _BATCH_CHARACTERS = 40, 150_000
_RETRY_AFTER = timedelta(minutes=1)

_TEXT_IDS = 'SELECT "key", id FROM search_text WHERE project_id = %s AND "key" IN ({})'
_ADD_TEXTS = 'INSERT INTO search_text (project_id, "key", kind, label, body) VALUES {} RETURNING "key", id'
_ADD_WORDS = "INSERT INTO search_words (id, text_id, words) VALUES {}"
_ADD_OCCURRENCES = "INSERT INTO search_occurrence (text_id, turn_id) VALUES {} ON CONFLICT DO NOTHING"
_ADD_FINGERPRINTS = "INSERT INTO search_fingerprint (turn_id, value) VALUES {} ON CONFLICT DO NOTHING"
_ADVANCE = """
INSERT INTO search_progress (project_id, last_turn_id) VALUES (%s, %s) ON CONFLICT (project_id)
DO UPDATE SET last_turn_id = excluded.last_turn_id WHERE excluded.last_turn_id > search_progress.last_turn_id
"""


def index_some(seconds: float = 1.0) -> bool:
    """Index the turns of any project for about `seconds`. Returns whether some are left."""
    return bool(catch_up(Project.objects.all(), seconds))


def catch_up(projects: Iterable[Project], seconds: float) -> int:
    """Index for about `seconds`. Returns how many of the turns that were committed before the call are left."""
    deadline, left = time.monotonic() + seconds, 0
    newest = Turn.objects.aggregate(id=Max("id"))["id"] or 0
    projects = list(projects)
    reached = dict(Progress.objects.values_list("project", "last_turn_id"))
    has_begun = False  # However slow the machine, each call gets somewhere.
    for project in projects:
        turns, after = Turns(project), reached.get(project.pk, 0)
        while after < newest and (rows := _waiting(project, after, newest)):
            if has_begun and time.monotonic() > deadline:
                left += Turn.objects.filter(run__project=project, id__gt=after, id__lte=newest).count()
                break
            after, has_begun = _index(project, turns, rows, deadline), True
    for again in unread(projects).filter(tried_at__lt=timezone.now() - _RETRY_AFTER).select_related("turn")[:20]:
        if time.monotonic() < deadline:
            owner = again.turn.run.project
            _index(owner, Turns(owner), [(again.pk, again.turn.step)], deadline)
    return left


def unread(projects: list[Project]) -> QuerySet[Unread]:
    return Unread.objects.filter(turn__run__project__in=projects)


def save_fingerprints(project: Project, fingerprints: dict[int, str]) -> None:
    with transaction.atomic():
        lock_project(project)
        sql.insert_rows(_ADD_FINGERPRINTS, [(pk, fingerprints[pk]) for pk in _still_there(fingerprints)])


def _waiting(project: Project, after: int, newest: int) -> list[tuple[int, StateRef]]:
    # CROSS JOIN makes SQLite start from the new turns. Left to choose, it visits every run of the project.
    ids = sql.query(
        """SELECT t.id FROM versioning_turn t CROSS JOIN versioning_run r
        WHERE r.id = t.run_id AND t.id > %s AND t.id <= %s AND r.project_id = %s ORDER BY t.id LIMIT %s""",
        after,
        newest,
        project.pk,
        _BATCH_TURNS,
    )
    return list(Turn.objects.filter(id__in=[pk for (pk,) in ids]).order_by("id").values_list("id", "step"))


def _index(project: Project, turns: Turns, rows: list[tuple[int, StateRef]], deadline: float) -> int:
    """Index the first of `rows`, and as many more as fit. Returns the id of the last."""
    found: dict[int, dict[str, Passage] | None] = {}
    fingerprints, size = {}, 0
    for pk, step in rows:
        try:
            fingerprints[pk], brought = _read(turns, step)
            found[pk] = {passage.key: passage for passage in brought}
            size += sum(len(passage.body) for passage in brought)
        except UNREADABLE:
            found[pk] = None
        if size > _BATCH_CHARACTERS or time.monotonic() > deadline:
            break
    texts = {key: passage for brought in found.values() for key, passage in (brought or {}).items()}
    known = _text_ids(project, texts)
    prepared = {key: _prepared(project, passage) for key, passage in texts.items() if key not in known}
    with transaction.atomic():
        try:
            lock_project(project)
        except NotFound:  # Deleted meanwhile.
            return max(found)
        present = _still_there(found)
        occurrences = [(key, pk) for pk in present for key in found[pk] or ()]
        ids = _text_ids(project, texts)
        new = {key: prepared.get(key) or _prepared(project, texts[key]) for key, _pk in occurrences if key not in ids}
        ids |= sql.insert_rows(_ADD_TEXTS, [(project.pk, key, *texts[key][:2], new[key][0]) for key in new])
        sql.insert_rows(
            _ADD_WORDS,
            [(fulltext.row_id(ids[key], n), ids[key], row) for key in new for n, row in enumerate(new[key][1])],
        )
        sql.insert_rows(_ADD_OCCURRENCES, [(ids[key], pk) for key, pk in occurrences])
        sql.insert_rows(_ADD_FINGERPRINTS, [(pk, fingerprints[pk]) for pk in present if pk in fingerprints])
        Unread.objects.filter(turn__in=present).delete()
        Unread.objects.bulk_create(Unread(turn_id=pk, tried_at=timezone.now()) for pk in present if found[pk] is None)
        sql.query(_ADVANCE, project.pk, max(found))
    return max(found)


def _read(turns: Turns, step: StateRef) -> tuple[str, list[Passage]]:
    turn, previous = turns.read(step)
    gained, trees = turn.gained(previous), TreeReader(turns.source)
    brought = list(passages.of_input(turn, previous, gained))
    if previous:
        # The last reply and results come back as input, but first appeared in their own turn.
        echoes = set(passages.of_output(previous))
        brought = [passage for passage in brought if passage not in echoes]
        before = previous.past.workspace
    else:
        before = turn.past.before.record.workspace
        brought += passages.of_files(trees, EMPTY_TREE.ref, before)
    brought += [*passages.of_output(turn), *passages.of_files(trees, before, turn.past.workspace)]
    return turn.fingerprint(gained), [passage for passage in brought if passage.body]


def _prepared(project: Project, passage: Passage) -> tuple[bytes, list[str]]:
    return passage.packed(), list(fulltext.rows_of(project.pk, passage.kind, passage.words()))


def _text_ids(project: Project, keys: Iterable[str]) -> dict[str, int]:
    return dict(sql.query_in(_TEXT_IDS, list(keys), project.pk))


def _still_there(turn_ids: Iterable[int]) -> list[int]:
    """A run may have been deleted while its turns were being read."""
    return sorted(pk for (pk,) in sql.query_in("SELECT id FROM versioning_turn WHERE id IN ({})", list(turn_ids)))
