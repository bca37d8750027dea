"""Declaring a page, and rendering one inside the frame that all pages share."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

from django.contrib.auth.models import User
from django.db.models import F, OuterRef, Subquery
from django.http import HttpRequest, HttpResponse, HttpResponseNotAllowed
from django.http.response import HttpResponseBase
from django.template.loader import render_to_string
from django.urls import reverse

from cas.db.errors import store_errors
from cas.errors import Damaged, Error, Invalid
from sciencediscovery.access import rights
from sciencediscovery.protocol import Role, problems
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.pages import links
from versioning.models import Run
from versioning.payloads.masking import without_tokens
from versioning.records.jsontext import printable

View = TypeVar("View", bound=Callable[..., HttpResponseBase])

POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "frame-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_IN_PROJECT = "p/<str:project>/"

logger = logging.getLogger("sciencediscovery")


class Nav(NamedTuple):
    """A page's link in the top bar. It is shown to those who have the page's role."""

    label: str
    order: int
    roles: tuple[Role, ...] = ()  # If given, the link is shown to those who have any of these roles instead.
    section: str = ""  # The link is marked as current on every path that starts with this. By default, its own URL.


class RegisteredPage(NamedTuple):
    route: str
    name: str
    view: Callable[..., Any]
    role: Role | None
    nav: Nav | None


PAGES: list[RegisteredPage] = []


def page(
    route: str, name: str, *, role: Role | None = None, methods: tuple[str, ...] = ("GET",), nav: Nav | None = None
) -> Callable[[View], View]:
    """Register `view(request, caller, **route_values)`. Stack it to give one view several routes."""
    full_route = route.removeprefix("/") if route.startswith("/") else _IN_PROJECT + route

    def register(view: View) -> View:
        PAGES.append(RegisteredPage(full_route, name, with_caller(view, role, methods), role, nav))
        return view

    return register


def with_caller(
    view: Callable[..., HttpResponseBase], role: Role | None, methods: tuple[str, ...]
) -> Callable[..., Any]:
    """A Django view that checks the method and the role, calls `view`, and turns `cas.errors` into an error page."""

    @wraps(view)
    def answer(request: HttpRequest, project: str | None = None, **values: Any) -> HttpResponseBase:
        method = "GET" if request.method == "HEAD" else request.method
        if method not in methods:
            return HttpResponseNotAllowed(methods)
        caller = None
        try:
            with store_errors():
                caller = caller_of(request, project)
                caller.require(role)
                _refuse_unstorable_text(request)
                return view(request, caller, **values)
        except Error as error:
            return error_page(request, caller, error)

    return answer


def user_of(request: HttpRequest) -> User:
    """The user, who is never anonymous, because every page is behind the login."""
    return cast("User", request.user)


def caller_of(request: HttpRequest, project: str | None = None) -> Caller:
    return Caller.with_rights(rights.of_user(user_of(request), project))


def show(request: HttpRequest, caller: Caller | None, template: str, title: str, /, **context: Any) -> HttpResponse:
    """A template gets `context`, and also `title`, `caller`, `project` and `is_maintainer`."""
    context = frame(request, caller) | {"title": title} | context
    return HttpResponse(printable(render_to_string(template, context, request)))


def error_page(request: HttpRequest, caller: Caller | None, error: Error) -> HttpResponse:
    problem = problems.to_problem(error)
    title = problem["title"].capitalize()
    if isinstance(error, Damaged):
        logger.error("%s", error)
        title = "Damaged database" if error.code == "DATABASE_DAMAGED" else "Damaged object"
    response = show(request, caller, "browser/error.html", title, error=error)
    response.status_code = problem["status"]
    response.content = without_tokens(response.text)  # The message may quote a token that was pasted into the URL.
    return response


def frame(request: HttpRequest, caller: Caller | None) -> dict[str, Any]:
    """The context of `browser/page.html`. It is empty until someone logs in."""
    user = request.user
    if not isinstance(user, User) or not user.is_staff:
        return {}
    return {
        "caller": caller,
        "project": caller.own_project if caller else None,
        "is_maintainer": caller is not None and caller.has_role(Role.MAINTAINER),
        "bar": _top_bar(request, user, caller),
    }


def _top_bar(request: HttpRequest, user: User, caller: Caller | None) -> dict[str, Any]:
    """The bar's links lead into the page's project.

    On a page outside any project, they lead into the one that `?project=` names, or else the one with the newest run.
    """
    newest_run = Run.objects.filter(project=OuterRef("pk")).order_by("-id").values("id")[:1]
    visible = rights.visible_projects(user).annotate(newest_run=Subquery(newest_run))
    names = list(visible.order_by(F("newest_run").desc(nulls_last=True), "name").values_list("name", flat=True))
    if caller and caller.own_project:
        viewer: rights.Rights = caller
    elif request.GET.get("project") in names:
        viewer = rights.of_user(user, request.GET["project"])
    else:
        viewer = rights.of_user(user, names[0] if names else None)
    project = viewer.own_project.name if viewer.own_project else None
    return {
        "project": project,
        "projects": sorted(names),
        "nav": _nav_links(request, viewer, project),
        "search": links.to("search") if project else None,
    }


def _nav_links(request: HttpRequest, viewer: rights.Rights, project: str | None) -> list[tuple[str, str, bool]]:
    """Each link's label and URL, and whether it is the current one."""
    in_bar = [(registered.nav, registered) for registered in PAGES if registered.nav]
    found = []
    for nav, registered in sorted(in_bar, key=lambda pair: pair[0].order):
        needs_project = registered.route.startswith(_IN_PROJECT)
        if needs_project and not project:
            continue
        if any(viewer.has_role(role) for role in nav.roles or [registered.role]):
            url = reverse(f"admin:{registered.name}", args=[project] if needs_project else [])
            found.append((nav.label, url, request.path.startswith(nav.section or url)))
    return found


def content_policy(respond: Callable[[HttpRequest], HttpResponse]) -> Callable[[HttpRequest], HttpResponse]:
    """Middleware. Agents write much of what the pages show, so nothing but our own files may run or load."""

    def with_policy(request: HttpRequest) -> HttpResponse:
        response = respond(request)
        if request.path_info.startswith("/admin/"):
            response.headers.setdefault("Content-Security-Policy", POLICY)
        return response

    return with_policy


def _refuse_unstorable_text(request: HttpRequest) -> None:
    """PostgreSQL takes no NUL in a query, and no database takes a lone surrogate."""
    for _name, values in (*request.GET.lists(), *request.POST.lists()):
        if any(printable(value) != value for value in values):
            raise Invalid("INVALID_REQUEST", "A field holds a NUL character or a lone surrogate. Write NUL as \\u0000.")
