"""Keeping large forms from people who are not logged in out of the server's memory and off its disk."""

from collections.abc import Callable
from typing import Any

from django.contrib.auth.views import redirect_to_login
from django.http import HttpRequest, HttpResponse
from django.utils.deprecation import MiddlewareMixin

_LOGIN_FORM_BYTES = 64 * 1024


class LoginBeforeLargeFormsMiddleware(MiddlewareMixin):
    """The CSRF check reads a whole form before any view asks who sent it, and a process may wait for 1,000 at once."""

    def process_view(self, request: HttpRequest, view: Callable[..., Any], *_arguments: Any) -> HttpResponse | None:
        if getattr(view, "csrf_exempt", False):  # The API checks its token before it reads a body.
            return None
        if int(request.META.get("CONTENT_LENGTH") or 0) > _LOGIN_FORM_BYTES and not request.user.is_authenticated:
            return redirect_to_login(request.get_full_path(), "admin:login")
        return None
