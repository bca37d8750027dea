"""Users and their store-wide rights, for admins. A user is switched off, and never deleted."""

from typing import Any

import django.contrib.auth.admin  # noqa: F401  Registers Django's own admins now, so that they can be unregistered.
from django import forms
from django.contrib import admin
from django.contrib.auth.models import Group, User
from django.db.models import Exists, OuterRef, Prefetch, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern
from django.utils.html import format_html, format_html_join

from cas.errors import Invalid
from cas.models import OperatorLogEntry
from sciencediscovery.access import accounts
from sciencediscovery.access.admin.forms import EditForm, OnceAdmin, actor_of, revoked_note
from sciencediscovery.access.changes import Actor
from sciencediscovery.access.models import Membership
from sciencediscovery.web.columns import time_column
from sciencediscovery.web.pages import links
from sciencediscovery.web.pages.confirmation import OnceForm, confirm, show_secret
from sciencediscovery.web.pages.routing import user_of

admin.site.unregister([User, Group])


class UserForm(EditForm):
    is_operator = forms.BooleanField(label="Operator", required=False)

    class Meta:
        labels = {"is_superuser": "Admin", "is_active": "Can log in"}
        error_messages = {
            "username": {
                "invalid": "INVALID_NAME: Use letters, digits, '@', '.', '+', '-' and '_'.",
                "unique": "USER_EXISTS: There is already a user with this name.",
            }
        }

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.instance.pk:
            self.initial["is_operator"] = self.instance.is_operator

    def clean(self) -> dict[str, Any] | None:
        is_own_account = self.instance.pk == self.user.pk
        if is_own_account and not (self.cleaned_data["is_superuser"] and self.cleaned_data["is_active"]):
            raise forms.ValidationError("OWN_ACCOUNT: Only another admin can take your rights away.")
        return super().clean()


class RightsFilter(admin.SimpleListFilter):
    title = parameter_name = "rights"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [("admin", "Admin"), ("operator", "Operator"), ("inactive", "Cannot log in")]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        match self.value():
            case "admin":
                return queryset.filter(is_superuser=True)
            case "operator":
                return queryset.filter(is_operator=True)
            case "inactive":
                return queryset.filter(is_active=False)
        return queryset


@admin.register(User)
class UserAdmin(OnceAdmin[User]):
    route = "users/"
    title = "Users"
    description = (
        "An admin can do everything. "
        "An operator runs store-wide jobs, and sees only the projects that they are a member of."
    )
    add_label = "Create user"
    not_found_code = "USER_NOT_FOUND"
    change_form_template = "admin/access/change_form.html"

    form = UserForm
    list_display = ("username", "rights", "projects", "last_seen", "buttons")
    list_display_links = None
    list_filter = (RightsFilter,)
    ordering = ("username",)
    search_fields = ("username",)
    search_help_text = "Username"

    last_seen = time_column("last_login", "Last login")

    def rights(self, user: Any) -> str:
        badges = []
        if user.is_superuser:
            badges.append(("info", "admin"))
        if user.is_operator:
            badges.append(("info", "operator"))
        if not user.is_active:
            badges.append(("warn", "cannot log in"))
        return format_html_join(" ", '<span class="badge {}">{}</span>', badges)

    def projects(self, user: User) -> str:
        badges = [
            (links.to("access_membership_changelist", project=member.project), member.project, member.role)
            for member in user.membership_set.all()
        ]
        return format_html_join(" ", '<a class="badge" href="{}">{}: {}</a>', badges)

    @admin.display(description="")
    def buttons(self, user: User) -> str:
        return format_html(
            '<a class="button" href="{change}" aria-label="Change rights of {name}">Change rights</a> '
            '<a class="button" href="{password}" aria-label="New password for {name}">New password</a>',
            change=links.to("auth_user_change", user.pk),
            password=links.to("auth_user_password", user.pk),
            name=user.username,
        )

    def has_view_permission(self, request: HttpRequest, obj: User | None = None) -> bool:
        return user_of(request).is_superuser

    def has_add_permission(self, request: HttpRequest) -> bool:
        return self.has_view_permission(request)

    def has_change_permission(self, request: HttpRequest, obj: User | None = None) -> bool:
        return self.has_view_permission(request)

    def get_queryset(self, request: HttpRequest) -> QuerySet[User]:
        operates = User.user_permissions.through.objects.filter(user=OuterRef("pk"), permission__codename="operate")
        memberships = Prefetch("membership_set", Membership.objects.select_related("project").order_by("project__name"))
        return super().get_queryset(request).annotate(is_operator=Exists(operates)).prefetch_related(memberships)

    def get_fields(self, request: HttpRequest, obj: User | None = None) -> tuple[str, ...]:
        if obj:
            return ("username", "projects", "last_seen", "is_active", "is_operator", "is_superuser", "form_id")
        return ("username", "is_operator", "is_superuser", "form_id")

    def get_readonly_fields(self, request: HttpRequest, obj: User | None = None) -> tuple[str, ...]:
        return ("username", "projects", "last_seen") if obj else ()

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if user := context["original"]:
            context["tokens"] = accounts.working_tokens().filter(maker=user)
            context["tokens_fate"] = (
                "Saving revokes, for good, each of their tokens whose role they lose, and all if they cannot log in:"
            )
        return super().render_change_form(request, context, *args, **kwargs)

    def save_model(self, request: HttpRequest, obj: Any, form: UserForm, change: bool) -> None:
        name, actor = obj.username, actor_of(request)
        if change:
            admin, operator, active = map(form.edited, ("is_superuser", "is_operator", "is_active"))
            revoked = accounts.set_rights(name, admin=admin, operator=operator, active=active, by=actor)
            self.message_user(request, f"Your changes to the rights of {name} are saved.{revoked_note(revoked)}")
        else:
            operator = form.cleaned_data["is_operator"]
            obj.new_password = accounts.create_user(name, admin=obj.is_superuser, operator=operator, by=actor)

    def response_add(self, request: HttpRequest, obj: Any, post_url_continue: str | None = None) -> HttpResponse:
        return show_secret(request, f"The password of {obj}", obj.new_password, back=links.to("auth_user_changelist"))

    def response_change(self, request: HttpRequest, obj: User) -> HttpResponse:
        return redirect("admin:auth_user_changelist")

    def secret_of(self, actor: Actor, entry: OperatorLogEntry) -> tuple[str, str] | None:
        password, user = actor.new_password(), accounts.get_user(entry.subject)
        return (f"The password of {user}", password) if user.check_password(password) else None

    def get_urls(self) -> list[URLPattern]:
        return [self.url("<str:object_id>/password/", self.password_view, "password"), *super().get_urls()]

    def password_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        user = self.get_object(request, object_id)
        is_own_account = user == user_of(request)
        back = links.to("auth_user_changelist")
        if request.method == "POST":
            if is_own_account:
                raise Invalid("OWN_ACCOUNT", "Change your own password from the menu under your name.")
            password = accounts.reset_password(user.username, by=actor_of(request))
            return show_secret(request, f"The new password of {user}", password, back=back)
        if is_own_account:
            return redirect("admin:password_change")
        return confirm(
            request,
            "Make a new password?",
            subject=user.username,
            consequence="Their password stops working, and they are logged out. You are shown the new one once.",
            button="Make a new password",
            back=back,
            form=OnceForm(),
        )
