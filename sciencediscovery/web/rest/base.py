"""What every API view shares: who is calling, and errors as problem documents."""

import logging
from typing import Any

from django.http import HttpRequest, HttpResponse
from rest_framework import exceptions
from rest_framework.authentication import BaseAuthentication, SessionAuthentication
from rest_framework.request import Request
from rest_framework.views import APIView

from cas.db.errors import store_errors
from cas.errors import Damaged, Error, NotFound, Unauthenticated, Unavailable
from cas.objects import no_project
from sciencediscovery.access import rights
from sciencediscovery.protocol import problems
from sciencediscovery.web.caller import Caller
from versioning.payloads.masking import without_tokens
from versioning.records import jsontext

logger = logging.getLogger("sciencediscovery")


class BearerAuthentication(BaseAuthentication):
    def authenticate(self, request: Request) -> tuple[None, Caller] | None:
        if not (header := request.META.get("HTTP_AUTHORIZATION")):
            return None
        scheme, _, secret = header.partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated("TOKEN_REQUIRED", "Send the header 'Authorization: Bearer TOKEN'.")
        return None, Caller.with_rights(rights.of_token(secret.strip()))


class Endpoint(APIView):
    authentication_classes = (BearerAuthentication, SessionAuthentication)
    caller: Caller

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        """Find the caller. DRF's content negotiation is skipped: each route has one format, whatever `Accept` says."""
        project = kwargs.get("project")
        if isinstance(request.auth, Caller):
            self.caller = request.auth
            if project is not None and project != getattr(self.caller.own_project, "name", None):
                raise no_project(project)
        elif request.user is not None and request.user.is_authenticated:
            self.caller = Caller.with_rights(rights.of_user(request.user, project))
        else:
            raise Unauthenticated("TOKEN_REQUIRED", "Send the header 'Authorization: Bearer TOKEN'.")

    def handle_exception(self, exc: Exception) -> HttpResponse:  # type: ignore[override]
        if isinstance(exc, exceptions.APIException):
            return problem(Error(exc.default_code.upper(), str(exc.detail)), exc.status_code)
        try:
            with store_errors():
                raise exc
        except Error as error:
            if isinstance(error, Damaged) or error.code == "FILE_ERROR":
                logger.error("%s", error)  # noqa: TRY400
            if error.code == "FILE_ERROR":  # The only files here are the server's own.
                return problem(Unavailable(error.code, "The server cannot use its disk. Its log has the cause."))
            return problem(error)

    def options(self, request: Request, *args: Any, **kwargs: Any) -> HttpResponse:  # type: ignore[override]
        return HttpResponse(status=204)


def json_response(value: Any, status: int = 200, content_type: str = "application/json") -> HttpResponse:
    return HttpResponse(jsontext.dump(value), status=status, content_type=content_type)


def problem(error: Error, status: int | None = None) -> HttpResponse:
    document = problems.to_problem(error, status)
    text = without_tokens(jsontext.dump(document).decode())  # A refusal may quote a token that was sent as a name.
    response = HttpResponse(text, status=document["status"], content_type=problems.MEDIA_TYPE)
    if isinstance(error, Unauthenticated):
        response["WWW-Authenticate"] = "Bearer"
    return response


def no_route(request: HttpRequest) -> HttpResponse:
    return problem(
        NotFound("ROUTE_NOT_FOUND", "There is no such route. /api/docs/ lists them; none ends with a slash.")
    )
