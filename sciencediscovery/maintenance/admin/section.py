"""The Maintenance section: what its pages share."""

from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from cas import damage
from cas.errors import Forbidden
from cas.models import Project
from sciencediscovery.maintenance import scope
from sciencediscovery.protocol import Role
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.pages import links
from sciencediscovery.web.pages.changelist import ProjectFilter
from sciencediscovery.web.pages.model_admin import BrowserAdmin, Row, Tab
from sciencediscovery.web.pages.routing import Nav, caller_of, page


@page("/maintenance/", "maintenance", nav=Nav("Maintenance", 80, roles=(Role.OPERATOR, Role.MAINTAINER)))
def maintenance(request: HttpRequest, caller: Caller) -> HttpResponse:
    scope.of(caller)  # Refuses those who may see none of the section.
    return redirect("admin:cas_job_changelist")


def scope_of(request: Any) -> scope.Scope:
    """Raises `Forbidden` if the user has none. It is kept on the request, because one page asks a dozen times."""
    if not hasattr(request, "maintenance_scope"):
        request.maintenance_scope = scope.of(caller_of(request))
    found: scope.Scope = request.maintenance_scope
    return found


def tabs(request: HttpRequest) -> list[Tab]:
    def tab(label: str, name: str, alerts: int = 0) -> Tab:
        url = links.to(name)
        return Tab(label, url, request.path.startswith(url), alerts)

    return [
        tab("Jobs", "cas_job_changelist"),
        tab("Damage", "cas_corruptionreport_changelist", alerts=damage.unresolved(scope_of(request)).count()),
        tab("Storage", "storage"),
        tab("Audit log", "cas_operatorlogentry_changelist"),
    ]


class ScopeFilter(ProjectFilter):
    def projects(self, request: HttpRequest) -> QuerySet[Project]:
        return scope.projects(scope_of(request))


class MaintenanceAdmin(BrowserAdmin[Row]):
    """Rows that operators see for the whole store, and maintainers for their own projects. None can be edited."""

    role_required = "This needs the maintainer role, or an operator."
    ordering = ("-id",)

    def has_view_permission(self, request: HttpRequest, obj: Row | None = None) -> bool:
        try:
            scope_of(request)
        except Forbidden:
            return False
        return True

    def get_tabs(self, request: HttpRequest) -> list[Tab]:
        return tabs(request)
