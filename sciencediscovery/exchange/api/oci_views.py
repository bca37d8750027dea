"""Runs as tar archives of OCI layouts, for clients without the SDK. Both directions pass through a temporary file."""

import os
import tempfile
from contextlib import ExitStack

import msgspec
from django.conf import settings
from django.http import FileResponse, HttpResponse
from django.http.response import HttpResponseBase
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework.request import Request

from cas import limits
from cas.blobs import CHUNK
from sciencediscovery.exchange.oci.exporting import export_layout
from sciencediscovery.exchange.oci.importing import import_layout
from sciencediscovery.exchange.oci.layers import EXPORT_BYTES
from sciencediscovery.exchange.oci.layout import Layout, TarSink
from sciencediscovery.exchange.secrets import Scanner
from sciencediscovery.protocol import Name, Role, parse
from sciencediscovery.protocol.exchange import ImportedRuns
from sciencediscovery.web.caller import Caller
from sciencediscovery.web.downloads import as_download
from sciencediscovery.web.rest import schema
from sciencediscovery.web.rest.base import Endpoint, json_response
from sciencediscovery.web.rest.bodies import body_chunks, declared_length

_TAR = "application/x-tar"


class _ExportQuery(msgspec.Struct, forbid_unknown_fields=True):
    run: Name
    allow_secrets: bool = False
    allow_findings: str = ""


class _ImportQuery(msgspec.Struct, forbid_unknown_fields=True):
    tag: Name | None = None


class ExportView(Endpoint):
    @extend_schema(
        operation_id="ExportOci",
        tags=["exchange"],
        parameters=[
            OpenApiParameter("allow_secrets", bool, description="Do not scan for likely secrets."),
            OpenApiParameter("allow_findings", str, description="Ids of findings to allow, with commas between them."),
        ],
        responses={(200, _TAR): schema.BINARY, **schema.ERRORS},
    )
    def get(self, request: Request, project: str, run: str) -> HttpResponseBase:
        """Download a run with its subagents, artifacts and evaluations, as a tar archive of an OCI image layout."""
        self.caller.require(Role.READER)
        query = parse(_ExportQuery, request.query_params.dict() | {"run": run}, strict=False)
        scanner = None if query.allow_secrets else Scanner(self.caller.masker(), query.allow_findings)
        return archive_of(self.caller, run, scanner)


def archive_of(caller: Caller, run: str, scanner: Scanner | None) -> HttpResponseBase:
    with ExitStack() as on_failure:
        archive = on_failure.enter_context(tempfile.TemporaryFile(dir=settings.DATA_DIR))
        export_layout(caller, run, TarSink(archive), scanner=scanner, progress=lambda _text: None)
        size = archive.seek(0, os.SEEK_END)
        archive.seek(0)
        on_failure.pop_all()  # From here on, the response closes the file.
    stream = FileResponse(archive)
    stream.block_size = CHUNK
    response = as_download(stream, size, f"{run}.tar")
    response["Content-Type"] = _TAR
    return response


class ImportView(Endpoint):
    @extend_schema(
        operation_id="ImportOci",
        tags=["exchange"],
        parameters=[OpenApiParameter("tag", str, description="Which manifest, if the layout has several.")],
        request={_TAR: schema.BINARY},
        responses={(200, "application/json"): schema.schema_of(ImportedRuns), **schema.ERRORS},
    )
    def post(self, request: Request, project: str) -> HttpResponse:
        """Import a tar archive of an OCI image layout: all of it or nothing. Needs the writer role."""
        self.caller.require(Role.WRITER)
        query = parse(_ImportQuery, request.query_params.dict())
        limits.check(declared_length(request) or 0, EXPORT_BYTES, "Bytes in an archive")
        with tempfile.TemporaryFile(dir=settings.DATA_DIR) as archive:
            for chunk in body_chunks(request):
                archive.write(chunk)
                limits.check(archive.tell(), EXPORT_BYTES, "Bytes in an archive")
            archive.flush()
            imported = import_layout(
                self.caller, Layout(archive), tag=query.tag, scratch=settings.DATA_DIR, progress=lambda _text: None
            )
        return json_response(msgspec.to_builtins(imported))
