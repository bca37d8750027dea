"""Refs, and where each has pointed."""

from django.http import HttpRequest, HttpResponse

from sciencediscovery.browser.paging import paged
from sciencediscovery.browser.routing import Nav, page, show
from sciencediscovery.handlers import Caller
from versioning import refnames, refs


@page("refs/", "refs", nav=Nav("Refs", 50))
def list_refs(request: HttpRequest, caller: Caller) -> HttpResponse:
    prefix = request.GET.get("prefix", "").strip()
    found = paged(request, refs.live(caller.project, prefix), 25)
    prefixes = [*refnames.RESERVED, "workspaces/"]
    return show(request, caller, "admin/refs.html", "Refs", page=found, prefix=prefix, prefixes=prefixes)


@page("refs/<name:name>/", "ref")
def ref_history(request: HttpRequest, caller: Caller, name: str) -> HttpResponse:
    refs.get(caller.project, name)
    return show(
        request, caller, "admin/ref.html", name, page=paged(request, refs.history(caller.project, name).reverse(), 25)
    )
