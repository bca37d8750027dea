"""Answering a search. Runs, artifacts and digests come first, and then texts, the newest first."""

import re
import time
from collections.abc import Iterator, Sequence
from itertools import islice

from cas.errors import Invalid
from cas.models import Project
from sciencediscovery.protocol.inspection import KINDS, Found, Hit, HitKind
from sciencediscovery.search import fulltext, indexing, names, passages
from sciencediscovery.search.models import Occurrence, Text
from sciencediscovery.search.words import folded, holds, needed_words, terms_of
from versioning.records.jsontext import printable

CATCH_UP_SECONDS = 1.0
# After this long among candidates that do not match, a page ends early, and its cursor goes on from there.
_SCAN_SECONDS = 2.0
_TEXT_KINDS = ("message", "tool", "result", "path")
_NAMES = fulltext.LAST_TEXT  # In a cursor, the place before all texts.
_BEFORE, _EXCERPT = 60, 240


def search(
    projects: Sequence[Project], query: str, *, kind: HitKind | None = None, cursor: str | None = None, limit: int
) -> Found:
    """One page of hits. The first page indexes what it can of the newest turns, and counts the rest."""
    if not (terms := terms_of(query)):
        raise Invalid("EMPTY_QUERY", "Give something to search for.")
    if not (given := re.fullmatch(r"([0-9]{1,19})\.([0-9]{1,9})", cursor or f"{_NAMES}.0")):
        raise Invalid("INVALID_REQUEST", "The cursor is not one that this search gave out.")
    start, skip = min(int(given[1]), _NAMES), int(given[2])
    pending = 0 if cursor else indexing.catch_up(projects, CATCH_UP_SECONDS)
    found = Found([], None, pending, indexing.unread(list(projects)).count())
    deadline = time.monotonic() + _SCAN_SECONDS
    for place, hits in _sources(projects, terms, [kind] if kind else list(KINDS), start, limit) if projects else ():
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


def _sources(
    projects: Sequence[Project], terms: list[str], kinds: list[HitKind], start: int, limit: int
) -> Iterator[tuple[int, Iterator[Hit]]]:
    """Each place that a cursor can name, from `start` down, with its hits."""
    if start == _NAMES:
        yield _NAMES, names.hits(projects, terms, kinds)
    project_names = {project.pk: project.name for project in projects}
    wanted: list[str] = [kind for kind in kinds if kind in _TEXT_KINDS]
    words, starts = needed_words(terms)
    size = min(limit + 1, 500)
    while wanted and (ids := fulltext.candidates(list(project_names), wanted, words, starts, up_to=start, limit=size)):
        appearances = names.first_appearances(Occurrence.objects.filter(text__in=ids))
        for text in Text.objects.filter(id__in=ids).order_by("-id").iterator(20):
            yield text.pk, _hits(text, terms, project_names[text.project_id], appearances[text.pk])
        start = ids[-1] - 1


def _hits(text: Text, terms: list[str], project: str, appearances: list[tuple[str, int]]) -> Iterator[Hit]:
    body = passages.unpacked(text.body)
    if text.kind == "path":
        paths = [file.path for file in passages.files_in(body) if file.is_new and holds(file.path, terms)]
        for run, turn in appearances:
            yield from (Hit("path", project, run, turn, "", path) for path in paths)
    elif holds(body, terms):
        excerpt = _excerpt(body, max(terms, key=len))
        yield from (Hit(text.kind, project, run, turn, text.label, excerpt) for run, turn in appearances)  # type: ignore[arg-type]


def _excerpt(body: str, term: str) -> str:
    """One line around the first place that has `term`."""
    at = folded(body).find(term)
    if not body.isascii():  # Folding changes lengths, so walk there in the text itself.
        position = 0
        while position < len(body) and (at := at - len(folded(body[position : position + 20]))) >= 0:
            position += 20
        at = position
    start = max(at - _BEFORE, 0)
    line = " ".join(body[start : start + _EXCERPT].split())
    return "…" * (start > 0) + printable(line) + "…" * (start + _EXCERPT < len(body))
