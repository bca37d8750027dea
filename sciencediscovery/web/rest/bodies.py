"""Request bodies, read straight from the server. Django would take a cut or chunked one for complete or empty."""

from collections.abc import Iterable, Iterator
from tempfile import SpooledTemporaryFile
from typing import IO, Any

from rest_framework.request import Request

from cas import framing, limits, memory
from cas.blobs import CHUNK, Blob
from cas.errors import Invalid
from versioning.records import jsontext


def declared_length(request: Request) -> int | None:
    length = request.META.get("CONTENT_LENGTH")
    return int(length) if length else None


def body_chunks(request: Request) -> Iterator[bytes]:
    left = declared_length(request)
    if left is None and "HTTP_TRANSFER_ENCODING" not in request.META:
        return
    if left is None and not request.META.get("wsgi.input_terminated"):
        raise Invalid("LENGTH_REQUIRED", "This server needs a Content-Length header.")
    if socket := request.META.get("gunicorn.socket"):
        socket.settimeout(limits.STALL_SECONDS)  # Or a stalled client would keep this thread for ever.
    while left != 0:
        try:
            chunk = request.META["wsgi.input"].read(min(left or CHUNK, CHUNK))
        except OSError:
            raise framing.cut_short("before the body did") from None
        if not chunk and left:
            raise framing.cut_short(f"{left:,} bytes early")
        if not chunk:
            return
        left = left and left - len(chunk)
        yield chunk


def whole_body(request: Request) -> bytes:
    limits.check(declared_length(request) or 0, limits.JSON_BODY_BYTES, "Bytes in a JSON body")
    return _gathered(body_chunks(request))


def _gathered(chunks: Iterable[bytes]) -> bytes:
    """A large body waits on disk until all of it has come, so that a slow client holds no memory."""
    with SpooledTemporaryFile(limits.SMALL_MEMORY) as file:
        for chunk in chunks:
            file.write(chunk)
            limits.check(file.tell(), limits.JSON_BODY_BYTES, "Bytes in a JSON body")
        memory.expect(file.tell())
        file.seek(0)
        return file.read()


def _first_line(stream: IO[bytes]) -> Iterator[bytes]:
    while chunk := stream.readline(CHUNK):
        yield chunk
        if chunk.endswith(b"\n"):
            return


def read_body(request: Request, *, with_objects: bool = False) -> tuple[dict[str, Any], Iterator[Blob]]:
    """A body's JSON fields and its objects. A batch is a line of JSON, and then frames."""
    blobs: Iterator[Blob] = iter(())
    if with_objects and request.META.get("CONTENT_TYPE", "").startswith(framing.MEDIA_TYPE):
        stream = framing.as_stream(body_chunks(request))
        text, blobs = _gathered(_first_line(stream)), framing.read_frames(stream)
    else:
        text = whole_body(request)
    fields = jsontext.parse(text, "The body") if text and not text.isspace() else {}
    if not isinstance(fields, dict):
        raise Invalid("INVALID_REQUEST", "The body must be a JSON object.")
    return fields, blobs
