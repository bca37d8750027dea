"""Stored bytes as a response."""

from itertools import chain

from django.http import StreamingHttpResponse
from django.http.response import HttpResponseBase
from django.utils.http import content_disposition_header

from cas.blobs import Blob
from cas.references import BYTES
from versioning.records.jsontext import printable


def download(blob: Blob, filename: str) -> HttpResponseBase:
    """Stream an object as an attachment, verifying it on the way."""
    chunks = iter(blob.chunks())
    first = next(chunks)  # Read before the headers are sent, so that a missing file still gets an error status.
    return as_download(StreamingHttpResponse(chain([first], chunks)), blob.ref.size, filename)


def as_download(response: HttpResponseBase, size: int, filename: str) -> HttpResponseBase:
    filename = "".join(letter if letter.isprintable() else "_" for letter in printable(filename))
    response["Content-Type"] = BYTES
    response["Content-Length"] = size
    response["Content-Disposition"] = content_disposition_header(as_attachment=True, filename=filename) or "attachment"
    response["Content-Security-Policy"] = "sandbox"
    return response
