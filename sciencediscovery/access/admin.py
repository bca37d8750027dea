"""Projects, their members and tokens, and users. Maintainers manage their own project; admins manage the rest."""

from datetime import timedelta
from typing import Any

from django import forms
from django.contrib import messages
from django.contrib.auth.models import User
from django.db.models import Count, Exists, OuterRef, QuerySet, Subquery
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils import timezone

from cas.errors import Error, Forbidden, Invalid
from cas.models import Project
from sciencediscovery.access import accounts, rights
from sciencediscovery.access.models import PROJECT_ROLES, Membership, Token
from sciencediscovery.protocol import Role, problems
from sciencediscovery.web import paging
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.pages import links
from sciencediscovery.web.pages.routing import Nav, page, show, user_of
from versioning.models import Run

_FORMS = ("GET", "POST")


class MemberForm(forms.Form):
    name = forms.CharField(max_length=150)
    role = forms.ChoiceField(choices=PROJECT_ROLES)


class TokenForm(forms.Form):
    name = forms.CharField(max_length=100, required=False)
    role = forms.ChoiceField(choices=PROJECT_ROLES, required=False)
    days = forms.IntegerField(min_value=1, max_value=36_500, required=False)


@page("/projects/", "projects", methods=_FORMS)
def projects(request: HttpRequest, caller: Caller) -> HttpResponse:
    user, error = user_of(request), None
    if request.method == "POST":
        _require_admin(user)
        try:
            return redirect(links.to("access", accounts.create_project(request.POST.get("name", "").strip())))
        except Error as refusal:
            error = refusal
    own = Membership.objects.filter(project=OuterRef("pk"), user=user).values("role")
    runs = Run.objects.filter(project=OuterRef("pk")).values("project").annotate(count=Count("*")).values("count")
    found = rights.visible_projects(user).annotate(role=Subquery(own), runs=Subquery(runs)).order_by("name")
    return _with_status(
        show(request, caller, "access/projects.html", "Projects", page=paging.by_number(request, found), error=error),
        error,
    )


@page("access/", "access", role=Role.MAINTAINER, methods=_FORMS, nav=Nav("Access", 90))
def access(request: HttpRequest, caller: Caller) -> HttpResponse:
    """A new token is in the answer to its POST, which no cache keeps, and nowhere else."""
    project, secret, error = caller.project, None, None
    if request.method == "POST":
        try:
            if not (secret := _change_access(request, project)):
                return redirect(request.path)
        except Error as refusal:
            error = refusal
    members = Membership.objects.filter(project=project).select_related("user").order_by("user__username")
    context: dict[str, Any] = {"members": members, "roles": dict(PROJECT_ROLES), "secret": secret, "error": error}
    context |= {"page": paging.by_number(request, _tokens(project)), "now": timezone.now()}
    return _with_status(show(request, caller, "access/access.html", f"Access to {project}", **context), error)


@page("/users/", "users", methods=_FORMS)
def users(request: HttpRequest, caller: Caller) -> HttpResponse:
    _require_admin(user_of(request))
    secret, error = None, None
    if request.method == "POST":
        try:
            if not (secret := _change_tokens(request, None) or _change_user(request)):
                return redirect(request.get_full_path())
        except Error as refusal:
            error = refusal
    operates = User.user_permissions.through.objects.filter(user=OuterRef("pk"), permission__codename="operate")
    found = User.objects.annotate(is_operator=Exists(operates)).prefetch_related("membership_set__project")
    context = {"secret": secret, "error": error, "tokens": _tokens(None)[:200], "now": timezone.now()}
    response = show(
        request,
        caller,
        "access/users.html",
        "Users",
        page=paging.by_number(request, found.order_by("username")),
        **context,
    )
    return _with_status(response, error)


def _change_access(request: HttpRequest, project: Project) -> tuple[str, str] | None:
    match request.POST.get("action"):
        case "set-role":
            given = _cleaned(MemberForm(request.POST))
            _refuse_own_demotion(request, given["name"], keeps=given["role"] == Role.MAINTAINER)
            accounts.set_role(given["name"], project, Role(given["role"]))
            messages.success(request, f"{given['name']} is now a {given['role']}.")
        case "remove":
            _refuse_own_demotion(request, name := request.POST.get("name", ""), keeps=False)
            accounts.remove_member(name, project)
            messages.success(request, f"{name} is no longer a member.")
        case _:
            return _change_tokens(request, project)
    return None


def _change_tokens(request: HttpRequest, project: Project | None) -> tuple[str, str] | None:
    """What a new secret is, and the secret. With no project, the tokens are operators'."""
    match request.POST.get("action"):
        case "new-token":
            given = _cleaned(TokenForm(request.POST))
            role = Role(given["role"] or Role.READER) if project else Role.OPERATOR
            expires = timezone.now() + timedelta(days=given["days"]) if given["days"] else None
            return f"The new {role} token", accounts.create_token(project, role, name=given["name"], expires=expires)
        case "revoke":
            accounts.revoke_token(prefix := request.POST.get("prefix", ""), among=_tokens(project))
            messages.success(request, f"Token {prefix[:12]} is revoked.")
    return None


def _change_user(request: HttpRequest) -> tuple[str, str] | None:
    name, given = request.POST.get("name", "").strip(), request.POST
    match given.get("action"):
        case "new-user":
            password = accounts.create_user(name, admin="admin" in given, operator="operator" in given)
            return f"The password of {name}", password
        case "password":
            _refuse_self(request, name, "Change your own password from the menu under your name.")
            return f"The new password of {name}", accounts.reset_password(name)
        case "rights":
            if not ("admin" in given and "active" in given):
                _refuse_self(request, name, "Only another admin can take your rights away.")
            accounts.set_rights(name, admin="admin" in given, operator="operator" in given, active="active" in given)
            messages.success(request, f"The rights of {name} are saved.")
    return None


def _tokens(project: Project | None) -> QuerySet[Token]:
    return Token.objects.filter(project=project).order_by("revoked", "-id")


def _require_admin(user: User) -> None:
    if not user.is_superuser:
        raise Forbidden("ROLE_REQUIRED", "This needs an admin.")


def _refuse_own_demotion(request: HttpRequest, name: str, *, keeps: bool) -> None:
    if not (keeps or user_of(request).is_superuser):
        _refuse_self(request, name, "Only another maintainer or an admin can take your role away.")


def _refuse_self(request: HttpRequest, name: str, message: str) -> None:
    if name == user_of(request).username:
        raise Invalid("OWN_ACCOUNT", message)


def _cleaned(form: forms.Form) -> dict[str, Any]:
    if not form.is_valid():
        raise Invalid("INVALID_REQUEST", " ".join(f"{name}: {errors[0]}" for name, errors in form.errors.items()))
    return form.cleaned_data


def _with_status(response: HttpResponse, error: Error | None) -> HttpResponse:
    response.status_code = problems.to_problem(error)["status"] if error else 200
    return response
