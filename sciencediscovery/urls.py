from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.urls import include, path
from django.views import defaults
from django.views.generic import RedirectView

from cas.errors import Error
from sciencediscovery.web.rest.base import problem

urlpatterns = [
    path("api/v1/projects/<str:project>/", include("cas.api.urls")),
    path("api/v1/projects/<str:project>/", include("sciencediscovery.exchange.api.urls")),
    path("api/", include("sciencediscovery.web.rest.urls")),
    path("admin/", admin.site.urls),
    path("", include("sciencediscovery.server.health")),
    path("", RedirectView.as_view(pattern_name="admin:index")),
]


def bad_request(request: HttpRequest, exception: Exception) -> HttpResponse:
    if request.path.startswith("/api/"):
        return problem(
            Error("BAD_REQUEST", "The request is malformed, or names a host that this server does not serve."), 400
        )
    return defaults.bad_request(request, exception)


def server_error(request: HttpRequest) -> HttpResponse:
    if request.path.startswith("/api/"):
        return problem(Error("INTERNAL_ERROR", "The server failed. Its log has the cause."), 500)
    return defaults.server_error(request)


handler400 = bad_request
handler500 = server_error
