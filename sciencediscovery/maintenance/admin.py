"""Jobs, damage, storage, the audit log and deleting. Buttons perform the same operations as the API."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from django.contrib import messages
from django.core.cache import cache
from django.db import connection
from django.db.models import F
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils import timezone

from artifacts import catalog
from cas import damage
from cas.errors import NotFound
from cas.jobs import ACTIVE
from cas.models import Job
from cas.references import sha256
from sciencediscovery.maintenance import impact, scope, usage
from sciencediscovery.protocol import Operation, Role, parse
from sciencediscovery.protocol import maintenance as ops
from sciencediscovery.web import paging
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.pages.routing import Nav, page, show
from versioning.runs import queries

Op = TypeVar("Op", bound=Operation[Any])

_FORMS = ("GET", "POST")
_CONSEQUENCES = {
    "run": "Its turns, attempts and evaluations go. Its forks, subagents and artifacts stay.",
    "session": "Its runs and audit records go. The artifacts that it made stay.",
    "artifact": "All its versions go. Runs that made or used it stay.",
    "project": "Its runs, artifacts, snapshots, tokens and memberships go.",
}


@page("/maintenance/", "jobs", methods=_FORMS, nav=Nav("Maintenance", 80, roles=(Role.OPERATOR, Role.MAINTAINER)))
def jobs(request: HttpRequest, caller: Caller) -> HttpResponse:
    visible = scope.of(caller)
    if request.method == "POST":
        kind: type[Operation[ops.JobInfo]] = ops.StartCollection if "gc" in request.POST else ops.StartVerify
        return redirect("admin:job", caller.call(_posted(kind, request.POST)).id)
    found = paging.by_number(
        request, scope.jobs(visible).defer("result").annotate(faults=F("result__faults")).order_by("-pk"), 25
    )
    health = usage.health(visible)
    return _show(request, caller, "jobs", "Jobs", page=found, projects=scope.projects(visible), health=health)


@page("/maintenance/jobs/<int:number>/", "job", methods=_FORMS)
def job(request: HttpRequest, caller: Caller, number: int) -> HttpResponse:
    if request.method == "POST":
        caller.call(parse(ops.CancelJob, {"job": number}))
        return redirect("admin:job", number)
    found = caller.call(parse(ops.GetJob, {"job": number}))
    title = f"{'Verify' if found.kind == 'verify' else 'Collection'} {number}"
    return _show(request, caller, "job", title, job=found, is_active=found.status in ACTIVE)


@page("/maintenance/damage/", "damage", methods=_FORMS)
def reports(request: HttpRequest, caller: Caller) -> HttpResponse:
    visible = scope.of(caller)
    if request.method == "POST":
        moved = caller.call(_posted(ops.Quarantine, request.POST))
        messages.success(request, f"Quarantined {moved[0].digest}.")
        return redirect("admin:damage")
    closed = "closed" in request.GET
    rows = damage.reports(visible).exclude(closed_at=None) if closed else damage.unresolved(visible)
    found = paging.by_number(request, rows.order_by("-pk"), 20)
    described = impact.describe(list(found), visible)
    return _show(request, caller, "damage", "Damage", page=found, damaged=described, closed=closed)


@page("/maintenance/storage/", "storage")
def storage(request: HttpRequest, caller: Caller) -> HttpResponse:
    visible = scope.of(caller)
    projects = {project.name: project for project in scope.projects(visible)}
    # Adding up reads every holding, so it is done once a minute, and again after a collection.
    collections = Job.objects.filter(kind=Job.Kind.GC, status=Job.Status.SUCCEEDED).count()
    key = (visible is None, [(project.pk, project.created_at) for project in projects.values()], collections)
    as_of, sizes = _for_a_minute(key, lambda: (timezone.now(), usage.storage(visible)))
    found = paging.by_number(
        request, sorted((size for size in sizes.projects if size.project in projects), key=lambda size: -size.bytes), 20
    )
    rows = _for_a_minute(
        (key, as_of, found.number),
        lambda: [(size, usage.workspace_copies(projects[size.project], 100_000 // len(found))) for size in found],
    )
    saved = sum(copies.as_copies - copies.stored for _size, copies in rows)
    return _show(request, caller, "storage", "Storage", sizes=sizes, page=found, rows=rows, saved=saved, as_of=as_of)


def _for_a_minute(key: object, compute: Callable[[], Any]) -> Any:
    return cache.get_or_set(sha256(repr((connection.settings_dict["NAME"], key))), compute, 60)


@page("/maintenance/log/", "audit-log")
def audit_log(request: HttpRequest, caller: Caller) -> HttpResponse:
    found = paging.by_number(request, scope.log_entries(scope.of(caller)).order_by("-pk"))
    return _show(request, caller, "log", "Audit log", page=found)


@page("delete/<str:kind>/<name:name>/", "delete", role=Role.MAINTAINER, methods=_FORMS)
def delete(request: HttpRequest, caller: Caller, kind: str, name: str) -> HttpResponse:
    if kind not in _CONSEQUENCES:
        raise NotFound("PAGE_NOT_FOUND", "There is no page at this address.")
    label = catalog.get_artifact(caller.project, name).name if kind == "artifact" else name
    forks = queries.get_run(caller.project, name).forks.order_by("pk")[:20] if kind == "run" else []
    is_typed = kind != "project" or request.POST.get("name") == name
    if request.method == "POST" and is_typed:
        deleted = caller.call(parse(ops.Delete, {"kind": kind, "id": name, "confirm": True}))
        held = f" Some of its turns are still held by {', '.join(deleted.held_by)}." if deleted.held_by else ""
        messages.success(request, f"Deleted {kind} {label}.{held} The next collection frees the space.")
        return redirect("admin:index" if kind == "project" else "admin:audit-log")
    if request.method == "POST":
        messages.error(request, "That is not this project's name, so nothing was deleted.")
    context = {"kind": kind, "label": label, "consequence": _CONSEQUENCES[kind], "forks": forks}
    return show(request, caller, "maintenance/delete.html", f"Delete this {kind}?", **context)


def _posted(kind: type[Op], form: Mapping[str, Any]) -> Op:
    return parse(kind, {name: form[name] for name in kind.__struct_fields__ if form.get(name)}, strict=False)


def _show(request: HttpRequest, caller: Caller, tab: str, title: str, **context: Any) -> HttpResponse:
    unresolved = damage.unresolved(scope.of(caller)).count()
    return show(request, caller, f"maintenance/{tab}.html", title, tab=tab, unresolved=unresolved, **context)
