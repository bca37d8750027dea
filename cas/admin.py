"""An object's bytes: as a download, or shown inside a page."""

from django.http import HttpRequest
from django.http.response import HttpResponseBase

from cas import holdings
from cas.errors import NotFound
from sciencediscovery.web import downloads
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.pages.routing import page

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


@page("objects/<str:pool>/<str:digest>/download", "download")
def download(request: HttpRequest, caller: Caller, pool: str, digest: str) -> HttpResponseBase:
    ref = holdings.at_address(caller.project, pool, digest)
    return downloads.resumable(request, caller, ref, request.GET.get("name") or ref.hex)


@page("objects/<str:pool>/<str:digest>/as.<str:extension>", "inline")
def inline(request: HttpRequest, caller: Caller, pool: str, digest: str, extension: str) -> HttpResponseBase:
    """Serve an object for an image or a frame. Even in a tab of its own, it runs no script and loads nothing.

    A PDF gets no sandbox header: the browser's viewer is a sandbox itself, and will not open inside another.
    """
    if extension not in INLINE_TYPES:
        raise NotFound("PAGE_NOT_FOUND", f"An object can be shown as {', '.join(INLINE_TYPES)}.")
    ref = holdings.at_address(caller.project, pool, digest)
    response = downloads.download(next(caller.fetch([ref])), ref.hex)
    response["Content-Type"] = INLINE_TYPES[extension]
    response["Content-Disposition"] = "inline"
    response["Content-Security-Policy"] = "frame-ancestors 'self'" if extension == "pdf" else _SANDBOX
    response["X-Frame-Options"] = "SAMEORIGIN"
    return response
