"""Declaring a page, and rendering one inside the frame that all share."""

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
    """A link in the top bar, for those who have the page's role. It is lit on every page under its URL."""

    label: str
    order: int
    roles: tuple[Role, ...] = ()  # In place of the page's role: any one of these.


class Page(NamedTuple):
    route: str
    name: str
    view: Callable[..., Any]
    role: Role | None
    nav: Nav | None


PAGES: list[Page] = []


def page(
    route: str, name: str, *, role: Role | None = None, methods: tuple[str, ...] = ("GET",), nav: Nav | None = None
) -> Callable[[View], View]:
    """Register `view(request, caller, **route_values)`. Stack it to give one view several routes."""

    def register(view: View) -> View:
        @wraps(view)
        def answer(request: HttpRequest, project: str | None = None, **values: Any) -> HttpResponseBase:
            if ("GET" if request.method == "HEAD" else request.method) not in methods:
                return HttpResponseNotAllowed(methods)
            caller = None
            try:
                with store_errors():
                    caller = Caller.with_rights(rights.of_user(user_of(request), project))
                    caller.require(role)
                    _refuse_nul(request)
                    return view(request, caller, **values)
            except Error as error:
                return error_page(request, caller, error)

        PAGES.append(Page(route[1:] if route.startswith("/") else _IN_PROJECT + route, name, answer, role, nav))
        return view

    return register


def user_of(request: HttpRequest) -> User:
    """Every page is behind the login."""
    return cast("User", request.user)


def show(request: HttpRequest, caller: Caller | None, template: str, title: str, /, **context: Any) -> HttpResponse:
    """A template gets `context`, and also `title`, `caller`, `project` and `is_maintainer`."""
    context = frame(request, caller) | {"title": title} | context
    return HttpResponse(printable(render_to_string(template, context, request)))


def error_page(request: HttpRequest, caller: Caller | None, error: Error) -> HttpResponse:
    if isinstance(error, Damaged):
        logger.error("%s", error)
    problem = problems.to_problem(error)
    title = "Damaged object" if isinstance(error, Damaged) else problem["title"].capitalize()
    response = show(request, caller, "browser/error.html", title, error=error)
    response.status_code, response.content = problem["status"], without_tokens(response.text)
    return response


def frame(request: HttpRequest, caller: Caller | None) -> dict[str, Any]:
    """What the top bar needs. Outside a project, it leads into the one that has the newest run."""
    if not isinstance(user := request.user, User) or not user.is_staff:
        return {}
    newest = Run.objects.filter(project=OuterRef("pk")).order_by("-id").values("id")[:1]
    visible = rights.visible_projects(user).annotate(newest=Subquery(newest))
    names = list(visible.order_by(F("newest").desc(nulls_last=True), "name").values_list("name", flat=True))
    project = caller and caller.own_project
    guide = caller if caller and project else rights.of_user(user, names[0] if names else None)
    here = guide.own_project and guide.own_project.name
    nav = []
    for (label, _order, roles), found in sorted(((p.nav, p) for p in PAGES if p.nav), key=lambda pair: pair[0].order):
        in_project = found.route.startswith(_IN_PROJECT)
        if (here or not in_project) and any(guide.has_role(role) for role in roles or [found.role]):
            url = reverse(f"admin:{found.name}", args=[here] if in_project else [])
            nav.append((label, url, request.path.startswith(url)))
    return {
        "caller": caller,
        "project": project,
        "is_maintainer": bool(caller and caller.has_role(Role.MAINTAINER)),
        "bar": {"project": here, "projects": sorted(names), "nav": nav, "search": here and links.to("search")},
    }


def content_policy(respond: Callable[[HttpRequest], HttpResponse]) -> Callable[[HttpRequest], HttpResponse]:
    """Middleware. Agents write much of what the pages show, so nothing but our own files may run or load."""

    def with_policy(request: HttpRequest) -> HttpResponse:
        response = respond(request)
        if request.path_info.startswith("/admin/"):
            response.headers.setdefault("Content-Security-Policy", POLICY)
        return response

    return with_policy


def _refuse_nul(request: HttpRequest) -> None:
    if any("\0" in value for fields in (request.GET, request.POST) for _, values in fields.lists() for value in values):
        raise Invalid("INVALID_REQUEST", "A field holds a NUL character. Write it as \\u0000.")
