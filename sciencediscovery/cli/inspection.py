"""Comparing and searching runs."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from sciencediscovery.cli.base import json_option, main, print_json, print_table, safe, say, with_project, working

if TYPE_CHECKING:
    from sciencediscovery.protocol.inspection import Comparison
    from sciencediscovery.sdk.project import Project
    from versioning.diffs.files import ContentDiff, FileChange, FileSide
    from versioning.diffs.lines import TextDiff
    from versioning.diffs.values import ValueChange

_COLOURS = {"-": "red", "+": "green", "@": "cyan"}
_KINDS = ["message", "tool", "result", "path", "artifact", "run", "digest"]
_SHOWN_CHARACTERS = 2_000


@main.command()
@click.argument("a", metavar="TARGET")
@click.argument("b", metavar="TARGET")
@click.option("--path", help="Of the files, only this one, or those below it.")
@click.option(
    "--lines", type=click.IntRange(0, 1_000_000), default=100_000, show_default=True, help="Of files' line diffs."
)
@json_option
@with_project
def diff(project: "Project", a: str, b: str, path: str | None, lines: int, as_json: bool) -> None:
    """Compare two runs where they first differ, or two turns, snapshots or objects."""
    with working("Comparing"):
        found = project.diff(a, b, path=path, lines=lines)
    if as_json:
        print_json(found)
    else:
        styled = (
            click.style(safe(line), fg=_COLOURS[line[0]]) if line[:1] in _COLOURS else safe(line)
            for line in _report(found)
        )
        click.echo("\n".join(styled))
    notes = [change.note for change in (*found.files, *(found.files_at_end or ())) if change.is_damaged]
    notes += [found.content.note] if found.content and found.content.is_damaged else []
    if damage := [f"{fault.code}: {fault.message}" for fault in found.faults] + notes:
        say("\n".join(f"Error {line}" for line in dict.fromkeys(damage)), err=True)
        raise SystemExit(1)


def _report(found: "Comparison") -> Iterator[str]:
    from versioning.diffs.comparison import VALUE_PARTS

    yield from (f"--- {found.a.target}", f"+++ {found.b.target}", found.verdict)
    for part, title in VALUE_PARTS.items():
        if changes := getattr(found, part):
            yield f"\n{title}"
            for change in changes:
                yield from _value_lines(change)
    above = {file.path: (file.old, file.new) for file in found.files}
    for title, files in (("Files", found.files), ("Files at the end of each run", found.files_at_end)):
        if files:
            yield f"\n{title}"
        for file in files or ():
            yield f"  {file.kind} {file.path}{_file_types(file.old, file.new)}"
            is_repeat = files is not found.files and above.get(file.path) == (file.old, file.new)
            yield from ["    As above."] if is_repeat else _content_lines(file)
    if found.content:
        yield from _content_lines(found.content)
    if found.scores:
        yield "\nScores"
    for score in found.scores:
        old, new = ("none" if value is None else value for value in (score.a, score.b))
        yield f"  {score.name}{' (turn)' if score.of == 'turn' else ''}: {old} -> {new}"


def _value_lines(change: "ValueChange") -> Iterator[str]:
    yield f"  {change.kind} {change.label}".rstrip()
    if text := change.text_diff():
        yield from _hunk_lines(text)
        return
    if change.kind != "added":
        yield f"-{_one_line(change.old)}"
    if change.kind != "removed":
        yield f"+{_one_line(change.new)}"


def _one_line(value: Any) -> str:
    import msgspec

    text = json.dumps(msgspec.to_builtins(value), ensure_ascii=False)
    rest = len(text) - _SHOWN_CHARACTERS
    return text[:_SHOWN_CHARACTERS] + (f"… and {rest:,} more characters: see --json" if rest > 0 else "")


def _file_types(old: "FileSide | None", new: "FileSide | None") -> str:
    """A note such as ` (file -> executable)`, unless both sides are ordinary files."""
    sides = [_file_type(side) for side in (old, new) if side]
    return "" if set(sides) == {"file"} else f" ({' -> '.join(dict.fromkeys(sides))})"


def _file_type(side: "FileSide") -> str:
    if side.target:
        return f"link to {side.target}"
    return "executable" if side.executable else side.type


def _content_lines(found: "ContentDiff | FileChange") -> Iterator[str]:
    if found.text:
        yield from _hunk_lines(found.text)
    if found.note:
        yield f"    {found.note}"


def _hunk_lines(text: "TextDiff") -> Iterator[str]:
    for hunk in text.hunks:
        old, new = [line.old for line in hunk if line.old], [line.new for line in hunk if line.new]
        yield f"@@ -{min(old, default=0)},{len(old)} +{min(new, default=0)},{len(new)} @@"
        yield from (line.sign + line.text.removesuffix("\n") for line in hunk)
    if text.truncated:
        yield f"    Cut short. In all, {text.added:,} lines added and {text.removed:,} removed."


@main.command()
@click.argument("words", nargs=-1, required=True)
@click.option("--kind", type=click.Choice(_KINDS, case_sensitive=False), help="Only hits of this kind.")
@click.option("--limit", type=click.IntRange(1), help="At most this many hits.  [default: all]")
@json_option
@with_project
def search(project: "Project", words: tuple[str, ...], as_json: bool, **wanted: Any) -> None:
    """Find messages, tool calls and results, paths, artifacts, runs and digests that hold all the WORDS."""
    with working("Searching") as tell:
        hits = project.search(
            " ".join(words), on_indexing=lambda left: tell(f"Indexing: {left:,} turns left"), **wanted
        )
    if as_json:
        print_json(hits)
    elif hits:
        places = ((hit.run or "") + ("" if hit.turn is None else f"@{hit.turn}") for hit in hits)
        print_table(
            ("FIRST SEEN", "KIND", "WHAT", "TEXT"),
            ((place, hit.kind, hit.label[:40], hit.text) for place, hit in zip(places, hits, strict=True)),
        )
    else:
        say("Nothing found.", err=True)
