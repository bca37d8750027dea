"""Hooks for django-axes, which counts failed logins by account and address. The server's settings point here."""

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
    """The key that failures are counted under.

    It is a hash, because people type passwords into the name field. It includes the stored password, so setting a new
    password ends a lockout.
    """
    name = str((credentials or request.POST).get("username", ""))
    stored = User.objects.filter(username=name).values_list("password", flat=True).first()
    return sha256(f"{settings.SECRET_KEY} {name} {stored}")


def address(request: HttpRequest) -> str:
    """The client's address. Behind the TLS proxy, only the last forwarded one counts: a client can forge the rest."""
    forwarded = request.headers.get("X-Forwarded-For", "") if settings.SECURE_PROXY_SSL_HEADER else ""
    for text in (forwarded.rpartition(",")[2].strip(), request.META.get("REMOTE_ADDR", "")):
        try:
            found = ipaddress.ip_address(text)
        except ValueError:
            continue
        if isinstance(found, ipaddress.IPv4Address):
            return str(found)
        if found.ipv4_mapped:
            return str(found.ipv4_mapped)
        # One host may have a whole /64 network, so all its addresses count as one.
        return str(ipaddress.IPv6Network((int(found), 64), strict=False).network_address)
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
