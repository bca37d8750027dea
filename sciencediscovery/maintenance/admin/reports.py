"""Corruption reports, with what each one affects, and repairing or quarantining a damaged object."""

from collections.abc import Iterator
from typing import Any

from django import forms
from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.response import TemplateResponse
from django.urls import URLPattern

from cas import damage
from cas.blobs import CHUNK, Blob
from cas.errors import Invalid
from cas.models import CorruptionReport
from cas.references import make_ref
from sciencediscovery.maintenance import impact
from sciencediscovery.maintenance.admin.section import MaintenanceAdmin, scope_of
from sciencediscovery.maintenance.verify.database_checks import refuse_known_damage
from sciencediscovery.protocol import Role
from sciencediscovery.protocol import maintenance as ops
from sciencediscovery.web.columns import time_column
from sciencediscovery.web.pages import links
from sciencediscovery.web.pages.confirmation import confirm, submitted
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


class RepairForm(forms.Form):
    copy = forms.FileField(label="A good copy", allow_empty_file=True)


@admin.register(CorruptionReport)
class CorruptionReportAdmin(MaintenanceAdmin[CorruptionReport]):
    """The list shows a card for each report, because a table's row has no room for the affected runs and files."""

    route = "maintenance/damage/"
    title = "Damage"

    fields = ("digest", "found", "closed")
    list_filter = (ClosedFilter,)
    list_per_page = 20
    search_fields = ("digest", "fault")
    search_help_text = "Digest or fault"

    found = time_column("found_at", "Found")
    closed = time_column("closed_at", "Closed")

    def get_queryset(self, request: HttpRequest) -> QuerySet[CorruptionReport]:
        return damage.reports(scope_of(request))

    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> HttpResponse:
        refuse_known_damage()  # An empty list would say that no damage is known.
        response = super().changelist_view(request, {"faults_of_bytes": damage.FAULTS_OF_BYTES})
        assert isinstance(response, TemplateResponse)
        assert response.context_data
        response.context_data["damaged"] = impact.describe(response.context_data["cl"].result_list, scope_of(request))
        return response

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        [item] = impact.describe([context["original"]], scope_of(request))
        context |= {"title": "Corruption report", "item": item, "faults_of_bytes": damage.FAULTS_OF_BYTES}
        return super().render_change_form(request, context, *args, **kwargs)

    def get_urls(self) -> list[URLPattern]:
        return [
            self.url("<str:object_id>/repair/", self.repair_view, "repair"),
            self.url("<str:object_id>/quarantine/", self.quarantine_view, "quarantine"),
            *super().get_urls(),
        ]

    def repair_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        """A report's card posts here. The page itself is seen when the upload was the wrong file."""
        caller = caller_of(request)
        caller.require(Role.OPERATOR)
        report = self.get_object(request, object_id)
        report_list = links.to("cas_corruptionreport_changelist")
        form = RepairForm(submitted(request), request.FILES or None)
        if form.is_valid():
            upload = form.cleaned_data["copy"]
            copy = Blob(make_ref(report.pool, report.digest, upload.size), upload.chunks(CHUNK))
            try:
                is_repaired = bool(caller.call(ops.Repair(), [copy]).repaired)
            except Invalid as error:
                if error.code != "DIGEST_MISMATCH":
                    raise
                form.add_error(None, f"{upload.name} is not a copy of this object. {error}")
            else:
                unused = f"The upload was not needed: the store has {report.digest} intact, or not at all."
                self.message_user(request, f"Repaired {report.digest}." if is_repaired else unused)
                return redirect(report_list)
        return confirm(
            request,
            "Repair this object",
            subject=report.digest,
            consequence=f"Upload a copy with exactly its {report.size:,} bytes. The damaged ones are moved aside, and "
            "no project gains the file. This goes into the audit log.",
            button="Repair",
            back=report_list,
            form=form,
        )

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
            consequence="Its damaged bytes are moved aside. It then counts as missing, until it is repaired. "
            "This goes into the audit log.",
            button="Quarantine",
            back=report_list,
        )
