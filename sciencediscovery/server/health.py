"""`/healthz`, `/metrics`, and the answer to a request that finds the database down."""

from django.db import InterfaceError, OperationalError
from django.http import HttpRequest, HttpResponse
from django.urls import path
from django.utils.deprecation import MiddlewareMixin

from cas.db import space
from cas.db.connections import current_store
from cas.db.errors import RESTORE_ADVICE, as_our_error, store_errors
from cas.errors import Error, NoSpace, Unauthenticated
from cas.models import Installation
from sciencediscovery.access import rights
from sciencediscovery.maintenance.verify.database_checks import refuse_known_damage
from sciencediscovery.protocol import Role
from sciencediscovery.server.metrics import CONTENT_TYPE, exposition
from sciencediscovery.web.rest.base import json_response, problem


def healthz(request: HttpRequest) -> HttpResponse:
    try:
        with store_errors():
            Installation.objects.get()
            current_store().ping()
            refuse_known_damage()
            space.check_room()
    except NoSpace as error:
        return problem(error, 503)
    except Error as error:
        advice = f" {RESTORE_ADVICE}" if error.code == "DATABASE_DAMAGED" else ""
        return problem(Error(error.code, f"The store is not available.{advice}"), 503)
    return json_response({"status": "ok"})


def metrics(request: HttpRequest) -> HttpResponse:
    """Prometheus text, for an operator's token."""
    scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        return problem(Unauthenticated("TOKEN_REQUIRED", "Send an operator's token as 'Authorization: Bearer TOKEN'."))
    try:
        with store_errors():
            rights.of_token(secret.strip()).require(Role.OPERATOR)
            return HttpResponse(exposition(), content_type=CONTENT_TYPE)
    except Error as error:
        return problem(error)


class AnyHostForHealthMiddleware(MiddlewareMixin):
    """Exempts `/healthz` from the check of `Host`: a balancer probes by address, and the answer holds no link."""

    def process_request(self, request: HttpRequest) -> None:
        if request.path_info == "/healthz":
            request.META["HTTP_HOST"] = "localhost"


class DatabaseOutageMiddleware(MiddlewareMixin):
    """Answers when the database fails outside our own error handling: in the login view, or in an error page."""

    def process_exception(self, request: HttpRequest, exception: Exception) -> HttpResponse | None:
        error = exception if isinstance(exception, Error) else as_our_error(exception)
        if error and error.code == "DATABASE_DAMAGED":
            return HttpResponse(f"{error}\n", "text/plain", status=500)
        if not isinstance(exception, OperationalError | InterfaceError):
            return None
        return HttpResponse("The database did not answer. Try again in a moment.\n", "text/plain", status=503)


urlpatterns = [path("healthz", healthz), path("metrics", metrics)]
