"""Jobs: starting a verify or a collection, watching it, and cancelling it."""

from typing import Any

from django import forms
from django.contrib import admin
from django.db.models import F, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern
from django.utils.dateparse import parse_datetime
from django.utils.html import format_html, format_html_join

from cas.errors import Invalid, NotFound
from cas.jobs import ACTIVE
from cas.models import Job, Project
from sciencediscovery.access import rights
from sciencediscovery.maintenance import job_runner, scope, usage
from sciencediscovery.maintenance.admin.section import MaintenanceAdmin, ScopeFilter, scope_of
from sciencediscovery.protocol import Role, parse
from sciencediscovery.protocol import maintenance as ops
from sciencediscovery.web.columns import time_column
from sciencediscovery.web.pages import links
from sciencediscovery.web.pages.confirmation import OnceForm, confirm, submitted
from sciencediscovery.web.pages.model_admin import BrowserForm
from sciencediscovery.web.pages.routing import caller_of
from sciencediscovery.web.templatetags.browser import number

_OPTION_LABELS = {"quick": "quick", "dry_run": "dry run", "ignore_leases": "leases ignored"}
_STATUS_TONES = {"succeeded": "good", "failed": "bad", "running": "info live"}


class VerifyForm(OnceForm, BrowserForm):
    project = forms.ModelChoiceField(
        Project.objects.none(), to_field_name="name", required=False, empty_label="The whole store"
    )
    run = forms.CharField(label="Only this run of the project", required=False, empty_value=None)
    artifact = forms.CharField(label="Or only this artifact", required=False, empty_value=None)
    quick = forms.BooleanField(label="Quick: structure, presence and size", required=False)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        fields: dict[str, Any] = self.fields
        visible = scope.of(rights.of_user(self.user))
        if visible is not None:
            fields["project"].empty_label = None
        fields["project"].queryset = scope.projects(visible)

    def clean(self) -> None:
        if self.errors:
            return
        given = self.cleaned_data
        try:
            job_runner.verify_options(given["project"], given["run"], given["artifact"])
        except (Invalid, NotFound) as error:
            raise forms.ValidationError(str(error)) from None


class CollectionForm(OnceForm):
    ignore_leases = forms.BooleanField(label="Also uploads that are waiting for a commit", required=False)
    dry_run = forms.BooleanField(label="Dry run: only count what would be freed", required=False)


@admin.register(Job)
class JobAdmin(MaintenanceAdmin[Job]):
    """Adding a job starts a verify. A collection has a view of its own, because it asks first."""

    route = "maintenance/jobs/"
    title = "Jobs"
    add_label = "Verify"
    empty_text = "No jobs."
    not_found_code = "JOB_NOT_FOUND"

    form = VerifyForm
    list_display = ("job", "covers", "outcome", "progress", "by", "queued")
    list_filter = (ScopeFilter, "kind", "status")
    list_per_page = 25
    search_fields = ("requested_by",)
    search_help_text = "Started by"

    queued = time_column("created_at", "Queued")
    started = time_column("started_at", "Started")
    ended = time_column("finished_at", "Ended")

    @admin.display(ordering="id")
    def job(self, job: Job) -> str:
        return f"{job.get_kind_display()} {job.pk}"

    @admin.display(description="Of")
    def covers(self, job: Job) -> str:
        parts = [f"Project {job.project}" if job.project else "The whole store"]
        parts += [f"{name} {job.options[name]}" for name in ("run", "artifact") if name in job.options]
        flags = [(label,) for name, label in _OPTION_LABELS.items() if job.options.get(name)]
        return format_html("{} {}", ", ".join(parts), format_html_join(" ", '<span class="badge">{}</span>', flags))

    @admin.display(description="Status", ordering="status")
    def outcome(self, job: Any) -> str:
        if job.faults:
            return format_html('<span class="badge bad">{} damaged</span>', number(job.faults))
        label = "finished" if job.status == Job.Status.SUCCEEDED else job.status
        return format_html('<span class="badge {}">{}</span>', _STATUS_TONES.get(job.status, ""), label)

    @admin.display(description="Objects", ordering="done")
    def progress(self, job: Job) -> str:
        if job.total > job.done:
            return format_html('{} <span class="muted">of {}</span>', number(job.done), number(job.total))
        return number(job.done)

    @admin.display(ordering="requested_by")
    def by(self, job: Job) -> str:
        return job.requested_by

    @admin.display(description="JSON")
    def json(self, job: Job) -> str:
        return format_html('<a href="{url}">{url}</a>', url=f"/api/v1/jobs/{job.pk}")

    def has_add_permission(self, request: HttpRequest) -> bool:
        return self.has_view_permission(request)

    def get_queryset(self, request: HttpRequest) -> QuerySet[Job]:
        # A result can list 10,000 damaged objects, and the list needs only their number.
        return scope.jobs(scope_of(request)).defer("result").annotate(faults=F("result__faults"))

    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> HttpResponse:
        health = usage.health(scope_of(request))
        context = {
            "health": health,
            "is_live": health.active_jobs > 0,
            "collection_form": CollectionForm(auto_id=False),
        }
        return super().changelist_view(request, context)

    def get_fields(self, request: HttpRequest, obj: Job | None = None) -> tuple[str, ...]:
        if obj:
            return ("outcome", "covers", "by", "queued", "started", "ended", "attempts", "json")
        return ("project", "run", "artifact", "quick", "form_id")

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if job := context["original"]:
            context |= {"title": self.job(job), "job": job, "is_active": job.status in ACTIVE}
            context["leased_until"] = parse_datetime((job.result or {}).get("leased_until") or "")
        return super().render_change_form(request, context, *args, **kwargs)

    def save_model(self, request: HttpRequest, obj: Job, form: VerifyForm, change: bool) -> None:
        fields = {name: form.cleaned_data[name] for name in ("run", "artifact", "quick")}
        fields |= {"project": obj.project.name if obj.project else None, "key": form.operation_key()}
        obj.pk = caller_of(request).call(parse(ops.StartVerify, fields)).id

    def response_add(self, request: HttpRequest, obj: Job, post_url_continue: str | None = None) -> HttpResponse:
        return redirect("admin:cas_job_change", obj.pk)

    def get_urls(self) -> list[URLPattern]:
        return [
            self.url("collect/", self.collect_view, "collect"),
            self.url("<str:object_id>/cancel/", self.cancel_view, "cancel"),
            *super().get_urls(),
        ]

    def collect_view(self, request: HttpRequest) -> HttpResponse:
        caller = caller_of(request)
        caller.require(Role.OPERATOR)
        form = CollectionForm(submitted(request))
        if form.is_valid():
            options = {name: form.cleaned_data[name] for name in ("dry_run", "ignore_leases")}
            job = caller.call(ops.StartCollection(**options, key=form.operation_key()))
            return redirect("admin:cas_job_change", job.id)
        return confirm(
            request,
            "Collect garbage?",
            subject="The whole store",
            consequence="This deletes the objects that no run, artifact, ref or pin needs. Runners can keep writing.",
            warning="This cannot be undone.",
            button="Collect",
            back=links.to("cas_job_changelist"),
            form=form,
        )

    def cancel_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        job = self.get_object(request, object_id)
        job_page = links.to("cas_job_change", job.pk)
        if request.method == "POST":
            caller_of(request).call(ops.CancelJob(job.pk))
            return redirect(job_page)
        return confirm(
            request,
            "Cancel this job?",
            subject=self.job(job),
            consequence="It stops, unless it has ended already. What it has done so far stays done.",
            button="Cancel job",
            back=job_page,
        )
