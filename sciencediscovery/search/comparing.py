"""Comparing two targets. Two runs are compared at the first turn where they differ."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec
from django.db.models import Q

from cas.batching import batches
from cas.models import Project
from cas.references import StateRef
from sciencediscovery.protocol.inspection import Comparison, Score, Side
from sciencediscovery.search.indexing import UNREADABLE, save_fingerprints
from sciencediscovery.search.turn_pairs import TurnPairReader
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

_FIRST_BATCH = 16
_READ_AT_ONCE = 64


class _TurnRow(NamedTuple):
    pk: int
    fingerprint: str | None  # None if the index has not come to this turn yet.


def compare_targets(project: Project, a: str, b: str, *, lines: int = SHOWN_LINES) -> Comparison:
    """Files come without their lines: see `versioning.diffs.files.add_lines`."""
    source = CachedObjects(project)
    old_end, new_end = targets.resolve(project, a), targets.resolve(project, b)
    old, new = old_end, new_end
    divergence, known_equal = None, None
    left, right = old.run, new.run
    if left and right and left != right:
        divergence = _first_divergence(project, source, left, right)
        last_equal = left.turns - 1 if divergence is None else divergence - 1
        known_equal = _steps(left, right, last_equal)
        if left.name.startswith(a) and right.name.startswith(b):  # Neither target names a turn, so we choose one.
            number = last_equal if divergence is None else divergence
            old, new = _at_turn(source, left, number), _at_turn(source, right, number)
    found = compare(source, old.ref, new.ref, known=known_equal, lines=lines)
    at_end = None
    if divergence is not None and (old, new) != (old_end, new_end):
        at_end = found.try_part(
            "files_at_end", lambda: diff_trees(source, tree_of(source, old_end.ref), tree_of(source, new_end.ref))
        )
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
    for number in _turns_that_may_differ(project, a, b):
        old, new = (queries.get_turn(run, number).step for run in (a, b))
        if compare(source, old, new, known=_steps(a, b, number - 1)).in_turn:
            return number
    return None if a.turns == b.turns else min(a.turns, b.turns)


def _turns_that_may_differ(project: Project, a: Run, b: Run) -> Iterator[int]:
    """The numbers of the turns whose fingerprints differ or cannot be computed, in order.

    Runs often differ early, so it looks at a few turns first, and then at ever more.
    """
    reader = TurnPairReader(project)
    start, end, size = _lowest_shared_turn(a, b), min(a.turns, b.turns), _FIRST_BATCH
    while start < end:
        stop = min(start + size, end)
        pairs = zip(_turn_rows(a, start, stop), _turn_rows(b, start, stop), strict=False)
        unsettled = [(number, old, new) for number, (old, new) in enumerate(pairs, start) if not _known_equal(old, new)]
        for batch in batches(unsettled, _READ_AT_ONCE):
            lacking = [row.pk for _number, old, new in batch for row in (old, new) if not row.fingerprint]
            computed = _compute_fingerprints(project, reader, lacking)
            for number, old, new in batch:
                old_fingerprint = old.fingerprint or computed.get(old.pk)
                new_fingerprint = new.fingerprint or computed.get(new.pk)
                if not old_fingerprint or old_fingerprint != new_fingerprint:
                    yield number
        start, size = stop, size * 16


def _turn_rows(run: Run, start: int, stop: int) -> Iterator[_TurnRow]:
    rows = queries.turns_of(run).filter(turn__gte=start, turn__lt=stop)
    return map(_TurnRow._make, rows.values_list("id", "fingerprint__value"))


def _known_equal(old: _TurnRow, new: _TurnRow) -> bool:
    if old.pk == new.pk:  # A fork shares the rows of the turns that it inherits.
        return True
    return bool(old.fingerprint) and old.fingerprint == new.fingerprint


def _compute_fingerprints(project: Project, reader: TurnPairReader, turn_ids: list[int]) -> dict[int, str]:
    """By turn id, without the turns that cannot be read. They are saved, for the next comparison."""
    found = {}
    for pk, step in Turn.objects.filter(id__in=turn_ids).order_by("id").values_list("id", "step"):
        with suppress(*UNREADABLE):
            turn, previous = reader.read(step)
            found[pk] = turn.fingerprint(turn.gained(previous))
    if found:
        save_fingerprints(project, found)
    return found


def _lowest_shared_turn(a: Run, b: Run) -> int:
    return max(map(queries.lowest_turn, (a, b)))


def _steps(a: Run, b: Run, number: int) -> tuple[StateRef, StateRef] | None:
    """Each run's step for this turn, or None if that is before their first turns."""
    if number < _lowest_shared_turn(a, b):
        return None
    return queries.get_turn(a, number).step, queries.get_turn(b, number).step


def _at_turn(source: CachedObjects, run: Run, number: int) -> Target:
    """The run's turn of this number. If it has none, the state that the run ended in."""
    if queries.lowest_turn(run) <= number < run.turns:
        return Target(queries.get_turn(run, number).step, run, number)
    last = targets.latest(run)
    if last.turn is None:
        return last
    return Target(records.read_kind(source, last.ref, TrajectoryStep).after, run)


def _side(target: Target) -> Side:
    run = target.run
    return Side(target.ref, run.name if run else None, target.turn, run.turns if run else None)


def _scores(old: Target, new: Target) -> list[Score]:
    """The current scores of both runs, and of the two turns."""
    rows: dict[tuple[bool, str], Score] = {}
    for side, target in (("a", old), ("b", new)):
        if not target.run:
            continue
        for found in target.run.evaluations.filter(Q(turn=None) | Q(turn=target.turn), is_latest=True):
            is_of_turn = found.turn is not None
            score = rows.setdefault((is_of_turn, found.name), Score(found.name, "turn" if is_of_turn else "run"))
            setattr(score, side, found.score)
    return [rows[key] for key in sorted(rows)]
