"""Comparing two targets. Two runs are compared at the first turn where they part."""

from collections.abc import Iterator
from contextlib import suppress

import msgspec
from django.db.models import Q

from cas.models import Project
from cas.references import StateRef
from sciencediscovery.protocol.inspection import Comparison, Score, Side
from sciencediscovery.search.indexing import UNREADABLE, save_fingerprints
from sciencediscovery.search.turn_pairs import Turns
from versioning import records
from versioning.cached_objects import CachedObjects
from versioning.diffs.comparison import compare
from versioning.diffs.files import diff_trees
from versioning.diffs.lines import SHOWN_LINES
from versioning.models import Run, Turn
from versioning.records.kinds import TrajectoryStep
from versioning.runs import queries, targets
from versioning.runs.targets import Target
from versioning.runs.turn_reader import tree_of

_FIRST_BATCH, _READ_AT_ONCE = 16, 64


def compare_targets(project: Project, a: str, b: str, *, lines: int = SHOWN_LINES) -> Comparison:
    """Files come without their lines: see `versioning.diffs.files.add_lines`."""
    source = CachedObjects(project)
    old, new = ends = targets.resolve(project, a), targets.resolve(project, b)
    divergence, known = None, None
    if (left := old.run) and (right := new.run) and left != right:
        divergence = _first_divergence(project, source, left, right)
        equal = left.turns if divergence is None else divergence
        known = _steps(left, right, equal - 1)
        if left.name.startswith(a) and right.name.startswith(b):  # Neither names a turn.
            old, new = (_at(source, run, equal - (divergence is None)) for run in (left, right))
    found = compare(source, old.ref, new.ref, known=known, lines=lines)
    at_end = None
    if divergence is not None and (old, new) != ends:
        at_end = found.try_part("files_at_end", lambda: diff_trees(source, *(tree_of(source, e.ref) for e in ends)))
    return Comparison(
        a=_side(old),
        b=_side(new),
        divergence=divergence,
        files_at_end=at_end,
        scores=_scores(old, new),
        **msgspec.structs.asdict(found),
    )


def _first_divergence(project: Project, source: CachedObjects, a: Run, b: Run) -> int | None:
    """The first turn that differs, that cannot be read, or that only one run has."""
    for number in _suspects(project, a, b):
        old, new = (queries.get_turn(run, number).step for run in (a, b))
        if compare(source, old, new, known=_steps(a, b, number - 1)).in_turn:
            return number
    return None if a.turns == b.turns else min(a.turns, b.turns)


def _suspects(project: Project, a: Run, b: Run) -> Iterator[int]:
    """The turns whose fingerprints differ. Those that the index has not come to yet are worked out, and kept."""
    start, size, turns = _lowest(a, b), _FIRST_BATCH, Turns(project)
    while start < (shared := min(a.turns, b.turns)):
        wanted = {"turn__gte": start, "turn__lt": min(start + size, shared)}
        sides = [queries.turns_of(run).filter(**wanted).values_list("id", "fingerprint__value") for run in (a, b)]
        open_pairs = [
            (number, pair)
            for number, pair in enumerate(zip(*sides, strict=False), start)
            if pair[0] != pair[1] and (pair[0][1] != pair[1][1] or not pair[0][1])
        ]
        for first in range(0, len(open_pairs), _READ_AT_ONCE):
            batch = open_pairs[first : first + _READ_AT_ONCE]
            worked_out = _fingerprints(project, turns, [pk for _, pair in batch for pk, mark in pair if not mark])
            for number, pair in batch:
                old, new = (mark or worked_out.get(pk) for pk, mark in pair)
                if old != new or not old:
                    yield number
        start, size = start + size, size * 16


def _fingerprints(project: Project, turns: Turns, turn_ids: list[int]) -> dict[int, str]:
    found = {}
    for pk, step in Turn.objects.filter(id__in=turn_ids).order_by("id").values_list("id", "step"):
        with suppress(*UNREADABLE):
            turn, previous = turns.read(step)
            found[pk] = turn.fingerprint(turn.gained(previous))
    if found:
        save_fingerprints(project, found)
    return found


def _lowest(a: Run, b: Run) -> int:
    return max(map(queries.lowest_turn, (a, b)))


def _steps(a: Run, b: Run, number: int) -> tuple[StateRef, StateRef] | None:
    return None if number < _lowest(a, b) else (queries.get_turn(a, number).step, queries.get_turn(b, number).step)


def _at(source: CachedObjects, run: Run, number: int) -> Target:
    """A run that has no such turn stands for the state that it is in."""
    if queries.lowest_turn(run) <= number < run.turns:
        return Target(queries.get_turn(run, number).step, run, number)
    last = targets.latest(run)
    return last if last.turn is None else Target(records.read_kind(source, last.ref, TrajectoryStep).after, run)


def _side(target: Target) -> Side:
    run = target.run
    return Side(target.ref, run.name if run else None, target.turn, run.turns if run else None)


def _scores(old: Target, new: Target) -> list[Score]:
    """The current scores of both runs, and of the two turns."""
    rows: dict[tuple[bool, str], Score] = {}
    for side, target in (("a", old), ("b", new)):
        current = (
            target.run.evaluations.filter(Q(turn=None) | Q(turn=target.turn), is_latest=True) if target.run else ()
        )
        for found in current:
            key = found.turn is not None, found.name
            setattr(rows.setdefault(key, Score(found.name, "turn" if key[0] else "run")), side, found.score)
    return [rows[key] for key in sorted(rows)]
