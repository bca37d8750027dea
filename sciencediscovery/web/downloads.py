"""Stored bytes as a response."""

import re
from collections.abc import Iterable
from itertools import chain

from django.http import HttpRequest, StreamingHttpResponse
from django.http.response import HttpResponseBase
from django.utils.http import content_disposition_header

from cas import damage
from cas.blobs import Blob
from cas.errors import Invalid
from cas.objects import ProjectObjects
from cas.references import BYTES, Ref
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.rest.base import problem
from versioning.records.jsontext import printable

_ONE_RANGE = re.compile(r"bytes=([0-9]{0,30})-([0-9]{0,30})", re.IGNORECASE)


def download(blob: Blob, filename: str) -> HttpResponseBase:
    """Stream an object as an attachment, verifying it on the way."""
    return as_download(_streaming(blob.chunks()), blob.ref.size, filename)


def resumable(
    request: HttpRequest, caller: Caller, ref: Ref, filename: str, *, verify: bool = True
) -> HttpResponseBase:
    """Like `download`, but it honours `Range`. `verify` is that of `ProjectObjects.read_part`."""
    part = _requested_part(request, ref)
    # If the object was ever damaged, the client may have saved damaged bytes, and a range would complete its bad copy.
    if part is None or (verify and damage.reports().filter(pool=ref.pool, digest=ref.digest).exists()):
        response = download(next(caller.fetch([ref])), filename)
    elif part:
        chunks = ProjectObjects(caller.project).read_part(ref, part, verify=verify)
        response = as_download(_streaming(chunks), len(part), filename)
        response.status_code = 206
        response["Content-Range"] = f"bytes {part.start}-{part.stop - 1}/{ref.size}"
    else:
        message = f"The range holds none of the object's {ref.size:,} bytes."
        response = problem(Invalid("RANGE_NOT_SATISFIABLE", message), 416)
        response["Content-Range"] = f"bytes */{ref.size}"
    for name, value in range_headers(ref).items():
        response[name] = value
    return response


def range_headers(ref: Ref) -> dict[str, str]:
    return {"Accept-Ranges": "bytes", "ETag": _etag(ref)}


def _etag(ref: Ref) -> str:
    return f'"{ref.digest}"'


def _requested_part(request: HttpRequest, ref: Ref) -> range | None:
    """The offsets that `Range` asks for. None means the whole object: RFC 9110 lets us ignore any other `Range`."""
    found = _ONE_RANGE.fullmatch(request.headers.get("Range", ""))
    if not found or request.method != "GET" or request.headers.get("If-Range", _etag(ref)) != _etag(ref):
        return None
    first, last = found.groups()
    if not first:
        return range(max(0, ref.size - int(last)), ref.size) if last and ref.size else None
    if not last:
        return range(int(first), ref.size)
    return range(int(first), min(int(last) + 1, ref.size)) if int(first) <= int(last) else None


def _streaming(content: Iterable[bytes]) -> StreamingHttpResponse:
    chunks = iter(content)
    first = next(chunks)  # Read before the headers are sent, so that a missing file still gets an error status.
    return StreamingHttpResponse(chain([first], chunks))


def as_download(response: HttpResponseBase, size: int, filename: str) -> HttpResponseBase:
    filename = "".join(letter if letter.isprintable() else "_" for letter in printable(filename))
    response["Content-Type"] = BYTES
    response["Content-Length"] = size
    response["Content-Disposition"] = content_disposition_header(as_attachment=True, filename=filename) or "attachment"
    response["Content-Security-Policy"] = "sandbox"
    return response
