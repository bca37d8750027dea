"""The Export button of a run's page."""

from typing import Any

from django.http import HttpRequest
from django.http.response import HttpResponseBase

from cas.errors import Conflict
from sciencediscovery.exchange.api.oci_views import archive_of
from sciencediscovery.exchange.secrets import Scanner
from sciencediscovery.protocol import Role
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.pages.routing import page, show


@page("runs/<name:run>/export/", "export", role=Role.READER)
def export(request: HttpRequest, caller: Caller, run: str) -> HttpResponseBase:
    """Download the run. If it holds likely secrets, list them, so that the user can allow each one."""
    allowed = request.GET.getlist("allow")
    try:
        return archive_of(caller, run, Scanner(caller.masker(), allowed))
    except Conflict as error:
        if error.code != "SECRETS_FOUND":
            raise
        facts = error.facts
    by_id: dict[str, list[Any]] = {}
    for finding in facts["findings"]:
        by_id.setdefault(finding["id"], []).append(finding)
    context = {"run": run, "by_id": by_id, "allowed": allowed, "unlisted": facts["count"] - len(facts["findings"])}
    return show(request, caller, "exchange/findings.html", "Likely secrets", **context)
