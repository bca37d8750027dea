"""The Access section: what the lists of tokens and members share."""

from typing import Any

from django.contrib.auth.models import User
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from cas.models import OperatorLogEntry, Project
from sciencediscovery.access import rights
from sciencediscovery.access.admin.forms import OnceAdmin
from sciencediscovery.protocol import Role
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.pages import links
from sciencediscovery.web.pages.changelist import ProjectFilter
from sciencediscovery.web.pages.model_admin import Row, Tab
from sciencediscovery.web.pages.routing import Nav, page, user_of


@page("access/", "access", role=Role.MAINTAINER, nav=Nav("Access", 90, section="/admin/access/"))
def access(request: HttpRequest, caller: Caller) -> HttpResponse:
    return redirect(links.to("access_token_changelist", project=caller.project))


def maintained_by(user: User) -> QuerySet[Project]:
    return rights.visible_projects(user, Role.MAINTAINER).order_by("name")


class MaintainedProjectFilter(ProjectFilter):
    def projects(self, request: HttpRequest) -> QuerySet[Project]:
        return maintained_by(user_of(request))


class AccessAdmin(OnceAdmin[Row]):
    """Rows that belong to a project, and that its maintainers manage."""

    description = (
        "A reader sees everything in the project. A writer also records. "
        "A maintainer also deletes, verifies and manages access."
    )
    role_required = "This needs the maintainer role."
    list_display_links = None
    list_filter = (MaintainedProjectFilter, "role")

    def has_view_permission(self, request: HttpRequest, obj: Row | None = None) -> bool:
        user = user_of(request)
        return user.is_superuser or maintained_by(user).exists()

    def has_add_permission(self, request: HttpRequest) -> bool:
        return self.has_view_permission(request)

    def get_queryset(self, request: HttpRequest) -> QuerySet[Row]:
        rows = super().get_queryset(request).select_related("project")
        user = user_of(request)
        if user.is_superuser:
            return rows  # With the operators' tokens, which have no project.
        return rows.filter(project__in=maintained_by(user))

    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> HttpResponse:
        project = maintained_by(user_of(request)).filter(name=request.GET.get("project", "")).first()
        context = {"title": f"{self.title} of {project}", "chosen_project": project} if project else {}
        return super().changelist_view(request, context)

    def list_query(self, entry: OperatorLogEntry) -> dict[str, Any]:
        return {"project": entry.project_name or None}

    def get_tabs(self, request: HttpRequest) -> list[Tab]:
        project = request.GET.get("project")
        return [
            Tab(label, links.to(f"access_{model}_changelist", project=project), model == self.opts.model_name)
            for label, model in (("Tokens", "token"), ("Members", "membership"))
        ]
