"""Whether this server can do its work."""

from django.http import HttpRequest, HttpResponse
from django.urls import path

from cas.errors import Error
from cas.models import Installation
from sciencediscovery.api.base import json_response, problem
from sciencediscovery.failures import store_errors


def healthz(request: HttpRequest) -> HttpResponse:
    try:
        with store_errors():
            Installation.objects.get()
    except Error as error:
        return problem(Error(error.code, "The store is not available."), 503)
    return json_response({"status": "ok"})


urlpatterns = [path("healthz", healthz)]
