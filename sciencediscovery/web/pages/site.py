"""The admin site: Django's login and password forms, and the pages that each app's `admin` declares."""

from typing import Any

from django.contrib.admin import AdminSite
from django.http import HttpRequest
from django.urls import URLPattern, URLResolver, path, re_path

from cas.errors import NotFound
from sciencediscovery.web.pages import routing

_KEPT = ("login", "logout", "password_change", "password_change_done")


class BrowserSite(AdminSite):
    site_title = site_header = "ScienceDiscovery"
    login_template = "browser/account/login.html"
    logout_template = "browser/account/logged_out.html"
    password_change_template = "browser/account/password.html"  # noqa: S105
    password_change_done_template = "browser/account/password_changed.html"  # noqa: S105

    def get_urls(self) -> list[URLPattern | URLResolver]:
        return [
            *(pattern for pattern in super().get_urls() if getattr(pattern, "name", None) in _KEPT),
            *(path(page.route, self.admin_view(page.view), name=page.name) for page in routing.PAGES),
            re_path("", self.admin_view(_no_page)),
        ]

    def each_context(self, request: HttpRequest) -> dict[str, Any]:
        return routing.frame(request, None)


def _no_page(request: HttpRequest) -> Any:
    return routing.error_page(request, None, NotFound("PAGE_NOT_FOUND", "There is no page at this address."))
