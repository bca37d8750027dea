"""Importing a transcript file, which is the request's whole body."""

import msgspec
from django.http import HttpResponse
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework.request import Request

from cas.references import BYTES
from sciencediscovery.exchange.transcripts.importing import import_bytes
from sciencediscovery.exchange.transcripts.source import name_of
from sciencediscovery.protocol import Role
from sciencediscovery.protocol.transcripts import Imported
from sciencediscovery.web.rest import schema
from sciencediscovery.web.rest.base import Endpoint, json_response
from sciencediscovery.web.rest.bodies import whole_body


class TranscriptView(Endpoint):
    @extend_schema(
        operation_id="ImportTranscript",
        tags=["transcripts"],
        parameters=[
            OpenApiParameter("name", str, description="The file's name."),
            OpenApiParameter("agent", str, description="The agent of runs whose source names none."),
        ],
        request={BYTES: schema.BINARY},
        responses={(200, "application/json"): schema.schema_of(Imported), **schema.ERRORS},
    )
    def post(self, request: Request, project: str) -> HttpResponse:
        """Import the runs of an ATIF, OpenAI or Anthropic transcript, in JSON or JSON Lines. It has no side files."""
        self.caller.require(Role.WRITER)
        content = whole_body(request)
        name = name_of(request.query_params.get("name")) or "transcript"
        agent = request.query_params.get("agent")
        imported = import_bytes(self.caller, self.caller.masker(content), content, name, agent=agent)
        return json_response(msgspec.to_builtins(imported))
