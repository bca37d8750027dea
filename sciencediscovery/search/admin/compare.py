"""Two runs or turns side by side."""

from typing import Any

from django.http import HttpRequest, HttpResponse
from django.utils.safestring import SafeString

from cas import limits
from cas.errors import Invalid, NotFound
from cas.memory import Budget
from cas.references import as_state_ref
from sciencediscovery.protocol import parse
from sciencediscovery.protocol.inspection import Comparison, Diff, Side
from sciencediscovery.search.comparing import compare_targets
from sciencediscovery.web import paging
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.pages import links
from sciencediscovery.web.pages.parts import part
from sciencediscovery.web.pages.routing import Nav, page, show
from sciencediscovery.web.rendering.conversation import Conversation
from versioning.cached_objects import CachedObjects
from versioning.conversations import dialects
from versioning.diffs.comparison import VALUE_PARTS
from versioning.diffs.files import add_lines
from versioning.models import Run
from versioning.payloads.reader import PayloadReader
from versioning.runs.turn_reader import PastTurn

_FILES_A_PAGE, _SUGGESTED_RUNS = 25, 30


@page("compare/", "compare", nav=Nav("Compare", 15))
def compare(request: HttpRequest, caller: Caller) -> HttpResponse:
    ticked = iter(request.GET.getlist("run"))
    a, b = (request.GET.get(name, next(ticked, "")).strip() for name in "ab")
    recent = Run.objects.filter(project=caller.project).order_by("-id").values_list("name", "agent")
    form = {"a": a, "b": b, "recent": recent[:_SUGGESTED_RUNS]}
    if not (a and b):
        return show(request, caller, "search/compare.html", "Compare", **form)
    try:
        asked = parse(Diff, {"a": a, "b": b})
        found = compare_targets(caller.project, asked.a, asked.b)
    except (Invalid, NotFound) as error:
        response = show(request, caller, "search/compare.html", "Compare", error=error, **form)
        response.status_code = 404 if isinstance(error, NotFound) else 400
        return response
    source, files = CachedObjects(caller.project), paging.by_number(request, found.files, _FILES_A_PAGE)
    add_lines(source, files)
    faults = {fault.part: fault for fault in found.faults}
    parts = [(name, title, getattr(found, name), faults.get(name)) for name, title in VALUE_PARTS.items()]
    return show(
        request,
        caller,
        "search/compare.html",
        "Compare",
        found=found,
        sides=[_side(caller, source, side) for side in (found.a, found.b)],
        has_turns=found.a.turn is not None and found.b.turn is not None,
        parts=[shown for shown in parts if shown[2] or shown[3]],
        equal=[title for name, title, changes, fault in parts if name != "record" and not (changes or fault)],
        files=files,
        files_fault=faults.get("files"),
        moves=_moves(caller, found),
        **form,
    )


def _side(caller: Caller, source: CachedObjects, side: Side) -> dict[str, Any]:
    project = caller.project

    def exchange() -> SafeString:
        past = PastTurn(source, as_state_ref(side.ref), PayloadReader(source, Budget("This turn", limits.PAGE_MEMORY)))
        reply = [] if past.model_result is None else dialects.reply_messages(past.model_result)
        return Conversation(project, prose=True).exchange(reply, past.tool_results)

    if side.run is None:
        return {"side": side, "url": links.record(project, side.ref)}
    if side.turn is None:
        return {"side": side, "url": links.run(project, side.run)}
    return {"side": side, "url": links.turn(project, side.run, side.turn), "exchange": part(exchange)}


def _moves(caller: Caller, found: Comparison) -> dict[str, str]:
    """Links to other pairs of turns of the same runs."""
    a, b = found.a, found.b
    if not (a.run and b.run and a.turns and b.turns):
        return {}
    here = [turns if turn is None else turn for turn, turns in ((a.turn, a.turns), (b.turn, b.turns))]

    def to(old: int, new: int) -> str:
        exists = 0 <= old < (a.turns or 0) and 0 <= new < (b.turns or 0) and [old, new] != here
        return links.to("compare", caller.project, a=f"{a.run}@{old}", b=f"{b.run}@{new}") if exists else ""

    is_elsewhere = found.divergence is not None and here != [found.divergence] * 2
    return {
        "previous": to(here[0] - 1, here[1] - 1),
        "next": to(here[0] + 1, here[1] + 1),
        "last": to(a.turns - 1, b.turns - 1) if a.run != b.run else "",
        "divergence": links.to("compare", caller.project, a=a.run, b=b.run) if is_elsewhere else "",
    }
