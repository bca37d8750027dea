"""One turn: what the model saw, what it did, and what that changed."""

from collections.abc import Iterable
from functools import cached_property
from itertools import islice
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.template.loader import render_to_string
from django.utils.safestring import SafeString

from cas.errors import NotFound
from cas.memory import Budget
from sciencediscovery.web import paging
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.pages import links
from sciencediscovery.web.pages.parts import part
from sciencediscovery.web.pages.routing import page, show
from sciencediscovery.web.rendering import markup
from sciencediscovery.web.rendering.conversation import Conversation, role_of
from versioning import records
from versioning.admin.model_input import InputChanges, MessageRow, ModelInput
from versioning.admin.timeline import ROWS
from versioning.admin.turn_details import AttemptDetails, attempts_at, page_reader, publications, scores
from versioning.cached_objects import CachedObjects
from versioning.conversations import dialects
from versioning.diffs import files, values
from versioning.models import Run, Turn
from versioning.payloads.reader import PayloadReader
from versioning.records import kinds
from versioning.runs import queries
from versioning.runs.turn_reader import PastAttempt, PastState, PastTurn

_TURN = "runs/<name:run>/turns/<int:number>/"
_LATEST, _MESSAGES, _FILES, _EVENTS, _RELATED = 4, 20, 10, 100, 50


class RequestedTurn:
    """A committed turn, or the attempt that `?attempt=` names. After a run's last turn there are only attempts."""

    def __init__(self, request: HttpRequest, caller: Caller, run: str, number: int) -> None:
        self.run, self.number = queries.get_run(caller.project, run), number
        self.source = CachedObjects(caller.project)
        self.payloads = page_reader(self.source)
        self.is_whole = "whole" in request.GET
        is_next = number == self.run.turns
        self.row = None if is_next else queries.get_turn(self.run, number)
        has_failures = self.row is None or self.row.attempts > 1
        self.attempts = part(lambda: attempts_at(self.source, self.run, number, self.payloads) if has_failures else [])
        known, chosen = self.attempts.value or [], paging.whole_number(request, "attempt")
        if is_next and not known:
            raise self.attempts.error or NotFound("TURN_NOT_FOUND", f"Run {run} has not begun turn {number}.")
        # A committed turn's last attempt is the turn itself.
        uncommitted = known if is_next else known[:-1]
        self.attempt: AttemptDetails | None = None
        if chosen is not None and chosen < len(uncommitted):
            self.attempt = uncommitted[chosen]
        elif is_next:
            self.attempt = uncommitted[-1]

    @cached_property
    def past(self) -> PastAttempt:
        if self.attempt:
            return self.attempt.past
        assert self.row
        return PastTurn(self.source, self.row.step, self.payloads)

    @cached_property
    def earlier(self) -> PastTurn | None:
        """The turn before, by the parent chain. A run's first turn has none, even where the original chained them."""
        parent = self.past.before.record.predecessor
        return PastTurn(self.source, parent, self.payloads) if parent and self.number else None

    @cached_property
    def changes(self) -> InputChanges:
        now = ModelInput(self.past)
        compared = part(lambda: InputChanges(now, ModelInput(self.earlier) if self.earlier else None))
        return InputChanges(now, None) if compared.value is None else compared.value

    def frame(self, tab: str) -> dict[str, Any]:
        """For `versioning/turn_frame.html`."""
        run, number = self.run, self.number
        has_next = number + 1 < run.turns or (number + 1 == run.turns and queries.attempts_of(run, run.turns))
        return {
            "run": run,
            "number": number,
            "row": self.row,
            "target": f"{run.name}@{number}",
            "attempt": self.attempt,
            "attempts": self.attempts,
            "tab": tab,
            "payloads": self.payloads,
            "previous_url": links.to(tab, run.project, run, number - 1) if number else "",
            "next_url": links.to(tab, run.project, run, number + 1) if has_next else "",
            "back": f"?page={number // ROWS + 1}#t{number}",
            "is_live": self.row is None and run.status == Run.Status.RUNNING,
        }


@page(_TURN, "turn")
def turn(request: HttpRequest, caller: Caller, run: str, number: int) -> HttpResponse:
    requested = RequestedTurn(request, caller, run, number)
    context = requested.frame("turn") | {
        "saw": part(lambda: _latest_input(requested)),
        "did": part(lambda: _exchange(requested)),
    }
    if (row := requested.row) and not requested.attempt:
        context |= _committed(request, requested, row)
    return show(request, caller, "versioning/turn.html", f"Turn {number} of {run}", **context)


@page(_TURN + "input/", "input")
def model_input(request: HttpRequest, caller: Caller, run: str, number: int) -> HttpResponse:
    requested = RequestedTurn(request, caller, run, number)
    context = requested.frame("input") | {
        "saw": part(lambda: _paged_input(request, requested)),
        "settings": part(lambda: _settings(requested)),
    }
    return show(request, caller, "versioning/input.html", f"Input of turn {number} of {run}", **context)


def _committed(request: HttpRequest, requested: RequestedTurn, row: Turn) -> dict[str, Any]:
    def past() -> PastTurn:
        assert isinstance(requested.past, PastTurn)
        return requested.past

    def file_diff() -> Any:
        before = past().before.record.workspace
        shown = paging.by_number(request, files.diff_trees(requested.source, before, row.workspace), _FILES)
        files.add_lines(requested.source, shown)
        return {"page": shown, "before": before}

    def state_diff() -> Any:
        # Not with the page's reader, since the differences between parts of two values would be wrong.
        whole = PayloadReader(requested.source, Budget("The state before and after this turn"))
        before, after = (PastState(requested.source, state.ref, whole) for state in (past().before, past().after))
        return [] if before.record.runtime == after.record.runtime else _state_changes(before, after)

    def children() -> list[kinds.TrajectoryStep]:
        found = records.read_many(requested.source, past().step.child_trajectories[:_RELATED])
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
        "scores": scores(requested.run, [row]),
        "audit": row.run.audit_records.filter(turn=row.turn).order_by("id")[:_RELATED],
        "forks": requested.run.forks.filter(first_turn=row.turn + 1).order_by("id")[:_RELATED],
        "seconds": row.finished_at - row.started_at if row.started_at and row.finished_at else None,
    }


def _state_changes(before: PastState, after: PastState) -> list[values.ValueChange]:
    def shown(state: PastState) -> dict[str, Any]:
        return {"state": state.state} | ({"tools": state.runtime.get("toolState")} if "state" in state.runtime else {})

    return list(values.diff_values(shown(before), shown(after)))


def _exchange(requested: RequestedTurn) -> SafeString:
    """A damaged reply does not hide the results, nor a damaged result the reply."""
    past = requested.past
    reply = part(lambda: [] if past.model_result is None else dialects.reply_messages(past.model_result))
    results = part(lambda: past.tool_results)
    view = Conversation(requested.run.project, whole=requested.is_whole, prose=not requested.is_whole)
    faults = [_fault(error) for error in dict.fromkeys((reply.error, results.error)) if error]
    return markup.joined([view.exchange(reply.value or [], results.value or []), *faults])


def _latest_input(requested: RequestedTurn) -> dict[str, Any]:
    """The end of the conversation. Only a new user message is expanded: the rest is on the previous turn's page."""
    changes = requested.changes
    start = max(changes.place_of(max(len(changes.now) - _LATEST, 0)), len(changes) - 2 * _LATEST)
    rows = changes[start : len(changes)]
    is_first = changes.earlier is None
    opened = [row for row in rows if role_of(row.message.value) == "user" and (row.mark == "added" or is_first)]
    return {
        "changes": changes,
        "html": _messages(requested, rows, opened[-1:]),
        "hidden": next((row.number for row in rows if row.mark != "dropped"), 0),
        "dropped_page": changes.first_dropped() // _MESSAGES + 1,
    }


def _paged_input(request: HttpRequest, requested: RequestedTurn) -> dict[str, Any]:
    changes = requested.changes
    at = paging.whole_number(request, "at")
    place = changes.place_of(len(changes) if at is None else at)
    shown = paging.by_number(request, changes, _MESSAGES, default=place // _MESSAGES + 1)
    rows = list(shown)
    return {
        "changes": changes,
        "page": shown,
        "html": _messages(
            requested, rows, [row for row in rows if row.mark != "dropped"], as_json="json" in request.GET
        ),
        "dropped_page": changes.first_dropped() // _MESSAGES + 1,
    }


def _messages(
    requested: RequestedTurn, rows: Iterable[MessageRow], opened: list[MessageRow], *, as_json: bool = False
) -> SafeString:
    view = Conversation(requested.run.project, whole=requested.is_whole, as_json=as_json)
    numbers = {(row.number, row.mark) for row in opened}
    return markup.joined(
        _fault(row.message.error)
        if row.message.error
        else view.message(
            row.message.value, mark=row.mark, number=row.number, is_open=(row.number, row.mark) in numbers
        )
        for row in rows
    )


def _settings(requested: RequestedTurn) -> dict[str, Any]:
    now, earlier = requested.changes.now, requested.changes.earlier
    view = Conversation(requested.run.project, whole=requested.is_whole)
    fields = []
    for name, value in now.settings.items():
        is_short = not isinstance(value, dict | list) and len(str(value)) < 60
        gist = ", ".join(dialects.tool_names({"tools": value})) if name == "tools" else ""
        fields.append((name, is_short, gist, view.json(value) if is_short else view.output(value)))
    changed = part(lambda: [] if earlier is None else list(values.diff_values(earlier.settings, now.settings)))
    return {"fields": fields, "changed": changed.value}


def _fault(error: object) -> str:
    return render_to_string("browser/parts/fault.html", {"error": error})
