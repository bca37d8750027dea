"""Any object: a record with its references as links, its bytes, and its closure."""

from django.http import HttpRequest
from django.http.response import HttpResponseBase

from cas import holdings
from cas.errors import NotFound
from cas.references import Ref, check_digest, check_pool
from sciencediscovery.api import blobs
from sciencediscovery.browser.routing import page
from sciencediscovery.handlers import Caller
from versioning.jsontext import printable

INLINE_TYPES = {
    "png": "image/png",
    "jpg": "image/jpeg",
    "jpeg": "image/jpeg",
    "gif": "image/gif",
    "webp": "image/webp",
    "svg": "image/svg+xml",
    "pdf": "application/pdf",
    "html": "text/html; charset=utf-8",
}
_SANDBOX = (
    "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:; font-src data:; frame-ancestors 'self'"
)
_OBJECT = "objects/<str:pool>/<str:digest>/"


@page(_OBJECT + "download", "download")
def download(request: HttpRequest, caller: Caller, pool: str, digest: str) -> HttpResponseBase:
    ref = _find(caller, pool, digest)
    name = "".join(letter if letter.isprintable() else "_" for letter in printable(request.GET.get("name", "")))
    return blobs.download(next(caller.fetch([ref])), name or ref.hex)


@page(_OBJECT + "as.<str:extension>", "inline")
def inline(request: HttpRequest, caller: Caller, pool: str, digest: str, extension: str) -> HttpResponseBase:
    """Opened even by itself, it runs no script, loads nothing, and is not of our origin.

    A PDF is left to the browser's viewer, which is a sandbox of its own and does not open inside another.
    """
    if extension not in INLINE_TYPES:
        raise NotFound("PAGE_NOT_FOUND", f"An object can be shown as {', '.join(INLINE_TYPES)}.")
    ref = _find(caller, pool, digest)
    response = blobs.download(next(caller.fetch([ref])), ref.hex)
    response["Content-Type"] = INLINE_TYPES[extension]
    response["Content-Disposition"] = "inline"
    response["Content-Security-Policy"] = "frame-ancestors 'self'" if extension == "pdf" else _SANDBOX
    response["X-Frame-Options"] = "SAMEORIGIN"
    return response


def _find(caller: Caller, pool: str, digest: str) -> Ref:
    return holdings.find(caller.project, check_digest(digest), check_pool(pool))
