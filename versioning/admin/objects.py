"""Any object: a record with its references as links, and its closure."""

from typing import Any

from django.http import HttpRequest, HttpResponse

from cas import holdings
from cas.references import POOLS, Ref
from sciencediscovery.web import paging
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.pages.parts import part
from sciencediscovery.web.pages.routing import page, show
from sciencediscovery.web.rendering import markup
from versioning import records
from versioning.admin import closures
from versioning.conversations import dialects
from versioning.records.jsontext import printable

_OBJECT = "objects/<str:pool>/<str:digest>/"


_NEAREST, _ROWS = 400, 50
_DECODED_BYTES = 256 * 1024
_WITH_FILES = ("TrajectoryStep", "TrajectoryStart", "AgentStateSnapshot", "WorkspaceTree", "WorkspaceMutation")


@page(_OBJECT, "record")
def record(request: HttpRequest, caller: Caller, pool: str, digest: str) -> HttpResponse:
    ref = holdings.at_address(caller.project, pool, digest)
    whole = "whole" in request.GET
    kind, found = "Record" if ref.is_record else "Object", None
    if ref.is_record and "raw" not in request.GET and (whole or ref.size <= _DECODED_BYTES):
        found = part(lambda: _described(caller, ref, whole=whole))
        if found.value:
            kind = found.value["kind"]
    return show(request, caller, "versioning/record.html", f"{kind[:80]} {ref.hex[:12]}", ref=ref, record=found)


@page(_OBJECT + "closure/", "closure")
def closure(request: HttpRequest, caller: Caller, pool: str, digest: str) -> HttpResponse:
    """A long run's closure takes seconds to walk, so only its nearest objects show until the user asks for `?all`."""
    ref = holdings.at_address(caller.project, pool, digest)
    if "all" in request.GET:
        found = closures.whole(caller.project, ref)
    else:
        found = closures.survey(caller.project, ref, _NEAREST)
    listed, totals = paging.by_number(request, found.refs, _ROWS), found.totals()
    return show(
        request,
        caller,
        "versioning/closure.html",
        f"Closure of {ref.hex[:12]}",
        ref=ref,
        closure=found,
        faults=list(found.faults.values())[:_ROWS],
        totals=totals,
        pools=[
            (name, sum(row[2] for row in totals if row[1] == name), sum(row[3] for row in totals if row[1] == name))
            for name in POOLS
        ],
        page=listed,
        rows=[(member, found.kind_of(member)) for member in listed],
    )


def _described(caller: Caller, ref: Ref, *, whole: bool) -> dict[str, Any]:
    found = records.read(caller, ref)
    value = dialects.mapping(found.value)
    run = value.get("trajectoryId")
    return {
        "kind": found.kind,
        "html": markup.as_json(found.value, caller.project, None if whole else markup.SHOWN_CHARACTERS, record=True),
        "dependencies": found.dependencies[:_ROWS],
        "count": len(found.dependencies),
        "has_files": found.kind in _WITH_FILES,
        "run": run if isinstance(run, str) and caller.project.run_set.filter(name=printable(run)).exists() else None,
        "turn": value.get("turn") if found.kind == "TrajectoryStep" else None,
    }
