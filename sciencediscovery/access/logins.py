"""Hooks for django-axes, which counts failed logins by account and address. The server's settings point here."""

import ipaddress
from contextlib import suppress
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
    found = _parse_address(forwarded.rpartition(",")[2]) or _parse_address(request.META.get("REMOTE_ADDR", ""))
    if found is None:
        return "::"
    if isinstance(found, ipaddress.IPv4Address):
        return str(found)
    if found.ipv4_mapped:
        return str(found.ipv4_mapped)
    # One host may have a whole /64 network, so all its addresses count as one.
    return str(ipaddress.IPv6Network((int(found), 64), strict=False).network_address)


def _parse_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Some proxies add the client's port, as in `192.0.2.1:4711` and `[2001:db8::1]:4711`. It is dropped."""
    for host in (text.strip(), text.strip().rpartition(":")[0]):
        with suppress(ValueError):
            return ipaddress.ip_address(host.removeprefix("[").removesuffix("]"))
    return None


def locked_out(request: HttpRequest, *_context: Any) -> HttpResponse:
    message = (
        f"There were {limits.FAILED_LOGINS} failed logins with this name from your address. "
        f"Wait {limits.LOCKOUT_MINUTES} minutes, or ask an admin for a new password."
    )
    context = {"title": "Too many failed logins", "error": Forbidden("TOO_MANY_LOGINS", message)}
    response = render(request, "browser/error.html", context, status=429)
    response["Retry-After"] = 60 * limits.LOCKOUT_MINUTES
    return response
