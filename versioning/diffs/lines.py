"""Line diffs of text."""

import re
from collections.abc import Iterator
from itertools import islice
from os.path import commonprefix
from typing import Literal, NamedTuple

import msgspec

from versioning.diffs.alignment import Gap, gaps

SHOWN_LINES = 2_000
LINE_CHARACTERS = 2_000
_CONTEXT = 3
# Not `splitlines`, which also breaks at form feeds and Unicode separators.
_split = re.compile(r"[^\n]*\n|[^\n]+").findall


class Line(msgspec.Struct, gc=False):
    """`old` and `new` number from 1. `text` keeps its line ending; of a very long line it is the part that differs."""

    sign: Literal[" ", "-", "+"]
    old: int | None
    new: int | None
    text: str


class TextDiff(msgspec.Struct):
    """`added` and `removed` count all lines, also when the hunks were cut short."""

    hunks: list[list[Line]]
    added: int
    removed: int
    truncated: bool = False


class _Sides(NamedTuple):
    old: list[str]
    new: list[str]


def diff_text(old: str, new: str, *, limit: int = SHOWN_LINES) -> TextDiff:
    """At most `limit` lines, with three of context around each change."""
    sides = _Sides(_split(old), _split(new))
    found = gaps(*sides)
    hunks: list[list[Line]] = []
    truncated, room = False, limit
    for group in _groups(found):
        lines = list(islice(_hunk(sides, group, limit), room + 1))
        truncated = len(lines) > room or any(max(map(len, gap)) > _lines_per_side(gap, limit) for gap in group)
        if room:
            hunks.append(lines[:room])
        room -= len(lines)
        if truncated:
            break
    return TextDiff(hunks, sum(len(gap.new) for gap in found), sum(len(gap.old) for gap in found), truncated)


def _groups(found: list[Gap]) -> list[list[Gap]]:
    """Gaps whose contexts touch share a hunk."""
    groups: list[list[Gap]] = []
    for gap in found:
        if groups and gap.old.start - groups[-1][-1].old.stop <= 2 * _CONTEXT:
            groups[-1].append(gap)
        else:
            groups.append([gap])
    return groups


def _lines_per_side(gap: Gap, limit: int) -> int:
    """A replacement that is over the limit gets half of it for each side, so that the new lines show too."""
    return limit // 2 if gap.old and gap.new and len(gap.old) + len(gap.new) > limit else limit


def _hunk(sides: _Sides, group: list[Gap], limit: int) -> Iterator[Line]:
    def context(positions: range, shift: int) -> Iterator[Line]:
        return (Line(" ", i + 1, i + shift + 1, _cut(sides.old[i])) for i in positions)

    at = max(group[0].old.start - _CONTEXT, 0)
    for gap in group:
        yield from context(range(at, gap.old.start), gap.new.start - gap.old.start)
        share = _lines_per_side(gap, limit)
        for k, i in enumerate(gap.old[:share]):
            yield Line("-", i + 1, None, _cut(sides.old[i], sides.new[gap.new[k]] if k < len(gap.new) else ""))
        for k, j in enumerate(gap.new[:share]):
            yield Line("+", None, j + 1, _cut(sides.new[j], sides.old[gap.old[k]] if k < len(gap.old) else ""))
        if max(map(len, gap)) > share:
            return
        at = gap.old.stop
    yield from context(range(at, min(at + _CONTEXT, len(sides.old))), group[-1].new.stop - at)


def _cut(line: str, other: str = "") -> str:
    """Shorten a very long line to the part around its first difference from `other`."""
    if len(line) <= LINE_CHARACTERS:
        return line
    start = max(len(commonprefix([line, other])) - 80, 0)  # noqa: RUF071 - text, not paths
    end = start + LINE_CHARACTERS
    before = "…" if start > 0 else ""
    after = "…\n" if end < len(line) else ""
    return before + line[start:end] + after
