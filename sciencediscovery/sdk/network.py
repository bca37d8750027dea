"""An HTTP client for one server, with the proxy and the certificates that the environment asks for.

httpx can read the environment by itself. But it sends loopback requests to the proxy, and fails on settings that the
server at hand does not need.
"""

import os
import ssl
import urllib.request
from contextlib import suppress
from ipaddress import ip_network

import httpx

from cas.errors import Invalid
from cas.system.addresses import address_of, is_loopback


def client_for(url: httpx.URL, proxy: httpx.Proxy | None) -> httpx.Client:
    # Plain HTTP needs no certificates, and loading them is slow. An empty context trusts nobody.
    context = _trusted_certificates() if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return httpx.Client(verify=context, proxy=proxy, trust_env=False, timeout=httpx.Timeout(600, connect=10))


def proxy_for(url: httpx.URL) -> httpx.Proxy | None:
    if is_loopback(url.host):
        return None
    settings = urllib.request.getproxies()
    kind = url.scheme if url.scheme in settings else "all"
    if kind not in settings or any(_exempts(entry, url) for entry in settings.get("no", "").replace(",", " ").split()):
        return None
    try:
        return httpx.Proxy(settings[kind] if "://" in settings[kind] else f"http://{settings[kind]}")
    except (ValueError, httpx.InvalidURL):  # Their messages may quote the proxy's password.
        message = (
            f"{kind}_proxy or {kind.upper()}_PROXY must look like http://HOST:PORT, https://HOST:PORT or "
            f"socks5://HOST:PORT. Correct it, or add {url.host} to NO_PROXY."
        )
        raise Invalid("INVALID_SETTING", message) from None


def _exempts(entry: str, url: httpx.URL) -> bool:
    """Whether an entry of NO_PROXY covers `url`. It is `*`, a network, or a domain or address with an optional port."""
    if entry == "*":
        return True
    with suppress(ValueError):
        network, address = ip_network(entry, strict=False), address_of(url.host)
        return address is not None and address in network
    try:
        listed = httpx.URL(entry if "://" in entry else f"all://{entry.lstrip('*.')}")
    except httpx.InvalidURL:
        return False
    port = url.port or (443 if url.scheme == "https" else 80)
    is_same_host = f".{url.host}".endswith(f".{listed.host.lstrip('*.')}")
    return is_same_host and listed.scheme in ("all", url.scheme) and listed.port in (None, port)


def _trusted_certificates() -> ssl.SSLContext:
    try:
        return httpx.create_ssl_context()
    except OSError as error:
        if not (path := os.environ.get("SSL_CERT_FILE")):
            raise
        reason = "it holds no PEM certificates" if isinstance(error, ssl.SSLError) else error.strerror
        message = f"SSL_CERT_FILE names {path}, which cannot be used: {reason}. Correct it, or unset it."
        raise Invalid("INVALID_SETTING", message) from None
