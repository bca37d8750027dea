"""The page that deletes a run, a session, an artifact or a project."""

from typing import Any

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from artifacts import catalog
from cas.errors import NotFound
from cas.models import OperatorLogEntry
from sciencediscovery.protocol import Role, parse
from sciencediscovery.protocol import maintenance as ops
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.pages import links
from sciencediscovery.web.pages.confirmation import OnceForm, confirm, submitted
from sciencediscovery.web.pages.routing import page
from versioning.runs import queries

_CONSEQUENCES = {
    "run": "Its turns, attempts and evaluations go. Its forks, subagents and artifacts stay.",
    "session": "Its runs and audit records go. The artifacts that it made stay.",
    "artifact": "All its versions go. Runs that made or used it stay.",
    "project": "Its runs, artifacts, snapshots, tokens and memberships go.",
}


class DeleteProjectForm(OnceForm):
    name = forms.CharField(label="Type the project's name", widget=forms.TextInput({"autocomplete": "off"}))

    def __init__(self, data: Any, project_name: str) -> None:
        super().__init__(data)
        self.project_name = project_name

    def clean_name(self) -> str:
        if self.cleaned_data["name"] != self.project_name:
            raise forms.ValidationError("That is not this project's name, so nothing was deleted.")
        return self.project_name


@page("delete/<str:kind>/<name:name>/", "delete", role=Role.MAINTAINER, methods=("GET", "POST"))
def delete(request: HttpRequest, caller: Caller, kind: str, name: str) -> HttpResponse:
    if kind not in _CONSEQUENCES:
        raise NotFound("PAGE_NOT_FOUND", "There is no page at this address.")
    form = DeleteProjectForm(submitted(request), name) if kind == "project" else OnceForm(submitted(request))
    if form.is_valid():
        return _perform(request, caller, kind, name, form.operation_key())
    consequence = _CONSEQUENCES[kind]
    if kind == "run":
        forks = queries.get_run(caller.project, name).forks.order_by("pk").values_list("name", flat=True)[:20]
        if forks:
            consequence += f" These forks keep the turns that they inherit: {', '.join(forks)}."
    return confirm(
        request,
        f"Delete this {kind}?",
        subject=_label(caller, kind, name),
        consequence=consequence,
        warning="This cannot be undone, and goes into the audit log.",
        button=f"Delete {kind}",
        back=links.to("runs", caller.project),
        form=form,
        caller=caller,
    )


def _perform(request: HttpRequest, caller: Caller, kind: str, name: str, key: str | None) -> HttpResponse:
    if key and OperatorLogEntry.objects.filter(key=key, actor=caller.name).exists():
        messages.success(request, "This form was sent before, so nothing more was deleted.")
    else:
        label = _label(caller, kind, name)
        deleted = caller.call(parse(ops.Delete, {"kind": kind, "id": name, "confirm": True, "key": key}))
        held = f" Some of its turns are still held by {', '.join(deleted.held_by)}." if deleted.held_by else ""
        messages.success(request, f"Deleted {kind} {label}.{held} The next collection frees the space.")
    return redirect("admin:index" if kind == "project" else "admin:cas_operatorlogentry_changelist")


def _label(caller: Caller, kind: str, name: str) -> str:
    """The URL may give an artifact's id, but people know it by its name."""
    return catalog.get_artifact(caller.project, name).name if kind == "artifact" else name
