"""A run: a row for each turn, with its chart, scores, forks and subagents."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from django.db.models import Count, F, Max, Q, QuerySet, Sum
from django.http import HttpRequest, HttpResponse

from sciencediscovery.web import paging
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.pages import links
from sciencediscovery.web.pages.parts import part
from sciencediscovery.web.pages.routing import page, show
from versioning.admin.elapsed import Seconds
from versioning.admin.turn_details import attempts_at, publications, scores
from versioning.cached_objects import CachedObjects
from versioning.models import Run, Turn
from versioning.runs import queries

_FILTERS = {
    "errors": ("Tool errors", Q(tool_errors__gt=0)),
    "files": ("File changes", Q(files_added__gt=0) | Q(files_changed__gt=0) | Q(files_removed__gt=0)),
    "retries": ("Retries", Q(attempts__gt=1)),
    "compaction": ("Compaction", Q(messages_dropped__gt=0)),
    "subagents": ("Subagents", Q(subagents__gt=0)),
}
ROWS, _BARS, _RELATIVES = 40, 40, 30


class Bar(NamedTuple):
    """One turn, or in a long run the largest of several. Heights are percentages."""

    url: str
    label: str
    tokens: float
    output: float
    time: float
    has_errors: bool


@page("runs/<name:run>/", "run")
def timeline(request: HttpRequest, caller: Caller, run: str) -> HttpResponse:
    found = queries.get_run(caller.project, run)
    turns = queries.turns_of(found)
    only = request.GET.get("only", "")
    is_live = found.status == Run.Status.RUNNING
    listed = turns.filter(_FILTERS[only][1]) if only in _FILTERS else turns
    shown = paging.by_number(request, listed, ROWS, default=found.turns + 1 if is_live else 1)
    counts = turns.aggregate(**{f"n_{key}": Count("pk", filter=test) for key, (_, test) in _FILTERS.items()})
    return show(
        request,
        caller,
        "versioning/timeline.html",
        found.name,
        run=found,
        is_live=is_live,
        seconds=found.updated_at - found.started_at,
        page=shown,
        rows=list(_rows(found, list(shown))),
        only=only if only in _FILTERS else "",
        filters=[(key, label, counts[f"n_{key}"]) for key, (label, _) in _FILTERS.items() if counts[f"n_{key}"]],
        chart=_chart(found, turns),
        unfinished=part(lambda: attempts_at(CachedObjects(caller.project), found, found.turns)),
        scores=found.evaluations.filter(turn=None, is_latest=True).order_by("name")[:_RELATIVES],
        family=_family(found),
        subagents=found.subagents.order_by("id")[:_RELATIVES],
    )


def _rows(run: Run, turns: list[Turn]) -> Iterator[dict[str, Any]]:
    extras: dict[tuple[str, int | None], list[Any]] = defaultdict(list)
    for kind, found in (("published", publications(turns)), ("scores", scores(run, turns))):
        for item in found:
            extras[kind, item.turn].append(item)
    base = links.run(run.project, run.name)
    for turn in turns:
        names = turn.tools.splitlines()
        yield {
            "turn": turn,
            "url": f"{base}turns/{turn.turn}/",
            "tools": [(name, names.count(name)) for name in list(dict.fromkeys(names))[:8]],
            "tokens": turn.input_tokens + turn.output_tokens or None,
            "seconds": turn.finished_at - turn.started_at if turn.started_at and turn.finished_at else None,
            "published": extras["published", turn.turn][:5],
            "scores": extras["scores", turn.turn][:5],
        }


def _chart(run: Run, turns: QuerySet[Turn]) -> dict[str, Any] | None:
    width = max(math.ceil(run.turns / _BARS), 1)  # Turns to a bar.
    groups = list(
        turns.values(group=F("turn") / width)
        .annotate(
            tokens=Max(F("input_tokens") + F("output_tokens")),
            output=Max("output_tokens"),
            time=Max(Seconds("finished_at", "started_at"), default=0),
            errors=Sum("tool_errors"),
        )
        .order_by("group")
    )
    tokens, time = (max([0, *(group[key] for group in groups)]) for key in ("tokens", "time"))
    if len(groups) < 2 or not (tokens or time):
        return None
    base, bars = links.run(run.project, run.name), []
    for group in groups:
        first, taken = group["group"] * width, max(group["time"], 0)
        which = f"Turn {first}" if width == 1 else f"Turns {first} to {min(first + width, run.turns) - 1}, at most"
        bars.append(
            Bar(
                f"{base}turns/{first}/" if width == 1 else f"{base}?page={first // ROWS + 1}#t{first}",
                f"{which}: {group['tokens']:,} tokens, {taken:.2f} s",
                round(100 * group["tokens"] / (tokens or 1), 1),
                round(100 * group["output"] / (tokens or 1), 1),
                round(100 * taken / (time or 1), 1),
                bool(group["errors"]),
            )
        )
    return {"bars": bars, "slots": max(len(bars), 12), "tokens": tokens, "time": time}


def _family(run: Run) -> list[tuple[range, Run]]:
    """The fork tree around a run, as (indentation, run): its origins, their other forks, and its own."""
    line = [run]
    while line[0].forked_from and len(line) < 6:
        line.insert(0, line[0].forked_from)
    known = {member.pk: member for member in line}
    level = line
    while level and len(known) < _RELATIVES:
        forks = Run.objects.filter(forked_from__in=level).exclude(pk__in=known).order_by("id")
        level = list(forks[: _RELATIVES - len(known)])
        known |= {fork.pk: fork for fork in level}

    def branch(member: Run, depth: int) -> Iterator[tuple[range, Run]]:
        yield range(depth), member
        for pk in sorted(known):
            if known[pk].forked_from_id == member.pk:
                yield from branch(known[pk], depth + 1)

    return list(branch(line[0], 0)) if len(known) > 1 else []
