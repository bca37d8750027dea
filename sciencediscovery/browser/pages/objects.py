"""Any object: a record with its references as links, its bytes, and its closure."""

import time
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.http.response import HttpResponseBase

from cas import holdings
from cas.errors import NotFound
from cas.references import POOLS, Ref, check_digest, check_pool
from sciencediscovery.api import blobs
from sciencediscovery.browser import closures, markup
from sciencediscovery.browser.paging import paged
from sciencediscovery.browser.reading import part
from sciencediscovery.browser.routing import page, show
from sciencediscovery.handlers import Caller
from versioning import dialects, records
from versioning.jsontext import printable

INLINE_TYPES = {
    "png": "image/png",
    "jpg": "image/jpeg",
    "jpeg": "image/jpeg",
    "gif": "image/gif",
    "webp": "image/webp",
    "svg": "image/svg+xml",
    "pdf": "application/pdf",
    "html": "text/html; charset=utf-8",
}
_SANDBOX = (
    "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:; font-src data:; frame-ancestors 'self'"
)
_OBJECT = "objects/<str:pool>/<str:digest>/"


_NEAREST, _ROWS = 400, 50
_DECODED_BYTES = 256 * 1024
_WITH_FILES = ("TrajectoryStep", "TrajectoryStart", "AgentStateSnapshot", "WorkspaceTree", "WorkspaceMutation")


@page(_OBJECT, "record")
def record(request: HttpRequest, caller: Caller, pool: str, digest: str) -> HttpResponse:
    ref = _find(caller, pool, digest)
    is_decoded = ref.is_record and "raw" not in request.GET and (ref.size <= _DECODED_BYTES or "whole" in request.GET)
    found = part(lambda: _described(caller, ref, whole="whole" in request.GET)) if is_decoded else None
    kind = found.value["kind"] if found and found.value else "Record" if ref.is_record else "Object"
    return show(request, caller, "admin/record.html", f"{kind[:80]} {ref.hex[:12]}", ref=ref, record=found)


@page(_OBJECT + "closure/", "closure")
def closure(request: HttpRequest, caller: Caller, pool: str, digest: str) -> HttpResponse:
    """A long run's closure takes seconds to walk, so the rest of it waits for `?all`."""
    ref = _find(caller, pool, digest)
    if "all" in request.GET:
        found = closures.whole(caller.project, ref, int(time.time() // 60))
    else:
        found = closures.survey(caller.project, ref, _NEAREST)
    listed, totals = paged(request, found.refs, _ROWS), found.totals()
    return show(
        request,
        caller,
        "admin/closure.html",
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


@page(_OBJECT + "download", "download")
def download(request: HttpRequest, caller: Caller, pool: str, digest: str) -> HttpResponseBase:
    ref = _find(caller, pool, digest)
    name = "".join(letter if letter.isprintable() else "_" for letter in printable(request.GET.get("name", "")))
    return blobs.download(next(caller.fetch([ref])), name or ref.hex)


@page(_OBJECT + "as.<str:extension>", "inline")
def inline(request: HttpRequest, caller: Caller, pool: str, digest: str, extension: str) -> HttpResponseBase:
    """Opened even by itself, it runs no script, loads nothing, and is not of our origin.

    A PDF is left to the browser's viewer, which is a sandbox of its own and does not open inside another.
    """
    if extension not in INLINE_TYPES:
        raise NotFound("PAGE_NOT_FOUND", f"An object can be shown as {', '.join(INLINE_TYPES)}.")
    ref = _find(caller, pool, digest)
    response = blobs.download(next(caller.fetch([ref])), ref.hex)
    response["Content-Type"] = INLINE_TYPES[extension]
    response["Content-Disposition"] = "inline"
    response["Content-Security-Policy"] = "frame-ancestors 'self'" if extension == "pdf" else _SANDBOX
    response["X-Frame-Options"] = "SAMEORIGIN"
    return response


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


def _find(caller: Caller, pool: str, digest: str) -> Ref:
    return holdings.find(caller.project, check_digest(digest), check_pool(pool))
