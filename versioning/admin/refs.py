"""Refs, and where each has pointed."""

from django.http import HttpRequest, HttpResponse

from sciencediscovery.web import paging
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.pages.routing import Nav, page, show
from versioning import refnames, refs


@page("refs/", "refs", nav=Nav("Refs", 50))
def list_refs(request: HttpRequest, caller: Caller) -> HttpResponse:
    prefix = request.GET.get("prefix", "").strip()
    found = paging.by_number(request, refs.live(caller.project, prefix), 25)
    prefixes = [*refnames.RESERVED, "workspaces/"]
    return show(request, caller, "versioning/refs.html", "Refs", page=found, prefix=prefix, prefixes=prefixes)


@page("refs/<name:name>/", "ref")
def ref_history(request: HttpRequest, caller: Caller, name: str) -> HttpResponse:
    refs.get(caller.project, name)
    return show(
        request,
        caller,
        "versioning/ref.html",
        name,
        page=paging.by_number(request, refs.history(caller.project, name).reverse(), 25),
    )
