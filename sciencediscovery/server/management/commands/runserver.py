"""Django's development server, made to stream as gunicorn does.

By itself it takes a chunked request body for an empty one. And when a response fails halfway, as the download of a
damaged object does, it leaves the client waiting for the rest and prints the exception's message.
"""

import logging
import re
from collections.abc import Iterator
from contextlib import closing
from io import BufferedIOBase
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

from django.contrib.staticfiles.management.commands import runserver
from django.core.servers.basehttp import WSGIRequestHandler, WSGIServer

from cas import framing
from cas.blobs import CHUNK

logger = logging.getLogger("sciencediscovery")

_HANDLER = "sciencediscovery.request_handler"
_LONGEST_LINE = 8_192


class _RequestHandler(WSGIRequestHandler):
    def get_environ(self) -> WSGIEnvironment:
        environ: WSGIEnvironment = super().get_environ()
        environ[_HANDLER] = self
        return environ

    def respond(self, application: Any, environ: WSGIEnvironment, start_response: StartResponse) -> Iterator[bytes]:
        chunks: Iterator[bytes] = iter(())
        if environ.get("HTTP_TRANSFER_ENCODING", "").lower() == "chunked" and not environ["CONTENT_LENGTH"]:
            chunks = self._read_chunks()
            environ["wsgi.input"] = framing.as_stream(chunks)
            environ["wsgi.input_terminated"] = True
        with closing(application(environ, start_response)) as response:
            # Skip what the view left unread, or it would be taken for the connection's next request.
            for _chunk in chunks:
                pass
            try:
                yield from response
            except Exception as error:
                logger.exception("The response to %s failed halfway.", self.path)
                self.close_connection = True
                raise ConnectionAbortedError from error  # The server prints nothing for this one.

    def _read_chunks(self) -> Iterator[bytes]:
        try:
            yield from _decode_chunked(self.rfile)
        except ConnectionError:
            self.close_connection = True
            raise


def _decode_chunked(stream: BufferedIOBase) -> Iterator[bytes]:
    """The content of a chunked body (RFC 9112, section 7.1). Raises if it is malformed or cut short."""
    while left := _read_chunk_size(stream):
        while left:
            piece = stream.read(min(left, CHUNK))
            if not piece:
                raise ConnectionAbortedError("The body ends inside a chunk.")
            left -= len(piece)
            yield piece
        if _read_line(stream):
            raise ConnectionAbortedError("A chunk is longer than its stated size.")
    while _read_line(stream):  # Trailer fields, which nothing here uses.
        pass


def _read_chunk_size(stream: BufferedIOBase) -> int:
    found = re.fullmatch(rb"([0-9a-fA-F]+)[ \t]*(;.*)?", _read_line(stream))
    if not found:
        raise ConnectionAbortedError("A chunk does not start with its size.")
    return int(found[1], 16)


def _read_line(stream: BufferedIOBase) -> bytes:
    line = stream.readline(_LONGEST_LINE)
    if not line.endswith(b"\r\n"):
        raise ConnectionAbortedError("A line of the body has no end.")
    return line.removesuffix(b"\r\n")


class _Server(WSGIServer):
    def __init__(self, address: Any, _django_handler: Any, **options: Any) -> None:
        super().__init__(address, _RequestHandler, **options)


class Command(runserver.Command):
    server_cls = _Server

    def check_migrations(self) -> None:
        """There is nothing to warn of: loading the application applies the migrations."""

    def get_handler(self, *args: Any, **options: Any) -> Any:
        application = super().get_handler(*args, **options)
        return lambda environ, start_response: environ.pop(_HANDLER).respond(application, environ, start_response)

    def on_bind(self, server_port: int) -> None:
        super().on_bind(server_port)
        self.stdout.write("Jobs and search indexing need `sciencediscovery worker` beside this server.")
