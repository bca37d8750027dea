"""The storage page: the size of each project, and what storing an object only once saves."""

from collections.abc import Callable
from typing import Any

from django.core.cache import cache
from django.db import connection
from django.http import HttpRequest, HttpResponse
from django.utils import timezone

from cas.models import Job
from cas.references import sha256
from sciencediscovery.maintenance import scope, usage
from sciencediscovery.maintenance.admin.section import tabs
from sciencediscovery.web import paging
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.pages.routing import page, show

# How many directory entries one page may read to size its projects' workspaces. Each project gets an equal share.
_MOST_ENTRIES = 100_000


@page("/maintenance/storage/", "storage")
def storage(request: HttpRequest, caller: Caller) -> HttpResponse:
    """Adding up reads every holding, so the sums are cached for a minute, or until the next collection."""
    visible = scope.of(caller)
    projects = {project.name: project for project in scope.projects(visible)}
    collections = Job.objects.filter(kind=Job.Kind.GC, status=Job.Status.SUCCEEDED).count()
    key = (visible is None, [(project.pk, project.created_at) for project in projects.values()], collections)
    as_of, sizes = _cached(key, lambda: (timezone.now(), usage.storage(visible)))
    listed = [size for size in sizes.projects if size.project in projects]
    shown = paging.by_number(request, sorted(listed, key=lambda size: size.bytes, reverse=True), 20)

    def with_copies() -> list[Any]:
        return [(size, usage.workspace_copies(projects[size.project], _MOST_ENTRIES // len(shown))) for size in shown]

    rows = _cached((key, as_of, shown.number), with_copies)
    saved = sum(copies.as_copies - copies.stored for _size, copies in rows)
    context = {"sizes": sizes, "page": shown, "rows": rows, "saved": saved, "as_of": as_of}
    return show(request, caller, "maintenance/storage.html", "Storage", section_tabs=tabs(request), **context)


def _cached(key: object, compute: Callable[[], Any]) -> Any:
    """The database's name is part of the key, because one process may open several stores."""
    return cache.get_or_set(sha256(repr((connection.settings_dict["NAME"], key))), compute, 60)
