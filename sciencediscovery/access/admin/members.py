"""Members: who has which role in a project."""

from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.auth.models import User
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern
from django.utils.html import format_html

from cas.errors import Conflict, Invalid, NotFound
from cas.models import OperatorLogEntry, Project
from sciencediscovery.access import accounts
from sciencediscovery.access.admin.forms import AccessForm, EditForm, actor_of, revoked_note
from sciencediscovery.access.admin.section import AccessAdmin, maintained_by
from sciencediscovery.access.models import PROJECT_ROLES, Membership, Token
from sciencediscovery.protocol import Role
from sciencediscovery.web.pages import links
from sciencediscovery.web.pages.confirmation import OnceForm, confirm
from sciencediscovery.web.pages.routing import user_of

_OWN_ROLE = "Only another maintainer or an admin can take your role away."
_ALREADY = "{} already. Use Change role in the list."


class NewMemberForm(AccessForm):
    # Typed, and not chosen from a list, because only admins may see who has an account.
    username = forms.CharField(max_length=150)
    project = forms.ModelChoiceField(Project.objects.none(), to_field_name="name", empty_label=None)
    role = forms.ChoiceField(choices=PROJECT_ROLES)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        fields: dict[str, Any] = self.fields
        fields["project"].queryset = maintained_by(self.user)

    def clean_username(self) -> str:
        name: str = self.cleaned_data["username"]
        try:
            self.instance.user = accounts.get_user(name)
        except NotFound as error:
            raise forms.ValidationError(str(error)) from None
        return name

    def clean(self) -> None:
        if self.errors:
            return
        existing = Membership.objects.filter(user=self.instance.user, project=self.cleaned_data["project"]).first()
        if existing:
            self.add_error("username", _ALREADY.format(existing))


class RoleForm(EditForm):
    role = forms.ChoiceField(choices=PROJECT_ROLES, widget=forms.RadioSelect)

    def clean_role(self) -> str:
        role: str = self.cleaned_data["role"]
        if role != Role.MAINTAINER and _would_lock_out(self.user, self.instance):
            raise forms.ValidationError(f"OWN_ACCOUNT: {_OWN_ROLE}")
        return role


@admin.register(Membership)
class MembershipAdmin(AccessAdmin[Membership]):
    route = "access/members/"
    title = "Members"
    add_label = "Add member"
    empty_text = "No members. Admins see every project."

    list_display = ("member", "project", "role", "buttons")
    ordering = ("user__username", "project__name")
    readonly_fields = ("member", "project_name")
    search_fields = ("user__username",)
    search_help_text = "Username"

    @admin.display(ordering="user__username")
    def member(self, membership: Membership) -> str:
        return membership.user.username

    @admin.display(description="Project")
    def project_name(self, membership: Membership) -> str:
        return membership.project.name

    @admin.display(description="")
    def buttons(self, membership: Membership) -> str:
        return format_html(
            '<a class="button" href="{change}" aria-label="Change role of {name}">Change role</a> '
            '<a class="button danger" href="{delete}" aria-label="Remove {name}">Remove</a>',
            change=links.to("access_membership_change", membership.pk, project=membership.project),
            delete=links.to("access_membership_delete", membership.pk, project=membership.project),
            name=membership.user.username,
        )

    def has_change_permission(self, request: HttpRequest, obj: Membership | None = None) -> bool:
        return self.has_view_permission(request)

    def get_queryset(self, request: HttpRequest) -> QuerySet[Membership]:
        return super().get_queryset(request).select_related("user")

    def get_fields(self, request: HttpRequest, obj: Membership | None = None) -> tuple[str, ...]:
        return ("member", "project_name", "role", "form_id") if obj else ("username", "project", "role", "form_id")

    def get_form(self, request: HttpRequest, obj: Membership | None = None, *args: Any, **kwargs: Any) -> Any:
        return super().get_form(request, obj, *args, form=RoleForm if obj else NewMemberForm, **kwargs)

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if membership := context["original"]:
            context["tokens"] = _tokens_needing(membership).exclude(role=Role.READER)
            context["tokens_fate"] = "Saving revokes, for good, each of their tokens that is above the new role:"
        return super().render_change_form(request, context, *args, **kwargs)

    def save_model(self, request: HttpRequest, obj: Membership, form: Any, change: bool) -> None:
        name, role, actor = obj.user.username, Role(obj.role), actor_of(request)
        if not change:
            membership = accounts.add_member(name, obj.project, role, by=actor)
            if membership.role != role:  # Someone else has added them since the form was checked.
                raise Conflict("ROLE_CHANGED", _ALREADY.format(membership))
            self.message_user(request, f"{name} is now a {role} of {obj.project}.")
        elif form.edited("role"):
            revoked = accounts.set_role(name, obj.project, role, was=form.shown("role"), by=actor)
            self.message_user(request, f"{name} is now a {role} of {obj.project}.{revoked_note(revoked)}")
        else:
            self.message_user(request, "You chose no other role, so nothing was changed.")

    def response_add(self, request: HttpRequest, obj: Membership, post_url_continue: str | None = None) -> HttpResponse:
        return redirect(_list_url(obj))

    def response_change(self, request: HttpRequest, obj: Membership) -> HttpResponse:
        return redirect(_list_url(obj))

    def get_urls(self) -> list[URLPattern]:
        return [self.url("<str:object_id>/delete/", self.remove_view, "delete"), *super().get_urls()]

    def remove_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        try:
            membership = self.get_object(request, object_id)
        except NotFound:
            if not (removal := _removal(user_of(request), object_id)):
                raise
            self.message_user(request, "This member was removed before, so nothing more was changed.")
            return redirect(links.to("access_membership_changelist", project=removal.project_name))
        if _would_lock_out(user_of(request), membership):
            raise Invalid("OWN_ACCOUNT", _OWN_ROLE)
        if request.method == "POST":
            revoked = accounts.remove_member(membership.user.username, membership.project, by=actor_of(request))
            message = f"{membership.user} is no longer a member of {membership.project}."
            self.message_user(request, message + revoked_note(revoked))
            return redirect(_list_url(membership))
        return confirm(
            request,
            "Remove this member?",
            subject=membership.user.username,
            consequence=f"They stop being a {membership.role} of {membership.project}. Their account stays.",
            button="Remove member",
            back=_list_url(membership),
            form=OnceForm(),
            template="admin/access/membership/remove.html",
            tokens=_tokens_needing(membership),
            tokens_fate="The tokens that they made here are revoked, for good:",
            unattributed=accounts.working_tokens().filter(project=membership.project, maker=None).count(),
        )


def _tokens_needing(membership: Membership) -> QuerySet[Token]:
    """The tokens that this member made in the project. An admin's do not depend on a membership."""
    return accounts.working_tokens().filter(
        project=membership.project, maker=membership.user, maker__is_superuser=False
    )


def _removal(viewer: User, membership_id: str) -> OperatorLogEntry | None:
    """The log entry of this membership's removal, if it was in a project that `viewer` maintains."""
    removals = OperatorLogEntry.objects.filter(
        action="remove member", project_name__in=maintained_by(viewer).values("name")
    )
    return next(
        (entry for entry in removals.order_by("-pk") if str(entry.details["membership"]) == membership_id), None
    )


def _would_lock_out(user: User, membership: Membership) -> bool:
    """Whether `user` needs this membership to manage the project. An admin needs none."""
    return membership.user_id == user.pk and not user.is_superuser


def _list_url(membership: Membership) -> str:
    """The URL of the list of its project's members."""
    return links.to("access_membership_changelist", project=membership.project)
