"""Tokens: created and revoked, and never edited."""

import re
from datetime import timedelta
from typing import Any

from django import forms
from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern
from django.utils import timezone
from django.utils.html import format_html

from cas.models import OperatorLogEntry, Project
from cas.references import sha256
from sciencediscovery.access import accounts
from sciencediscovery.access.admin.forms import AccessForm, actor_of
from sciencediscovery.access.admin.section import AccessAdmin, maintained_by
from sciencediscovery.access.changes import Actor
from sciencediscovery.access.models import PROJECT_ROLES, Token
from sciencediscovery.config import DEFAULT_PROJECT
from sciencediscovery.protocol import Role
from sciencediscovery.web.columns import time_column
from sciencediscovery.web.pages import links
from sciencediscovery.web.pages.confirmation import OnceForm, confirm, show_secret
from sciencediscovery.web.templatetags.browser import when

_LIFETIMES = [("", "Never"), ("1", "After 1 day"), ("30", "After 30 days"), ("365", "After 1 year")]


class TokenForm(AccessForm):
    """The model's constraint checks that an operator's token has no project, and that every other has one."""

    project = forms.ModelChoiceField(Project.objects.none(), to_field_name="name", empty_label=None)
    role = forms.ChoiceField(choices=PROJECT_ROLES)
    days = forms.IntegerField(
        label="Expires", min_value=1, max_value=36_500, required=False, widget=forms.Select(choices=_LIFETIMES)
    )

    class Meta:
        labels = {"name": "What it is for"}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        fields: dict[str, Any] = self.fields
        if self.user.is_superuser:
            fields["role"].choices = [(role.value, role.value) for role in Role]
            fields["project"].required = False
            fields["project"].empty_label = "None, for an operator"
        fields["project"].queryset = maintained_by(self.user)


@admin.register(Token)
class TokenAdmin(AccessAdmin[Token]):
    route = "access/tokens/"
    title = "Tokens"
    add_label = "Create token"
    empty_text = "No tokens."
    not_found_code = "TOKEN_NOT_FOUND"

    form = TokenForm
    list_display = ("token", "purpose", "project", "role", "made_by", "created", "expires", "buttons")
    ordering = ("revoked", "-id")
    search_fields = ("^prefix", "name", "=maker__username")
    search_help_text = "Prefix, use or maker"

    created = time_column("created_at", "Created")

    @admin.display(ordering="prefix")
    def token(self, token: Token) -> str:
        return format_html('<span class="mono">{}…</span>', token.prefix)

    @admin.display(description="For", ordering="name")
    def purpose(self, token: Token) -> str:
        return token.name

    @admin.display(ordering="maker__username")
    def made_by(self, token: Token) -> str:
        if token.maker:
            return token.maker.username
        why = "Made on the command line, or before makers were recorded. Removing a member does not revoke it."
        return format_html('<span class="muted" title="{}">not known</span>', why)

    @admin.display(ordering="expires_at")
    def expires(self, token: Token) -> str:
        return when(token.expires_at) if token.expires_at else "never"

    @admin.display(description="")
    def buttons(self, token: Token) -> str:
        if token.revoked:
            return format_html('<span class="badge">{}</span>', "revoked")
        if token.expires_at and token.expires_at <= timezone.now():
            return format_html('<span class="badge">{}</span>', "expired")
        url = links.to("access_token_revoke", token.pk, project=token.project)
        return format_html('<a class="button danger" href="{}" aria-label="Revoke {}">Revoke</a>', url, token.prefix)

    def get_queryset(self, request: HttpRequest) -> QuerySet[Token]:
        return super().get_queryset(request).select_related("maker")

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> Any:
        """A whole token, or a prefix copied from this list with its `…`, finds that token."""
        prefixes = re.sub(r"(sdt_[0-9a-f]{8})\S*", r"\1", search_term)
        return super().get_search_results(request, queryset, prefixes)

    def get_fields(self, request: HttpRequest, obj: Token | None = None) -> tuple[str, ...]:
        if obj:
            return self.list_display
        return ("name", "project", "role", "days", "form_id")

    def get_changeform_initial_data(self, request: HttpRequest) -> dict[str, Any]:
        if request.GET.get("role__exact") == Role.OPERATOR:
            return {"role": Role.OPERATOR}
        return {"role": Role.WRITER, "project": request.GET.get("project") or DEFAULT_PROJECT}

    def save_model(self, request: HttpRequest, obj: Any, form: TokenForm, change: bool) -> None:
        days = form.cleaned_data["days"]
        expires = timezone.now() + timedelta(days=days) if days else None
        obj.new_secret = accounts.create_token(
            obj.project, Role(obj.role), name=obj.name, expires=expires, by=actor_of(request)
        )

    def response_add(self, request: HttpRequest, obj: Any, post_url_continue: str | None = None) -> HttpResponse:
        return show_secret(request, f"The new {obj.role} token", obj.new_secret, back=_list_url(obj))

    def secret_of(self, actor: Actor, entry: OperatorLogEntry) -> tuple[str, str] | None:
        secret = actor.new_token()
        token = accounts.working_tokens().filter(secret_hash=sha256(secret)).first()
        return (f"The new {token.role} token", secret) if token else None

    def get_urls(self) -> list[URLPattern]:
        return [self.url("<str:object_id>/revoke/", self.revoke_view, "revoke"), *super().get_urls()]

    def revoke_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        token = self.get_object(request, object_id)
        if request.method == "POST":
            accounts.revoke_token(token.prefix, by=actor_of(request))
            self.message_user(request, f"Token {token.prefix} is revoked.")
            return redirect(_list_url(token))
        return confirm(
            request,
            "Revoke this token?",
            subject=f"{token.prefix}… {token.name}",
            consequence=f"Programs that use it lose the {token.role} role in {token.project or 'the store'} at once.",
            warning="This cannot be undone.",
            button="Revoke token",
            back=_list_url(token),
            form=OnceForm(),
        )


def _list_url(token: Token) -> str:
    """The URL of the list of its project's tokens, or of the operators'."""
    if token.project:
        return links.to("access_token_changelist", project=token.project)
    return links.to("access_token_changelist", role__exact=Role.OPERATOR)
