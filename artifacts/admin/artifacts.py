"""Artifacts with their lineage, and executions and other audit records."""

from contextlib import suppress
from typing import Any, get_args

import msgspec
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse

from artifacts import audit, catalog
from artifacts.admin import drawing
from artifacts.lineage import Graph
from artifacts.models import AuditRecord, Version
from cas.errors import NotFound
from cas.references import Ref
from sciencediscovery.web import paging
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.pages import links
from sciencediscovery.web.pages.parts import part
from sciencediscovery.web.pages.routing import Nav, page, show
from versioning.diffs.files import diff_contents
from versioning.records import audits
from versioning.records.descriptors import Chip, Kind

_ROWS, _NODES = 50, 40
_EXTENSIONS = {"application/json": ".json", "text/plain;charset=utf-8": ".txt"}


@page("artifacts/", "artifacts", nav=Nav("Artifacts", 30))
def artifacts(request: HttpRequest, caller: Caller) -> HttpResponse:
    listed = _newest(request, catalog.artifacts_of(caller.project))
    return show(request, caller, "artifacts/list.html", "Artifacts", kinds=get_args(Kind), **listed)


@page("artifacts/<name:target>/", "artifact")
def artifact(request: HttpRequest, caller: Caller, target: str) -> HttpResponse:
    version = catalog.get_version(caller.project, target)
    made, graph = version.entry.provenance, Graph(version, _NODES)
    versions = version.artifact.versions.defer("value")
    earlier = versions.filter(number__lt=version.number).order_by("-number")
    base = (earlier.filter(uid=made.base_version_id) if made.base_version_id else earlier).first()
    return show(
        request,
        caller,
        "artifacts/version.html",
        f"{version.artifact.name} v{version.number}",
        version=version,
        made=made,
        made_in=_made_in(caller, version),
        execution=row if isinstance(row := graph.nodes.get(version.execution), AuditRecord) else None,
        versions=versions.filter(number__lte=version.number + 10).order_by("-number")[:21],
        base=base,
        difference=base and part(lambda: diff_contents(caller, base.content, version.content)),
        chips=[(chip, _chip_url(caller, chip)) for chip in made.references[:_ROWS]],
        drawing=drawing.draw(graph, caller.project.name, version.uid),
        is_truncated=graph.is_truncated,
    )


@page("audit-records/", "audit-records", nav=Nav("Executions", 35))
def audit_records(request: HttpRequest, caller: Caller) -> HttpResponse:
    listed = _newest(request, audit.records_of(caller.project))
    title = "Executions and audit records"
    return show(request, caller, "artifacts/records.html", title, kinds=list(audits.KINDS), **listed)


@page("audit-records/<name:uid>/", "audit-record")
def audit_record(request: HttpRequest, caller: Caller, uid: str) -> HttpResponse:
    row = audit.get_record(caller.project, uid)
    read = part(lambda: audit.read(row).fields)
    values = msgspec.structs.asdict(read.value) if read.value else {}
    contents = [(script.path, script.path, script.content) for script in values.get("scripts", [])]
    for name, value in values.items():
        for ref in value if isinstance(value, list) else [value]:
            if isinstance(ref, Ref) and ref.size:
                extension = _EXTENSIONS.get(ref.media_type, ".pdf" if name == "pdf" else "")
                contents.append((_label(name), name + extension, ref))
    versions = catalog.versions_of(caller.project)
    return show(
        request,
        caller,
        "artifacts/record.html",
        row.summary[:80] or row.kind,
        row=row,
        read=read,
        made_in=_made_in(caller, row),
        facts=_facts(values),
        contents=contents[:_ROWS],
        used=versions.filter(uid__in=row.uses.values("used"))[:_ROWS],
        published=versions.filter(execution=row.uid)[:_ROWS],
    )


def _facts(values: dict[str, Any]) -> list[tuple[str, object]]:
    """The short fields of an audit record, except those that the page shows elsewhere."""
    facts: list[tuple[str, object]] = []
    for name, value in values.items():
        if isinstance(value, str) and name.endswith("_at"):
            facts.append((_label(name), f"{value[:10]} {value[11:19]} UTC"))
        elif isinstance(value, str | int) and name not in ("status", "command", "workspace"):
            facts.append((_label(name), value))
    return facts


def _label(field: str) -> str:
    return field.replace("_", " ").capitalize()


def _newest(request: HttpRequest, rows: QuerySet[Any]) -> dict[str, Any]:
    """One page of `rows`, newest first. Nothing is counted, so the cost does not grow with the list."""
    if kind := request.GET.get("kind"):
        rows = rows.filter(kind=kind)
    found = paging.by_cursor(rows, "-pk", paging.whole_number(request, "before") or None, _ROWS)
    return {"rows": found.results, "kind": kind, "older": found.next}


def _made_in(caller: Caller, row: Version | AuditRecord) -> str:
    return drawing.turn_url(caller.project, row.run.name, row.turn) if row.run else ""


def _chip_url(caller: Caller, chip: Chip) -> str:
    with suppress(NotFound):
        if chip.kind == "artifact":
            return links.to("artifact", caller.project, catalog.get_version(caller.project, chip.id, chip.version).uid)
    return ""
