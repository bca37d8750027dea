"""The operators' log: who deleted or quarantined what, and who changed whose access."""

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.html import format_html

from cas.models import OperatorLogEntry
from sciencediscovery.access.changes import describe_access_change
from sciencediscovery.maintenance import scope
from sciencediscovery.maintenance.admin.section import MaintenanceAdmin, ScopeFilter, scope_of
from sciencediscovery.web.columns import time_column


class LogProjectFilter(ScopeFilter):
    name_field = "project_name"


@admin.register(OperatorLogEntry)
class OperatorLogEntryAdmin(MaintenanceAdmin[OperatorLogEntry]):
    route = "maintenance/log/"
    title = "Audit log"
    empty_text = "Nothing has been logged."

    fields = ("when", "who", "action", "project", "subject", "notes")
    list_display = ("when", "who", "action", "project", "short_subject", "notes")
    list_filter = (LogProjectFilter,)
    search_fields = ("actor", "action", "project_name", "subject")
    search_help_text = "Who, action or name"

    when = time_column("created_at", "When")

    @admin.display(ordering="actor")
    def who(self, entry: OperatorLogEntry) -> str:
        return entry.actor

    @admin.display(ordering="project_name")
    def project(self, entry: OperatorLogEntry) -> str:
        return entry.project_name

    @admin.display(description="Of")
    def short_subject(self, entry: OperatorLogEntry) -> str:
        return format_html('<span class="mono clip">{}</span>', entry.subject)

    def notes(self, entry: OperatorLogEntry) -> str:
        if moved_to := entry.details.get("moved_to"):
            return format_html('<span class="muted clip">Moved to {}</span>', moved_to)
        if held_by := entry.details.get("held_by"):
            return format_html('<span class="muted clip">Turns still held by {}</span>', ", ".join(held_by))
        return format_html('<span class="name">{}</span>', describe_access_change(entry))

    def get_queryset(self, request: HttpRequest) -> QuerySet[OperatorLogEntry]:
        return scope.log_entries(scope_of(request))
