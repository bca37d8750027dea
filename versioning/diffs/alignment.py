"""Finding where two sequences differ, in time proportional to their length.

Items that occur exactly once on each side are matched first, as in patience diff. A stretch that has no such item is
searched with Myers' algorithm. The total work is limited. Once it is used up, the rest counts as replaced, so the
diff is still correct but may not be the shortest.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

_WORK_PER_ITEM, _LEAST_WORK = 8, 200_000


class Gap(NamedTuple):
    """The positions of a stretch that the sequences disagree on. One side may be empty."""

    old: range
    new: range


def gaps(old: Sequence[Hashable], new: Sequence[Hashable]) -> list[Gap]:
    """The stretches where the sequences differ, in order. Everything outside them is equal."""
    work = _LEAST_WORK + _WORK_PER_ITEM * (len(old) + len(new))
    found, pending = [], [Gap(range(len(old)), range(len(new)))]
    while pending:
        gap = _trimmed(old, new, pending.pop())
        if gap.old and gap.new and work > 0:
            left, right = old[gap.old.start : gap.old.stop], new[gap.new.start : gap.new.stop]
            work -= len(left) + len(right)
            if anchors := _anchors(left, right):
                pending += reversed(_between(gap, anchors))
            else:
                matches, work = _myers(left, right, work)
                found += _between(gap, matches)
        elif gap.old or gap.new:
            found.append(gap)
    return found


def _trimmed(old: Sequence[Hashable], new: Sequence[Hashable], gap: Gap) -> Gap:
    x, x_end, y, y_end = gap.old.start, gap.old.stop, gap.new.start, gap.new.stop
    while x < x_end and y < y_end and old[x] == new[y]:
        x, y = x + 1, y + 1
    while x < x_end and y < y_end and old[x_end - 1] == new[y_end - 1]:
        x_end, y_end = x_end - 1, y_end - 1
    return Gap(range(x, x_end), range(y, y_end))


def _between(gap: Gap, matches: Iterable[tuple[int, int]]) -> list[Gap]:
    """Split `gap` at `matches`, which are pairs of positions of equal items, counted from the start of the gap."""
    left, x, y = [], 0, 0
    for i, j in [*matches, (len(gap.old), len(gap.new))]:
        if i > x or j > y:
            left.append(Gap(gap.old[x:i], gap.new[y:j]))
        x, y = i + 1, j + 1
    return left


def _anchors(old: Sequence[Hashable], new: Sequence[Hashable]) -> list[tuple[int, int]]:
    """The longest chain of items that occur once on each side, and in the same order."""
    in_old, in_new = Counter(old), Counter(new)
    place = {item: j for j, item in enumerate(new) if in_new[item] == 1 and in_old.get(item) == 1}
    pairs = [(i, place[item]) for i, item in enumerate(old) if item in place]
    ends: list[int] = []  # For each length of chain, the lowest position in `new` that one ends at.
    lengths = []
    for _i, j in pairs:
        lengths.append(length := bisect_left(ends, j))
        ends[length : length + 1] = [j]
    chain: list[tuple[int, int]] = []
    for pair, length in zip(reversed(pairs), reversed(lengths), strict=True):
        if length == len(ends) - 1 - len(chain):
            chain.append(pair)
    return chain[::-1]


def _myers(old: Sequence[Hashable], new: Sequence[Hashable], work: int) -> tuple[list[tuple[int, int]], int]:
    """The matching positions of a shortest edit, and the work left over. If `work` runs out, nothing matches."""
    if set(old).isdisjoint(new):
        return [], work
    rounds = [{1: 0}]  # After each number of edits, how far into `old` each diagonal has come.
    while work > 0:
        last, edits, reached = rounds[-1], len(rounds) - 1, {}
        for diagonal in range(-edits, edits + 1, 2):
            x = start = _step(last, diagonal)[1]
            while x < len(old) and x - diagonal < len(new) and old[x] == new[x - diagonal]:
                x += 1
            reached[diagonal] = x
            work -= 1 + x - start
            if x >= len(old) and x - diagonal >= len(new):
                return _trace_back(rounds, diagonal, x), work
        rounds.append(reached)
    return [], work


def _step(last: dict[int, int], diagonal: int) -> tuple[int, int]:
    """The diagonal from which one more edit gets furthest along this one, and where it lands."""
    down, across = last.get(diagonal + 1, -1), last.get(diagonal - 1, -2) + 1
    return (diagonal + 1, down) if down >= across else (diagonal - 1, across)


def _trace_back(rounds: list[dict[int, int]], diagonal: int, x: int) -> list[tuple[int, int]]:
    matches: list[tuple[int, int]] = []
    for last in reversed(rounds):
        origin, start = _step(last, diagonal)
        matches += ((i, i - diagonal) for i in range(x - 1, start - 1, -1))
        diagonal, x = origin, last[origin]
    return matches[::-1]
