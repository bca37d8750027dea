"""Bounding the memory that the requests of one process take together."""

import gc
import tempfile
from collections.abc import Callable
from contextlib import suppress
from wsgiref.util import FileWrapper

from django.http import HttpRequest, HttpResponse, StreamingHttpResponse
from django.http.response import HttpResponseBase

from cas import limits, memory
from cas.blobs import CHUNK

Respond = Callable[[HttpRequest], HttpResponseBase]


def bound_memory(respond: Respond) -> Respond:
    """Middleware. Each request is a `memory.task`, so those that need much memory take turns."""

    def as_task(request: HttpRequest) -> HttpResponseBase:
        with memory.task(limits.BUSY_SECONDS):
            response = respond(request)
            if isinstance(response, HttpResponse) and len(response.content) > CHUNK:
                with suppress(OSError):  # With a full disk, it is sent from memory.
                    response = _from_file(response)
            if memory.is_large():
                gc.collect()  # An exception's frames form cycles, and Python collects by count of objects, not by size.
            return response

    return as_task


def _from_file(response: HttpResponse) -> StreamingHttpResponse:
    """A client may take long to read a large answer. Meanwhile it waits on disk, and the next request has its turn."""
    file = tempfile.TemporaryFile()  # noqa: SIM115 - the response closes it
    file.write(response.content)
    file.seek(0)
    response.content = b""  # The view may still refer to the response.
    spooled = StreamingHttpResponse(FileWrapper(file, CHUNK), status=response.status_code, headers=response.headers)
    spooled.cookies = response.cookies
    return spooled
