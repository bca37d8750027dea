"""One box for everything that was recorded."""

import re
from typing import Any, cast

from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html_join
from django.utils.safestring import SafeString

from cas.blobs import shown
from sciencediscovery.access import rights
from sciencediscovery.protocol import parse
from sciencediscovery.protocol.inspection import Hit, Search
from sciencediscovery.search import finding
from sciencediscovery.search.words import terms_of
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.pages import links
from sciencediscovery.web.pages.routing import page, show

_HITS_A_PAGE = 40
_TABS = {
    "": "Everything",
    "message": "Messages",
    "tool": "Tool calls",
    "result": "Tool results",
    "path": "Paths",
    "artifact": "Artifacts",
}


@page("/search/", "search")
@page("search/", "search")
def search(request: HttpRequest, caller: Caller) -> HttpResponse:
    asked = parse(
        Search, {"q": "", **{key: request.GET[key] for key in ("q", "kind", "cursor") if request.GET.get(key)}}
    )
    projects = [caller.own_project] if caller.own_project else list(rights.visible_projects(cast("User", request.user)))
    found, rows = None, []
    if terms := terms_of(asked.q):
        found = finding.search(projects, asked.q, kind=asked.kind, cursor=asked.cursor, limit=_HITS_A_PAGE)
        rows = [_row(hit, terms) for hit in found.results]
    return show(
        request,
        caller,
        "search/search.html",
        "Search",
        asked=asked,
        found=found,
        rows=rows,
        tabs=[(kind or None, title) for kind, title in _TABS.items()],
        has_several=len(projects) > 1,
    )


def _row(hit: Hit, terms: list[str]) -> dict[str, Any]:
    place = thing = ""
    if hit.run:
        place = links.run(hit.project, hit.run) if hit.turn is None else links.turn(hit.project, hit.run, hit.turn)
    if hit.ref:
        thing = links.record(hit.project, hit.ref)
    elif hit.version_id:
        thing = links.to("artifact", hit.project, hit.version_id)
    elif hit.kind == "path":
        thing = links.file(hit.project, f"{hit.run}@{hit.turn}", hit.text)
    text = shown(hit.text) if hit.kind == "path" else hit.text
    return {"hit": hit, "place": place, "thing": thing, "text": _marked(text, terms)}


def _marked(text: str, terms: list[str]) -> SafeString:
    either = "|".join(map(re.escape, sorted(terms, key=len, reverse=True)))
    pieces = re.split(f"({either})", text, flags=re.IGNORECASE)
    return format_html_join("", "{}<mark>{}</mark>", zip(pieces[::2], [*pieces[1::2], ""], strict=True))
