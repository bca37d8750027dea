"""The admin site: Django's login and password forms, and what each app's `admin` registers."""

from collections.abc import Iterator
from typing import Any

from django.apps import apps
from django.contrib.admin import AdminSite
from django.contrib.auth.forms import PasswordChangeForm
from django.contrib.auth.views import PasswordChangeView
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest
from django.urls import URLPattern, URLResolver, include, path, re_path, reverse

from cas.errors import NotFound
from sciencediscovery.access import accounts
from sciencediscovery.access.changes import Actor
from sciencediscovery.web.pages import routing
from sciencediscovery.web.pages.model_admin import BrowserAdmin

# The only views of Django's own site that we serve.
_ACCOUNT_VIEWS = ("login", "logout", "password_change", "password_change_done")


class OwnPasswordForm(PasswordChangeForm):
    def save(self, commit: bool = True) -> Any:  # noqa: FBT002
        user: Any = self.user
        accounts.set_password(user, self.cleaned_data["new_password1"], by=Actor(user))
        return user


class BrowserSite(AdminSite):
    site_title = site_header = "ScienceDiscovery"
    login_template = "browser/account/login.html"
    logout_template = "browser/account/logged_out.html"
    password_change_template = "browser/account/password.html"  # noqa: S105
    password_change_done_template = "browser/account/password_changed.html"  # noqa: S105

    def get_urls(self) -> list[URLPattern | URLResolver]:
        return [
            *(pattern for pattern in super().get_urls() if getattr(pattern, "name", None) in _ACCOUNT_VIEWS),
            *(path(page.route, self.admin_view(page.view), name=page.name) for page in routing.PAGES),
            *(path(model_admin.route, include(model_admin.urls)) for model_admin in self._model_admins()),
            re_path("", self.admin_view(_no_page)),
        ]

    def password_change(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> Any:
        """Django's view with our form. Before Django 6.0, a site has no attribute that chooses the form."""
        return PasswordChangeView.as_view(
            form_class=OwnPasswordForm,
            template_name=self.password_change_template,
            success_url=reverse("admin:password_change_done"),
            extra_context=self.each_context(request),
        )(request)

    def each_context(self, request: HttpRequest) -> dict[str, Any]:
        return routing.frame(request, None)

    def _model_admins(self) -> Iterator[BrowserAdmin[Any]]:
        for model in filter(self.is_registered, apps.get_models()):
            model_admin = self.get_model_admin(model)
            if not isinstance(model_admin, BrowserAdmin):
                raise ImproperlyConfigured(
                    f"{model_admin} would ignore roles. Base it on BrowserAdmin, or unregister it."
                )
            yield model_admin


def _no_page(request: HttpRequest) -> Any:
    return routing.error_page(request, None, NotFound("PAGE_NOT_FOUND", "There is no page at this address."))
