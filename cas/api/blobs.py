"""The routes that carry bytes rather than JSON."""

import logging
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial

from django.conf import settings
from django.http import HttpResponse, StreamingHttpResponse
from django.http.response import HttpResponseBase
from rest_framework.request import Request

from cas import framing, holdings, limits
from cas.api import schema
from cas.blobs import CHUNK, Blob
from cas.errors import Error
from cas.references import BYTES, RECORD, make_ref
from sciencediscovery.protocol import Role, parse
from sciencediscovery.protocol.objects import Download, Upload
from sciencediscovery.web.downloads import as_download, range_headers, resumable
from sciencediscovery.web.rest.base import Endpoint, json_response
from sciencediscovery.web.rest.bodies import body_chunks, declared_length, read_body, received_chunks

logger = logging.getLogger("sciencediscovery")


class BlobView(Endpoint):
    @schema.put_blob
    def put(self, request: Request, project: str, pool: str, digest: str) -> HttpResponse:
        """Store and pin one object. With the record media type as `Content-Type`, it is checked as a record."""
        self.caller.require(Role.WRITER)
        media_type = RECORD if request.META.get("CONTENT_TYPE") == RECORD else BYTES
        make_ref(pool, digest, 0)  # Refuse a bad address before reading the body.
        if (size := declared_length(request)) is not None:
            # A record is read into memory, perhaps as the process's one large task, so it must not wait for the client.
            is_read_whole = media_type == RECORD and size <= limits.RECORD_BYTES
            chunks = received_chunks(request) if is_read_whole else body_chunks(request)
            return self._store(Blob(make_ref(pool, digest, size, media_type), chunks))
        with tempfile.TemporaryFile(dir=settings.DATA_DIR) as spool:  # A reference needs the size.
            size = sum(map(spool.write, body_chunks(request)))
            spool.seek(0)
            return self._store(Blob(make_ref(pool, digest, size, media_type), iter(partial(spool.read, CHUNK), b"")))

    def _store(self, blob: Blob) -> HttpResponse:
        was_held = holdings.held(self.caller.project, [blob.ref])
        self.caller.call(Upload(), [blob])
        return json_response(blob.ref.to_json(), 200 if was_held else 201)

    @schema.get_blob
    def get(self, request: Request, project: str, pool: str, digest: str) -> HttpResponseBase:
        """Read one object, or one `Range` of it. If the object is damaged, the body stops short of its length."""
        ref = holdings.at_address(self.caller.project, pool, digest)
        return resumable(request, self.caller, ref, ref.hex, verify=request.query_params.get("verify") != "false")

    @schema.head_blob
    def head(self, request: Request, project: str, pool: str, digest: str) -> HttpResponseBase:
        """Ask whether the project holds an object, and how large it is."""
        ref = holdings.at_address(self.caller.project, pool, digest)
        return as_download(HttpResponse(headers=range_headers(ref)), ref.size, ref.hex)


class DownloadView(Endpoint):
    @schema.download
    def post(self, request: Request, project: str) -> HttpResponseBase:
        """Read many objects as frames, in order. The frames stop short at an object that is damaged."""
        blobs = self.caller.fetch(parse(Download, read_body(request)[0]).refs)
        return StreamingHttpResponse(framing.write_frames(_intact(blobs)), content_type=framing.MEDIA_TYPE)


def _intact(blobs: Iterable[Blob]) -> Iterator[Blob]:
    """Stop the stream cleanly at a damaged small object, so that the client still gets the objects before it."""
    try:
        yield from blobs
    except Error as error:
        logger.error("%s", error)  # noqa: TRY400
