"""Request bodies, read straight from the server. Django would take a cut or chunked one for complete or empty."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from tempfile import SpooledTemporaryFile
from typing import IO, Any

from django.conf import settings
from gunicorn.http.errors import ParseException
from rest_framework.request import Request

from cas import framing, limits, memory
from cas.blobs import CHUNK, Blob
from cas.errors import Invalid
from versioning.records import jsontext

# A request that waits for its client must keep little in memory, and must not be the large `memory.task`. These are
# the most that it keeps of a batch's first line, and of JSON, records and references, before all of it has arrived.
_LINE_BYTES_WHILE_WAITING = 64 * 1024
_KEPT_BYTES_WHILE_WAITING = limits.SMALL_MEMORY // 4
_BYTES_FOR_A_REFERENCE = 300


def declared_length(request: Request) -> int | None:
    length = request.META.get("CONTENT_LENGTH")
    return int(length) if length else None


def body_chunks(request: Request) -> Iterator[bytes]:
    left = declared_length(request)
    if left is None and "HTTP_TRANSFER_ENCODING" not in request.META:
        return
    if left is None and not request.META.get("wsgi.input_terminated"):
        raise Invalid("LENGTH_REQUIRED", "This server needs a Content-Length header.")
    if (socket := request.META.get("gunicorn.socket")) and socket.getblocking():
        socket.settimeout(limits.STALL_SECONDS)  # Under plain gunicorn, a stalled client would keep this thread.
    while left != 0:
        try:
            chunk = request.META["wsgi.input"].read(min(left or CHUNK, CHUNK))
        except OSError:
            raise framing.cut_short("before the body did") from None
        except ParseException:
            raise framing.cut_short("at a malformed chunk") from None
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
    with SpooledTemporaryFile(_KEPT_BYTES_WHILE_WAITING) as file:
        for chunk in chunks:
            file.write(chunk)
            limits.check(file.tell(), limits.JSON_BODY_BYTES, "Bytes in a JSON body")
        memory.expect(file.tell())
        file.seek(0)
        return file.read()


def _rest_of_line(stream: IO[bytes]) -> Iterator[bytes]:
    while chunk := stream.readline(CHUNK):
        yield chunk
        if chunk.endswith(b"\n"):
            return


class _Chunks:
    """A body's chunks, as they arrive or from a temporary file."""

    def __init__(self, request: Request) -> None:
        self._chunks = body_chunks(request)
        self._has_arrived = False

    def __iter__(self) -> Iterator[bytes]:
        while chunk := next(self._chunks, b""):
            yield chunk

    def receive_rest(self) -> None:
        """After this, reading never waits for the client."""
        if not self._has_arrived:
            self._chunks, self._has_arrived = _spooled(self._chunks), True
            next(self._chunks)


def _spooled(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """An empty chunk once all of `chunks` have been saved, and then their bytes."""
    with SpooledTemporaryFile(CHUNK, dir=str(settings.DATA_DIR)) as file:
        for chunk in chunks:
            file.write(chunk)
        yield b""
        file.seek(0)
        yield from iter(partial(file.read, CHUNK), b"")


def received_chunks(request: Request) -> Iterator[bytes]:
    """Like `body_chunks`, but it returns only when the whole body has arrived."""
    chunks = _Chunks(request)
    chunks.receive_rest()
    return iter(chunks)


def _read_batch(request: Request) -> tuple[bytes, Iterator[Blob]]:
    """The frames are read as they arrive, for as long as little of the batch stays in memory."""
    chunks = _Chunks(request)
    stream = framing.as_stream(chunks)
    line = stream.readline(_LINE_BYTES_WHILE_WAITING)
    if not line.endswith(b"\n"):
        chunks.receive_rest()
        line = _gathered(chain([line], _rest_of_line(stream)))

    def blobs() -> Iterator[Blob]:
        kept = 0
        for blob in framing.read_frames(stream):
            kept += _BYTES_FOR_A_REFERENCE
            if blob.ref.is_record:
                limits.check(blob.ref.size, limits.RECORD_BYTES, "Bytes in a record")  # Before we wait for it.
                kept += blob.ref.size
            if kept > _KEPT_BYTES_WHILE_WAITING:
                chunks.receive_rest()
            yield blob

    return line, blobs()


def read_body(request: Request, *, with_objects: bool = False) -> tuple[dict[str, Any], Iterator[Blob]]:
    """A body's JSON fields and its objects. A batch is a line of JSON, and then frames."""
    blobs: Iterator[Blob] = iter(())
    if with_objects and request.META.get("CONTENT_TYPE", "").startswith(framing.MEDIA_TYPE):
        text, blobs = _read_batch(request)
    else:
        text = whole_body(request)
    fields = jsontext.parse(text, "The body") if text and not text.isspace() else {}
    if not isinstance(fields, dict):
        raise Invalid("INVALID_REQUEST", "The body must be a JSON object.")
    return fields, blobs
