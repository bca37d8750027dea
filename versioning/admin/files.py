"""The files of a turn or of any other tree: folders, previews and each file's history."""

import posixpath
from itertools import pairwise
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from cas.blobs import shown
from cas.errors import Invalid, NotFound
from cas.objects import ProjectObjects
from cas.references import StateRef
from sciencediscovery.web import paging
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.pages import links
from sciencediscovery.web.pages.parts import part
from sciencediscovery.web.pages.routing import page, show
from sciencediscovery.web.rendering import previews
from versioning.admin.folders import FolderListing, entries_at, entry_at
from versioning.cached_objects import CachedObjects
from versioning.diffs.files import kind_of_change
from versioning.models import Run
from versioning.runs import queries, targets
from versioning.runs.turn_reader import tree_of
from versioning.trees.nodes import Directory, Entry, File, Symlink, decode_name

_ENTRIES, _SEARCHED_TURNS = 50, 40


@page("files/<name:target>/<rawpath:path>", "file")
@page("files/<name:target>/", "files")
def files(request: HttpRequest, caller: Caller, target: str, path: bytes = b"") -> HttpResponse:
    found, path = targets.resolve(caller.project, target), path.strip(b"/")
    context = _frame(caller, target, found, path)
    entry = part(lambda: entry_at(caller, _tree(caller, found), path))
    if "image" in request.GET and isinstance(entry.value, File):
        kind = previews.extension_of(shown(path))
        return redirect(links.inline(caller.project, entry.value.content, kind if kind in previews.IMAGES else "png"))
    if isinstance(entry.value, Directory):
        tree = entry.value.tree
        context["folder"] = part(lambda: _listing(request, caller, tree, context["target"], path))
    elif isinstance(entry.value, File):
        context["file"] = _file(request, caller, entry.value, context["target"], path)
    elif entry.value:
        context["link"] = decode_name(entry.value.target)
    response = show(request, caller, "versioning/files.html", shown(path) or "Files", entry=entry, **context)
    response.status_code = 404 if isinstance(entry.error, NotFound) else 200
    return response


@page("history/<name:target>/<rawpath:path>", "file-history")
def history(request: HttpRequest, caller: Caller, target: str, path: bytes) -> HttpResponse:
    """The turns that changed a file, newest first. A request searches a few turns, and a script asks for more."""
    found = targets.resolve(caller.project, target)
    if found.run is None:
        raise Invalid("NO_HISTORY", "Only a run's files have a history. Open this file from one of its turns.")
    run, before = found.run, paging.whole_number(request, "before")
    return show(
        request,
        caller,
        "versioning/file_history.html",
        f"History of {shown(path)}",
        history=part(lambda: _history(caller, run, path, run.turns if before is None else before)),
        **_frame(caller, target, found, path),
    )


def _tree(caller: Caller, found: targets.Target) -> StateRef:
    if found.run and found.turn is not None:  # Use the turn's row, which works even if its records are damaged.
        return queries.get_turn(found.run, found.turn).workspace
    return tree_of(CachedObjects(caller.project), found.ref)


def _frame(caller: Caller, target: str, found: targets.Target, path: bytes) -> dict[str, Any]:
    run, number = found.run, found.turn
    context: dict[str, Any] = {"run": run, "number": number, "path": path}
    if run and number is not None:
        target = f"{run.name}@{number}"
        for name, other in (("previous_url", number - 1), ("next_url", number + 1)):
            if 0 <= other < run.turns:
                context[name] = links.file(caller.project, f"{run.name}@{other}", path)
    names = path.split(b"/") if path else []
    steps = [(name, links.file(caller.project, target, b"/".join(names[:at]))) for at, name in enumerate(names, 1)]
    return context | {"target": target, "steps": steps}


def _listing(request: HttpRequest, caller: Caller, tree: StateRef, target: str, path: bytes) -> dict[str, Any]:
    folder = FolderListing(next(ProjectObjects(caller.project).fetch([tree])))
    start = folder.position(request.GET.get("from", "").encode(errors="replace"))
    listed = paging.by_number(request, folder, _ENTRIES, default=start // _ENTRIES + 1)
    base = links.file(caller.project, target, path) + ("/" if path else "")
    entries = list(listed)
    if not listed.has_other_pages():
        entries.sort(key=lambda pair: not isinstance(pair[1], Directory))
    return {"page": listed, "tree": tree, "rows": [_row(base + links.raw_path(name), name, it) for name, it in entries]}


def _row(url: str, name: bytes, entry: Entry) -> dict[str, Any]:
    return {
        "url": url,
        "name": shown(name),
        "is_folder": isinstance(entry, Directory),
        "file": entry if isinstance(entry, File) else None,
        "link": shown(decode_name(entry.target)) if isinstance(entry, Symlink) else "",
    }


def _file(request: HttpRequest, caller: Caller, entry: File, target: str, path: bytes) -> dict[str, Any]:
    def image_url(source: str) -> str:
        """The URL of an image that a Markdown file names by a relative path, in the same turn's workspace."""
        if ":" in source or source.startswith("/"):
            return ""
        beside = posixpath.normpath(posixpath.join(posixpath.dirname(path), unquote_to_bytes(urlsplit(source).path)))
        return "" if beside.startswith(b"../") else links.file(caller.project, target, beside) + "?image"

    name, source = shown(posixpath.basename(path)), "source" in request.GET
    return {
        "entry": entry,
        "name": name,
        "has_source": previews.has_source(name),
        "is_source": source,
        "preview": previews.preview(caller.project, entry.content, name, source=source, image_url=image_url),
    }


def _history(caller: Caller, run: Run, path: bytes, before: int) -> dict[str, Any]:
    """Looks at every turn, even one that changed no file itself: a file can also be edited between two turns."""
    turns = queries.turns_of(run).filter(turn__lt=before).order_by("-turn")
    searched = list(turns.values_list("turn", "workspace", "said")[: _SEARCHED_TURNS + 1])
    further = searched[-1][0] + 1 if len(searched) > _SEARCHED_TURNS else None
    if further is None:
        origin = run
        while origin.forked_from:
            origin = origin.forked_from
        searched.append((-1, tree_of(CachedObjects(caller.project), origin.start), ""))
    entries = entries_at(caller, [tree for _, tree, _ in searched], path)
    rows = [
        {
            "turn": turn,
            "said": said,
            "kind": kind_of_change(old, new),
            "file": new if isinstance(new, File) else None,
            "url": new and links.file(caller.project, f"{run.name}@{turn}", path),
        }
        for (turn, _, said), (new, old) in zip(searched, pairwise(entries), strict=False)
        if new != old
    ]
    return {"rows": rows, "further": further, "at_start": further is None and entries[-1] is not None}
