"""Corruption reports, with what each one affects, and quarantining a damaged object."""

from collections.abc import Iterator
from typing import Any

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.response import TemplateResponse
from django.urls import URLPattern

from cas import damage
from cas.models import CorruptionReport
from sciencediscovery.maintenance import impact
from sciencediscovery.maintenance.admin.section import MaintenanceAdmin, scope_of
from sciencediscovery.protocol import Role
from sciencediscovery.protocol import maintenance as ops
from sciencediscovery.web.columns import time_column
from sciencediscovery.web.pages import links
from sciencediscovery.web.pages.confirmation import confirm
from sciencediscovery.web.pages.routing import caller_of


class ClosedFilter(admin.SimpleListFilter):
    """Lists the unresolved reports, or with `?closed` the closed ones."""

    title = "reports"
    parameter_name = "closed"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[Any, str]]:
        return [(None, "Unresolved"), ("", "Closed")]

    def choices(self, changelist: Any) -> Iterator[Any]:
        """Django's own would begin with "All"."""
        for value, label in self.lookup_choices:
            yield {
                "selected": (value is None) == (self.value() is None),
                "query_string": changelist.get_query_string({self.parameter_name: value}),
                "display": label,
            }

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        if self.value() is None:
            return queryset.exclude(status=CorruptionReport.Status.CLOSED)
        return queryset.filter(status=CorruptionReport.Status.CLOSED)


@admin.register(CorruptionReport)
class CorruptionReportAdmin(MaintenanceAdmin[CorruptionReport]):
    """The list shows a card for each report, because a table's row has no room for the affected runs and files."""

    route = "maintenance/damage/"
    title = "Damage"

    fields = ("digest", "pool", "fault", "detail", "status", "found", "closed")
    list_filter = (ClosedFilter,)
    list_per_page = 20
    search_fields = ("digest", "fault")
    search_help_text = "Digest or fault"

    found = time_column("found_at", "Found")
    closed = time_column("closed_at", "Closed")

    def get_queryset(self, request: HttpRequest) -> QuerySet[CorruptionReport]:
        return damage.reports(scope_of(request))

    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> HttpResponse:
        response = super().changelist_view(request)
        assert isinstance(response, TemplateResponse)
        assert response.context_data
        response.context_data["damaged"] = impact.describe(response.context_data["cl"].result_list, scope_of(request))
        return response

    def get_urls(self) -> list[URLPattern]:
        return [self.url("<str:object_id>/quarantine/", self.quarantine_view, "quarantine"), *super().get_urls()]

    def quarantine_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        caller = caller_of(request)
        caller.require(Role.OPERATOR)
        report = self.get_object(request, object_id)
        report_list = links.to("cas_corruptionreport_changelist")
        if request.method == "POST":
            caller.call(ops.Quarantine(report.digest))
            self.message_user(request, f"Quarantined {report.digest}.")
            return redirect(report_list)
        return confirm(
            request,
            "Quarantine this object?",
            subject=report.digest,
            consequence="Its damaged bytes are moved aside. It then counts as missing, until the right bytes are sent "
            "again. This goes into the audit log.",
            button="Quarantine",
            back=report_list,
        )
