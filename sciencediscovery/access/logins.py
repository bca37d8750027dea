"""What django-axes counts failed logins by, and how it refuses. Only the server's settings name this module."""

import ipaddress
from typing import Any

from django.conf import settings
from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from cas import limits
from cas.errors import Forbidden
from cas.references import sha256


def account(request: HttpRequest, credentials: dict[str, Any] | None) -> str:
    """A hash, since people type passwords into the wrong field. It covers the password, so a new one unlocks."""
    name = str((credentials or request.POST).get("username", ""))
    stored = User.objects.filter(username=name).values_list("password", flat=True).first()
    return sha256(f"{settings.SECRET_KEY} {name} {stored}")


def address(request: HttpRequest) -> str:
    """Behind the TLS proxy, the last forwarded address: the client wrote those before it."""
    forwarded = request.headers.get("X-Forwarded-For", "") if settings.SECURE_PROXY_SSL_HEADER else ""
    for text in (forwarded.rpartition(",")[2].strip(), request.META.get("REMOTE_ADDR", "")):
        try:
            found = ipaddress.ip_address(text)
        except ValueError:
            continue
        if isinstance(found, ipaddress.IPv4Address):
            return str(found)
        return str(found.ipv4_mapped or ipaddress.IPv6Address(int(found) >> 64 << 64))  # One host may have a /64.
    return "::"


def locked_out(request: HttpRequest, *_context: Any) -> HttpResponse:
    message = (
        f"There were {limits.FAILED_LOGINS} failed logins with this name from your address. "
        f"Wait {limits.LOCKOUT_MINUTES} minutes, or ask an admin for a new password."
    )
    context = {"title": "Too many failed logins", "error": Forbidden("TOO_MANY_LOGINS", message)}
    response = render(request, "browser/error.html", context, status=429)
    response["Retry-After"] = 60 * limits.LOCKOUT_MINUTES
    return response
