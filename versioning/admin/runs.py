"""The runs of a project, filtered and sorted."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from django.db.models import F, Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from sciencediscovery.web import paging
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.pages import links
from sciencediscovery.web.pages.routing import Nav, page, show
from versioning.admin.elapsed import Seconds
from versioning.models import Evaluation, Run
from versioning.runs import evaluations

_ORDERS: dict[str, Any] = {
    "run": F("name"),
    "status": F("status"),
    "agent": F("agent"),
    "model": F("model"),
    "turns": F("turns"),
    "tokens": F("input_tokens") + F("output_tokens"),
    "duration": Seconds("updated_at", "started_at"),
    "started": F("started_at"),
}
_TEXT_COLUMNS = ("run", "status", "agent", "model")
_EXACT = {"status": "status", "agent": "agent", "model": "model", "session": "session"}
_EXACT |= {"parent": "parent__name", "forked_from": "forked_from__name"}
_SCORE = "score:"
_ROWS, _SCORE_COLUMNS, _CHOICES = 20, 3, 100


class RunRow(NamedTuple):
    run: Run
    url: str
    tokens: int
    seconds: float
    scores: list[float | None]


class Column(NamedTuple):
    label: str
    sort: str  # The `sort` parameter of the heading's link.
    order: str  # For `aria-sort`, if the list is sorted by it.
    is_number: bool


@page("runs/", "runs", nav=Nav("Runs", 10))
def list_runs(request: HttpRequest, caller: Caller) -> HttpResponse:
    every = Run.objects.filter(project=caller.project)
    wanted = {name: value for name in (*_EXACT, "q") if (value := request.GET.get(name, "").strip())}
    found = every.filter(**{_EXACT[name]: value for name, value in wanted.items() if name != "q"})
    if text := wanted.get("q"):
        found = found.filter(Q(name__icontains=text) | Q(session__icontains=text) | Q(error__icontains=text))
    sort = request.GET.get("sort", "")
    ids = paging.by_number(request, _sorted(found, sort).values_list("id", flat=True), _ROWS)
    names = _distinct(Evaluation.objects.filter(project=caller.project), "name")
    by_score = [name for name in names if _SCORE + name == sort.removeprefix("-")]
    scores = names[:_SCORE_COLUMNS]
    if by_score and by_score[0] not in scores:  # The score that the list is sorted by must be visible.
        scores = by_score
    return show(
        request,
        caller,
        "versioning/runs.html",
        "Runs",
        page=ids,
        rows=run_rows(list(ids), scores),
        columns=[_column(key, sort) for key in [*_ORDERS, *(_SCORE + name for name in scores)]],
        other_scores=[name for name in names if name not in scores],
        wanted=wanted,
        kept={name: value for name, value in wanted.items() if name in ("session", "parent", "forked_from")},
        choices=[
            (name, plural, values, wanted.get(name))
            for name, plural, values in [
                ("status", "Any status", Run.Status.values),
                ("agent", "Any agent", _distinct(every, "agent")),
                ("model", "Any model", _distinct(every.exclude(model=""), "model")),
            ]
        ],
    )


@page("", "project-home")
def project_home(request: HttpRequest, caller: Caller) -> HttpResponse:
    return redirect(links.to("runs", caller.project))


def run_rows(ids: list[int], scores: Sequence[str] = ()) -> list[RunRow]:
    """For `versioning/parts/runs.html`, in the order of `ids`."""
    found = Run.objects.select_related("project", "forked_from", "parent").in_bulk(ids)
    scored: dict[int, dict[str, float]] = defaultdict(dict)
    latest = Evaluation.objects.filter(run__in=ids, name__in=scores, is_latest=True, turn=None)
    for run_id, name, score in latest.values_list("run", "name", "score"):
        scored[run_id][name] = score
    return [
        RunRow(
            run,
            links.run(run.project, run.name),
            run.input_tokens + run.output_tokens,
            (run.updated_at - run.started_at).total_seconds(),
            [scored[run.pk].get(name) for name in scores],
        )
        for run in filter(None, map(found.get, ids))
    ]


def _sorted(found: QuerySet[Run], sort: str) -> QuerySet[Run]:
    key = sort.removeprefix("-")
    by = evaluations.run_score(key.removeprefix(_SCORE)) if key.startswith(_SCORE) else _ORDERS.get(key)
    if by is None:
        return found.order_by("-id")
    return found.order_by(by.asc(nulls_last=True) if key == sort else by.desc(nulls_last=True), "-id")


def _column(key: str, sort: str) -> Column:
    first, second = (key, f"-{key}") if key in _TEXT_COLUMNS else (f"-{key}", key)
    label = key.removeprefix(_SCORE) if key.startswith(_SCORE) else key.capitalize()
    order = {key: "ascending", f"-{key}": "descending"}.get(sort, "")
    return Column(label, second if sort == first else first, order, key not in _TEXT_COLUMNS)


def _distinct(rows: QuerySet[Any], field: str) -> list[str]:
    return list(rows.order_by(field).values_list(field, flat=True).distinct()[:_CHOICES])
