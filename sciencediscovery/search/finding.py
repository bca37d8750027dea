"""Answering a search. Hits on digests, artifacts and runs come first, and then those in texts, newest first.

A cursor is `PLACE.SKIP`. The place is a text's id, or `_NAMES` for the hits that come before all texts. One place may
have more hits than fit on a page, so `SKIP` says how many of them earlier pages have shown.
"""

import re
import time
from collections.abc import Iterator, Sequence
from itertools import islice

from django.db.models import Count

from cas.db.errors import store_errors
from cas.errors import Invalid, NoSpace
from cas.models import Project
from sciencediscovery.protocol.inspection import KINDS, Found, Hit, HitKind
from sciencediscovery.search import fulltext, indexing, names, passages, progress
from sciencediscovery.search.models import Occurrence, Text
from sciencediscovery.search.words import folded, folded_pieces, has_terms, needed_words, terms_of
from versioning.records.jsontext import printable

CATCH_UP_SECONDS = 1.0
# After this long among candidates that do not match, a page ends early, and its cursor goes on from there.
_SCAN_SECONDS = 2.0
_TEXT_KINDS = ("message", "tool", "result", "path")
_NAMES = fulltext.LAST_TEXT
_EXCERPT_CHARACTERS = 240
_CHARACTERS_BEFORE_TERM = 60


def search(
    projects: Sequence[Project], query: str, *, kind: HitKind | None = None, cursor: str | None = None, limit: int
) -> Found:
    """One page of hits. The first page starts by indexing new turns for a moment, and says how many are left."""
    if not (terms := terms_of(query)):
        raise Invalid("EMPTY_QUERY", "Give something to search for.")
    if not (given := re.fullmatch(r"([0-9]{1,19})\.([0-9]{1,9})", cursor or f"{_NAMES}.0")):
        raise Invalid("INVALID_REQUEST", "The cursor is not one that this search gave out.")
    start, skip = min(int(given[1]), _NAMES), int(given[2])
    try:
        with store_errors():
            pending, unindexed = 0 if cursor else indexing.catch_up(projects, CATCH_UP_SECONDS), 0
    except NoSpace:  # These turns are not pending, since a client would wait for them for ever.
        pending, unindexed = 0, indexing.count_unindexed(projects)
    reasons = dict(progress.unread(list(projects)).values_list("reason").annotate(Count("pk")))
    if unindexed:
        reasons["disk-full"] = unindexed
    found = Found([], None, pending, sum(reasons.values()), reasons)
    if not projects:
        return found
    deadline = time.monotonic() + _SCAN_SECONDS
    for place, hits in _hits_by_place(projects, terms, [kind] if kind else list(KINDS), start, limit):
        first = skip if place == start else 0
        if place != start and time.monotonic() > deadline:
            found.next = f"{place}.0"
            break
        room = limit - len(found.results)
        taken = list(islice(hits, first, first + room + 1))
        found.results += taken[:room]
        if len(taken) > room:
            found.next = f"{place}.{first + room}"
            break
    return found


def _hits_by_place(
    projects: Sequence[Project], terms: list[str], kinds: list[HitKind], start: int, limit: int
) -> Iterator[tuple[int, Iterator[Hit]]]:
    """Each place that a cursor can name, from `start` down, with its hits."""
    if start == _NAMES:
        yield _NAMES, names.hits(projects, terms, kinds)
    project_names = {project.pk: project.name for project in projects}
    text_kinds: list[str] = [kind for kind in kinds if kind in _TEXT_KINDS]
    if not text_kinds:
        return
    words, prefixes = needed_words(terms)
    size = min(limit + 1, 500)
    while ids := fulltext.candidates(list(project_names), text_kinds, words, prefixes, up_to=start, limit=size):
        appearances = names.first_appearances(Occurrence.objects.filter(text__in=ids))
        for text in Text.objects.filter(id__in=ids).order_by("-id").iterator(20):
            yield text.pk, _hits(text, terms, project_names[text.project_id], appearances[text.pk])
        start = ids[-1] - 1


def _hits(text: Text, terms: list[str], project: str, appearances: list[tuple[str, int]]) -> Iterator[Hit]:
    body = passages.unpacked(text.body)
    if text.kind == "path":
        paths = [file.path for file in passages.files_in(body) if file.is_new and has_terms(file.path, terms)]
        for run, turn in appearances:
            yield from (Hit("path", project, run, turn, "", path) for path in paths)
    elif has_terms(body, terms):
        excerpt = _excerpt(body, max(terms, key=len))
        yield from (Hit(text.kind, project, run, turn, text.label, excerpt) for run, turn in appearances)  # type: ignore[arg-type]


def _excerpt(body: str, term: str) -> str:
    """One line around the first place that has `term`."""
    offset, at = next((start, piece.find(term)) for start, piece in folded_pieces(body) if term in piece)
    at = offset + at if body.isascii() else _unfolded_position(body, offset, at)
    start = max(at - _CHARACTERS_BEFORE_TERM, 0)
    end = start + _EXCERPT_CHARACTERS
    line = printable(" ".join(body[start:end].split()))
    if start > 0:
        line = "…" + line
    if end < len(body):
        line += "…"
    return line


def _unfolded_position(body: str, start: int, folded_position: int) -> int:
    """Folding can change a text's length. Finds a position of `folded(body[start:])` in `body`, to 20 characters."""
    position, folded_length = start, 0
    while position < len(body):
        folded_length += len(folded(body[position : position + 20]))
        if folded_length > folded_position:
            break
        position += 20
    return position
