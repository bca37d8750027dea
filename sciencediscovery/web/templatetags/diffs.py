"""`{% load diffs %}`: how every page shows what `versioning.diffs` found.

With `split=True` the two sides stand next to each other, which needs the full width of a page.
"""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby, islice, zip_longest
from typing import Any

import msgspec
from django import template
from django.utils.html import escape, format_html
from django.utils.safestring import SafeString, mark_safe

from sciencediscovery.web.pages import links
from versioning.diffs.alignment import gaps
from versioning.diffs.files import FileChange, FileSide
from versioning.diffs.lines import Line, TextDiff
from versioning.diffs.values import ValueChange

register = template.Library()

_SHOWN_CHANGES, _SHOWN_CHARACTERS, _MARKED_WORDS = 100, 4_000, 120
_TONES = {"added": "good", "removed": "bad", "changed": "warn"}
_LINE_CLASSES = {" ": "", "-": "removed", "+": "added"}
_IMAGES = ("png", "jpg", "jpeg", "gif", "webp", "svg")
# The first bytes of PNG, JPEG, GIF and WebP, in base64.
_IMAGE_STARTS = {"iVBORw0KGgo": "png", "/9j/": "jpeg", "R0lGOD": "gif", "UklGR": "webp"}
_words = re.compile(r"\w+|\s+|.").findall


@register.simple_tag
def text_diff(diff: TextDiff, *, split: bool = False) -> SafeString:
    """A line diff, with the words that differ marked."""
    split = split and bool(diff.added and diff.removed)
    rows = _split_rows if split else _unified_rows
    bodies = "".join(f"<tbody>{''.join(rows(hunk))}</tbody>" for hunk in diff.hunks)
    columns = "<col class=n><col>" * 2 if split else "<col class=n><col class=n><col>"
    table = f'<table class="lines"><colgroup>{columns}</colgroup>{bodies}</table>'
    if diff.truncated:
        table += f'<p class="cut muted">Cut short. In all, {diff.added:,} lines added and {diff.removed:,} removed.</p>'
    return mark_safe(table)  # noqa: S308 - `_cell` escapes


@register.inclusion_tag("browser/diffs/values.html")
def value_changes(changes: Iterable[ValueChange], *, split: bool = False) -> dict[str, Any]:
    """Changes by path. Long strings get a line diff, and images stand next to each other."""
    rest = iter(changes)
    rows = [_value_row(change) for change in islice(rest, _SHOWN_CHANGES)]
    return {"rows": rows, "more": sum(1 for _ in rest), "split": split}


@register.inclusion_tag("browser/diffs/files.html")
def file_changes(
    changes: Iterable[FileChange], project: object, *, old: object = None, new: object = None, split: bool = False
) -> dict[str, Any]:
    """Files with their line diffs or images. `old` and `new` are the TARGETs whose files the paths link to."""
    rows = []
    for change in changes:
        sides = [_file_side(project, change.path, side) for side in (change.old, change.new)]
        target = new if change.new else old
        rows.append(
            {
                "change": change,
                "tone": _TONES[change.kind],
                "url": target and links.file(project, target, change.path),
                "sides": sides,
                "has_images": any(side and side["image"] for side in sides),
            }
        )
    return {"rows": rows, "split": split}


def _file_side(project: object, path: str, side: FileSide | None) -> dict[str, Any] | None:
    if side is None:
        return None
    extension = path.rpartition(".")[2].lower()
    return {
        **msgspec.structs.asdict(side),
        "image": side.content and extension in _IMAGES and links.inline(project, side.content, extension),
        "download": side.content and links.download(project, side.content, path.rpartition("/")[2]),
    }


def _value_row(change: ValueChange) -> dict[str, Any]:
    old = None if change.kind == "added" else _value(change.old)
    new = None if change.kind == "removed" else _value(change.new)
    is_image = any(side and "image" in side for side in (old, new))
    return {
        "label": change.label,
        "kind": change.kind,
        "tone": _TONES.get(change.kind, ""),
        "text": None if is_image else change.text_diff(),
        "sides": [(tone, side) for tone, side in (("removed", old), ("added", new)) if side],
    }


def _value(value: Any) -> dict[str, str]:
    if isinstance(value, str):
        if value.startswith("data:image/"):
            return {"image": value}
        for start, kind in _IMAGE_STARTS.items():
            if value.startswith(start) and len(value) > 40:
                return {"image": f"data:image/{kind};base64,{value}"}
    plain = msgspec.to_builtins(value)
    text = json.dumps(plain, ensure_ascii=False)
    if len(text) > 80:
        text = value if isinstance(value, str) else json.dumps(plain, ensure_ascii=False, indent=2)
    rest = len(text) - _SHOWN_CHARACTERS
    return {"text": text[:_SHOWN_CHARACTERS] + (f"\n… and {rest:,} more characters" if rest > 0 else "")}


def _blocks(hunk: list[Line]) -> Iterator[list[tuple[str, str, Line | None, Line | None]]]:
    """Split a hunk into blocks of equal or changed lines. Each row is (old cell, new cell, old line, new line)."""
    for is_equal, group in groupby(hunk, lambda line: line.sign == " "):
        lines = list(group)
        old = [line for line in lines if line.sign != "+"]
        new = [line for line in lines if line.sign != "-"]
        yield [
            (_cell(left, None if is_equal else right), _cell(right, None if is_equal else left), left, right)
            for left, right in zip_longest(old, new)
        ]


def _split_rows(hunk: list[Line]) -> Iterator[str]:
    for block in _blocks(hunk):
        for left, right, old, new in block:
            yield f"<tr><th>{old.old if old else ''}</th>{left}<th>{new.new if new else ''}</th>{right}</tr>"


def _unified_rows(hunk: list[Line]) -> Iterator[str]:
    for block in _blocks(hunk):
        cells = [(left, old) for left, _, old, _ in block if old]
        cells += [(right, new) for _, right, _, new in block if new and new.sign == "+"]
        yield from (f"<tr><th>{line.old or ''}</th><th>{line.new or ''}</th>{cell}</tr>" for cell, line in cells)


def _cell(line: Line | None, other: Line | None) -> str:
    if line is None:
        return '<td class="none"></td>'
    text = line.text.rstrip("\r\n")
    html: str = escape(text)
    if other:
        other_text = other.text.rstrip("\r\n")
        html = _marked(text, other_text, "del" if line.sign == "-" else "ins")
        if (ending := line.text[len(text) :]) != other.text[len(other_text) :] and text == other_text:
            html += format_html(" <small>{}</small>", ending.replace("\r", "CR").replace("\n", "LF") or "no newline")
    return f'<td class="{_LINE_CLASSES[line.sign]}">{html}</td>'


def _marked(text: str, other_text: str, tag: str) -> str:
    """`text` as HTML. The words that `other_text` lacks are in `tag`, unless that would be most of them."""
    words, others = _words(text), _words(other_text)
    if len(words) + len(others) > 2 * _MARKED_WORDS:  # Coarser pieces bound the work for each line.
        words, others = (
            re.findall(r"(?s)(?:[^.,;]*[.,;]|[^.,;]+)", side)[:_MARKED_WORDS] for side in (text, other_text)
        )
        words.append(text[sum(map(len, words)) :])
    found = [gap.old for gap in gaps(words, others) if gap.old]
    if sum(len(word) for gap in found for word in words[gap.start : gap.stop]) > 0.7 * len(text):
        return escape(text)
    html, at = "", 0
    for gap in found:
        html += f"{escape(''.join(words[at : gap.start]))}<{tag}>{escape(''.join(words[gap.start : gap.stop]))}</{tag}>"
        at = gap.stop
    return html + escape("".join(words[at:]))
