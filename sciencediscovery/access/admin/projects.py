"""Projects. Everyone sees their own, and admins create them. A project is never renamed."""

from typing import Any

from django.contrib import admin
from django.db.models import Count, OuterRef, QuerySet, Subquery, Value
from django.db.models.functions import Coalesce
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils.html import format_html

from cas.models import Project
from sciencediscovery.access import accounts, rights
from sciencediscovery.access.admin.forms import AccessForm, OnceAdmin, actor_of
from sciencediscovery.access.models import Membership
from sciencediscovery.protocol import Role
from sciencediscovery.web.columns import time_column
from sciencediscovery.web.pages import links
from sciencediscovery.web.pages.routing import user_of
from sciencediscovery.web.templatetags.browser import number
from versioning.models import Run


class ProjectForm(AccessForm):
    class Meta:
        error_messages = {
            "name": {
                "invalid": "INVALID_NAME: Use letters, digits, '_', '.' and '-', and start with a letter or a digit.",
                "unique": "PROJECT_EXISTS: There is already a project with this name.",
            }
        }


@admin.register(Project)
class ProjectAdmin(OnceAdmin[Project]):
    """A project is deleted on the page in `maintenance/admin/deletion.py`."""

    route = "projects/"
    title = "Projects"
    add_label = "Create project"
    empty_text = "You are not a member of any project."
    not_found_code = "PROJECT_NOT_FOUND"

    form = ProjectForm
    list_display = ("project", "your_role", "runs", "created", "buttons")
    list_display_links = None
    ordering = ("name",)
    search_fields = ("name",)
    search_help_text = "Name"

    created = time_column("created_at", "Created")

    @admin.display(ordering="name")
    def project(self, project: Project) -> str:
        return format_html('<a class="name" href="{}" data-row>{}</a>', links.to("runs", project), project)

    @admin.display(ordering="own_role")
    def your_role(self, project: Any) -> str:
        return str(project.own_role)

    @admin.display(ordering="run_count")
    def runs(self, project: Any) -> str:
        return number(project.run_count)

    @admin.display(description="")
    def buttons(self, project: Any) -> str:
        if project.own_role not in ("admin", Role.MAINTAINER):
            return ""
        return format_html(
            '<a class="button" href="{}">Tokens</a> <a class="button" href="{}">Members</a>',
            links.to("access_token_changelist", project=project),
            links.to("access_membership_changelist", project=project),
        )

    def has_view_permission(self, request: HttpRequest, obj: Project | None = None) -> bool:
        return True

    def has_add_permission(self, request: HttpRequest) -> bool:
        return user_of(request).is_superuser

    def get_queryset(self, request: HttpRequest) -> QuerySet[Project]:
        user = user_of(request)
        membership = Membership.objects.filter(project=OuterRef("pk"), user=user)
        runs = Run.objects.filter(project=OuterRef("pk")).values("project").annotate(count=Count("*")).values("count")
        return rights.visible_projects(user).annotate(
            own_role=Value("admin") if user.is_superuser else Subquery(membership.values("role")),
            run_count=Coalesce(Subquery(runs), 0),
        )

    def get_fields(self, request: HttpRequest, obj: Project | None = None) -> tuple[str, ...]:
        return self.list_display if obj else ("name", "form_id")

    def save_model(self, request: HttpRequest, obj: Project, form: ProjectForm, change: bool) -> None:
        accounts.create_project(obj.name, by=actor_of(request))

    def response_add(self, request: HttpRequest, obj: Project, post_url_continue: str | None = None) -> HttpResponse:
        self.message_user(request, f"Created project {obj}.")
        return redirect(links.to("access_token_changelist", project=obj))
