"""Every route of the URL configuration as a request, filled in with what a project really holds."""

import json
import re
from typing import NamedTuple
from urllib.parse import urlencode

import msgspec
from django.urls import URLResolver, get_resolver

from cas.references import digest_of
from sciencediscovery.checkpoints.kinds import LangGraphCheckpoint, LangGraphWrites
from sciencediscovery.protocol import all_operations
from sciencediscovery.protocol.artifacts import MakeManifest
from sciencediscovery.protocol.checkpoints import PutCheckpoint
from sciencediscovery.protocol.exchange import GetContents
from tests.support.helpers import chat_turn, write_files
from versioning.records import kinds

CANARY = "unpublished-finding"
_PARAMETER = re.compile(r"<(?:\w+:)?(\w+)>")
_OPERATIONS = {kind.__name__: kind for kind in all_operations()}


class Route(NamedTuple):
    method: str
    pattern: str
    name: str  # Of the operation or the page, if it has one.

    def __str__(self):
        return f"{self.method} /{self.pattern}"

    @property
    def is_page(self):
        return self.pattern.startswith("admin/")


def all_routes(patterns=None, prefix=""):
    by_route = {(kind.route.split()[0], kind.route.split()[1].strip("/")): name for name, kind in _OPERATIONS.items()}
    for entry in get_resolver().url_patterns if patterns is None else patterns:
        pattern = prefix + str(entry.pattern)
        if isinstance(entry, URLResolver):
            yield from all_routes(entry.url_patterns, pattern)
        elif view := getattr(entry.callback, "cls", None):
            short = _PARAMETER.sub(r"{\1}", pattern).removeprefix("api/v1/").removeprefix("projects/{project}/")
            for method in ("GET", "POST", "PUT", "PATCH", "DELETE", "HEAD"):
                if hasattr(view, method.lower()):
                    yield Route(method, pattern, by_route.get((method, short), view.__name__))
        else:
            yield from (Route(method, pattern, entry.name or "") for method in ("GET", "POST"))


def fill(project, work, tag):
    """Give `project` one of everything. Returns the names, ids and references, each with `tag` or a hash in it."""
    write_files(work, {"data.csv": f"{CANARY},{tag}\n"})
    with project.start_run(agent=CANARY, run_id=tag, session=tag, workspace=work) as run:
        chat_turn(run, [{"role": "user", "content": f"{CANARY} {tag}"}], said=CANARY, result=CANARY)
    past, version = project.read_turn(tag, 0), project.artifacts.declare("data.csv", workspace=work, name=tag)
    project.evaluate(tag, CANARY, 1)
    project.move_ref(f"mine/{tag}", past.ref, expected=None)

    def stored(value):
        return project.put_record(type(value).__name__, msgspec.to_builtins(value))

    checkpoint = stored(LangGraphCheckpoint(f'"{tag}"', f'"{CANARY}"', []))
    project.backend.call(PutCheckpoint(tag, "", tag, checkpoint))
    return msgspec.to_builtins(
        {
            "tag": tag,
            "ref_name": f"mine/{tag}",
            "step": past.ref,
            "start": project.get_run(tag).start,
            "context": past.step.context,
            "failure": stored(kinds.TurnFailure(past.step.context, [], f'"{CANARY}"', "")),
            "mutation": stored(kinds.WorkspaceMutation("checkpoint", past.workspace, "completed")),
            "checkpoint": checkpoint,
            "writes": stored(LangGraphWrites(tag, CANARY, [])),
            "file": version.content,
            "artifact": version.artifact_id,
            "version": version.version_id,
            "audit": project.audit.record("web-search", query=CANARY).id,
            "job": project.start_verify(run=tag).id,
            "manifest": project.backend.call(MakeManifest([version.version_id])),
            "contents": project.backend.call(GetContents(tag)),
        }
    )


def fill_admin_rows(project_name, known):
    """Give the connected store a row for each ModelAdmin, with `CANARY` in it. Returns their ids, by model."""
    from cas.models import CorruptionReport, OperatorLogEntry
    from sciencediscovery.access import accounts
    from sciencediscovery.access.models import Membership, Token

    project, file = accounts.get_project(project_name), known["file"]
    accounts.create_user(CANARY)
    accounts.create_token(project, "reader", name=CANARY)
    user = accounts.get_user(CANARY)
    address = {name: file[name] for name in ("pool", "digest", "size")}
    return {
        "cas_project": project.pk,
        "auth_user": user.pk,
        "access_token": Token.objects.get(name=CANARY).pk,
        "access_membership": Membership.objects.create(user=user, project=project, role="reader").pk,
        "cas_job": known["job"],
        "cas_corruptionreport": CorruptionReport.objects.create(**address, fault="wrong-hash", detail=CANARY).pk,
        "cas_operatorlogentry": OperatorLogEntry.objects.create(project_name=project_name, subject=CANARY).pk,
    }


def requests_for(route, project, known, own_run=None):
    """The (URL, body) of each way in which the route can name the things in `known`."""
    tag, run, step = known["tag"], own_run or known["tag"], known["step"]
    values = {
        **dict.fromkeys(("thread", "source", "q", "workspace", "agent"), tag),
        **dict.fromkeys(("ref", "root", "step"), step),
        **dict.fromkeys(("turn", "number", "epoch", "turns", "score"), 0),
        **{name: known[name] for name in ("start", "context", "failure", "mutation", "manifest", "contents", "job")},
        "project": project,
        "run": run,
        "pool": step["pool"],
        "digest": step["digest"],
        "refs": [step, known["file"]],
        "target": tag,
        "a": tag,
        "b": step["digest"],
        "name": known["ref_name"],
        "id": known["audit"],
        "uid": known["audit"],
        "artifact": known["artifact"],
        "version_id": known["version"],
        "versions": [known["version"]],
        "path": "data.csv",
        "content": "text",
        "extension": "png",
        "kind": "run",
        "record": known["checkpoint"],
        "namespace": "",
        "channels": [],
        "threads": ["none"],
        "invocations": [tag],
        "keep_latest": True,
        "request": [],
        "reply": "ok",
        "error": "failed",
    }
    if "<str:object_id>" in route.pattern:
        values["object_id"] = known["rows"][route.name.rpartition("_")[0]]
    kind = _OPERATIONS.get(route.name)
    required = [field.name for field in msgspec.structs.fields(kind) if field.required] if kind else []
    in_path = _PARAMETER.findall(route.pattern)
    for extra in _citations(known).get(route.name, [{}]):
        given = values | extra
        # A KeyError here means that a new route has a parameter with no value above.
        url = "/" + _PARAMETER.sub(lambda found: str(given[found[1]]).replace("/", "%252F"), route.pattern)  # noqa: B023
        fields = {name: given[name] for name in [*required, *extra] if name not in in_path}
        if route.is_page or route.method in ("GET", "HEAD"):
            yield (f"{url}?{urlencode(fields)}" if fields else url), b""
        else:
            yield url, json.dumps(fields).encode()


def _citations(known):
    """By route: other values, and optional fields that name something."""
    tag, step, file, version = known["tag"], known["step"], known["file"], known["version"]
    files = {"files": {"copy": {"ref": file}}}
    made_in = [{"run": tag}, {"session": tag}]
    targets = [{"target": target} for target in (tag, f"{tag}@0", step["digest"], step["digest"][7:19])]
    search = [{"q": text} for text in (tag, step["digest"], "unpublished", "data.csv")]
    lists = ("cas_project", "access_token", "access_membership", "cas_job", "cas_operatorlogentry")
    return {
        **{f"{model}_changelist": [{}, {"project": tag}, {"q": tag}, {"q": "unpublished"}] for model in lists},
        **{f"{model}_add": [{}, {"project": tag}] for model in lists},
        "cas_corruptionreport_changelist": [{}, {"q": file["digest"]}],
        "BlobView": [{}, {"pool": "data", "digest": file["digest"]}],
        "DownloadView": [{"refs": [step]}, {"refs": [file]}],
        "ResolveTarget": [*targets, {"target": known["ref_name"]}],
        "PutRecord": [{"kind": "K", "value": step}, {"kind": "K", "value": 1, "dependencies": [file]}],
        "MoveRef": [{"name": "copy", "target": step}],
        "StartRun": [files, {"parent": tag}, {"state": {"step": step}}],
        "BeginTurn": [files],
        "RecordTurn": [files | {"request": []}, {"request": [], "children": [tag]}],
        "CommitImport": [{}, {"dry_run": True}],
        "Declare": [
            {"content": {"ref": file}},
            {"inputs": [version]},
            {"materialized": [version], "name": "made"},
            {"artifact_id": known["artifact"], "base_version_id": version},
            {"version_id": version, "name": "same-id"},
            {"execution_id": known["audit"]},
            {"run": tag},
            {"references": [{"label": "x", "id": known["artifact"]}], "name": "chip"},
        ],
        "DeclareBatch": [{"artifacts": [{"path": "copy", "content": {"ref": file}}]}],
        "ListVersions": [*made_in, {"artifact": known["artifact"]}],
        "GetVersion": [{"target": version}, {"target": tag}],
        "GetLineage": [{"target": version}],
        "RecordAudit": [
            {"kind": "web-search", "fields": {"query": "q", "snapshot": step}},
            {"kind": "web-search", "fields": {"query": "q"}, "run": tag},
            {"kind": "web-search", "fields": {"query": "q"}, "id": known["audit"]},
        ],
        "ListAudit": made_in,
        "ListEvaluations": [{}, {"run": tag}],
        "PutCheckpoint": [{"id": "next", "parent": tag, "shown": {"start": known["start"]}}],
        "PutWrites": [{"id": tag, "record": known["writes"]}],
        "FindCheckpoints": [{}, {"thread": tag}],
        "GetAncestry": [{"id": tag}],
        "CopyThread": [{"target": "copy"}],
        "Search": search,
        "StartVerify": [{"run": tag}, {"artifact": known["artifact"]}, {"project": tag}],
        "FindDamagedObjects": [{"examine": [file["digest"]]}],
        "Quarantine": [{"digest": digest_of(b"nothing")}],
        "search": search,
        "compare": [{"a": tag, "b": step["digest"]}],
        "files": targets,
        "runs": [{}, {"q": tag}, {"parent": tag}],
        "artifact": [{"target": version}],
        "delete": [{"name": tag}],
    }


def ask(client, route, url, body):
    """The status and the whole text of the answer."""
    response = client.generic(route.method, url, body, "application/json")
    return response.status_code, response.get("Location", "") + response.getvalue().decode(errors="replace")
