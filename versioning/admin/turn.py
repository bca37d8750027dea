"""One turn: what the model saw, what it did, and what that changed."""

from collections.abc import Iterable
from functools import cached_property
from itertools import islice
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.template.loader import render_to_string
from django.utils.safestring import SafeString

from cas.errors import NotFound
from sciencediscovery.web import paging
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.pages import links
from sciencediscovery.web.pages.parts import part
from sciencediscovery.web.pages.routing import page, show
from sciencediscovery.web.rendering import markup
from sciencediscovery.web.rendering.conversation import Conversation, role_of
from versioning import records
from versioning.admin.model_input import Changes, ModelInput, Row
from versioning.admin.timeline import ROWS
from versioning.admin.turn_details import attempts_at, publications, scores
from versioning.cached_objects import CachedObjects
from versioning.conversations import dialects
from versioning.diffs import files, values
from versioning.models import Run, Turn
from versioning.records import kinds
from versioning.runs import queries
from versioning.runs.turn_reader import PastAttempt, PastState, PastTurn

_TURN = "runs/<name:run>/turns/<int:number>/"
_LATEST, _MESSAGES, _FILES, _EVENTS, _RELATED = 4, 20, 10, 100, 50


class Reading:
    """A committed turn, or the attempt that `?attempt=` names. After a run's last turn there are only attempts."""

    def __init__(self, request: HttpRequest, caller: Caller, run: str, number: int) -> None:
        self.run, self.number = queries.get_run(caller.project, run), number
        self.source = CachedObjects(caller.project)
        self.is_whole = "whole" in request.GET
        is_next = number == self.run.turns
        self.row = None if is_next else queries.get_turn(self.run, number)
        has_failures = self.row is None or self.row.attempts > 1
        self.attempts = part(lambda: attempts_at(self.source, self.run, number) if has_failures else [])
        known, chosen = self.attempts.value or [], paging.whole_number(request, "attempt")
        if is_next and not known:
            raise self.attempts.error or NotFound("TURN_NOT_FOUND", f"Run {run} has not begun turn {number}.")
        if chosen is not None and chosen >= len(known) - (not is_next):
            chosen = None
        self.attempt = known[-1 if chosen is None else chosen] if is_next or chosen is not None else None

    @cached_property
    def past(self) -> PastAttempt:
        if self.attempt:
            return self.attempt.past
        assert self.row
        return PastTurn(self.source, self.row.step)

    @cached_property
    def earlier(self) -> PastTurn | None:
        """The turn before, by the parent chain. A run's first turn has none, even where the original chained them."""
        parent = self.past.before.record.predecessor
        return PastTurn(self.source, parent) if parent and self.number else None

    @cached_property
    def changes(self) -> Changes:
        now = ModelInput(self.past)
        compared = part(lambda: Changes(now, ModelInput(self.earlier) if self.earlier else None))
        return Changes(now, None) if compared.value is None else compared.value

    def frame(self, tab: str) -> dict[str, Any]:
        """For `versioning/turn_frame.html`."""
        run, number = self.run, self.number
        is_last = number + 1 >= run.turns and not (number < run.turns and queries.attempts_of(run, run.turns))
        return {
            "run": run,
            "number": number,
            "row": self.row,
            "target": f"{run.name}@{number}",
            "attempt": self.attempt,
            "attempts": self.attempts,
            "tab": tab,
            "previous_url": number and links.to(tab, run.project, run, number - 1),
            "next_url": not is_last and links.to(tab, run.project, run, number + 1),
            "back": f"?page={number // ROWS + 1}#t{number}",
            "is_live": self.row is None and run.status == Run.Status.RUNNING,
        }


@page(_TURN, "turn")
def turn(request: HttpRequest, caller: Caller, run: str, number: int) -> HttpResponse:
    reading = Reading(request, caller, run, number)
    context = reading.frame("turn") | {
        "saw": part(lambda: _latest_input(reading)),
        "did": part(lambda: _exchange(reading)),
    }
    if (row := reading.row) and not reading.attempt:
        context |= _committed(request, reading, row)
    return show(request, caller, "versioning/turn.html", f"Turn {number} of {run}", **context)


@page(_TURN + "input/", "input")
def model_input(request: HttpRequest, caller: Caller, run: str, number: int) -> HttpResponse:
    reading = Reading(request, caller, run, number)
    context = reading.frame("input") | {
        "saw": part(lambda: _paged_input(request, reading)),
        "settings": part(lambda: _settings(reading)),
    }
    return show(request, caller, "versioning/input.html", f"Input of turn {number} of {run}", **context)


def _committed(request: HttpRequest, reading: Reading, row: Turn) -> dict[str, Any]:
    def past() -> PastTurn:
        assert isinstance(reading.past, PastTurn)
        return reading.past

    def file_diff() -> Any:
        before = past().before.record.workspace
        shown = paging.by_number(request, files.diff_trees(reading.source, before, row.workspace), _FILES)
        files.add_lines(reading.source, shown)
        return {"page": shown, "before": before}

    def state_diff() -> Any:
        before, after = past().before, past().after
        return [] if before.record.runtime == after.record.runtime else _state_changes(before, after)

    def children() -> list[kinds.TrajectoryStep]:
        found = records.read_many(reading.source, past().step.child_trajectories[:_RELATED])
        return [record.as_kind(kinds.TrajectoryStep) for record in found if record.kind == "TrajectoryStep"]

    def events() -> list[tuple[str, Any]]:
        return list(islice(((name, event) for name, stream in past().events.items() for event in stream), _EVENTS))

    return {
        "files": part(file_diff),
        "state": part(state_diff),
        "fidelity": part(lambda: past().fidelity),
        "children": part(children),
        "events": part(events) if "events" in request.GET else None,
        "published": publications([row]),
        "scores": scores(reading.run, [row]),
        "audit": row.run.audit_records.filter(turn=row.turn).order_by("id")[:_RELATED],
        "forks": reading.run.forks.filter(first_turn=row.turn + 1).order_by("id")[:_RELATED],
        "seconds": row.finished_at - row.started_at if row.started_at and row.finished_at else None,
    }


def _state_changes(before: PastState, after: PastState) -> list[values.ValueChange]:
    def shown(state: PastState) -> dict[str, Any]:
        return {"state": state.state} | ({"tools": state.runtime.get("toolState")} if "state" in state.runtime else {})

    return list(values.diff_values(shown(before), shown(after)))


def _exchange(reading: Reading) -> SafeString:
    """A damaged reply does not hide the results, nor a damaged result the reply."""
    past = reading.past
    reply = part(lambda: [] if past.model_result is None else dialects.reply_messages(past.model_result))
    results = part(lambda: past.tool_results)
    view = Conversation(reading.run.project, whole=reading.is_whole, prose=not reading.is_whole)
    faults = [_fault(error) for error in dict.fromkeys((reply.error, results.error)) if error]
    return markup.joined([view.exchange(reply.value or [], results.value or []), *faults])


def _latest_input(reading: Reading) -> dict[str, Any]:
    """The end of the conversation. What the model and its tools said is on the turn before, so it stays closed."""
    changes = reading.changes
    start = max(changes.place_of(max(len(changes.now) - _LATEST, 0)), len(changes) - 2 * _LATEST)
    rows = changes[start : len(changes)]
    is_first = changes.earlier is None
    opened = [row for row in rows if role_of(row.message.value) == "user" and (row.mark == "added" or is_first)]
    return {
        "changes": changes,
        "html": _messages(reading, rows, opened[-1:]),
        "hidden": next((row.number for row in rows if row.mark != "dropped"), 0),
        "dropped_page": changes.first_dropped() // _MESSAGES + 1,
    }


def _paged_input(request: HttpRequest, reading: Reading) -> dict[str, Any]:
    changes = reading.changes
    place = changes.place_of(len(changes) if (at := paging.whole_number(request, "at")) is None else at)
    shown = paging.by_number(request, changes, _MESSAGES, default=place // _MESSAGES + 1)
    rows = list(shown)
    return {
        "changes": changes,
        "page": shown,
        "html": _messages(reading, rows, [row for row in rows if row.mark != "dropped"], as_json="json" in request.GET),
        "dropped_page": changes.first_dropped() // _MESSAGES + 1,
    }


def _messages(reading: Reading, rows: Iterable[Row], opened: list[Row], *, as_json: bool = False) -> SafeString:
    view = Conversation(reading.run.project, whole=reading.is_whole, as_json=as_json)
    numbers = {(row.number, row.mark) for row in opened}
    return markup.joined(
        _fault(row.message.error)
        if row.message.error
        else view.message(
            row.message.value, mark=row.mark, number=row.number, is_open=(row.number, row.mark) in numbers
        )
        for row in rows
    )


def _settings(reading: Reading) -> dict[str, Any]:
    now, earlier = reading.changes.now, reading.changes.earlier
    view = Conversation(reading.run.project, whole=reading.is_whole)
    fields = []
    for name, value in now.settings.items():
        is_short = not isinstance(value, dict | list) and len(str(value)) < 60
        gist = ", ".join(dialects.tool_names({"tools": value})) if name == "tools" else ""
        fields.append((name, is_short, gist, view.json(value) if is_short else view.output(value)))
    changed = part(lambda: [] if earlier is None else list(values.diff_values(earlier.settings, now.settings)))
    return {"fields": fields, "changed": changed.value}


def _fault(error: object) -> str:
    return render_to_string("browser/parts/fault.html", {"error": error})
